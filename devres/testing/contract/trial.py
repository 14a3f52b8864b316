"""Runs a user's `run` on a resource's plans, and compares the results with the first ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devres.core.resource import DeviceResource
from devres.testing.contract.observation import SeededInputs, difference, tensors_in

# One set of random inputs for each of the threads that run together.
SEEDS = range(4)


class Broken(Exception):
    """A promise does not hold. The message says what was seen."""


class NoTensors(TypeError):
    """A fault of the caller's `run`, not of the resource."""


class Trial:
    def __init__(
        self,
        resource: DeviceResource,
        run: Callable[[Any, torch.device], Any],
        args: tuple[Any, ...],
        devices: list[torch.device],
    ) -> None:
        self.resource, self.args, self.devices = resource, args, devices
        self.device = devices[0]
        self._run = run
        self._expected: dict[int, list[Tensor]] = {}

    def lease(self, device: torch.device | None = None) -> Any:
        return self.resource.use(device or self.device, *self.args)

    def run(self, plan: Any, device: torch.device | None = None, seed: int = 0) -> list[Tensor]:
        """The very tensors that `run` returned."""
        with SeededInputs(seed):
            returned = self._run(plan, device or self.device)
        if not (tensors := list(tensors_in(returned))):
            raise NoTensors(
                "check_resource needs run(plan, device) to return a tensor, or a tuple, list or "
                f"dict of tensors, but it returned {type(returned).__name__}."
            )
        return tensors

    def result(self, lease: Any, device: torch.device | None = None, seed: int = 0) -> list[Tensor]:
        """A copy on the host, taken while the plan is still lent."""
        with lease as plan:
            return on_host(self.run(plan, device, seed))

    def record_expected(self) -> None:
        """The results of a new plan's first run, which nothing can have disturbed."""
        for seed in SEEDS:
            self.resource.clear()
            self._expected[seed] = self.result(self.lease(), seed=seed)

    def expect(self, result: list[Tensor], situation: str, seed: int = 0) -> None:
        if problem := difference(on_host(result), self._expected[seed]):
            raise Broken(f"{situation}, run gave {problem}")


def on_host(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]
