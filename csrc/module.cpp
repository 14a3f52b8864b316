// devres._native: answers hits. Misses and the wording of errors are left to devres/core.
#include "bytes.h"
#include "config.h"
#include "cuda/driver.h"
#include "lease.h"
#include "lookup.h"
#include "match.h"
#include "replicas.h"
#include "sieve.h"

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

PyObject* matches(PyObject*, PyObject* call_args) {
  PyObject *key, *resource, *packed;
  int check;
  if (!PyArg_ParseTuple(call_args, "O!OOi", &PyTuple_Type, &key, &resource, &packed, &check))
    return nullptr;
  const Py_ssize_t count = packed == Py_None ? 0 : PyTuple_Size(packed);
  SmallList<PyObject*, 8> items;
  bool unpacked = count >= 0;
  for (Py_ssize_t i = 0; unpacked && i < count; ++i)
    unpacked = items.push(PyTuple_GetItem(packed, i));
  const Arguments args = {items.begin(), count};

  Match match;
  Verdict same = Verdict::Error;
  if (unpacked) same = match.structure(key, resource, packed == Py_None ? nullptr : &args);
  const auto how = static_cast<Check>(check);
  if (same == Verdict::Yes) same = match.sources({how, how == Check::Content});
  items.free();
  return result_of(same);
}

// For a node without sources.
PyObject* node_matches(PyObject*, PyObject* args) {
  PyObject *node, *value;
  if (!PyArg_ParseTuple(args, "O!O", &PyTuple_Type, &node, &value)) return nullptr;
  return result_of(Match().node(node, value, nullptr));
}

PyObject* same_source(PyObject*, PyObject* args) {
  PyObject *snapshot, *source;
  if (!PyArg_ParseTuple(args, "O!O", snapshot_type, &snapshot, &source)) return nullptr;
  return result_of(compare(as<Snapshot>(snapshot), source, {Check::Quiet}));
}

PyObject* distrust(PyObject*, PyObject*) {
  distrust_stamps();
  Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"configure", method(configure), METH_VARARGS | METH_KEYWORDS, nullptr},
    {"matches", matches, METH_VARARGS, nullptr},
    {"node_matches", node_matches, METH_VARARGS, nullptr},
    {"same_source", same_source, METH_VARARGS, nullptr},
    {"sift", sift, METH_VARARGS, nullptr},
    {"shallow_copies", shallow_copies, METH_VARARGS, nullptr},
    {"put_copies", put_copies, METH_VARARGS, nullptr},
    {"without_plain", without_plain, METH_VARARGS, nullptr},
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
