#include "match.h"

#include "config.h"

namespace devres {
namespace {

enum ValueField { kValue, kValueHash };
enum PartsField { kType, kRead, kNames, kNodes, kConstant, kWritten };
enum StateField { kStateType, kFields, kChildren, kBookkeeping, kOptional, kAbsent };
enum NamedField { kName, kNode };

// Equality, less what `==` overlooks: the types within a tuple that serves as a key, and the sign
// of a zero, which picks the side of a branch cut. A number's text shows that sign. Its bytes would
// too, but those of NumPy's long double include padding.
Verdict strictly_equal(PyObject* value, PyObject* live) {
  if (value == live || Py_TYPE(value) != Py_TYPE(live)) return verdict(value == live);
  Verdict same = equal(value, live);
  if (same == Verdict::Yes && PyTuple_Check(live) && Py_SIZE(value) == Py_SIZE(live))
    for (Py_ssize_t i = 0; same == Verdict::Yes && i < Py_SIZE(live); ++i)
      same = strictly_equal(field(value, i), field(live, i));
  if (same != Verdict::Yes) return same;
  const bool is_numpy_scalar = PyNumber_Check(live) && PyObject_CheckBuffer(live);
  if (!is_numpy_scalar && !PyFloat_Check(live) && !PyComplex_Check(live)) return Verdict::Yes;
  const Ref ours(PyObject_Repr(value)), theirs(ours ? PyObject_Repr(live) : nullptr);
  return theirs ? equal(ours, theirs) : Verdict::Error;
}

// The hash spares most calls of __eq__, which for a tensor would not even give a truth value.
Verdict has_hash_and_equals(PyObject* live, Py_hash_t hash, PyObject* value) {
  const Py_hash_t live_hash = PyObject_Hash(live);
  if (live_hash != -1) return live_hash == hash ? strictly_equal(value, live) : Verdict::No;
  if (!PyErr_ExceptionMatches(PyExc_TypeError)) return Verdict::Error;
  return PyErr_Clear(), Verdict::No;
}

Verdict same_value(PyObject* frozen, PyObject* live) {
  PyObject *value = field(frozen, kValue), *hash = field(frozen, kValueHash);
  if (Py_TYPE(value) != Py_TYPE(live)) return Verdict::No;
  // Hashing again exposes an edit of the very same object.
  if (PyLong_CheckExact(hash)) return has_hash_and_equals(live, PyLong_AsSsize_t(hash), value);
  if (value == live || hash == Py_None) return verdict(value == live);
  if (!PyFloat_CheckExact(live)) return equal(value, live);
  // By bits, so that NaN is a hit and -0.0 is not 0.0.
  const double ours = PyFloat_AsDouble(value), theirs = PyFloat_AsDouble(live);
  return verdict(std::memcmp(&ours, &theirs, sizeof ours) == 0);
}

Verdict same_name(PyObject* name, PyObject* live) {
  if (name == live || Py_TYPE(name) != Py_TYPE(live)) return verdict(name == live);
  const Py_hash_t hash = PyObject_Hash(name);
  return hash == -1 ? Verdict::Error : has_hash_and_equals(live, hash, name);
}

Verdict same_ancestor(PyObject* frozen, PyObject* live, const Ancestors* around) {
  for (long distance = PyLong_AsLong(field(frozen, 0)); around && distance > 0; --distance)
    around = around->outer;
  return verdict(around && around->module == live);
}

// The four dicts in which a module keeps its members.
struct Tables {
  Ref attributes, parameters, buffers, modules;

  bool read(PyObject* module) {
    static Finder finders[3];
    attributes = Ref(PyObject_GenericGetDict(module, nullptr));
    if (!attributes) return false;
    parameters = table(finders[0], config.parameters_name);
    buffers = table(finders[1], config.buffers_name);
    modules = table(finders[2], config.modules_name);
    return parameters && buffers && modules;
  }
  // By name alone, since torch's replicas keep their parameters among their plain attributes.
  Ref find(PyObject* name) const {
    for (const Ref* each : {&attributes, &parameters, &buffers, &modules})
      if (PyObject* found = PyDict_GetItem(*each, name)) return Ref::borrow(found);
    return Ref();
  }

 private:
  Ref table(Finder& finder, PyObject* name) const {
    PyObject* found = finder.find(attributes, name);
    return Ref::borrow(found && (PyDict_CheckExact(found) || PyDict_Check(found)) ? found
                                                                                  : nullptr);
  }
};

// Whether the module has no state but the key's fields.
bool has_no_other_state(PyObject* frozen, const Tables& tables) {
  if (PyObject* absent = field(frozen, kAbsent); absent != Py_None) {  // it has `depends_on`
    for (Py_ssize_t i = 0; i < Py_SIZE(absent); ++i)
      if (tables.find(field(absent, i))) return false;
    return true;
  }
  // Counting proves it without a walk over torch's own bookkeeping.
  Py_ssize_t unexplained = PyDict_Size(tables.attributes) + PyDict_Size(tables.parameters) +
                           PyDict_Size(tables.buffers) - Py_SIZE(field(frozen, kFields)) -
                           PyLong_AsSsize_t(field(frozen, kBookkeeping));
  PyObject* optional = unexplained > 0 ? field(frozen, kOptional) : nullptr;
  for (Py_ssize_t i = 0; unexplained > 0 && i < Py_SIZE(optional); ++i)
    unexplained -= PyDict_GetItem(tables.attributes, field(optional, i)) != nullptr;
  return unexplained == 0 && Py_SIZE(field(frozen, kChildren)) == PyDict_Size(tables.modules);
}

}  // namespace

Match::~Match() {
  for (Pair& pair : pending_) Py_DECREF(pair.source);
  pending_.free();
}

Verdict Match::structure(PyObject* key, PyObject* resource, const Arguments* args) {
  const Verdict same = args ? arguments(key, *args) : Verdict::Yes;
  return same == Verdict::Yes ? state(field(key, kKeyState), resource, nullptr) : same;
}

Verdict Match::sources(const Comparison& how) {
  for (Pair& pair : pending_)
    if (Verdict same = compare(as<Snapshot>(pair.snapshot), pair.source, how); same != Verdict::Yes)
      return same;
  return Verdict::Yes;
}

Verdict Match::arguments(PyObject* key, const Arguments& args) {
  PyObject *nodes = field(key, kKeyArgs), *keywords = field(key, kKeyKeywords);
  if (Py_SIZE(nodes) != args.count || PyDict_Size(keywords) != args.keyword_count())
    return Verdict::No;
  for (Py_ssize_t i = 0; i < args.count + args.keyword_count(); ++i) {
    PyObject* frozen = i < args.count
                           ? field(nodes, i)
                           : PyDict_GetItem(keywords, field(args.keywords, i - args.count));
    if (!frozen) return Verdict::No;
    if (Verdict same = node(frozen, args.items[i], nullptr); same != Verdict::Yes) return same;
  }
  return Verdict::Yes;
}

Verdict Match::node(PyObject* frozen, PyObject* live, const Ancestors* around) {
  if (has_type(frozen, config.value_node)) return same_value(frozen, live);
  if (has_type(frozen, config.snapshot_node)) {
    if (!pending_.push({frozen, live})) return Verdict::Error;
    Py_INCREF(live);
    return Verdict::Yes;
  }
  if (has_type(frozen, config.ancestor_node)) return same_ancestor(frozen, live, around);
  if (Py_EnterRecursiveCall(" while comparing a resource with its plans")) return Verdict::Error;
  const Verdict same = has_type(frozen, config.parts_node) ? parts(frozen, live, around)
                                                           : state(frozen, live, around);
  Py_LeaveRecursiveCall();
  return same;
}

Verdict Match::parts(PyObject* frozen, PyObject* live, const Ancestors* around) {
  if (!has_type(live, field(frozen, kType))) return Verdict::No;
  if (live == field(frozen, kConstant)) return Verdict::Yes;
  const bool has_names = field(frozen, kNames) != Py_None;
  // A list or set that a plan has written to is an output: devres/core/containers.py.
  if (PyObject* written = field(frozen, kWritten);
      !has_names && written != Py_None && PyDict_GetItem(written, Py_None) == live)
    return Verdict::Yes;

  PyObject* reader = field(frozen, kRead);
  // An OrderedDict, such as a module's hooks, is converted only for the sake of its order.
  if (reader == object(&PyDict_Type) && PyDict_Size(live) < 2) reader = Py_None;
  Ref contents = reader == Py_None ? Ref::borrow(live) : call(reader, live);
  if (!contents) return Verdict::Error;
  return has_names ? mapping(frozen, contents, around)
                   : sequence(field(frozen, kNodes), contents, around);
}

// A tuple or a list. Comparing an item may run Python, and so resize the list.
Verdict Match::sequence(PyObject* nodes, PyObject* live, const Ancestors* around) {
  const bool is_list = PyList_Check(live);
  if (!is_list && !PyTuple_Check(live)) return Verdict::No;
  for (Py_ssize_t i = 0; Py_SIZE(nodes) == Py_SIZE(live); ++i) {
    if (i == Py_SIZE(nodes)) return Verdict::Yes;
    Ref item = Ref::borrow(is_list ? PyList_GetItem(live, i) : field(live, i));
    if (Verdict same = node(field(nodes, i), item, around); same != Verdict::Yes) return same;
  }
  return Verdict::No;
}

// In order, since a build may iterate. What a plan has itself put in the dict is not state.
Verdict Match::mapping(PyObject* frozen, PyObject* live, const Ancestors* around) {
  PyObject *names = field(frozen, kNames), *nodes = field(frozen, kNodes);
  PyObject* written = field(frozen, kWritten);
  const bool was_written = written != Py_None && PyDict_Size(written) != 0;
  if (!PyDict_Check(live) || (!was_written && PyDict_Size(live) != Py_SIZE(names)))
    return Verdict::No;
  Py_ssize_t next = 0, position = 0;
  for (PyObject *name, *value; PyDict_Next(live, &position, &name, &value);) {
    Ref held_name = Ref::borrow(name), held_value = Ref::borrow(value);
    const bool is_output = was_written && PyDict_GetItem(written, name) == value;
    Verdict same = next < Py_SIZE(names) ? same_name(field(names, next), name) : Verdict::No;
    if (same == Verdict::No && is_output) continue;
    if (same == Verdict::Yes && !is_output) same = node(field(nodes, next), value, around);
    if (same != Verdict::Yes) return same;
    ++next;
  }
  return verdict(next == Py_SIZE(names));
}

Verdict Match::state(PyObject* frozen, PyObject* module, const Ancestors* around) {
  const Ancestors here = {module, around};
  if (!has_type(module, field(frozen, kStateType))) return Verdict::No;
  Tables tables;
  if (!tables.read(module)) return PyErr_Occurred() ? Verdict::Error : Verdict::No;
  if (!has_no_other_state(frozen, tables)) return Verdict::No;

  PyObject* fields = field(frozen, kFields);
  for (Py_ssize_t i = 0; i < Py_SIZE(fields); ++i) {
    PyObject* named = field(fields, i);
    Ref found = tables.find(field(named, kName));
    if (!found) return Verdict::No;
    if (Verdict same = node(field(named, kNode), found, &here); same != Verdict::Yes) return same;
  }
  // Children come in order, which matters to containers such as nn.Sequential.
  PyObject* children = field(frozen, kChildren);
  for (Py_ssize_t i = 0, position = 0; i < Py_SIZE(children); ++i) {
    PyObject *named = field(children, i), *name, *child;
    if (!PyDict_Next(tables.modules, &position, &name, &child)) return Verdict::No;
    Ref held_name = Ref::borrow(name), held_child = Ref::borrow(child);
    Verdict same = same_name(field(named, kName), name);
    if (same == Verdict::Yes) same = node(field(named, kNode), child, &here);
    if (same != Verdict::Yes) return same;
  }
  return Verdict::Yes;
}

}  // namespace devres
