"""Takes apart, and puts together again, the values that can bind a tensor without looking mutable:
functions and their closures, partials, bound methods and frozen dataclasses.
"""

import dataclasses
import dis
import functools
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch

_PARTS = {
    FunctionType: ("__code__", "__globals__", "__closure__", "__defaults__", "__kwdefaults__"),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
}
KEYWORDS = ("keywords", "__kwdefaults__")  # the only dicts that count by what they hold


def parts_of(value: Any) -> dict[str, Any] | None:
    """The attributes that make a value what it is, or None for any other kind of value."""
    kind = type(value)
    if kind is CellType:
        try:
            return {"cell_contents": value.cell_contents}
        except ValueError:  # not assigned yet
            return {"cell_contents": None}
    if kind in _PARTS:
        return {name: getattr(value, name) for name in _PARTS[kind]}
    if kind is BuiltinMethodType and isinstance(value.__self__, torch.Tensor | np.ndarray):
        return {"__self__": value.__self__, "__name__": value.__name__}
    if dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        names = [field.name for field in dataclasses.fields(kind)]
        names += getattr(value, "__dict__", ())
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def assemble(kind: type, parts: dict[str, Any]) -> Any:
    if kind is dict:
        return parts
    if kind is CellType:
        return CellType(parts["cell_contents"])
    if kind is FunctionType:
        code, names, closure, defaults, keywords = parts.values()
        function = FunctionType(code, names, None, defaults, closure)
        function.__kwdefaults__ = keywords
        return function
    if kind is functools.partial:
        return functools.partial(parts["func"], *parts["args"], **parts["keywords"])
    if kind is MethodType:
        return MethodType(*parts.values())
    if kind is BuiltinMethodType:
        return getattr(*parts.values())
    instance: object = object.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(instance, name, part)
    return instance


def assemble_tuple(kind: type, items: list[Any]) -> Any:
    return getattr(kind, "_make", kind)(items)


def assigned_cells(value: object) -> set[int]:
    """The ids of the variables that a function sets as `nonlocal`: its outputs, not its state."""
    if not isinstance(value, FunctionType) or not value.__closure__:
        return set()
    cells = zip(value.__code__.co_freevars, value.__closure__, strict=True)
    return {id(cell) for name, cell in cells if name in _assigned_names(value.__code__)}


@functools.lru_cache(256)
def _assigned_names(code: CodeType) -> frozenset[str]:
    own = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}
    nested = (_assigned_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return frozenset(own.union(*nested)).intersection(code.co_freevars)


def leaves(value: object) -> Iterator[object]:
    """All that a value binds, at any depth."""
    pending, seen = [value], {}
    while pending:
        item = pending.pop()
        if id(item) not in seen:
            seen[id(item)] = item
            if (inner := _contents(item)) is None:
                yield item
            else:
                pending += inner


def _contents(value: object) -> list[object] | None:
    if isinstance(value, tuple):
        return list(value)
    if (parts := parts_of(value)) is None:
        return None
    keywords = (parts.pop(name, None) or {} for name in KEYWORDS if callable(value))
    return [*(item for named in keywords for item in named.values()), *parts.values()]


def replace_sources(value: Any, replace: Callable[[Any], Any], inside: tuple[int, ...] = ()) -> Any:
    """A value that binds `replace(source)` for each source. What binds none is not copied."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return replace(value)
    has_source = any(isinstance(leaf, torch.Tensor | np.ndarray) for leaf in leaves(value))
    if id(value) in inside or not has_source:
        return value
    inner = functools.partial(replace_sources, replace=replace, inside=(*inside, id(value)))
    if isinstance(value, tuple):
        return assemble_tuple(type(value), [*map(inner, value)])
    parts = {name: inner(part) for name, part in (parts_of(value) or {}).items()}
    for name in KEYWORDS:
        if callable(value) and parts.get(name):
            parts[name] = {keyword: inner(item) for keyword, item in parts[name].items()}
    return assemble(type(value), parts)
