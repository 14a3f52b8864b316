"""Turns values and exceptions into bytes for another rank, and back."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from types import SimpleNamespace
from typing import Any

import torch


def encode(value: Any) -> bytearray:
    """Pickle `value`. Its tensors will arrive on the CPU, since the far side's devices differ."""
    # Not BytesIO: its bytes are read-only, and a view of it upsets the cycle collector.
    payload = bytearray()
    _Pickler(SimpleNamespace(write=payload.extend), protocol=5).dump(value)
    return payload


def decode(payload: Any) -> Any:
    return pickle.loads(payload)


def encode_error(error: BaseException, rank: int) -> bytearray:
    """An exception, which arrives as itself if it can and as a RuntimeError if it cannot."""
    forms = []
    # Pickle calls an exception's constructor with its `args`, which many constructors do not
    # expect. The second form goes around the constructor.
    for form in (error, _Bare(error)):
        with contextlib.suppress(Exception):
            forms.append(bytes(encode(form)))
    notes = list(getattr(error, "__notes__", ()))
    if not any(str(note).startswith("Traceback on rank") for note in notes):
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        notes.append(f"Traceback on rank {rank}:\n{frames}")
    return encode((forms, type(error).__name__, _describe(error), [str(note) for note in notes]))


def decode_error(payload: Any) -> BaseException:
    forms, name, text, notes = decode(payload)
    error: BaseException = RuntimeError(f"{name}: {text}")
    for form in forms:
        with contextlib.suppress(Exception):
            candidate = decode(form)
            if isinstance(candidate, BaseException) and _describe(candidate) == text:
                error = candidate
                break
    error.__notes__ = notes
    return error


def bytes_of(tensor: torch.Tensor) -> Any:
    """The logical values of a strided tensor, as an array of bytes."""
    return _flat(tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()).numpy()


def _describe(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


class _Bare:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_error, (type(self._error), self._error.args), vars(self._error)


def _bare_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)


class _Pickler(pickle.Pickler):
    """Torch's own pickling writes a view's whole storage, and goes through `torch.save`."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if not plain or value.is_nested or value.is_quantized:
            return NotImplemented if value.is_cpu else value.cpu().__reduce_ex__(5)
        return _tensor, (pickle.PickleBuffer(bytes_of(value)), value.dtype, tuple(value.shape))


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if len(data):
        source = torch.frombuffer(data, dtype=torch.uint8)
        _flat(tensor).copy_(source)
    return tensor


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    # Not `view(-1)`: a contiguous tensor of one element may have any stride.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
