"""Runs some work on a resource's plans, and compares the results with the first ones."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from devres._nested import tensors_in
from devres.core.resource import DeviceResource
from devres.testing.contract.observation import SeededInputs, devices_held_by, difference, on_host

# One set of random inputs for each of the threads that run together.
SEEDS = range(4)


class Broken(Exception):
    """A promise does not hold. The message says what was seen, and `repair` may know the cause."""

    def __init__(self, seen: str, repair: str | None = None) -> None:
        super().__init__(seen)
        self.repair = repair


class Misuse(TypeError):
    """A fault in the call of `check_resource`, not in the resource."""


@dataclass
class Trial:
    resource: Any
    work: Callable[[Any, torch.device], object]
    args: tuple[object, ...]
    kwargs: dict[str, Any]
    devices: list[torch.device]
    expected: dict[int, list[Tensor]] = field(default_factory=dict)  # by seed

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    def lease(self, device: torch.device | None = None) -> AbstractContextManager[object]:
        return self.resource.use(device or self.device, *self.args, **self.kwargs)

    def devices_held_by(self, plan: object, device: torch.device) -> set[torch.device]:
        return devices_held_by(plan)

    def build_for_two_threads(self) -> None:
        """A thread that had to build would fall out of step. Here, entering the leases builds."""

    def of(self, resource: DeviceResource) -> "Trial":
        """The same trial of a copy, which must give the same results."""
        trial = copy.copy(self)
        trial.resource = resource
        return trial

    def run(self, plan: object, device: torch.device | None = None, seed: int = 0) -> list[Tensor]:
        """The very tensors that the work returned."""
        with SeededInputs(seed):
            returned = self.work(plan, device or self.device)
        if not (tensors := list(tensors_in(returned))):
            raise Misuse(
                "check_resource needs run(plan, device) to return a tensor, or a tuple, list or "
                f"dict of tensors, but it returned {type(returned).__name__}."
            )
        return tensors

    def result(self, seed: int = 0) -> list[Tensor]:
        """A copy on the host, taken while the plan is still lent."""
        with self.lease() as plan:
            return on_host(self.run(plan, seed=seed))

    def expect(self, result: list[Tensor], situation: str, seed: int = 0) -> None:
        if problem := difference(on_host(result), self.expected[seed]):
            raise Broken(f"{situation}, run gave {problem}")


class Promise(NamedTuple):
    check: Callable[[Any], None]  # starts with no plans, and raises if the promise is broken
    words: str
    repair: str


def promise(words: str, repair: str) -> Callable[[Callable[[Any], None]], Promise]:
    return lambda check: Promise(check, words, repair)
