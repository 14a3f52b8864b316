#include "cache.h"

#include "cuda/driver.h"

namespace devres {

PyObject* entry_type;

namespace {

// Each method of an entry is one atomic step, which lets the Python half do without locks.

PyObject* create_entry(PyTypeObject* type, PyObject*, PyObject*) {
  Ref streams(PyDict_New());
  Ref self(streams ? PyType_GenericAlloc(type, 0) : nullptr);
  if (!self) return nullptr;
  as<Entry>(self)->key = Py_NewRef(Py_None);
  as<Entry>(self)->plan = Py_NewRef(Py_None);
  as<Entry>(self)->streams = streams.release();
  return self.release();
}

PyObject* advance(PyObject* self, bool allowed, Stage next) {
  if (allowed) as<Entry>(self)->stage = next;
  return PyBool_FromLong(allowed);
}

PyObject* publish(PyObject* self, PyObject*) {
  return advance(self, as<Entry>(self)->stage == Stage::Building, Stage::Ready);
}

PyObject* retire(PyObject* self, PyObject*) {
  return advance(self, as<Entry>(self)->stage < Stage::Retired, Stage::Retired);
}

PyObject* retire_if_idle(PyObject* self, PyObject*) {
  Entry* entry = as<Entry>(self);
  return advance(self, entry->stage == Stage::Ready && entry->leases == 0, Stage::Retired);
}

// Also takes the entry off its shelf's list.
PyObject* claim(PyObject* self, PyObject* entries) {
  if (!PyList_CheckExact(entries)) return PyErr_BadArgument(), nullptr;
  Entry* entry = as<Entry>(self);
  if (entry->stage != Stage::Retired || entry->leases != 0) Py_RETURN_FALSE;
  for (Py_ssize_t i = Py_SIZE(entries); i-- > 0;)
    if (PyList_GetItem(entries, i) == self && PyList_SetSlice(entries, i, i + 1, nullptr) != 0)
      return nullptr;
  return advance(self, true, Stage::Claimed);
}

// The reference is leaked, so that not even the plan's own finaliser runs in a forked child.
PyObject* disown(PyObject* self, PyObject*) {
  Py_INCREF(self);
  return advance(self, true, Stage::Inherited);
}

PyMethodDef entry_methods[] = {
    {"publish", publish, METH_NOARGS, nullptr},
    {"retire", retire, METH_NOARGS, nullptr},
    {"retire_if_idle", retire_if_idle, METH_NOARGS, nullptr},
    {"claim", claim, METH_O, nullptr},
    {"disown", disown, METH_NOARGS, nullptr},
    {},
};

PyMemberDef entry_members[] = {
    {"key", T_OBJECT_EX, offsetof(Entry, key), 0, nullptr},
    {"plan", T_OBJECT_EX, offsetof(Entry, plan), 0, nullptr},
    {"streams", T_OBJECT_EX, offsetof(Entry, streams), READONLY, nullptr},
    {"stage", T_INT, offsetof(Entry, stage), READONLY, nullptr},
    {"leases", T_INT, offsetof(Entry, leases), READONLY, nullptr},
    {"shareable", T_BOOL, offsetof(Entry, shareable), 0, nullptr},
    {"watched", T_BOOL, offsetof(Entry, watched), 0, nullptr},
    {"last_used", T_ULONGLONG, offsetof(Entry, last_used), READONLY, nullptr},
    {},
};

PyObject* create_shelf(PyTypeObject* type, PyObject*, PyObject*) {
  Ref entries(PyList_New(0));
  Ref self(entries ? PyType_GenericAlloc(type, 0) : nullptr);
  if (!self) return nullptr;
  as<Shelf>(self)->entries = entries.release();
  as<Shelf>(self)->index = Py_NewRef(Py_None);
  as<Shelf>(self)->stream_getter = Py_NewRef(Py_None);
  return self.release();
}

PyMemberDef shelf_members[] = {
    {"entries", T_OBJECT_EX, offsetof(Shelf, entries), READONLY, nullptr},
    {"index", T_OBJECT_EX, offsetof(Shelf, index), 0, nullptr},
    {"stream_getter", T_OBJECT_EX, offsetof(Shelf, stream_getter), 0, nullptr},
    {"is_cuda", T_BOOL, offsetof(Shelf, is_cuda), 0, nullptr},
    {"hits", T_ULONGLONG, offsetof(Shelf, hits), READONLY, nullptr},
    {},
};

PyObject* create_cache(PyTypeObject* type, PyObject*, PyObject*) {
  Ref routes(PyDict_New());
  Ref self(routes ? PyType_GenericAlloc(type, 0) : nullptr);
  if (self) as<Cache>(self)->routes = routes.release();
  return self.release();
}

PyMemberDef cache_members[] = {
    {"routes", T_OBJECT_EX, offsetof(Cache, routes), READONLY, nullptr},
    {"trusts_versions", T_BOOL, offsetof(Cache, trusts_versions), 0, nullptr},
    {"allows_get", T_BOOL, offsetof(Cache, allows_get), 0, nullptr},
    {},
};

PyMethodDef no_methods[] = {{}};

template <class T>
PyObject* add_base(PyObject* module, const char* name, newfunc create, PyMemberDef* members,
                   PyMethodDef* methods = no_methods) {
  PyType_Slot slots[] = {slot(Py_tp_new, create),         slot(Py_tp_members, members),
                         slot(Py_tp_methods, methods),    slot(Py_tp_traverse, traverse<T>),
                         slot(Py_tp_dealloc, dealloc<T>), {}};
  return add_type(module, name, sizeof(T), Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE, slots);
}

}  // namespace

bool CurrentStream::read(Shelf* shelf) {
  handle = call(shelf->stream_getter, shelf->index);
  if (handle && !PyLong_Check(handle)) {
    static PyObject* const id_name = PyUnicode_InternFromString("stream_id");
    handle = Ref(PyObject_GetAttr(handle, id_name));
  }
  if (!handle || !shelf->is_cuda) return handle != nullptr;
  cuda_stream = PyLong_AsVoidPtr(handle);
  if (!cuda_stream) return !PyErr_Occurred();  // the default stream cannot be captured
  const int device = static_cast<int>(PyLong_AsLong(shelf->index));
  may_be_capturing = cuda::is_capturing(device, cuda_stream) != cuda::Answer::No;
  return true;
}

bool add_cache_types(PyObject* module) {
  entry_type =
      add_base<Entry>(module, "devres._native.Entry", create_entry, entry_members, entry_methods);
  return entry_type &&
         add_base<Shelf>(module, "devres._native.Shelf", create_shelf, shelf_members) &&
         add_base<Cache>(module, "devres._native.Cache", create_cache, cache_members);
}

}  // namespace devres
