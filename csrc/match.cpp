#include "match.h"

#include "config.h"

namespace devres {
namespace {

// Nodes are named tuples, read here by position.
enum KeyField { kKeyState, kKeyArgs };
enum ValueField { kValue, kValueHash };
enum ItemsField { kItemsType, kItems, kItemsConstant };
enum PartsField { kPartsType, kPartsNames, kParts };
enum StateField { kStateType, kStateFields, kStateChildren, kStateBookkeeping, kStateOptional };
enum NamedField { kName, kNode };

PyObject* field(PyObject* node, Py_ssize_t position) { return PyTuple_GetItem(node, position); }

Verdict same_value(PyObject* frozen, PyObject* live) {
  PyObject* value = field(frozen, kValue);
  if (Py_TYPE(value) != Py_TYPE(live)) return Verdict::No;
  if (PyLong_CheckExact(live) || PyUnicode_CheckExact(live)) return equal(value, live);
  if (PyFloat_CheckExact(live)) {  // by bits, so that NaN is a hit and -0.0 is not 0.0
    const double ours = PyFloat_AsDouble(value), theirs = PyFloat_AsDouble(live);
    return verdict(std::memcmp(&ours, &theirs, sizeof ours) == 0);
  }
  PyObject* hash = field(frozen, kValueHash);
  if (hash == Py_None) return verdict(value == live);
  // The hash exposes an edit of the very same object, and spares most calls of __eq__.
  const Py_hash_t live_hash = PyObject_Hash(live);
  if (live_hash == -1) {
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) return Verdict::Error;
    return PyErr_Clear(), Verdict::No;
  }
  return live_hash == PyLong_AsSsize_t(hash) ? equal(value, live) : Verdict::No;
}

Verdict same_ancestor(PyObject* frozen, PyObject* live, const Ancestors* around) {
  for (long distance = PyLong_AsLong(field(frozen, 0)); around && distance > 0; --distance)
    around = around->outer;
  return verdict(around && around->module == live);
}

// What is missing, such as a variable that has no value yet, reads as None. Null on error.
Ref part_of(PyObject* whole, PyObject* name) {
  Ref part(PyDict_CheckExact(whole) ? PyObject_GetItem(whole, name)
                                    : PyObject_GetAttr(whole, name));
  if (part ||
      !(PyErr_ExceptionMatches(PyExc_ValueError) || PyErr_ExceptionMatches(PyExc_AttributeError)))
    return part;
  return PyErr_Clear(), Ref::borrow(Py_None);
}

// devres.replicate keeps a parameter among the plain attributes as well, where it is found sooner.
Py_ssize_t count_mirrored(PyObject* parameters, PyObject* attributes) {
  Py_ssize_t count = 0, position = 0;
  PyObject *name, *parameter;
  while (PyDict_Next(parameters, &position, &name, &parameter))
    count += PyUnicode_CheckExact(name) && PyDict_GetItem(attributes, name) == parameter;
  return count;
}

Finder parameters_finder, buffers_finder, modules_finder;

Ref table(PyObject* found) {
  return Ref::borrow(found && (PyDict_CheckExact(found) || PyDict_Check(found)) ? found : nullptr);
}

}  // namespace

Match::~Match() {
  for (Pair& pair : pending_) Py_DECREF(pair.source);
  pending_.free();
}

Verdict Match::structure(PyObject* key, PyObject* resource, const Arguments* args) {
  if (args) {
    PyObject* frozen = field(key, kKeyArgs);
    if (Py_SIZE(frozen) != args->count) return Verdict::No;
    for (Py_ssize_t i = 0; i < args->count; ++i)
      if (Verdict same = node(field(frozen, i), args->items[i], nullptr); same != Verdict::Yes)
        return same;
  }
  return state(field(key, kKeyState), resource, nullptr);
}

Verdict Match::sources(const Comparison& how) {
  for (Pair& pair : pending_)
    if (Verdict same = compare(as<Snapshot>(pair.snapshot), pair.source, how); same != Verdict::Yes)
      return same;
  return Verdict::Yes;
}

Verdict Match::node(PyObject* frozen, PyObject* live, const Ancestors* around) {
  if (has_type(frozen, config.value_node)) return same_value(frozen, live);
  if (has_type(frozen, snapshot_type)) {
    if (!pending_.push({frozen, live})) return Verdict::Error;
    Py_INCREF(live);
    return Verdict::Yes;
  }
  if (has_type(frozen, config.ancestor_node)) return same_ancestor(frozen, live, around);
  if (Py_EnterRecursiveCall(" while comparing a resource with its plans")) return Verdict::Error;
  const Verdict same = has_type(frozen, config.items_node)   ? items(frozen, live, around)
                       : has_type(frozen, config.parts_node) ? parts(frozen, live, around)
                                                             : state(frozen, live, around);
  Py_LeaveRecursiveCall();
  return same;
}

Verdict Match::items(PyObject* frozen, PyObject* live, const Ancestors* around) {
  if (!has_type(live, field(frozen, kItemsType))) return Verdict::No;
  if (live == field(frozen, kItemsConstant)) return Verdict::Yes;
  PyObject* nodes = field(frozen, kItems);
  if (Py_SIZE(nodes) != PyTuple_Size(live)) return Verdict::No;
  for (Py_ssize_t i = 0; i < Py_SIZE(nodes); ++i)
    if (Verdict same = node(field(nodes, i), field(live, i), around); same != Verdict::Yes)
      return same;
  return Verdict::Yes;
}

Verdict Match::parts(PyObject* frozen, PyObject* live, const Ancestors* around) {
  if (!has_type(live, field(frozen, kPartsType))) return Verdict::No;
  PyObject *names = field(frozen, kPartsNames), *nodes = field(frozen, kParts);
  const bool is_dict = PyDict_CheckExact(live);
  if (is_dict && PyDict_Size(live) != Py_SIZE(names)) return Verdict::No;
  for (Py_ssize_t i = 0; i < Py_SIZE(names); ++i) {
    if (is_dict && !PyDict_GetItem(live, field(names, i))) return Verdict::No;
    Ref part = part_of(live, field(names, i));
    if (!part) return Verdict::Error;
    if (Verdict same = node(field(nodes, i), part, around); same != Verdict::Yes) return same;
  }
  return Verdict::Yes;
}

// Fields are found by name, since a replica keeps its parameters among its plain attributes.
// Counting then proves that there is no other, without a walk over torch's own bookkeeping.
Verdict Match::state(PyObject* frozen, PyObject* module, const Ancestors* around) {
  const Ancestors here = {module, around};
  if (!has_type(module, field(frozen, kStateType))) return Verdict::No;
  Ref attributes(PyObject_GenericGetDict(module, nullptr));
  if (!attributes) return Verdict::Error;
  Ref parameters = table(parameters_finder.find(attributes, config.parameters_name));
  Ref buffers = table(buffers_finder.find(attributes, config.buffers_name));
  Ref modules = table(modules_finder.find(attributes, config.modules_name));
  if (!parameters || !buffers || !modules) return Verdict::No;

  PyObject* fields = field(frozen, kStateFields);
  Py_ssize_t unexplained = PyDict_Size(attributes) + PyDict_Size(parameters) +
                           PyDict_Size(buffers) - Py_SIZE(fields) -
                           PyLong_AsSsize_t(field(frozen, kStateBookkeeping));
  if (unexplained > 0) {
    PyObject* optional = field(frozen, kStateOptional);
    for (Py_ssize_t i = 0; i < Py_SIZE(optional); ++i)
      unexplained -= PyDict_GetItem(attributes, field(optional, i)) != nullptr;
    unexplained -= count_mirrored(parameters, attributes);
  }
  if (unexplained != 0) return Verdict::No;

  for (Py_ssize_t i = 0; i < Py_SIZE(fields); ++i) {
    PyObject* named = field(fields, i);
    PyObject* name = field(named, kName);
    PyObject* found = PyDict_GetItem(attributes, name);
    if (!found) found = PyDict_GetItem(parameters, name);
    if (!found) found = PyDict_GetItem(buffers, name);
    if (!found) return Verdict::No;
    if (Verdict same = node(field(named, kNode), Ref::borrow(found), &here); same != Verdict::Yes)
      return same;
  }
  return children(field(frozen, kStateChildren), modules, &here);
}

// In order, which matters to containers such as nn.Sequential.
Verdict Match::children(PyObject* frozen, PyObject* table, const Ancestors* around) {
  if (Py_SIZE(frozen) != PyDict_Size(table)) return Verdict::No;
  Py_ssize_t position = 0;
  for (Py_ssize_t i = 0; i < Py_SIZE(frozen); ++i) {
    PyObject *name, *child;
    if (!PyDict_Next(table, &position, &name, &child)) return Verdict::No;
    Ref held_name = Ref::borrow(name), held_child = Ref::borrow(child);
    PyObject* named = field(frozen, i);
    Verdict same = equal(field(named, kName), name);
    if (same == Verdict::Yes) same = node(field(named, kNode), child, around);
    if (same != Verdict::Yes) return same;
  }
  return Verdict::Yes;
}

}  // namespace devres
