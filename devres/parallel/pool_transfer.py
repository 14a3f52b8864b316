"""Takes nested tensors to a device and back, without holding up the work queued there.

A value travels as a `Parcel`: private copies of its tensors, and the events after which those hold
their values. The first copy is taken at once, because the sender may reuse its memory: a generator
that refills one buffer is several batches ahead of the device, and a module that returns its own
workspace is several batches ahead of the reader.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

Rebuild = Callable[[Sequence[torch.Tensor]], Any]

_SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})


def has_streams(device: torch.device) -> bool:
    """Whether work on `device` can be ordered by streams and events. MPS has a single queue."""
    return device.type not in ("cpu", "mps", "meta")


def wait_for(
    events: Sequence[torch.Event], before_waiting: Callable[[], None] = lambda: None
) -> None:
    # Asking keeps the GIL. Handing it to another worker costs more than a small batch does.
    for event in events:
        if not event.query():
            before_waiting()
            event.synchronize()


def _current_stream(device: torch.device) -> torch.Stream:
    # CUDA's own classes, for their events: dropping a generic one opens a context on the thread's
    # current GPU, so every rank would take memory on GPU 0. The two kinds must not be mixed.
    return (torch.cuda if device.type == "cuda" else torch.accelerator).current_stream(device)


def _new_stream(device: torch.device) -> torch.Stream:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.Stream(device)


@dataclasses.dataclass(slots=True)
class Parcel:
    """A nested value on its way from one thread, stream or device to another."""

    rebuild: Rebuild
    tensors: list[torch.Tensor]
    events: list[torch.Event]

    @classmethod
    def pack(cls, value: Any, *, pin: bool = False) -> Parcel:
        """Snapshot `value` on the current streams; with `pin`, host tensors in pinned memory."""
        found: dict[int, tuple[int, torch.Tensor]] = {}
        rebuild = _flatten(value, found)
        tensors = [_snapshot(tensor, pin) for _, tensor in found.values()]
        sources = {tensor.device for tensor in tensors}
        events = [_current_stream(d).record_event() for d in sources if has_streams(d)]
        return cls(rebuild, tensors, events)

    def unpack(self, device: torch.device) -> Any:
        """The value, whose tensors have all been sent to `device`, ready for its current stream."""
        if not self.events:
            return self.rebuild(self.tensors)
        if not has_streams(device):
            wait_for(self.events)
            # Asynchronous downloads land in pinned memory, which is too scarce to hand out.
            return self.rebuild([t.clone() if _is_plain(t) else t for t in self.tensors])
        stream = _current_stream(device)
        for event in self.events:
            stream.wait_event(event)
        for tensor in filter(_is_plain, self.tensors):
            tensor.record_stream(stream)
        return self.rebuild(self.tensors)


class Courier:
    """Copies parcels between devices on side streams of its own. It belongs to one thread."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.Stream] = {}

    def send(self, parcel: Parcel, target: torch.device) -> Parcel:
        """Start copying to `target`. The given parcel stays valid, and can be sent elsewhere."""
        tensors, events = list(parcel.tensors), list(parcel.events)
        for source in {tensor.device for tensor in tensors} - {target}:
            # A copy between two GPUs involves the current stream of both, so both are replaced.
            sides = {d: self._stream(d) for d in (source, target) if has_streams(d)}
            if source in sides:
                for event in parcel.events:
                    sides[source].wait_event(event)
            with contextlib.ExitStack() as stack:
                for stream in sides.values():
                    stack.enter_context(stream)
                for index, tensor in enumerate(tensors):
                    if tensor.device == source:
                        tensors[index] = _copy(tensor, target, sides)
            events += [stream.record_event() for stream in sides.values()]
        return Parcel(parcel.rebuild, tensors, events)

    def _stream(self, device: torch.device) -> torch.Stream:
        if device not in self._streams:
            self._streams[device] = _new_stream(device)
        return self._streams[device]


def _copy(
    tensor: torch.Tensor, target: torch.device, sides: dict[torch.device, torch.Stream]
) -> torch.Tensor:
    if not (sides and _is_plain(tensor)):
        moved = tensor.to(target)
        for device in sides:  # The allocator cannot be told which streams use this tensor.
            torch.accelerator.synchronize(device)
        return moved
    if tensor.device in sides:
        tensor.record_stream(sides[tensor.device])
    return tensor.to(target, non_blocking=True)


def _snapshot(tensor: torch.Tensor, pin: bool) -> torch.Tensor:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if pin and tensor.is_cpu and _is_plain(tensor):
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.clone()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it can be pinned and recorded on a stream, as sparse and nested tensors cannot."""
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _flatten(value: Any, found: dict[int, tuple[int, torch.Tensor]]) -> Rebuild:
    """Collect the tensors in `value`; return a function that makes a copy of it around others."""
    if isinstance(value, torch.Tensor):
        position, _ = found.setdefault(id(value), (len(found), value))
        return lambda tensors: tensors[position]
    if isinstance(value, (np.ndarray, bytearray)):
        array = copy.copy(value)
        return lambda tensors: array
    kind = type(value)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the host.
        sizes = value.batch_sizes.clone()
        data = _flatten(value.data, found)
        indices = _flatten((value.sorted_indices, value.unsorted_indices), found)
        return lambda tensors: PackedSequence(data(tensors), sizes, *indices(tensors))
    if isinstance(value, tuple):
        if _SCALARS.issuperset(map(type, value)) and not getattr(value, "__dict__", None):
            return lambda tensors: value
        items = [_flatten(item, found) for item in value]
        attributes = _flatten(dict(getattr(value, "__dict__", ())), found)
        return lambda tensors: _tuple(kind, [item(tensors) for item in items], attributes(tensors))
    if kind is list and _SCALARS.issuperset(map(type, value)):
        scalars = value.copy()
        return lambda tensors: scalars
    if isinstance(value, (dict, list, deque)):
        return _flatten_container(value, found)
    if isinstance(value, Mapping) and not isinstance(value, UserDict):
        return _flatten(dict(value), found) if _holds_tensor(value) else lambda tensors: value
    if isinstance(value, (type, torch.nn.Module)):
        return lambda tensors: value
    if isinstance(value, (SimpleNamespace, UserDict)) or dataclasses.is_dataclass(value):
        declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = [*getattr(value, "__dict__", ()), *(field.name for field in declared)]
        fields = {n: _flatten(getattr(value, n), found) for n in names if hasattr(value, n)}
        return _refill(copy.copy(value), object.__setattr__, fields)
    return lambda tensors: value


def _flatten_container(value: Any, found: dict[int, tuple[int, torch.Tensor]]) -> Rebuild:
    """A subclass may mirror its items as attributes, as AttrDict and EasyDict do."""
    base: Any = next(b for b in (OrderedDict, dict, list, deque) if isinstance(value, b))
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    shell, own = copy.copy(value), getattr(value, "__dict__", None)
    if shell is value:  # An immutable dict.
        return _flatten(base(value), found)
    items = _refill(shell, base.__setitem__, {key: _flatten(item, found) for key, item in pairs})
    if own is value:
        shell.__dict__ = shell
    if own is value or not own:
        return items
    rest = _refill(shell, object.__setattr__, {n: _flatten(v, found) for n, v in own.items()})
    return lambda tensors: (items(tensors), rest(tensors))[0]


def _holds_tensor(value: Any) -> bool:
    """Other mappings, such as configurations, become dicts only if they must."""
    if isinstance(value, (Mapping, tuple, list)):
        return any(map(_holds_tensor, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor)


def _tuple(kind: Any, items: list[Any], attributes: dict[str, Any]) -> Any:
    if hasattr(kind, "n_fields"):  # Written in C, like what torch.max returns.
        return kind(items)
    made = tuple.__new__(kind, items)  # Its own constructor may take anything.
    if attributes:
        vars(made).update(attributes)
    return made


def _refill(shell: Any, put: Callable[[Any, Any, Any], None], parts: dict[Any, Rebuild]) -> Rebuild:
    for key in parts:  # Let go of the original tensors, which may fill a device.
        put(shell, key, None)

    def rebuild(tensors: Sequence[torch.Tensor]) -> Any:
        for key, part in parts.items():
            put(shell, key, part(tensors))
        return shell

    return rebuild
