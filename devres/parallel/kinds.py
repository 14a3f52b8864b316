"""How each kind of Python object is taken apart, and put together again around other parts.

`copy` and `__reduce__` are never used: they treat functions as atoms, recurse, and run code that
may drop attributes. Objects are read and written through their built-in base class instead, so a
subclass's constructor, `__setattr__` or `__setitem__` neither runs nor gets in the way.
"""

import dis
import functools
import gc
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from devres.parallel import torch_private

Parts = list[Any] | tuple[Any, ...]
Owned = Mapping[int, Any]
"""The model's own modules, parameters and buffers, by id."""


class CannotCopy(Exception):
    """Its message says why, as a clause about the object."""


@dataclass(frozen=True)
class Kind:
    create: Callable[[Any, Parts], Any]
    """From the original and the new parts, an object that has no attributes yet."""
    parts: Callable[[Any, Owned], Parts] = lambda obj, owned: ()
    """What the object holds, apart from its attributes."""
    fill: Callable[[Any, Parts], object] | None = None
    """Replaces the parts. A kind that has this is created empty, so it can be in a cycle."""
    clear: Callable[[Any], object] | None = None
    """Drops the parts, to break a cycle."""
    label: Callable[[Any, Parts, int], str] = lambda obj, parts, index: f"[{index}]"
    """How one part is spelled in a path."""
    hashed: Callable[[Parts], Parts] | None = None
    """Picks the parts whose hashes the object depends on."""
    fields: tuple[Any, ...] = ()
    """Descriptors of the attributes that are stored outside `__dict__`."""
    internal: frozenset[str] = frozenset()
    """Entries of `__dict__` that `create` sets up."""
    weak: bool = False


def _descriptors(cls: type, *names: str) -> tuple[Any, ...]:
    return tuple(vars(cls)[name] for name in names)


def _named(*names: str) -> Callable[[Any, Parts, int], str]:
    return lambda obj, parts, index: names[index]


def _empty(base: Any) -> Callable[[Any, Parts], Any]:
    return lambda obj, parts: base.__new__(type(obj))


def _items(base: Any) -> Callable[[Any, Owned], Parts]:
    if base in (list, tuple):
        return lambda obj, owned: obj if type(obj) is base else list(base.__iter__(obj))
    return lambda obj, owned: list(base.__iter__(obj))


def _refill(base: Any, add: Callable[[Any, Any], object]) -> Callable[[Any, Parts], None]:
    def fill(copy: Any, parts: Parts) -> None:
        base.clear(copy)
        add(copy, parts)

    return fill


def _keys(parts: Parts) -> Parts:
    return parts[: len(parts) // 2]


def _entry_label(obj: Any, parts: Parts, index: int) -> str:
    size = len(parts) // 2
    if index < size:
        return f".keys()[{index}]"
    key = parts[index - size]
    return f"[{key!r}]" if isinstance(key, str | int) else f"[<{type(key).__name__}>]"


def _mapping(base: Any) -> Kind:
    """Its parts are all keys, then all values."""

    def add(copy: Any, parts: Parts) -> None:
        pairs = zip(parts, parts[len(parts) // 2 :], strict=False)
        if base is dict:
            dict.update(copy, pairs)
        else:
            for key, value in pairs:
                base.__setitem__(copy, key, value)

    def parts(obj: Any, owned: Owned) -> Parts:
        if base is dict:
            obj = obj.copy() if type(obj) is dict else obj  # another thread may be editing it
            return [*dict.keys(obj), *dict.values(obj)]
        entries = list(base.items(obj))  # in one pass, since a weak entry may vanish
        return [key for key, _ in entries] + [value for _, value in entries]

    return Kind(_empty(base), parts, _refill(base, add), base.clear, _entry_label, hashed=_keys)


def _set(base: Any) -> Kind:
    fill = _refill(base, base.update)
    return Kind(_empty(base), _items(base), fill, base.clear, hashed=lambda parts: parts)


def _weak_collection(base: Any, kind: Kind) -> Kind:
    def create(obj: Any, parts: Parts) -> Any:
        copy = object.__new__(type(obj))
        base.__init__(copy)
        return copy

    return replace(kind, create=create, internal=frozenset(vars(base())), weak=True)


def _create_deque(obj: Any, parts: Parts) -> Any:
    copy = deque.__new__(type(obj))
    deque.__init__(copy, (), obj.maxlen)
    return copy


def _fill_array(copy: Any, parts: Parts) -> None:
    if copy.dtype == object:
        np.asarray(copy).flat[:] = np.fromiter(parts, object, len(parts))


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[frozenset[str], bool]:
    """The globals that this code or code nested in it reads, and whether it assigns any."""
    read, assigns, pending = set(), False, [code]
    while pending:
        code = pending.pop()
        pending += [const for const in code.co_consts if isinstance(const, types.CodeType)]
        for instruction in dis.get_instructions(code):
            assigns |= instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
            if instruction.opname == "LOAD_GLOBAL":
                read.add(instruction.argval)
    return frozenset(read), assigns


def _function_parts(function: Any, owned: Owned) -> Parts:
    # At the top level of a script, `lambda x: model.fc(x)` has a global where it would otherwise
    # have a closure. Other globals are not followed: they lead to everything that is imported.
    scope = function.__globals__
    names, _ = _global_names(function.__code__)
    named = tuple((name, scope[name]) for name in names if id(scope.get(name)) in owned)
    return function.__closure__, named


def _create_function(function: Any, parts: Parts) -> Any:
    closure, named = parts
    scope = function.__globals__
    if named:
        if _global_names(function.__code__)[1]:
            raise CannotCopy(
                f"assigns to a global and also reads the model through the global {named[0][0]!r}"
            )
        scope = scope | dict(named)
    copy = types.FunctionType(function.__code__, scope, function.__name__, None, closure)
    copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
    copy.__doc__ = function.__doc__
    return copy


def _proxy_parts(proxy: Any, owned: Owned) -> Parts:
    try:
        return (proxy.__getattribute__.__self__,)
    except (ReferenceError, AttributeError):  # dead, or a proxy of a class
        return ()


def _weak_method_parts(reference: Any, owned: Owned) -> Parts:
    method = reference()
    return () if method is None else (method.__func__, method.__self__)


def _view(method: str) -> Kind:
    return Kind(lambda obj, parts: getattr(parts[0], method)(), referents, label=_named(".mapping"))


def referents(obj: Any, owned: Owned) -> Parts:
    return gc.get_referents(obj)


def refusing(reason: str, kind: Kind) -> Kind:
    """A kind that is searched like `kind`, but cannot be copied."""

    def create(obj: Any, parts: Parts) -> Any:
        raise CannotCopy(reason)

    return replace(kind, create=create)


PLAIN_OBJECT = Kind(_empty(object))
NATIVE = refusing(
    "keeps its state where Python cannot copy it",
    Kind(_empty(object), referents, label=lambda obj, parts, index: ".<internal>"),
)
_BUILT_IN_METHOD = Kind(
    lambda obj, parts: getattr(parts[0], obj.__name__),
    lambda obj, owned: (obj.__self__,),
    label=_named(".__self__"),
)
_PROXY = Kind(lambda obj, parts: weakref.proxy(parts[0]), _proxy_parts, label=_named(""), weak=True)

KINDS: dict[type, Kind] = {
    object: PLAIN_OBJECT,
    types.SimpleNamespace: Kind(_empty(types.SimpleNamespace)),
    list: Kind(_empty(list), _items(list), _refill(list, list.extend), list.clear),
    deque: Kind(_create_deque, _items(deque), _refill(deque, deque.extend), deque.clear),
    tuple: Kind(lambda obj, parts: tuple.__new__(type(obj), parts), _items(tuple)),
    set: _set(set),
    frozenset: Kind(
        lambda obj, parts: frozenset.__new__(type(obj), parts),
        _items(frozenset),
        hashed=lambda parts: parts,
    ),
    dict: _mapping(dict),
    OrderedDict: replace(
        _mapping(OrderedDict),
        parts=lambda obj, owned: [*OrderedDict.keys(obj), *OrderedDict.values(obj)],
    ),
    defaultdict: replace(_mapping(dict), fields=_descriptors(defaultdict, "default_factory")),
    types.MappingProxyType: Kind(
        lambda obj, parts: types.MappingProxyType(parts[0]), referents, label=_named("")
    ),
    **{
        type(getattr(mapping, method)()): _view(method)
        for mapping in (dict[Any, Any](), OrderedDict[Any, Any]())
        for method in ("keys", "values", "items")
    },
    np.ndarray: Kind(
        lambda obj, parts: obj.copy(),
        lambda obj, owned: np.asarray(obj).ravel().tolist() if obj.dtype == object else (),
        _fill_array,
        lambda copy: _fill_array(copy, [None]),
        label=lambda obj, parts, index: f".flat[{index}]",
    ),
    types.CellType: Kind(
        lambda obj, parts: types.CellType(), fields=_descriptors(types.CellType, "cell_contents")
    ),
    types.FunctionType: Kind(
        _create_function,
        _function_parts,
        label=_named(".__closure__", ".__globals__"),
        fields=_descriptors(types.FunctionType, "__defaults__", "__kwdefaults__"),
    ),
    types.MethodType: Kind(
        lambda obj, parts: types.MethodType(*parts),
        lambda obj, owned: (obj.__func__, obj.__self__),
        label=_named(".__func__", ".__self__"),
    ),
    types.BuiltinMethodType: _BUILT_IN_METHOD,
    types.MethodWrapperType: _BUILT_IN_METHOD,
    torch_private.ScriptMethod: Kind(
        lambda obj, parts: getattr(parts[0], obj.name),
        lambda obj, owned: torch_private.owners_of_script_method(obj, owned.values()),
        label=_named(".owner"),
    ),
    functools.partial: Kind(
        lambda obj, parts: functools.partial.__new__(type(obj), obj.func),
        lambda obj, owned: (obj.func, obj.args, obj.keywords),
        lambda copy, parts: vars(functools.partial)["__setstate__"](copy, (*parts, None)),
        label=_named(".func", ".args", ".keywords"),
    ),
    # The copy starts with an empty cache: the original's results are on the original's device.
    type(functools.cache(id)): Kind(
        lambda obj, parts: functools.lru_cache(**obj.cache_parameters())(parts[0]),
        lambda obj, owned: (obj.__wrapped__,),
        label=_named(".__wrapped__"),
    ),
    weakref.ref: Kind(
        lambda obj, parts: weakref.ref.__new__(type(obj), parts[0]),
        lambda obj, owned: (weakref.ref.__call__(obj),),
        label=_named("()"),
        weak=True,
    ),
    weakref.WeakMethod: Kind(
        lambda obj, parts: weakref.WeakMethod(types.MethodType(*parts)),
        _weak_method_parts,
        label=_named("().__func__", "().__self__"),
        weak=True,
    ),
    weakref.ProxyType: _PROXY,
    weakref.CallableProxyType: _PROXY,
    weakref.WeakSet: _weak_collection(weakref.WeakSet, _set(weakref.WeakSet)),
    **{
        base: _weak_collection(base, _mapping(base))
        for base in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
    },
}
