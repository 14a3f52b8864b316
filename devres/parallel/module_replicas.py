"""The replicas of a single module."""

from typing import Any

import torch
from torch import nn

from devres.parallel import torch_private
from devres.parallel.layouts import Attributes, Layouts, searched_attributes
from devres.parallel.rebind import Copies


class ModuleReplicas:
    """They start as shallow copies, and get their children, tensors and references later."""

    def __init__(self, path: str, module: nn.Module, count: int, layouts: Layouts) -> None:
        self.module = module
        self.layout = layouts.of_module(module)
        self.children, self.parameters, self.buffers = torch_private.registered(module)
        self._is_script = isinstance(module, torch.jit.ScriptModule)
        self.is_custom = torch_private.replicates_itself(type(module))
        if self.is_custom:
            self.replicas = [self._ask_for_replica(path) for _ in range(count)]
        else:
            self.replicas = torch_private.blank_replicas(module, count)
        if self.layout.fields:
            self._copy_slots()
        # A class that makes its own replicas may have given each one different attributes.
        self.roots = [
            (path, source, attributes)
            for source in (self.replicas if self.is_custom else (module,))
            if (attributes := self._attributes(source))
        ]
        """Where the search for references starts."""

    def complete(self, all_copies: list[Copies]) -> None:
        entries = self.children, self.parameters, self.buffers
        if self._is_script or self.is_custom:
            is_script = self._is_script
            put = (
                torch_private.register_in_script if is_script else torch_private.register_in_custom
            )
            for replica, copies in zip(self.replicas, all_copies, strict=True):
                put(replica, *({n: copies.get(id(v)) for n, v in each.items()} for each in entries))
        else:
            torch_private.register(self.replicas, all_copies, *entries)
        if not self.roots:
            return
        for index, replica in enumerate(self.replicas):
            for name, value in self.rebound(index, all_copies[index]).items():
                if self._is_script and name not in vars(replica):
                    setattr(replica, name, value)
                else:
                    self.layout.write(replica, [(name, value)])

    def rebound(self, index: int, copies: Copies) -> Attributes:
        """The attributes in which one replica differs from the module."""
        source = self.replicas[index] if self.is_custom else self.module
        return {
            name: copies[id(value)]
            for _, root, attributes in self.roots
            if root is source
            for name, value in attributes.items()
            if id(value) in copies
        }

    def _ask_for_replica(self, path: str) -> nn.Module:
        name = f"{path or 'the model'!r} ({type(self.module).__name__})"
        try:
            replica = torch_private.ask_for_replica(self.module)
        except Exception as error:
            error.add_note(f"Raised while replicating {name}.")
            raise
        if vars(replica) is vars(self.module):
            raise TypeError(
                f"Cannot replicate {name}: its _replicate_for_data_parallel returns the original. "
                "Start from super()._replicate_for_data_parallel()."
            )
        return replica

    def _copy_slots(self) -> None:
        layout = self.layout
        slots = [item for item in layout.read(self.module).items() if item[0] in layout.fields]
        for replica in self.replicas:
            present = layout.read(replica)
            layout.write(replica, [item for item in slots if item[0] not in present])

    def _attributes(self, source: Any) -> Attributes:
        """Those attributes of the module, or of one replica, that may need rebinding."""
        found = self.layout.read(source) if self.layout.fields else vars(source)
        found = searched_attributes(found)
        if self._is_script:
            found |= torch_private.script_containers(source)
        elif found and isinstance(source, nn.RNNBase):
            found.pop(torch_private.RNN_WEIGHT_REFERENCES, None)
        return found
