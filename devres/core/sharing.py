"""Lets a plan and its key share one snapshot, without the plan's code changing the key's meaning.

`build` and `update` get copies of their own, which they may edit. The key then drops its snapshot
for each copy that is still intact, and takes a new one before `update` or `destroy` could write.
"""

from typing import TypeAlias

import torch

from devres._native import Snapshot, same_source
from devres.core import devices, keys, sources

Copies: TypeAlias = dict[Snapshot, sources.Source]


def copy_snapshots(key: keys.Key, device: torch.device) -> Copies:
    while True:
        values = values_of(key)
        if any(map(sources.was_written, values.values())) and are_current(values):
            raise RuntimeError(
                f"{key.name}: a plan wrote into a tensor that build() was given, so this lease's "
                "values are lost. In build(), clone the tensors that the plan will write to."
            )
        copies = {snapshot: sources.copy_to(value, device) for snapshot, value in values.items()}
        if copies:
            devices.finish_current_stream(device)
        if are_current(values):
            return copies


def values_of(key: keys.Key) -> Copies:
    return {snapshot: snapshot.value for snapshot in keys.snapshots(key)}


def are_current(values: Copies) -> bool:
    """Ask this after reading them: if not, another thread's `update` may have been writing."""
    return all(snapshot.value is value for snapshot, value in values.items())


def share(copies: Copies) -> Copies:
    """Point the key at the intact copies. Returns what it now holds, for `separate`."""
    shared = {}
    for snapshot, copy in copies.items():
        if not sources.was_written(copy) and _is_packed(copy) and same_source(snapshot, copy):
            snapshot.value = shared[snapshot] = sources.alias(copy)
    return shared


def separate(shared: Copies, device: torch.device) -> None:
    for snapshot, value in shared.items():
        if snapshot.value is value and not sources.was_written(value):
            copy = sources.copy_to(value, device)
            devices.finish_current_stream(device)
            if snapshot.value is value:  # or another thread was quicker, and may be writing
                snapshot.value = copy


def _is_packed(copy: sources.Source) -> bool:
    if isinstance(copy, torch.Tensor):
        return copy.layout != torch.strided or copy.is_contiguous()
    return copy.flags.c_contiguous
