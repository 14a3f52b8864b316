"""The resources behind one `Nufft` or the functions, and how a compiled graph finds them."""

import itertools
import warnings
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from devres.nufft.checks import Settings, likely_unit
from devres.nufft.toeplitz import History, NormalTallies, ToeplitzKernels
from devres.nufft.transform import NufftPlans
from devres.nufft.workspace import ToeplitzWorkspaces

_numbers = itertools.count(1)
_stores: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()


class Store(nn.Module):
    """Every plan in it is keyed on the points, so the wrong store costs time and nothing else.

    Saved models name this class. Its saved state is settings alone, so that the resources
    within are free to change.
    """

    def __init__(self, source_check: str = "content") -> None:
        super().__init__()
        self.transforms = NufftPlans()
        self.tallies = NormalTallies()
        self.kernels = ToeplitzKernels()
        self.workspaces = ToeplitzWorkspaces()
        self.source_check = source_check
        self._doubted: set[tuple[str, tuple[int, ...]]] = set()
        self.history: defaultdict[torch.device, History] = defaultdict(History)

        # torch.compile would specialise on an int, and so recompile for each module; a tensor
        # is an input of the graph. Replicas inherit the handle, as they do the plans.
        self.number = next(_numbers)
        self.handle = handle_for(self.number)
        _stores[self.number] = self

    @property
    def source_check(self) -> str:
        return self.transforms.source_check

    @source_check.setter
    def source_check(self, value: Any) -> None:
        for resource in self.transforms, self.tallies, self.kernels:
            resource.source_check = value
        self.trusts_versions = value == "version"

    def doubt_unit(self, settings: Settings, reach: float, count: int) -> None:
        """Warn, once for each grid, if points that reach this far are unlikely to be radians."""
        unit = likely_unit(reach, count) if settings.doubts_unit else None
        if unit is None or (unit, settings.shape) in self._doubted:
            return
        self._doubted.add((unit, settings.shape))
        edge = "0.5" if unit == "cycles" else "N/2"
        warnings.warn(
            f"The NUFFT's points reach {reach:.4g}, and are read as radians, in which the edge of "
            f'k-space is at pi. If their edge is at {edge}, pass unit="{unit}". If they are '
            'radians, unit="radians" says so.',
            RuntimeWarning,
            stacklevel=3,
        )

    def __getstate__(self) -> dict[str, Any]:
        limits = {name: resource.max_plans for name, resource in self.named_children()}
        return {"source_check": self.source_check, "max_plans": limits, "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Store.__init__(self, state["source_check"])
        self.train(state["training"])
        for name, resource in self.named_children():
            resource.max_plans = state["max_plans"].get(name, resource.max_plans)


def handle_for(number: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def find_store(handle: Tensor | None) -> Store:
    """Without a handle, or once its module is gone, the store that the functions share."""
    return SHARED if handle is None else _stores.get(int(handle), SHARED)


SHARED = Store()
