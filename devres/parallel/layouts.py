"""Where the instances of a class keep their references, and which values can hold none."""

import enum
import logging
import threading
import types
from collections import OrderedDict
from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import nn

from devres._native import sift, without_plain
from devres.parallel import kinds, torch_private
from devres.parallel.kinds import Kind, Parts

Attributes = dict[Any, Any]
"""Values by name, or by descriptor for those stored outside `__dict__`, as slots are."""

_ATOM_TUPLE: tuple[Any, ...] = (
    *(int, float, str, type(None), bool, complex, bytes, bytearray, range, type(...)),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, types.CodeType),
    *(np.dtype(code).type for code in "dlfiqehbBHILQFD?US"),
)
ATOMS = frozenset(_ATOM_TUPLE)
PLAN_CACHE = "_devres_cache"

# One of each exists per process, or it describes the past. Most lead to the whole interpreter.
_NEVER_SEARCHED = (
    *(type, types.ModuleType, enum.Enum, logging.Logger, logging.Handler),
    *(types.FrameType, types.TracebackType, np.number, np.bool_, np.character, np.dtype),
)
_NEVER_SEARCHED_PACKAGES = ("devres.core", "devres._", "devres.parallel", *torch_private.COMPILER)
# A trainer attaches itself to the model, and owns files and processes that no replica should copy.
_TRAINERS = (
    *("lightning.pytorch.trainer.", "pytorch_lightning.trainer."),
    *("lightning.fabric.fabric", "lightning_fabric.fabric", "accelerate.accelerator"),
)

_NOT_ATTRIBUTES = torch_private.REGISTRIES | {PLAN_CACHE}
_SHORT = 64

_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8

TENSOR = kinds.refusing("is a tensor", kinds.PLAIN_OBJECT)


def instance_dict(obj: Any) -> dict[str, Any]:
    """`vars(obj)`, whatever the class has done to attribute access."""
    return object.__getattribute__(obj, "__dict__")


class Layout:
    """The kind of a class, and the attributes that its instances have besides."""

    def __init__(self, cls: type) -> None:
        self.kind, added = _kind_and_python_classes(cls)
        self.is_module = issubclass(cls, nn.Module)
        self.has_dict = cls.__dictoffset__ != 0 and self.kind is not TENSOR and not _fakes_dict(cls)
        self.fields = self.kind.fields + tuple(
            field
            for base in added
            if "__slots__" in vars(base)
            for field in vars(base).values()
            if type(field) is types.MemberDescriptorType and field.__objclass__ is base
        )

    def read(self, obj: Any) -> Attributes:
        attributes: Attributes = {}
        if self.has_dict:
            attributes.update(instance_dict(obj))
            for name in self.kind.internal:
                attributes.pop(name, None)
        for field in self.fields:
            try:
                attributes[field] = field.__get__(obj)
            except (AttributeError, ValueError):  # an unset slot, an empty cell
                continue
        return attributes

    def write(self, obj: Any, attributes: Iterable[tuple[Any, Any]]) -> None:
        if not self.fields:
            instance_dict(obj).update(attributes)
            return
        for name, value in attributes:
            if name in self.fields:
                name.__set__(obj, value)
            else:
                instance_dict(obj)[name] = value


def _fakes_dict(cls: type) -> bool:
    """A proxy may pass off its target's `__dict__` as its own, and writing it would edit that."""
    for base in cls.__mro__:
        if "__dict__" in vars(base):
            real = (types.GetSetDescriptorType, types.MemberDescriptorType)
            return not isinstance(vars(base)["__dict__"], real)
    return False


def _is_native(cls: type) -> bool:
    """Whether the class is written in C and has state there, which a mere mixin has not."""
    if isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType):
        return True
    in_c = not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)
    return in_c and cls.__basicsize__ > object.__basicsize__


def _kind_and_python_classes(cls: type) -> tuple[Kind, list[type]]:
    if issubclass(cls, torch.Tensor):
        return TENSOR, []
    base = next(base for base in cls.__mro__ if base in kinds.KINDS or _is_native(base))
    kind = kinds.NATIVE if _fakes_dict(cls) else kinds.KINDS.get(base, kinds.NATIVE)
    if any("__del__" in vars(ancestor) for ancestor in cls.__mro__) and kind is not kinds.NATIVE:
        kind = kinds.refusing("has a __del__, which a copy would run a second time", kind)
    elif issubclass(cls, threading.Thread | torch.jit.ScriptModule):
        kind = kinds.refusing("keeps its state where Python cannot copy it", kind)
    return kind, [ancestor for ancestor in cls.__mro__ if ancestor not in base.__mro__]


class Layouts(dict[type, Layout | None]):
    """The layout of each class, or None if its instances are never searched.

    Kept for one search only: a class can change, and can itself keep a model alive.
    """

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(ATOMS))

    def __missing__(self, cls: type) -> Layout | None:
        skipped = not issubclass(cls, nn.Module) and (
            issubclass(cls, _NEVER_SEARCHED)
            or str(cls.__module__).startswith(_NEVER_SEARCHED_PACKAGES)
            or any(str(base.__module__).startswith(_TRAINERS) for base in cls.__mro__)
        )
        layout = self[cls] = None if skipped else Layout(cls)
        return layout

    def of_module(self, module: nn.Module) -> Layout:
        layout = self[type(module)]
        assert layout is not None
        return layout

    def worth_searching(self, parts: Parts) -> Parts:
        """`parts`, less those that are plain data, without a Python step for each.

        Nothing is remembered between calls. A list has no version, and comparing it with a saved
        copy would take a parameter for the number that it equals.
        """
        parts = sift(parts, _ATOM_TUPLE)
        if len(parts) > _SHORT:  # perhaps of a type that `sift` does not know, such as an enum
            return list(compress(parts, map(self.__getitem__, map(type, parts))))
        return parts


def searched_attributes(attributes: Attributes) -> Attributes:
    """A module's attributes, less those that plainly lead nowhere, as nearly all do."""
    return without_plain(attributes, ATOMS, OrderedDict, _NOT_ATTRIBUTES)
