// Containers are read through tp_traverse, which also shows a subclass's attributes. Nothing here
// runs Python code or starts the collector, so nothing can change while it is being read.
#include "sieve.h"

namespace devres {
namespace {

// Anything deeper, and so every cycle, counts as not plain. The caller looks into it in turn.
constexpr int kMaxDepth = 8;
// A shared container that took this many steps is not read twice.
constexpr size_t kWorthRemembering = 64;

int traverse_with(visitproc visit, PyObject* container, void* argument) {
  const auto traverse = (traverseproc)PyType_GetSlot(Py_TYPE(container), Py_tp_traverse);
  return traverse ? traverse(container, visit, argument) : 1;
}

class Sieve {
 public:
  explicit Sieve(PyObject* atoms) : atoms_(atoms) {}

  bool is_plain(PyObject* value) {
    ++steps_;
    PyTypeObject* type = Py_TYPE(value);
    if (type == recent_atoms_[0] || type == recent_atoms_[1]) return true;
    const unsigned long flags = PyType_GetFlags(type);
    if (flags & Py_TPFLAGS_TYPE_SUBCLASS) return true;
    constexpr auto containers =
        Py_TPFLAGS_LIST_SUBCLASS | Py_TPFLAGS_TUPLE_SUBCLASS | Py_TPFLAGS_DICT_SUBCLASS;
    if (flags & containers || PyAnySet_CheckExact(value))
      return (flags & Py_TPFLAGS_HAVE_GC && holds_only_plain(value)) || is_atom(type);
    return is_atom(type);
  }

  bool failed() const { return failed_; }

  // Made up front, since making a dict can start the collector.
  Ref verdicts{PyDict_New()};

 private:
  bool is_atom(PyTypeObject* type) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(atoms_); i < count; ++i) {
      if (PyTuple_GetItem(atoms_, i) != object(type)) continue;
      recent_atoms_[1] = std::exchange(recent_atoms_[0], type);
      return true;
    }
    return false;
  }

  bool holds_only_plain(PyObject* container) {
    if (depth_ == kMaxDepth || failed_) return false;
    const bool shared = Py_REFCNT(container) > 1;
    if (shared && PyDict_Size(verdicts)) {
      Ref address(PyLong_FromVoidPtr(container));
      if (!address) return fail();
      if (PyObject* verdict = PyDict_GetItem(verdicts, address)) return verdict == Py_True;
    }
    const size_t start = steps_;
    ++depth_;
    const bool plain = traverse_with(stop_unless_plain, container, this) == 0;
    --depth_;
    if (shared && !failed_ && steps_ - start >= kWorthRemembering) {
      Ref address(PyLong_FromVoidPtr(container));
      if (!address || PyDict_SetItem(verdicts, address, plain ? Py_True : Py_False)) return fail();
    }
    return plain;
  }

  static int stop_unless_plain(PyObject* value, void* sieve) {
    return !static_cast<Sieve*>(sieve)->is_plain(value);
  }

  bool fail() {
    failed_ = true;
    return false;
  }

  PyObject* atoms_;
  PyTypeObject* recent_atoms_[2] = {};
  size_t steps_ = 0;
  int depth_ = 0;
  bool failed_ = false;
};

}  // namespace

PyObject* sift(PyObject*, PyObject* args) {
  PyObject *items, *atoms;
  if (!PyArg_ParseTuple(args, "OO!", &items, &PyTuple_Type, &atoms)) return nullptr;
  const bool is_list = PyList_Check(items);
  if (!is_list && !PyTuple_Check(items))
    return PyErr_Format(PyExc_TypeError, "sift takes a list or a tuple");
  Ref kept(PyList_New(0));
  if (!kept) return nullptr;
  Sieve sieve(atoms);
  if (!sieve.verdicts) return nullptr;
  for (Py_ssize_t i = 0, count = Py_SIZE(items); i < count; ++i) {
    PyObject* item = is_list ? PyList_GetItem(items, i) : PyTuple_GetItem(items, i);
    if (sieve.is_plain(item)) continue;
    if (sieve.failed() || PyList_Append(kept, item)) return nullptr;
  }
  return kept.release();
}

}  // namespace devres
