"""Replicas of a module, in which every reference to the model leads to the replica."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from devres.parallel import tensors, torch_private
from devres.parallel.cycles import ReplicaCycles, Tangle, on_cycles
from devres.parallel.inventory import Inventory
from devres.parallel.layouts import Layouts
from devres.parallel.module_replicas import ModuleReplicas
from devres.parallel.rebind import Copies, Rebinder
from devres.parallel.references import References

M = TypeVar("M", bound=nn.Module)
Device = int | str | torch.device


def replicate(module: M, devices: Sequence[Device], detach: bool = False) -> list[M]:
    """Like `torch.nn.parallel.replicate`, with references rebound.

    Whatever in a module's attributes or hooks leads to one of the model's own modules, parameters
    or buffers leads, in a replica, to that replica's. Only the objects on the way are copied. The
    rest is shared with the original, which is not changed.

    Args:
        module: the model, with its parameters and buffers on `devices[0]`.
        devices: the accelerator of each replica.
        detach: if true, no gradient flows from the replicas to the original.

    Raises:
        TypeError: if an object on the way cannot be copied. The message gives its path.
    """
    return replicate_inventory(Inventory(module), devices, detach, "devices[0]")


def replicate_inventory(
    inventory: Inventory,
    devices: Sequence[Device],
    detach: bool,
    first_is_called: str,
    cycles: ReplicaCycles | None = None,
) -> list[Any]:
    targets = [_accelerator(device) for device in devices]
    if not targets:
        return []
    replication = _Replication(inventory, len(targets))
    require_on_device(inventory, targets[0], first_is_called)
    indices = [target.index for target in targets]
    return replication.finish(tensors.broadcast(inventory.tensors, indices, detach), cycles)


def detached_replicas(
    module: M, devices: Sequence[Device], cycles: ReplicaCycles | None = None
) -> list[M]:
    """Replicas with private copies of the tensors and no gradients, references rebound.

    The module may live anywhere, and `devices` may include the CPU and repeat. Replicas that refer
    to themselves are added to `cycles`, which can free them once they have been dropped.
    """
    inventory = Inventory(module)
    replication = _Replication(inventory, len(devices))
    targets = [torch.device(device) for device in devices]
    return replication.finish(tensors.snapshots(inventory.tensors, targets), cycles)


def require_on_device(inventory: Inventory, device: torch.device, called: str) -> None:
    for tensor in inventory.tensors:
        if tensor.device != device:
            raise RuntimeError(
                f"module must have its parameters and buffers on device {device} ({called}) but "
                f"found one of them on device: {tensor.device}. That is "
                f"{inventory.path_of(tensor)!r}; call module.to('{device}') first."
            )


def _accelerator(device: Device) -> torch.device:
    if not isinstance(device, int) and torch.device(device).type == "cpu":
        raise ValueError("replicate copies between accelerators. For the CPU, use devres.Pool.")
    return torch.device(torch.device(device).type, torch_private.device_index(device))


class _Replication:
    """Everything about replicating a model that can be done before its tensors are copied."""

    def __init__(self, inventory: Inventory, count: int) -> None:
        self._inventory = inventory
        layouts = Layouts()
        self._by_module = {
            id(module): ModuleReplicas(path, module, count, layouts)
            for path, module in inventory.modules
        }
        self._custom = [each for each in self._by_module.values() if each.is_custom]
        self._references = References(
            [root for each in self._by_module.values() for root in each.roots],
            inventory.owned,
            layouts,
            ignored={id(replica) for each in self._custom for replica in each.replicas},
        )
        self._rebinder = Rebinder(self._references)

    def finish(self, tensor_copies: list[list[Tensor]], cycles: ReplicaCycles | None) -> list[Any]:
        """The replicas, given each one's copies of the inventory's tensors."""
        modules = self._by_module.values()
        roots = next(iter(modules)).replicas
        tangled = self._tangled() if cycles is not None else set()
        tangled_modules = [self._by_module[key] for key in tangled & self._by_module.keys()]
        others = {id(node.obj): node for node in self._rebinder.copied() if id(node.obj) in tangled}
        layouts = [each.layout for each in tangled_modules] + [n.layout for n in others.values()]
        other_names = [tuple(node.attributes) for node in others.values()]
        tensor_ids = list(map(id, self._inventory.tensors))
        marked = self._tensor_attributes(tensor_copies[0]) if tensor_copies else []
        all_copies = []
        for index, row in enumerate(tensor_copies):
            copies: Copies = {key: each.replicas[index] for key, each in self._by_module.items()}
            copies.update(zip(tensor_ids, row, strict=True))
            self._rebinder.copy_into(copies)
            for tensor, attributes in marked:
                if (copy := copies[id(tensor)]) is not tensor:
                    for name, value in attributes:
                        copy.__dict__[name] = copies.get(id(value), value)
            all_copies.append(copies)
        for each in modules:
            each.complete(all_copies)
        for index, copies in enumerate(all_copies):
            if weak_targets := self._rebinder.held_weakly:
                vars(roots[index])["_devres_weak_targets"] = [copies[key] for key in weak_targets]
            if cycles is not None and tangled:
                objects = [each.replicas[index] for each in tangled_modules]
                objects += map(copies.__getitem__, others)
                names = [tuple(each.rebound(index, copies)) for each in tangled_modules]
                cycles.add(Tangle(objects, layouts, names + other_names))
        return roots

    def _tensor_attributes(self, copies: list[Tensor]) -> list[tuple[Tensor, Any]]:
        """Each tensor that has attributes to pass on, such as `weight.scale`, with those."""
        return [
            (tensor, attributes.items())
            for tensor, copy in zip(self._inventory.tensors, copies, strict=True)
            if (attributes := torch_private.attributes_for_copies(tensor, copy.requires_grad))
        ]

    def _tangled(self) -> set[int]:
        """The originals whose copies will refer to each other in circles."""
        if not self._references.reached:
            return set()
        edges = [edge for edge in self._references.reached if edge[1] in self._by_module]
        edges += [(key, id(node.obj)) for node in self._rebinder.copied() for key in node.holders]
        for key, each in self._by_module.items():
            if each.children:
                edges += [(key, id(child)) for child in each.children.values()]
        for each in self._custom:
            edges += [(id(each.module), id(replica)) for replica in each.replicas]
        return on_cycles(edges)
