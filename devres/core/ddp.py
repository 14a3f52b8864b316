"""Follows DistributedDataParallel, which overwrites parameters and buffers without telling them."""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from devres import _native, _torch
from devres.core import disposal, lookup
from devres.core.resource import DeviceResource


def install() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Fires just before rank 0's broadcast; torch has no hook after it."""
    if name != "module" or child is None or not isinstance(parent, DistributedDataParallel):
        return
    _native.distrust_stamps()
    for module in child.modules():
        if isinstance(module, DeviceResource):
            disposal.clear(lookup.cache_of(module).shelves(), keep_captured=True)
    # On the wrapper, so that the user's module pickles as before. A buffer may reach any resource
    # as an argument, even one outside the model.
    if next(child.buffers(), None) is not None:
        parent.register_forward_pre_hook(expect_buffer_sync)
        parent.register_forward_hook(expect_buffer_sync)


@_torch.never_compiled
def expect_buffer_sync(wrapper: DistributedDataParallel, *_: object) -> None:
    """The sync changes buffers but not their versions. Pickled wrappers name this function."""
    if _torch.syncs_buffers(wrapper):
        _native.distrust_stamps()
