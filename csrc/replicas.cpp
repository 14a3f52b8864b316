#include "replicas.h"

namespace devres {
namespace {

bool fill(PyObject* own, PyObject* mirrored, PyObject* items, PyObject* copies) {
  for (Py_ssize_t i = 0; i < PyList_Size(items); ++i) {
    PyObject *name, *original;
    Ref item = Ref::borrow(PyList_GetItem(items, i));
    if (!PyArg_UnpackTuple(item, "item", 2, 2, &name, &original)) return false;
    Ref id(PyLong_FromVoidPtr(original));
    if (!id) return false;
    PyObject* found = PyDict_GetItem(copies, id);
    Ref copy = Ref::borrow(found ? found : Py_None);
    if (PyDict_SetItem(own, name, copy) || (mirrored && PyDict_SetItem(mirrored, name, copy)))
      return false;
  }
  return true;
}

bool point_back(PyObject* own, PyObject* replica) {
  static PyObject* name = PyUnicode_InternFromString("replica");
  Ref weak(PyWeakref_NewRef(replica, nullptr));
  return name && weak && PyObject_SetAttr(own, name, weak) == 0;
}

}  // namespace

PyObject* shallow_copies(PyObject*, PyObject* args) {
  static PyObject* make = PyObject_GetAttrString(object(&PyBaseObject_Type), "__new__");
  // As an attribute: on Python 3.13.0, PyObject_GenericSetDict leaves the instance empty.
  static PyObject* name = PyUnicode_InternFromString("__dict__");
  PyObject *cls, *attributes;
  Py_ssize_t count;
  if (!make || !name || !PyArg_ParseTuple(args, "OO!n", &cls, &PyDict_Type, &attributes, &count))
    return nullptr;
  Ref copies(PyList_New(0));
  for (Py_ssize_t i = 0; copies && i < count; ++i) {
    Ref copy = call(make, cls);
    Ref own(copy ? PyDict_Copy(attributes) : nullptr);
    if (!own || PyObject_GenericSetAttr(copy, name, own) || PyList_Append(copies, copy))
      return nullptr;
  }
  return copies.release();
}

PyObject* put_copies(PyObject*, PyObject* args) {
  PyObject *replicas, *all_copies, *entries, *names, *mirror;
  if (!PyArg_ParseTuple(args, "O!O!OO!O", &PyList_Type, &replicas, &PyList_Type, &all_copies,
                        &entries, &PyTuple_Type, &names, &mirror))
    return nullptr;
  Ref items(PyMapping_Items(entries));
  if (!items) return nullptr;
  const bool is_mirrored = mirror != Py_None;
  for (Py_ssize_t index = 0; index < PyList_Size(replicas); ++index) {
    Ref replica = Ref::borrow(PyList_GetItem(replicas, index));
    Ref copies = Ref::borrow(PyList_GetItem(all_copies, index));
    Ref attributes(copies ? PyObject_GenericGetDict(replica, nullptr) : nullptr);
    if (!attributes) return nullptr;
    Ref own(is_mirrored ? PyObject_CallNoArgs(mirror) : PyDict_New());
    if (!own || (is_mirrored && !point_back(own, replica)) ||
        !fill(own, is_mirrored ? static_cast<PyObject*>(attributes) : nullptr, items, copies))
      return nullptr;
    for (Py_ssize_t i = 0; i < PyTuple_Size(names); ++i)
      if (PyDict_SetItem(attributes, PyTuple_GetItem(names, i), own)) return nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* without_plain(PyObject*, PyObject* args) {
  PyObject *attributes, *atoms, *container, *names, *key, *borrowed;
  if (!PyArg_ParseTuple(args, "O!O!OO!", &PyDict_Type, &attributes, &PyFrozenSet_Type, &atoms,
                        &container, &PyFrozenSet_Type, &names))
    return nullptr;
  Ref kept(PyDict_New());
  for (Py_ssize_t next = 0; kept && PyDict_Next(attributes, &next, &key, &borrowed);) {
    Ref name = Ref::borrow(key), value = Ref::borrow(borrowed);
    int is_plain = has_type(value, container) ? PyObject_Not(value)
                                              : PySet_Contains(atoms, object(Py_TYPE(borrowed)));
    if (!is_plain) is_plain = PySet_Contains(names, name);
    if (is_plain < 0 || (!is_plain && PyDict_SetItem(kept, name, value))) return nullptr;
  }
  return kept.release();
}

}  // namespace devres
