"""What `.to()` and its kin mean for plans. It only saves memory: no result depends on it."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from devres.core import devices, disposal, keys
from devres.core.cache import Cache


def before_conversion(
    resource: nn.Module, cache: Cache, convert: Callable[[Tensor], Tensor]
) -> None:
    home = _home(resource, cache)
    try:
        # torch does not say where a conversion leads, so it is tried on an empty tensor.
        with torch.no_grad():
            probe = torch.empty(0, dtype=torch.float32, device=home)
            result = convert(probe)
    except (RuntimeError, TypeError):  # as from the meta device; torch words the real error
        return
    if result is probe:
        return
    # A conversion can change values while keeping a parameter's identity, version and address.
    for shelf in cache.shelves():
        for entry in shelf.live():
            for snapshot in keys.snapshots(entry.key):
                snapshot.stamped = False
    if result.device != probe.device:
        cache.home = result.device
        left = [shelf for shelf in cache.shelves() if shelf.device != result.device]
        disposal.clear(left, keep_captured=True)


def _home(resource: nn.Module, cache: Cache) -> torch.device:
    """Where the resource is now. Under DataParallel it has plans on other devices as well."""
    for tensor in itertools.chain(resource.parameters(), resource.buffers()):
        return tensor.device
    used = [shelf.device for shelf in cache.shelves() if shelf.with_plans()]
    if cache.home is not None and (cache.home in used or not used):
        return cache.home
    return min(used, key=lambda d: -1 if d.index is None else d.index, default=devices.HOST)
