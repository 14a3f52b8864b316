"""A model's own modules and tensors, found in one pass and without recursion."""

from typing import Any

from torch import Tensor, nn

from devres.parallel import torch_private


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Inventory:
    """Each module and tensor appears once, however often it is registered."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
        self.modules: list[tuple[str, nn.Module]] = []
        """In the order of `named_modules`, and under the same names."""
        self.tensors: list[Tensor] = []
        self.owned: dict[int, Any] = {}
        """All of them, by id."""
        pending = [("", model)]
        while pending:
            path, module = entry = pending.pop()
            if id(module) in self.owned:
                continue
            self.owned[id(module)] = module
            self.modules.append(entry)
            children, parameters, buffers = torch_private.registered(module)
            for tensor in (*parameters.values(), *buffers.values()):
                if tensor is not None and id(tensor) not in self.owned:
                    self.owned[id(tensor)] = tensor
                    self.tensors.append(tensor)
            if children:
                named = [(join(path, name), c) for name, c in children.items() if c is not None]
                pending += reversed(named)

    def path_of(self, tensor: Tensor) -> str:
        return next(
            join(path, name)
            for path, module in self.modules
            for registry in torch_private.registered(module)[1:]
            for name, candidate in registry.items()
            if candidate is tensor
        )
