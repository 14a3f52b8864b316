"""Non-uniform FFTs whose plans follow the data from device to device."""

from devres.nufft import old_graphs  # noqa: F401 (it registers operators)
from devres.nufft.functional import type1, type2, type3
from devres.nufft.module import Nufft

__all__ = ["Nufft", "type1", "type2", "type3"]
