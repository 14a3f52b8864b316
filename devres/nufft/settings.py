"""The former home of these names."""

from devres.nufft.checks import MAX_MODES, Settings, cached_settings, check_finite

__all__ = ["MAX_MODES", "Settings", "cached_settings", "check_finite"]
