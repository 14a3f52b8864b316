"""Finds the tensors in an argument or a result."""

from collections.abc import Iterator, Mapping

from torch import Tensor


def tensors_in(value: object, *, like_scatter: bool = False) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and mappings.

    With `like_scatter`, those that torch's `scatter` would split. It opens no mapping other than a
    dict, and splits the keys of that too.
    """
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | (dict if like_scatter else Mapping)):
        if isinstance(value, Mapping):
            value = value.items() if like_scatter else value.values()
        for item in value:
            yield from tensors_in(item, like_scatter=like_scatter)
