"""Replicas of a module, in which every reference to the model leads to the replica."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from devres.parallel import tensors, torch_private
from devres.parallel.cycles import ReplicaCycles, Tangle, has_cycle
from devres.parallel.inventory import Inventory
from devres.parallel.layouts import Attributes, Layout, Layouts, searched_attributes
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


class _Blanks:
    """The replicas of one module, before they have children or tensors."""

    def __init__(self, path: str, module: nn.Module, count: int, layout: Layout) -> None:
        self.module = module
        self.layout = layout
        self.is_script = isinstance(module, torch.jit.ScriptModule)
        self.is_custom = torch_private.replicates_itself(type(module))
        self.registered = torch_private.registered(module)
        if self.is_custom:
            self.replicas = [self._ask_for_replica(path) for _ in range(count)]
        else:
            cls, attributes = torch_private.replica_class(module), vars(module)
            self.replicas = [torch_private.blank_replica(cls, attributes) for _ in range(count)]
        self.rebound_names: list[tuple[Any, ...]] = [()] * count
        if layout.fields:
            for replica in self.replicas:
                layout.write(replica, self._missing_slots(replica))
        # A class that makes its own replicas may have given each one different attributes.
        self.sources = self.replicas if self.is_custom else [module]

    def _ask_for_replica(self, path: str) -> nn.Module:
        name = f"{path or 'the model'!r} ({type(self.module).__name__})"
        try:
            replica = torch_private.ask_for_replica(self.module)
        except Exception as error:
            error.add_note(f"Raised while replicating {name}.")
            raise
        if replica is self.module or vars(replica) is vars(self.module):
            raise TypeError(
                f"Cannot replicate {name}: its _replicate_for_data_parallel returns the original. "
                "Start from super()._replicate_for_data_parallel()."
            )
        return replica

    def _missing_slots(self, replica: nn.Module) -> list[tuple[Any, Any]]:
        present = self.layout.read(replica)
        return [
            (name, value)
            for name, value in self.layout.read(self.module).items()
            if name in self.layout.fields and name not in present
        ]

    def attributes(self, source: nn.Module) -> Attributes:
        """Those attributes of the module, or of one replica, that may need rebinding."""
        found = searched_attributes(
            self.layout.read(source) if self.layout.fields else vars(source)
        )
        if self.is_script:
            found |= torch_private.script_containers(source)
        elif isinstance(source, nn.RNNBase):
            found.pop(torch_private.RNN_WEIGHT_REFERENCES, None)
        return found

    def complete(self, index: int, copies: Copies, references: References) -> None:
        replica = self.replicas[index]
        entries = [
            {name: copies.get(id(value)) for name, value in registry.items()} if registry else {}
            for registry in self.registered
        ]
        if self.is_script:
            torch_private.register_in_script(replica, *entries)
        else:
            if self.is_custom:
                own = torch_private.registered(replica)
                entries = [{**theirs, **ours} for theirs, ours in zip(own, entries, strict=True)]
            torch_private.register(replica, *entries)

        source = id(replica if self.is_custom else self.module)
        if source not in references.leading:
            return
        for name, value in references.nodes[source].attributes.items():
            if id(value) not in copies:
                continue
            if self.is_script and name not in vars(replica):
                setattr(replica, name, copies[id(value)])
            else:
                self.layout.write(replica, [(name, copies[id(value)])])
                self.rebound_names[index] += (name,)


class _Replication:
    """Everything about replicating a model that can be done before its tensors are copied."""

    def __init__(self, inventory: Inventory, count: int) -> None:
        layouts = Layouts()
        self._inventory = inventory
        self._blanks: list[_Blanks] = []
        roots = []
        custom: set[int] = set()
        for path, module in inventory.modules:
            layout = layouts[type(module)]
            assert layout is not None
            blanks = _Blanks(path, module, count, layout)
            self._blanks.append(blanks)
            if blanks.is_custom:
                custom.update(map(id, blanks.replicas))
            for source in blanks.sources:
                if attributes := blanks.attributes(source):
                    roots.append((path, source, attributes))
        self._references = References(roots, inventory.owned, layouts, ignored=custom)
        self._rebinder = Rebinder(self._references)

    def finish(self, tensor_copies: list[list[Tensor]], cycles: ReplicaCycles | None) -> list[Any]:
        """The replicas, given each one's copies of the inventory's tensors."""
        if cycles is not None and not self._ties_cycles():
            cycles = None
        tensor_ids = list(map(id, self._inventory.tensors))
        for index, row in enumerate(tensor_copies):
            modules = {id(blanks.module): blanks.replicas[index] for blanks in self._blanks}
            copies: Copies = dict(zip(tensor_ids, row, strict=True)) | modules
            self._rebinder.copy_into(copies)
            for blanks in self._blanks:
                blanks.complete(index, copies, self._references)
            if weak_targets := self._rebinder.held_weakly:
                root = vars(self._blanks[0].replicas[index])
                root["_devres_weak_targets"] = [copies[key] for key in weak_targets]
            if cycles is not None:
                cycles.add(self._tangle(index, copies))
        return self._blanks[0].replicas

    def _ties_cycles(self) -> bool:
        references = self._references
        if not references.reached:
            return False
        edges = references.reached + [
            (holder, id(node.obj)) for node in self._rebinder.copied() for holder in node.holders
        ]
        for blanks in self._blanks:
            held = [*blanks.registered[0].values(), *(blanks.replicas if blanks.is_custom else ())]
            edges += [(id(blanks.module), id(each)) for each in held]
        return has_cycle(edges)

    def _tangle(self, index: int, copies: Copies) -> Tangle:
        modules = [
            (blanks.replicas[index], blanks.layout, blanks.rebound_names[index])
            for blanks in self._blanks
        ]
        others = [
            (copies[id(node.obj)], node.layout, tuple(node.attributes))
            for node in self._rebinder.copied()
        ]
        return Tangle(modules + others)
