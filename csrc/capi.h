// Small helpers over CPython's limited API.
//
// The GIL is the extension's only lock, so there is no native lock to deadlock with. In return,
// any call into Python (even a decref) may switch threads or re-enter the same resource: code
// owns a reference to all that it needs across such a call, and changes shared fields only in
// stretches that make none.
//
// The extension is compiled with -fno-exceptions. At shutdown CPython ends a daemon thread by
// unwinding its stack, and destructors would then drop references without the GIL.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

namespace devres {

// The outcome of a test that may call Python. Error means that an exception is set.
enum class Verdict { Error = -1, No = 0, Yes = 1 };

inline Verdict verdict(bool condition) { return condition ? Verdict::Yes : Verdict::No; }

template <class T>
PyObject* object(T* pointer) {
  return reinterpret_cast<PyObject*>(pointer);
}

template <class T>
T* as(PyObject* pointer) {
  return reinterpret_cast<T*>(pointer);
}

inline bool has_type(PyObject* value, PyObject* type) { return object(Py_TYPE(value)) == type; }

inline bool inherits(PyObject* value, PyObject* type) {
  return PyObject_TypeCheck(value, as<PyTypeObject>(type));
}

// One owned reference, or null.
class Ref {
 public:
  explicit Ref(PyObject* owned = nullptr) : pointer_(owned) {}
  Ref(Ref&& other) : pointer_(other.release()) {}
  Ref& operator=(Ref&& other) {
    std::swap(pointer_, other.pointer_);
    return *this;
  }
  ~Ref() { Py_XDECREF(pointer_); }

  static Ref borrow(PyObject* borrowed) {
    Py_XINCREF(borrowed);
    return Ref(borrowed);
  }
  operator PyObject*() const { return pointer_; }
  PyObject* release() { return std::exchange(pointer_, nullptr); }

 private:
  PyObject* pointer_;
};

inline Ref call(PyObject* function, PyObject* a, PyObject* b = nullptr, PyObject* c = nullptr,
                PyObject* d = nullptr) {
  return Ref(PyObject_CallFunctionObjArgs(function, a, b, c, d, nullptr));
}

inline Verdict truth(PyObject* result) {
  return result ? static_cast<Verdict>(PyObject_IsTrue(result)) : Verdict::Error;
}

inline Verdict equal(PyObject* a, PyObject* b) {
  return static_cast<Verdict>(PyObject_RichCompareBool(a, b, Py_EQ));
}

// Finds one interned name in many dicts that were filled in the same order, as modules' are. Going
// to where it was last time takes half as long as hashing.
class Finder {
 public:
  // Borrowed; null, with no exception, if it is absent.
  PyObject* find(PyObject* dict, PyObject* name) {
    PyObject *key, *value;
    Py_ssize_t next = position_;
    if (PyDict_Next(dict, &next, &key, &value) && key == name) return value;
    for (Py_ssize_t start = next = 0; next < kReach && PyDict_Next(dict, &next, &key, &value);
         start = next)
      if (key == name) return position_ = start, value;
    return PyDict_GetItem(dict, name);
  }

 private:
  static constexpr Py_ssize_t kReach = 24;
  Py_ssize_t position_ = 0;
};

// Sets the pending exception aside, so that clean-up code may call Python.
class SavedError {
 public:
  SavedError() { PyErr_Fetch(&type_, &value_, &traceback_); }
  ~SavedError() { PyErr_Restore(type_, value_, traceback_); }

 private:
  PyObject *type_, *value_, *traceback_;
};

// A list of plain values that allocates only beyond N. All-zero memory is an empty list, so it
// can be a field of a Python object. Its owner calls `free`.
template <class T, size_t N>
struct SmallList {
  static_assert(std::is_trivially_copyable_v<T>);
  size_t size = 0, heap_capacity = 0;
  T* heap = nullptr;
  T local[N];

  T* begin() { return heap ? heap : local; }
  T* end() { return begin() + size; }
  bool push(const T& value) {
    if (size == (heap ? heap_capacity : N)) {
      T* grown = static_cast<T*>(std::malloc(2 * size * sizeof(T)));
      if (!grown) return PyErr_NoMemory(), false;
      std::memcpy(grown, begin(), size * sizeof(T));
      std::free(std::exchange(heap, grown));
      heap_capacity = 2 * size;
    }
    begin()[size++] = value;
    return true;
  }
  void erase(T* position) {
    for (--size; position != end(); ++position) position[0] = position[1];
  }
  void free() {
    if (heap) std::free(std::exchange(heap, nullptr));
  }
};

// Collector support for a struct with `each_reference`. There is no tp_clear, so the fields
// stay valid to the end: every cycle also passes through a list or a dict, which breaks it.
template <class T>
int traverse(PyObject* self, visitproc visit, void* argument) {
  int result = visit(object(Py_TYPE(self)), argument);
  as<T>(self)->each_reference([&](PyObject* field) {
    if (!result && field) result = visit(field, argument);
  });
  return result;
}

// A struct may own more than it shows to the collector.
template <class T>
auto release_hidden(T* self) -> decltype(self->release_hidden()) {
  self->release_hidden();
}
inline void release_hidden(void*) {}

template <class T>
void dealloc(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  as<T>(self)->each_reference([](PyObject* field) { Py_XDECREF(field); });
  release_hidden(as<T>(self));
  PyObject_GC_Del(self);
  Py_DECREF(type);
}

template <class F>
PyType_Slot slot(int id, F* value) {
  return {id, (void*)value};
}

template <class F>
PyCFunction method(F* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

inline PyModuleDef define_module(const char* name, PyMethodDef* functions) {
  return {PyModuleDef_HEAD_INIT, name, nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};
}

// Creates a type and adds it to the module. The returned reference is kept for good.
inline PyObject* add_type(PyObject* module, const char* name, int size, unsigned flags,
                          PyType_Slot* slots) {
  PyType_Spec spec = {name, size, 0, static_cast<unsigned>(Py_TPFLAGS_DEFAULT) | flags, slots};
  Ref type(PyType_FromSpec(&spec));
  return type && PyModule_AddType(module, as<PyTypeObject>(type)) == 0 ? type.release() : nullptr;
}

}  // namespace devres
