// devres._native: answers hits. Misses and the wording of errors are left to devres/core.
#include "bytes.h"
#include "config.h"
#include "cuda/driver.h"
#include "lease.h"
#include "lookup.h"
#include "match.h"

namespace devres {

Config config;

namespace {

PyObject* configure(PyObject*, PyObject*, PyObject* values) {
#define DEVRES_READ(name)                                                   \
  config.name = values ? PyDict_GetItemString(values, #name) : nullptr;     \
  if (!config.name) return PyErr_Format(PyExc_TypeError, "missing " #name); \
  Py_INCREF(config.name);
  DEVRES_CONFIG(DEVRES_READ)
#undef DEVRES_READ
  load_dlpack(config.dlpack_api);
  Py_RETURN_NONE;
}

PyObject* result_of(Verdict verdict) {
  return verdict == Verdict::Error ? nullptr : PyBool_FromLong(verdict == Verdict::Yes);
}

// matches(key, check, resource, *args, **kwargs). Check::State ignores the arguments.
PyObject* matches(PyObject*, PyObject* const* items, Py_ssize_t count, PyObject* keywords) {
  if (count < 3 || !PyTuple_Check(items[0]) || !PyLong_Check(items[1]))
    return PyErr_BadArgument(), nullptr;
  const auto check = static_cast<Check>(PyLong_AsLong(items[1]));
  const Arguments args = {items + 3, count - 3, keywords};
  Match match;
  const Verdict same = match.structure(items[0], items[2], check == Check::State ? nullptr : &args);
  return result_of(same == Verdict::Yes ? match.sources({check, check == Check::Content}) : same);
}

PyObject* node_matches(PyObject*, PyObject* args) {
  PyObject *node, *value;
  if (!PyArg_ParseTuple(args, "OO", &node, &value)) return nullptr;
  Match match;
  const Verdict same = match.node(node, value, nullptr);
  return result_of(same == Verdict::Yes ? match.sources({Check::Quiet}) : same);
}

// A function's code, globals, defaults and attributes, then the cells of its closure.
PyObject* function_parts(PyObject*, PyObject* function) {
  static PyObject* const names[] = {
      PyUnicode_InternFromString("__code__"), PyUnicode_InternFromString("__globals__"),
      PyUnicode_InternFromString("__defaults__"), PyUnicode_InternFromString("__kwdefaults__"),
      PyUnicode_InternFromString("__dict__")};
  static PyObject* const closure_name = PyUnicode_InternFromString("__closure__");
  Ref closure(PyObject_GetAttr(function, closure_name));
  if (!closure) return nullptr;
  Ref parts(closure == Py_None ? PyList_New(0) : PySequence_List(closure));
  Py_ssize_t position = 0;
  for (PyObject* name : names) {
    Ref part(parts ? PyObject_GetAttr(function, name) : nullptr);
    if (!part || PyList_Insert(parts, position++, part) != 0) return nullptr;
  }
  return parts.release();
}

// What a variable of a closure holds: one value, or none before it is assigned.
PyObject* cell_parts(PyObject*, PyObject* cell) {
  static PyObject* const name = PyUnicode_InternFromString("cell_contents");
  if (Ref contents{PyObject_GetAttr(cell, name)})
    return PyTuple_Pack(1, static_cast<PyObject*>(contents));
  if (!PyErr_ExceptionMatches(PyExc_ValueError)) return nullptr;
  return PyErr_Clear(), PyTuple_New(0);
}

PyObject* distrust(PyObject*, PyObject*) {
  distrust_stamps();
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"configure", method(configure), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"matches", method(matches), METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"node_matches", node_matches, METH_VARARGS, nullptr},
    {"function_parts", function_parts, METH_O, nullptr},
    {"cell_parts", cell_parts, METH_O, nullptr},
    {"distrust_stamps", distrust, METH_NOARGS, nullptr},
    {},
};

PyModuleDef definition = define_module("devres._native", functions);

}  // namespace
}  // namespace devres

PyMODINIT_FUNC PyInit__native() {
  using namespace devres;
  Ref module(PyModule_Create(&definition));
  const bool ready = module && add_snapshot_type(module) && add_cache_types(module) &&
                     add_lease_type(module) && add_lookup_type(module) &&
                     cuda::add_functions(module) == 0;
  return ready ? module.release() : nullptr;
}
