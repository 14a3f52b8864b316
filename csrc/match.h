// Whether a key (devres/core/key.py) describes a resource and its arguments as they are now.
#pragma once

#include "snapshot.h"

namespace devres {

// A key and its nodes are named tuples, read by position.
enum KeyField { kKeyState, kKeyArgs, kKeyKeywords, kKeyDigest, kKeyHasTensors, kKeyIsLarge };

inline PyObject* field(PyObject* node, Py_ssize_t position) {
  return PyTuple_GetItem(node, position);
}

// As a vectorcall passes them: the values of the keywords follow the others.
struct Arguments {
  PyObject* const* items;
  Py_ssize_t count;
  PyObject* keywords;  // a tuple of names, or null

  Py_ssize_t keyword_count() const { return keywords ? Py_SIZE(keywords) : 0; }
};

// The live modules around a value, innermost first.
struct Ancestors {
  PyObject* module;
  const Ancestors* outer;
};

// One comparison, in two steps, so that no source is read for a key that a cheap value rules out.
class Match {
 public:
  Match() {}
  Match(const Match&) = delete;
  ~Match();

  // Everything but the sources. Without `args`, only the resource's own state.
  Verdict structure(PyObject* key, PyObject* resource, const Arguments* args);
  Verdict node(PyObject* frozen, PyObject* live, const Ancestors* around);
  bool has_sources() const { return pending_.size != 0; }
  Verdict sources(const Comparison& how);

 private:
  struct Pair {
    PyObject* snapshot;  // the key keeps it alive
    PyObject* source;    // owned
  };

  Verdict arguments(PyObject* key, const Arguments& args);
  Verdict parts(PyObject* frozen, PyObject* live, const Ancestors* around);
  Verdict sequence(PyObject* nodes, PyObject* live, const Ancestors* around);
  Verdict mapping(PyObject* frozen, PyObject* live, const Ancestors* around);
  Verdict state(PyObject* frozen, PyObject* module, const Ancestors* around);

  SmallList<Pair, 4> pending_;
};

}  // namespace devres
