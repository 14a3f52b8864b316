"""The old name of `plan.py`."""

from devres.core import is_out_of_memory
from devres.nufft.plan import NufftPlans, Transform

__all__ = ["NufftPlans", "Transform", "is_out_of_memory"]
