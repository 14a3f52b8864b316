"""Values that are followed by what they hold: how each kind is taken apart and put together again.

The second half deals with what follows from that. A frozen view has copies of the resource's lists
and dicts, so that no later edit reaches a plan. Yet `build` may append to `self.log`, or memoise in
a dict on `self`. Such writes are passed on to the original, and do not count as state.
"""

import argparse
import collections
import dataclasses
import dis
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, NamedTuple, TypeAlias

import torch

from devres import _native

# A container beyond either limit is compared by identity, or every hit would be slow.
MOST_VALUES, MOST_LEVELS = 10_000, 50

# Immutable, and with nothing inside to follow.
ATOMS = frozenset(
    {types.NoneType, bool, int, float, str, bytes, torch.dtype, torch.device, types.CodeType}
)

Contents: TypeAlias = dict[Any, Any]  # by key, attribute name or position


class Form(NamedTuple):
    """How to take one kind of value apart."""

    # Gives a dict, tuple or list of its parts; None if it is one. Every hit calls this, so the
    # common kinds use functions written in C.
    read: Callable[[Any], Any] | None
    assemble: Callable[[type, Contents], object]
    is_mutable: bool = False
    has_attributes: bool = False  # rather than items
    is_sequence: bool = False  # rather than a dict, once it is read
    names: tuple[str, ...] = ()  # of the parts of a sequence, if not their positions

    def contents(self, value: Any) -> Contents:
        parts = value if self.read is None else self.read(value)
        if not self.is_sequence:
            return dict(dict.items(parts))
        return dict(zip(self.names or itertools.count(), parts, strict=False))


class Attribute(NamedTuple):
    """Among the keys of a dict subclass, the name of one of its attributes."""

    name: str


def _assemble_tuple(kind: type, parts: Contents) -> object:
    items = [part for key, part in parts.items() if not isinstance(key, Attribute)]
    try:
        value: object = tuple.__new__(kind, items)  # whatever its own constructor takes
    except TypeError:  # it is written in C, as torch.Size is
        value = kind(items)
    for key, part in itertools.islice(parts.items(), len(items), None):
        object.__setattr__(value, key.name, part)
    return value


def _read_tuple_subclass(value: Any) -> Contents:
    return dict(enumerate(value)) | {Attribute(name): part for name, part in vars(value).items()}


def _assemble_collection(kind: type, parts: Contents) -> object:
    return kind(parts.values())


def _read_dict_subclass(value: object) -> Contents:
    attributes = dict(getattr(value, "__dict__", ()))
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
    return dict(base.items(value)) | {Attribute(name): part for name, part in attributes.items()}


def _assemble_dict(kind: Any, parts: Contents) -> object:
    base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
    value = base.__new__(kind)
    for key, part in parts.items():
        if isinstance(key, Attribute):
            object.__setattr__(value, key.name, part)
        else:
            base.__setitem__(value, key, part)
    return value


def _assemble_attribute_dict(kind: type, parts: Contents) -> object:
    value = _assemble_dict(kind, parts)
    object.__setattr__(value, "__dict__", value)
    return value


def _read_slots(value: object) -> Contents:
    state = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}


def _assemble_object(kind: Any, parts: Contents) -> object:
    value = kind.__new__(kind)
    for name, part in parts.items():
        object.__setattr__(value, name, part)
    return value


def _assemble_function(_: type, parts: Contents) -> object:
    code, names, defaults, keywords, attributes, *cells = parts.values()
    function = types.FunctionType(code, names, None, defaults, tuple(cells))
    function.__kwdefaults__, function.__dict__ = keywords, attributes
    return function


def _read_sparse(matrix: Any) -> Contents:
    """Without the flags, such as `has_sorted_indices`, that SciPy sets when it reads a matrix."""
    if matrix.format in ("lil", "dok"):  # these hold Python objects
        matrix = matrix.tocoo()
    return {name: part for name, part in sorted(vars(matrix).items()) if "has_" not in name}


def _assemble_sparse(kind: Any, parts: Contents) -> object:
    matrix = kind.__new__(kind)
    if matrix.format in ("lil", "dok"):
        return kind(_assemble_sparse(sys.modules["scipy.sparse"].coo_array, parts))
    vars(matrix).update(parts)
    if matrix.format == "coo":
        matrix.has_canonical_format = False
    return matrix


def _made_of(*names: str, make: Callable[..., object]) -> Form:
    read = operator.attrgetter(*names)
    return Form(
        read,
        lambda _, parts: make(*parts.values()),
        has_attributes=True,
        is_sequence=True,
        names=names,
    )


_in_hash_order = functools.partial(sorted, key=hash)
_FUNCTION_PARTS = ("__code__", "__globals__", "__defaults__", "__kwdefaults__", "__dict__")
_BUILTIN_METHOD = _made_of("__self__", "__name__", make=getattr)
_FORMS: dict[type, Form] = {
    tuple: Form(None, _assemble_tuple, is_sequence=True),
    list: Form(None, _assemble_collection, is_mutable=True, is_sequence=True),
    set: Form(_in_hash_order, _assemble_collection, is_mutable=True, is_sequence=True),
    frozenset: Form(_in_hash_order, _assemble_collection, is_sequence=True),
    dict: Form(None, _assemble_dict, is_mutable=True),
    collections.OrderedDict: Form(dict, _assemble_dict, is_mutable=True),
    slice: _made_of("start", "stop", "step", make=slice),
    types.MethodType: _made_of("__func__", "__self__", make=types.MethodType),
    types.CellType: Form(
        _native.cell_parts, lambda _, parts: types.CellType(*parts.values()), is_sequence=True
    ),
    functools.partial: _made_of(
        "func", "args", "keywords", make=lambda f, args, named: functools.partial(f, *args, **named)
    ),
}


def form_of(value: Any) -> Form | None:
    """None for a value that is compared as a whole."""
    kind: Any = type(value)  # and not `isinstance`, which a weak proxy would pass
    if kind in ATOMS or kind in _FORMS:
        return _FORMS.get(kind)
    if kind is types.FunctionType:
        names = _FUNCTION_PARTS + value.__code__.co_freevars
        return Form(
            _native.function_parts,
            _assemble_function,
            has_attributes=True,
            is_sequence=True,
            names=names,
        )
    if kind is types.BuiltinMethodType:
        is_bound = not isinstance(value.__self__, types.ModuleType | type | None)
        return _BUILTIN_METHOD if is_bound else None
    if issubclass(kind, tuple):
        has_attributes = bool(getattr(value, "__dict__", None))
        return Form(_read_tuple_subclass, _assemble_tuple) if has_attributes else _FORMS[tuple]
    if hasattr(kind, "__del__") or issubclass(kind, torch.nn.Module):
        return None  # a copy would free what the original still uses; a module is no container
    if _is_sparse(kind):
        return Form(_read_sparse, _assemble_sparse, has_attributes=True)
    if issubclass(kind, dict):
        if getattr(value, "__dict__", None) is value:
            return Form(None, _assemble_attribute_dict, is_mutable=True)
        return None if _has_slots(kind) else Form(_read_dict_subclass, _assemble_dict, True)
    for base in list, set, frozenset:
        if issubclass(kind, base):
            is_plain = kind.__init__ is base.__init__ and not _read_slots(value)
            return _FORMS[base] if is_plain else None
    return _form_of_settings_class(kind)


@functools.lru_cache(256)
def _form_of_settings_class(kind: Any) -> Form | None:
    is_dataclass = dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__
    if not (is_dataclass or issubclass(kind, types.SimpleNamespace | argparse.Namespace)):
        return None
    read: Callable[[Any], Contents] = _read_slots if _has_slots(kind) else vars
    is_frozen = is_dataclass and getattr(kind, "__dataclass_params__").frozen  # noqa: B009
    members = (member for base in kind.__mro__ for member in vars(base).values())
    cached = {m.attrname for m in members if isinstance(m, functools.cached_property)}
    if cached:  # these appear when first read, which is no change
        read = functools.partial(_read_without, cached)
    return Form(read, _assemble_object, is_mutable=not is_frozen, has_attributes=True)


def _read_without(names: set[str | None], value: object) -> Contents:
    return {name: part for name, part in _read_slots(value).items() if name not in names}


def _has_slots(kind: type) -> bool:
    return any(vars(base).get("__slots__") for base in kind.__mro__)


def _is_sparse(kind: type) -> bool:
    """Without importing SciPy: no type can derive from one whose module has not been imported."""
    sparse = sys.modules.get("scipy.sparse")
    return issubclass(kind, (getattr(sparse, "spmatrix", ()), getattr(sparse, "sparray", ())))


def _is_too_large(value: object) -> bool:
    """Whether it passes a limit, as one that holds itself does. It never looks much further."""
    pending: list[tuple[object, tuple[int, ...]]] = [(value, ())]
    count = 0
    while pending:
        item, inside = pending.pop()
        form = form_of(item)
        if form is None or (id(item) in inside and not form.is_mutable):  # a recursive function
            continue
        length = len(item) if form.is_mutable and isinstance(item, list | dict | set) else 0
        if length > MOST_VALUES or len(inside) > MOST_LEVELS:
            return True
        contents = form.contents(item)
        if (count := count + len(contents)) > MOST_VALUES:
            return True
        if not ATOMS.issuperset(map(type, contents.values())):
            skipped, inside = unfollowed_keys(item, contents), (*inside, id(item))
            pending += [(part, inside) for key, part in contents.items() if key not in skipped]
    return False


def unfollowed_keys(value: object, contents: Contents) -> set[object]:
    """The parts that are not state: a function's globals, and whatever it or a plan writes."""
    if isinstance(value, types.FunctionType):
        keys: set[object] = {"__globals__", *_assigned_names(value.__code__)}
        # Any attribute but those of functools.wraps may be a counter that the function keeps.
        return keys if vars(value).keys() <= {"__wrapped__"} else keys | {"__dict__"}
    original = _originals.get(id(value))
    return original.written_keys(contents) if original else set()


@functools.lru_cache(256)
def _assigned_names(code: types.CodeType) -> frozenset[str]:
    """The variables that a function sets as `nonlocal`."""
    own = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}
    nested = (_assigned_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return frozenset(own.union(*nested)).intersection(code.co_freevars)


def is_opaque(value: object, form: Form) -> bool:
    """Whether an attribute, or a part of one, is compared by identity though it has a form."""
    return form.is_mutable and (is_output(value) or _is_too_large(value))


def path_to(path: str, kind: type, form: Form, key: object) -> str:
    if kind is types.CellType:
        return path
    if form.has_attributes or isinstance(key, Attribute):
        return f"{path}.{getattr(key, 'name', key)}"
    return f"{path}[{key!r}]"


def leaves(value: object, path: str, inside: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """The sources, modules and other objects that an attribute leads to, each with its path."""
    form = form_of(value)
    if form is None or is_opaque(value, form):
        yield path, value
    elif id(value) not in inside:
        contents = form.contents(value)
        skipped = unfollowed_keys(value, contents)
        if "__dict__" in skipped if isinstance(value, types.FunctionType) else skipped:
            yield path, value  # as it has parts that are not followed
        if ATOMS.issuperset(map(type, contents.values())):
            return
        for key, part in contents.items():
            if key not in skipped and type(part) not in ATOMS:
                yield from leaves(part, path_to(path, type(value), form, key), (*inside, id(value)))


def replace_leaves(
    value: object, path: str, replace: Callable[[str, object], object], inside: tuple[int, ...] = ()
) -> object:
    """The value with `replace(path, leaf)` for each leaf. Only what changes is copied."""
    form = form_of(value)
    if form is None:
        return replace(path, value)
    if id(value) in inside or is_opaque(value, form):
        return value
    contents = form.contents(value)
    skipped = unfollowed_keys(value, contents)
    replaced = contents | {
        key: replace_leaves(
            part, path_to(path, type(value), form, key), replace, (*inside, id(value))
        )
        for key, part in contents.items()
        if key not in skipped
    }
    is_same = all(map(operator.is_, contents.values(), replaced.values()))
    return value if is_same else form.assemble(type(value), replaced)


# What a plan writes to the containers of its frozen view.

_ABSENT = object()


class Original:
    """A mutable container of a resource, from one edit by the user until the next.

    `written` is shared with every key that was made in that time, and csrc/match.cpp skips what it
    lists. For a dict or an object it holds the entries that plans have written, so the settings
    beside them are still followed. A list or set has no such names: once written to, it is an
    output as a whole, listed under None, and is compared by identity.
    """

    __slots__ = ("__weakref__", "contents", "copies", "form", "live", "written")

    def __init__(self, live: object, form: Form, contents: Contents, written: Contents) -> None:
        self.live, self.form, self.contents, self.written = live, form, contents, written
        self.copies: list[weakref.ref[Copy]] = []

    def written_keys(self, contents: Contents) -> set[object]:
        written = self.written.copy().items()
        return {key for key, value in written if contents.get(key, _ABSENT) is value}


# By the id of the container, or of a view's copy of it. Each value keeps that object alive.
_originals: "weakref.WeakValueDictionary[int, Original]" = weakref.WeakValueDictionary()
_copies: "weakref.WeakValueDictionary[int, Copy]" = weakref.WeakValueDictionary()


def is_output(value: object) -> bool:
    original = _originals.get(id(value))
    return original is not None and original.written.get(None) is value


def original_of(value: object, form: Form, contents: Contents) -> Original:
    """The record for a container that is being frozen with these contents."""
    if (copy := _copies.get(id(value))) is not None:  # a build is using a child resource
        return copy.original
    written, known = {}, _originals.get(id(value))
    if known is not None:
        if is_output(value):  # since a moment ago
            return known
        written = {key: contents[key] for key in known.written_keys(contents)}
        own, before = (
            [(key, id(part)) for key, part in each.items() if key not in written]
            for each in (contents, known.contents)
        )
        if own == before and len(written) == len(known.written):
            return known
        # Entries that a plan added are left out. Those that it overwrote keep their place.
        added = written.keys() - known.contents.keys()
        contents = {key: part for key, part in contents.items() if key not in added}
    original = _originals[id(value)] = Original(value, form, contents, written)
    return original


class Copy:
    """A frozen view's copy of a container. csrc/lease.cpp compares it with `baseline` at each exit.

    `record` makes that baseline: a node which matches the very objects that the copy now holds.
    """

    def __init__(
        self, container: object, original: Original, path: str, record: Callable[[Contents], object]
    ) -> None:
        self.container, self.original, self.path, self.record = container, original, path, record
        self.contents = original.form.contents(container)
        self.baseline = record(self.contents)
        # A list's items are copies too. This leads from the id of each to the original's item.
        self.first = self.contents  # keeps those ids from being reused
        pairs = zip(self.contents.values(), original.contents.values(), strict=False)
        self.items = {id(copy): item for copy, item in pairs} if isinstance(container, list) else {}
        _copies[id(container)] = self
        original.copies.append(weakref.ref(self, original.copies.remove))

    def pass_on_writes(self) -> bool:
        """Repeat on the original what has been written to the copy. False if nothing has."""
        before = self.contents
        if _native.node_matches(self.baseline, self.container):
            return False
        now = self.original.form.contents(self.container)
        baseline = self.record(now)
        if self.contents is not before:  # another thread is passing them on
            return False
        self.contents, self.baseline = now, baseline
        # Older plans write too, such as those being destroyed, and must not outdate newer ones.
        records = {self.original, _originals.get(id(self.original.live), self.original)}
        if self.original.form.is_sequence:
            old, new = ([self.items.get(id(x), x) for x in each.values()] for each in (before, now))
            _pass_on_items(self.original.live, records, old, new)
        else:
            _pass_on_entries(self.original, records, before, now)
        return True

    def take_number(self, key: object, number: Number) -> None:
        """Take in a number that another plan has written, so that a count goes on from there."""
        form, known = self.original.form, self.contents
        if form.contents(self.container).get(key, _ABSENT) is known.get(key, _ABSENT):
            self.contents = known | {key: number}
            self.baseline = self.record(self.contents)
            _store(self.container, form, key, number)

    def catch_up(self) -> None:
        """Take in what other plans have written, before `destroy` runs on this view."""
        for key, value in self.original.written.copy().items():
            if isinstance(self.container, list | set):
                self.container.clear()
                (set.update if isinstance(value, set) else list.extend)(self.container, value)  # type: ignore[arg-type]
            else:
                _store(self.container, self.original.form, key, value)
        self.contents = self.original.form.contents(self.container)
        self.baseline = self.record(self.contents)


def _pass_on_items(
    live: Any, records: set[Original], before: list[object], now: list[object]
) -> None:
    if sorted(map(id, before)) == sorted(map(id, now)):
        return  # a build that sorts its settings has not made them an output
    for record in records:  # first, so that no lookup takes the write for an edit
        record.written[None] = live
    if isinstance(live, set):
        live -= set(before) - set(now)
        live |= set(now) - set(before)
    elif len(now) > len(before) and all(map(operator.is_, before, now)):
        live.extend(now[len(before) :])
    elif len(live) == len(before) and all(map(operator.is_, before, live)):
        live[:] = now
    else:  # the original has changed meanwhile
        known, gone = set(map(id, before)), set(map(id, before)) - set(map(id, now))
        live[:] = [x for x in live if id(x) not in gone] + [x for x in now if id(x) not in known]


def _pass_on_entries(
    original: Original, records: set[Original], before: Contents, now: Contents
) -> None:
    current = original.form.contents(original.live)
    for key in before | now:
        new, present = now.get(key, _ABSENT), current.get(key, _ABSENT)
        if new is before.get(key, _ABSENT):
            continue
        if present is not _ABSENT and present is not original.written.get(key, _ABSENT):
            # The entry is the user's. Removing it would give the next build other settings, and
            # replacing a list or an array would leave its later edits unfollowed.
            is_settled = present is original.contents.get(key, _ABSENT)
            if new is _ABSENT or not is_settled or type(present) not in ATOMS:
                continue
        for record in records:
            if new is _ABSENT:
                record.written.pop(key, None)
            else:
                record.written[key] = new
        if new is not present:
            _store(original.live, original.form, key, new)
        if isinstance(new, Number):
            for reference in [reference for record in records for reference in record.copies]:
                if (copy := reference()) is not None and copy.contents is not now:
                    copy.take_number(key, new)


def _store(container: Any, form: Form, key: Any, value: object) -> None:
    is_attribute = form.has_attributes or isinstance(key, Attribute)
    name = key.name if isinstance(key, Attribute) else key
    if value is _ABSENT:
        (object.__delattr__ if is_attribute else operator.delitem)(container, name)
    else:
        (object.__setattr__ if is_attribute else operator.setitem)(container, name, value)
