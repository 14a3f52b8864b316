"""The Python half of `use` and `get`: all that is not a hit. Importing it sets up the extension."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from devres import _native
from devres import _torch as private
from devres.core import (
    building,
    cuda_compare,
    devices,
    disposal,
    eviction,
    freezing,
    graphs,
    keys,
    sources,
)
from devres.core.cache import Cache, Entry, Shelf
from devres.core.lending import lend, warn_of_dropped_lease


def cache_of(resource: Any) -> Cache:
    attributes = vars(resource)
    if private.MODULES not in attributes:
        raise RuntimeError(
            f"{type(resource).__name__} is not initialised. "
            "Call super().__init__() at the start of its __init__."
        )
    cache = attributes.get(keys.CACHE) or attributes.setdefault(keys.CACHE, Cache(resource))
    # A frozen view may outlive its resource. Its plans then last for one `with`.
    return (cache() or Cache()) if isinstance(cache, weakref.ref) else cache


def is_frozen(resource: object) -> bool:
    return isinstance(vars(resource).get(keys.CACHE), weakref.ref)


def check_setting(resource: object, name: str, value: object) -> None:
    owner = type(resource).__name__
    if name == "source_check" and value not in ("content", "version"):
        raise ValueError(f"{owner}.source_check is {value!r}. Set it to 'content' or 'version'.")
    if name == "max_plans" and not (isinstance(value, int | np.integer) and value >= 0):
        raise ValueError(f"{owner}.max_plans is {value!r}. Set it to a whole number, 0 or more.")


def read_settings(resource: Any) -> Cache:
    """Copy the settings to where a hit or a lease without its resource can find them."""
    cache = cache_of(resource)
    if not (is_frozen(resource) and cache.routes):  # a view's settings may be outdated
        check_setting(resource, "source_check", resource.source_check)
        check_setting(resource, "max_plans", resource.max_plans)
        cache.trusts_versions = resource.source_check == "version"
        cache.max_plans = resource.max_plans
        for shelf in cache.shelves():
            shelf.max_plans = cache.max_plans
    return cache


@private.never_compiled
def find_shelf(resource: Any, where: object) -> Shelf:
    name = type(resource).__name__
    cache = read_settings(resource)
    device = devices.resolve(where, name)
    shelf = cache.routes.get(device) or cache.routes.setdefault(device, Shelf(cache, name, device))
    if isinstance(where, str) and where == str(device):
        cache.routes[where] = shelf
    return shelf


@private.never_compiled
def make_key(resource: Any, shelf: Shelf, args: tuple[object, ...]) -> keys.Key:
    if devices.is_capturing(shelf.device):
        return graphs.find_key(resource, shelf, args)
    cache = read_settings(resource)
    if shelf.is_cuda:
        with devices.plain_execution(shelf.device):
            cuda_compare.prepare_device(shelf.device)
    key = eviction.retry_if_out_of_memory(
        lambda: freezing.freeze(resource, args, shelf.device), shelf.device
    )
    if not is_frozen(resource):  # a frozen view may itself be the outdated one
        # Each replica looks after its own device, where it may be able to update.
        for other in [shelf] if vars(resource).get(private.IS_REPLICA) else cache.shelves():
            _release_outdated(other, resource, args, key, may_update=other is shelf)
    return key


def _release_outdated(
    shelf: Shelf, resource: Any, args: tuple[object, ...], key: keys.Key, may_update: bool
) -> None:
    current = {id(snapshot.origin): snapshot.value for snapshot in keys.snapshots(key)}

    def is_outdated(entry: Entry) -> bool:
        stands_in = keys.STAND_INS in vars(resource) or keys.STAND_INS in entry.key.state.skeleton
        if not stands_in and not keys.matches(entry.key, resource, None, keys.Check.QUIET):
            return True
        return any(
            not _native.same_source(snapshot, value)
            for snapshot in keys.snapshots(entry.key)
            if (value := current.get(id(snapshot.origin))) is not None
        )

    outdated = [entry for entry in shelf.live() if not entry.captured and is_outdated(entry)]
    if may_update and not outdated:
        outdated = _of_an_earlier_step(shelf, resource, args)
    # One plan of the right shapes stays, for the coming `with` to update.
    if may_update and disposal.overrides(resource, "update"):
        donor = next(
            (e for e in outdated if e.is_idle and building.can_update(shelf, e, resource, args)),
            None,
        )
        if donor is not None:
            donor.outdated = True
            outdated.remove(donor)
    disposal.release(shelf, outdated)


def _of_an_earlier_step(shelf: Shelf, resource: Any, args: tuple[object, ...]) -> list[Entry]:
    """At most one plan that the new one most likely succeeds.

    What is computed from parameters, as a replica's are, is a new tensor in each training step. No
    edit is ever seen, so without this each step would leave a plan behind.
    """
    for entry in shelf.idle():
        is_orphan = any(source() is None for source in entry.key.learned)
        if is_orphan and keys.matches(entry.key, resource, args, keys.Check.LAYOUT):
            return [entry]
    return []


@private.never_compiled
def check_get(resource: Any) -> None:
    cache = cache_of(resource)
    reasons = [
        f"defines {name}()" for name in ("destroy", "update") if disposal.overrides(resource, name)
    ]
    if not resource.shareable:
        reasons.insert(0, "is not shareable")
    if reasons:
        raise TypeError(
            f"{type(resource).__name__} {' and '.join(reasons)}, so a plan from get() could be "
            "changed, freed or lent again while you hold it. Write `with resource.use(x) as plan:`."
        )
    cache.allows_get = True


_native.configure(
    tensor_type=Tensor,
    parameter_type=nn.Parameter,
    device_type=torch.device,
    array_type=np.ndarray,
    cache_class=Cache,
    tensor_device=Tensor.device,
    tensor_version=private.TENSOR_VERSION,
    storage_offset=Tensor.storage_offset,
    is_conj=Tensor.is_conj,
    is_neg=Tensor.is_neg,
    is_inference=Tensor.is_inference,
    dlpack_api=getattr(Tensor, "__dlpack_c_exchange_api__", None),
    cache_name=keys.CACHE,
    parameters_name=private.PARAMETERS,
    buffers_name=private.BUFFERS,
    modules_name=private.MODULES,
    value_node=keys.Value,
    items_node=keys.Items,
    parts_node=keys.Parts,
    ancestor_node=keys.Ancestor,
    find_shelf=find_shelf,
    make_key=make_key,
    lend=lend,
    settle=eviction.settle,
    check_get=check_get,
    warn_of_dropped_lease=warn_of_dropped_lease,
    same_contents=sources.same_contents,
)
