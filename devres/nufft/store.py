"""The resources behind one `Nufft`, or behind the functions."""

import warnings
from typing import Any

from devres.core.resource import DeviceResource
from devres.nufft.checks import Settings, Shape, likely_unit
from devres.nufft.convolution.kernel import ToeplitzKernels
from devres.nufft.convolution.workspace import ToeplitzWorkspaces
from devres.nufft.plan import NufftPlans
from devres.operator import PlanOwner


class Store(PlanOwner):
    """Every plan in it is keyed on the points, so the wrong store costs time and nothing else.

    Saved models name this class. Its saved state is settings alone, so that the resources
    within are free to change.
    """

    def __init__(self, source_check: str = "content") -> None:
        super().__init__()
        self.transforms = NufftPlans()
        # It holds nothing, but programs and saved models name it.
        self.tallies: DeviceResource[None] = DeviceResource()
        self.kernels = ToeplitzKernels()
        self.workspaces = ToeplitzWorkspaces()
        self.source_check = source_check
        self._doubted: set[tuple[str, Shape]] = set()

    @property
    def source_check(self) -> str:
        return self.transforms.source_check

    @source_check.setter
    def source_check(self, value: str) -> None:
        for resource in self.transforms, self.kernels:
            resource.source_check = value  # type: ignore[assignment]  # which checks it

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
        settings = {name: vars(resource) for name, resource in self.named_children()}
        limits = {name: own["max_plans"] for name, own in settings.items() if "max_plans" in own}
        return {"source_check": self.source_check, "limits": limits, "training": self.training}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Store.__init__(self, state["source_check"])
        self.train(state["training"])
        limits = state.get("limits")
        if limits is None:  # the first release saved its default too, which no user had set
            limits = {name: limit for name, limit in state["max_plans"].items() if limit != 16}
        for name, limit in limits.items():
            self.get_submodule(name).max_plans = limit


SHARED = Store()
