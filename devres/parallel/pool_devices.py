"""Which devices a pool uses, and whether its module can go there."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable

import torch
from torch import nn

Device = torch.device | str | int


def resolve_all(devices: Iterable[Device] | Device | None) -> list[torch.device]:
    if devices is None:
        return _accelerators() or [torch.device("cpu")]
    if isinstance(devices, int):
        raise TypeError(
            f"devices must be a list, not the number {devices}, which could be an index or a "
            f"count. Write [{devices}], range({devices}) or ['cpu'] * {devices}."
        )
    if isinstance(devices, (str, torch.device)):
        devices = [devices]
    resolved = [resolve(device, "devices") for device in devices]
    if not resolved:
        raise ValueError(
            "The list of devices is empty. Name at least one, or leave `devices` out to use "
            "every accelerator, or the CPU where there is none."
        )
    return resolved


def resolve(where: Device, argument: str) -> torch.device:
    """A device that exists, spelled as its tensors will spell it."""
    present = _accelerators()
    device = None
    if isinstance(where, int) and not isinstance(where, bool):
        device = present[where] if 0 <= where < len(present) else None
    elif isinstance(where, (str, torch.device)):
        try:
            device = torch.device(where)
        except RuntimeError:
            device = None
    else:
        raise TypeError(f"{argument} takes devices, their names or their indices, not {where!r}.")
    if device is not None and device.type == "cpu":
        return torch.device("cpu")
    if device is not None and device.index is None and present and device.type == present[0].type:
        return present[torch.accelerator.current_device_index()]
    if device is None or device not in present:
        names = ", ".join(["cpu", *map(str, present)])
        raise ValueError(f"{argument} names {where!r}, but this machine's devices are: {names}.")
    return device


def local_device(rank: int) -> torch.device:
    """The accelerator that a launcher means for this process, else the CPU."""
    present = _accelerators()
    if not present:
        return torch.device("cpu")
    return present[int(os.environ.get("LOCAL_RANK", rank)) % len(present)]


def require_copyable(module: nn.Module) -> None:
    """Refuse a module of which no working replica can be made."""
    for path, child in module.named_modules():
        if isinstance(child, nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"Pool cannot copy {path!r}, a DistributedDataParallel, whose replicas would each "
                "start collectives. Use its `.module` in its place."
            )
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            problem = "is not initialised yet. Call the module once"
        elif tensor.is_meta:
            problem = "is on the meta device. Call to_empty and load the weights"
        elif hasattr(tensor, "device_mesh"):
            problem = "is sharded over ranks. Load the full state_dict into an unsharded module"
        else:
            continue
        raise ValueError(f"Pool cannot copy the module: {name!r} {problem} first.")


def _accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]
