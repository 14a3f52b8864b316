"""The private torch names that replication uses. Checked on torch 2.11, 2.13, 2.14 and 2.16."""

import functools
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._utils import ExceptionWrapper, _get_device_index
from torch.nn.parallel._functions import ReduceAddCoalesced
from torch.nn.utils import parametrize

from devres._native import put_copies, shallow_copies

__all__ = ["ExceptionWrapper"]

ScriptMethod: type = torch._C.ScriptMethod

COMPILER = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops", "torch.fx")
"""Packages whose objects describe code and are shared by everything that runs it."""

REGISTRIES = frozenset(
    {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_former_parameters"}
)
"""The attributes in which a module records what is registered."""

_CHECKPOINT_HOOKS = frozenset(
    {
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
        "_load_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
    }
)
CALLS = {
    "_forward_hooks": "A forward hook",
    "_forward_pre_hooks": "A forward pre-hook",
    "_backward_hooks": "A backward hook",
    "_backward_pre_hooks": "A backward pre-hook",
    "_compiled_call_impl": "The function made by compile()",
}
"""The attributes that take part in calling a module, and what their users call them."""
CALL_HOOKS = frozenset(name for name in CALLS if name.endswith("hooks"))

RNN_WEIGHT_REFERENCES = "_flat_weight_refs"
"""Left pointing at the original, these make a replica pack its weights for cuDNN."""

_TENSOR_MARKS = ("_is_param", "_dynamo")

_SHARES_BACKWARD_CONTEXT = torch.__version__ < "2.14"

_STOCK_REPLICATE = (
    nn.Module._replicate_for_data_parallel,
    # This one recompiles, drops the hooks, and takes the graph away from the original.
    torch.fx.GraphModule._replicate_for_data_parallel,
)


def registered(module: nn.Module) -> tuple[Mapping[str, Any], Mapping[str, Any], Mapping[str, Any]]:
    """A module's own children, parameters and buffers by name, with duplicates and Nones."""
    return module._modules, module._parameters, module._buffers


def is_bookkeeping(module: nn.Module, name: str, value: Any) -> bool:
    """Whether torch keeps this attribute right, or replicas have no use for it."""
    if name in _CHECKPOINT_HOOKS:
        return True
    if name.startswith("_") and type(module).__module__.startswith(("torch.ao", *COMPILER)):
        return True
    if isinstance(module, nn.RNNBase) and name.startswith("_flat_weight"):
        return True
    if isinstance(module, torch.jit.ScriptModule):
        return name.startswith("_") or isinstance(value, ScriptMethod)
    # A replica mirrors its parameters. Pruning and the norms compute this before each call.
    return any(name + suffix in module._parameters for suffix in ("", "_orig", "_g"))


def is_replica(obj: Any) -> bool:
    return issubclass(type(obj), nn.Module) and "_is_replica" in vars(obj)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def attributes_for_copies(tensor: Tensor, is_trained: bool) -> dict[str, Any]:
    """The Python attributes that make a replica's tensor stand in for this one.

    Only a leaf may pass for a Parameter: a module refuses to be assigned any other that does.
    """
    if type(tensor) not in (Tensor, nn.Parameter):  # a subclass may keep its data there
        return {}
    own = vars(tensor)
    found = {k: v for k, v in own.items() if not k.startswith(_TENSOR_MARKS)} if own else {}
    if not is_trained and (type(tensor) is nn.Parameter or "_is_param" in own):
        found["_is_param"] = True
    return found


def replicates_itself(cls: type[nn.Module]) -> bool:
    return cls._replicate_for_data_parallel not in _STOCK_REPLICATE


def ask_for_replica(module: nn.Module) -> nn.Module:
    """The replica that the module's own class makes: it has no tensors or children yet."""
    replica = module._replicate_for_data_parallel()
    if isinstance(module, torch.jit.ScriptModule):
        # torch carries over only what the C++ module holds, which leaves out the hooks.
        theirs = vars(replica)
        for source in (vars(module).get("_actual_script_module", module), module):
            for name, value in vars(source).items():
                if name in CALL_HOOKS or name.startswith("_forward_"):
                    theirs[name] = value or theirs[name]
                elif not name.startswith("_") and not isinstance(value, ScriptMethod):
                    theirs.setdefault(name, value)
    return replica


def blank_replicas(module: nn.Module, count: int) -> list[nn.Module]:
    """What `Module._replicate_for_data_parallel` makes, without its four `__setattr__` calls."""
    attributes = vars(module).copy()
    # With every name that `register` sets, so that no replica's dict has to grow.
    attributes.update(module._parameters, _former_parameters=None, _is_replica=True)
    return shallow_copies(_replica_class(module), attributes, count)


def register(
    replicas: list[nn.Module],
    copies: list[dict[int, Any]],
    children: Mapping[str, Any],
    parameters: Mapping[str, Any],
    buffers: Mapping[str, Any],
) -> None:
    """Give each replica its copies of these children and tensors, which it has by their ids.

    torch turns a replica's parameters into plain attributes. Here they stay registered, so that
    `self.parameters()` in forward is not silently empty. They are mirrored as plain attributes
    as well, since `Module.__getattr__` takes a quarter of a small layer's time.
    """
    mirror = _MirroredParameters if parameters else None
    put_copies(replicas, copies, parameters, ("_parameters", "_former_parameters"), mirror)
    put_copies(replicas, copies, children, ("_modules",), None)
    put_copies(replicas, copies, buffers, ("_buffers",), None)


def register_in_custom(replica: nn.Module, *entries: dict[str, Any]) -> None:
    """`register` for a replica that its class has made. What that registered in it stays."""
    merged = [{**own, **given} for own, given in zip(registered(replica), entries, strict=True)]
    register([replica], [{id(v): v for each in merged for v in each.values()}], *merged)
    vars(replica)["_is_replica"] = True


def _ending_mirror(method: Any) -> Any:
    def edit(self: "_MirroredParameters", *args: Any, **kwargs: Any) -> Any:
        if (replica := self.replica()) is not None:
            for name in self:
                vars(replica).pop(name, None)
        return method(self, *args, **kwargs)

    return edit


class _MirroredParameters(dict[str, Any]):
    """Any edit, as by `torch.func.functional_call`, removes the attributes that would hide it."""

    __slots__ = ("replica",)
    replica: weakref.ref[nn.Module]

    __setitem__ = _ending_mirror(dict.__setitem__)
    __delitem__ = _ending_mirror(dict.__delitem__)
    __ior__ = _ending_mirror(dict.__ior__)
    clear = _ending_mirror(dict.clear)
    pop = _ending_mirror(dict.pop)
    popitem = _ending_mirror(dict.popitem)
    update = _ending_mirror(dict.update)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def register_in_script(replica: nn.Module, *entries: dict[str, Any]) -> None:
    """`register` for a script module, whose state is in C++."""
    children, parameters, buffers = entries
    vars(replica).update(_former_parameters=parameters, _is_replica=True)
    for name, child in children.items():
        replica._modules[name] = child
    for name, tensor in (parameters | buffers).items():
        setattr(replica, name, tensor)


def script_containers(module: nn.Module) -> dict[str, Any]:
    """The attributes in a script module's C++ half that may hold tensors, as Python objects."""
    native: Any = module._c
    attributes = torch._C._jit_debug_module_iterators(native)["named_attributes"]  # type: ignore[attr-defined]
    return {name: value for name, value in attributes if isinstance(value, list | tuple | dict)}


def owners_of_script_method(method: Any, candidates: Iterable[Any]) -> list[Any]:
    # Script modules hash by the address of their C++ object, and have no `==`.
    owner = hash(method.owner)
    scripts = (each for each in candidates if isinstance(each, torch.jit.ScriptModule))
    return [script for script in scripts if hash(script._c) == owner]


class _ReplicaParameterList(nn.ParameterList):
    """torch's makes a new Parameter of each tensor in a slice, which cuts off its gradient."""

    def __setitem__(self, index: int, value: Any) -> None:
        if not _put_computed(self, self._get_abs_string_index(index), value):
            super().__setitem__(index, value)


class _ReplicaParameterDict(nn.ParameterDict):
    """Likewise for `copy` and `|`."""

    def __setitem__(self, key: str, value: Any) -> None:
        if _put_computed(self, self._key_to_attr(key), value):
            self._keys[key] = None
        else:
            super().__setitem__(key, value)

    def copy(self) -> nn.ParameterDict:
        return _ReplicaParameterDict(list(self.items()))


def _put_computed(container: nn.Module, name: str, value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_leaf:
        return False
    container._parameters[name] = value  # type: ignore[assignment]
    return True


_PARAMETER_CONTAINERS = (nn.ParameterList, nn.ParameterDict)


@functools.lru_cache(maxsize=64)
def _container_class(cls: Any) -> type[nn.Module]:
    ours = _ReplicaParameterList if issubclass(cls, nn.ParameterList) else _ReplicaParameterDict
    if issubclass(cls, ours):
        return cls
    return ours if cls in _PARAMETER_CONTAINERS else type(cls.__name__, (cls, ours), {})


_replica_classes: weakref.WeakValueDictionary[Any, type] = weakref.WeakValueDictionary()


def _replica_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, unless that would go wrong in a replica.

    Under `parametrize.cached()`, the class of a parametrized module files each value under the
    original's id, so all replicas would get the tensor of whichever came first.
    """
    cls: Any = type(module)
    if isinstance(module, _PARAMETER_CONTAINERS):
        cls = _container_class(cls)
    parametrizations = module._modules.get("parametrizations")
    if not isinstance(parametrizations, nn.ModuleDict):
        return cls
    names = tuple(name for name in parametrizations if isinstance(vars(cls).get(name), property))
    subclass = _replica_classes.get((id(cls), names))
    if subclass is None:
        properties = {name: _cached_per_replica(name, vars(cls)[name]) for name in names}
        subclass = _replica_classes[id(cls), names] = type(cls.__name__, (cls,), properties)
    return subclass


def _cached_per_replica(name: str, stock: property) -> property:
    def get(replica: Any) -> Tensor:
        parametrization = replica.parametrizations[name]
        if not parametrize._cache_enabled:
            return parametrization()
        cache: dict[Any, Any] = parametrize._cache
        if (parametrization, name) not in cache:
            cache[parametrization, name] = parametrization()
        return cache[parametrization, name]

    return property(get, stock.fset)


def compiled_backward_races() -> bool:
    """Up to torch 2.13, all compiled backward functions of one pass enter one `Context`.

    Entering it from two device threads at once raises "cannot enter context". Any function that a
    model calls may be compiled, so this asks whether the process has compiled anything.
    """
    if not _SHARES_BACKWARD_CONTEXT:
        return False
    compiled = getattr(sys.modules.get("torch._dynamo.convert_frame"), "input_codes", None)
    return compiled is not None and bool(compiled.seen)


def separate_backward_contexts(outputs: Iterable[Tensor]) -> None:
    """Give each compiled function in the replicas' graphs a copy of that context."""
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen: set[Any] = {None}
    while pending:
        node = pending.pop()
        if node in seen or node.name() in ("ScatterBackward", "_BroadcastBackward"):
            continue
        seen.add(node)
        if node.name() == "CompiledFunctionBackward":
            node.register_prehook(_copy_backward_context)
        pending += [following for following, _ in node.next_functions]


def _copy_backward_context(gradients: Any) -> None:
    if (
        torch._C._is_key_in_tls("context")
        and (shared := torch._C._get_obj_in_tls("context")) is not None
    ):
        torch._C._stash_obj_in_tls("context", shared.copy())


def device_index(device: Any) -> int:
    return _get_device_index(device, optional=True)


def broadcast_coalesced(tensors: list[Tensor], devices: list[int]) -> list[list[Tensor]]:
    """`torch.nn.parallel.comm.broadcast_coalesced` for real tensors, less its Python loops."""
    return torch._C._broadcast_coalesced(tensors, devices, 10 * 2**20)


def sum_over_devices(destination: int, by_device: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Differentiably add up the first tensor of each device, the second of each, and so on."""
    flat = (tensor for tensors in by_device for tensor in tensors)
    return ReduceAddCoalesced.apply(destination, len(by_device[0]), *flat)


def flatten(tensors: list[Tensor]) -> Tensor:
    return torch._C._nn.flatten_dense_tensors(tensors)


def unflatten(flat: Tensor, like: list[Tensor]) -> Sequence[Tensor]:
    """Pieces that autograd does not know to be views, so that each has its own version counter."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return torch._C._nn.unflatten_dense_tensors(flat, like)
