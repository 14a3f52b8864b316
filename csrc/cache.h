// Where plans are kept: a resource's cache has one shelf per device, and a shelf one entry per
// plan. These are the fields that a hit needs; devres/core/cache.py subclasses all three.
#pragma once

#include <cstdint>

#include "capi.h"

namespace devres {

// An entry only ever moves down this list.
enum class Stage : int {
  Building,   // reserved by the lease that is building its plan
  Ready,      // may be lent
  Retired,    // lent no more; to be destroyed once idle
  Claimed,    // one caller has the duty to destroy it
  Inherited,  // belongs to the parent process
};

struct Entry {
  PyObject_HEAD
  PyObject* key;
  PyObject* plan;
  PyObject* streams;  // dict: the streams on which it may be lent, by handle
  Stage stage;
  int leases;
  bool shareable;
  bool watched;  // its next return may let Python meet a limit
  unsigned long long last_used;

  bool is_free() const { return stage == Stage::Ready && (shareable || leases == 0); }
  template <class F>
  void each_reference(F visit) {
    visit(key);
    visit(streams);
  }
  // Hidden from the collector, which would otherwise run the plan's finaliser at a time of its own
  // choosing: before `destroy`, on any device, with work still queued.
  void release_hidden() { Py_XDECREF(plan); }
};

struct Shelf {
  PyObject_HEAD
  PyObject* entries;        // list; it may change during a scan, which at worst costs a miss
  PyObject* index;          // of the device
  PyObject* stream_getter;  // index -> a handle or a torch.Stream; None on the host
  bool is_cuda;
  Py_ssize_t recent;  // where a scan starts
  unsigned long long hits;

  template <class F>
  void each_reference(F visit) {
    visit(entries);
    visit(index);
    visit(stream_getter);
  }
};

// A device as DLPack numbers it, which is twice as quick to read as `tensor.device`.
struct Shortcut {
  int32_t device_type, device_index;
  PyObject* shelf;  // owned
};

struct Cache {
  PyObject_HEAD
  PyObject* routes;  // dict: a device, or a name that always means the same one -> its shelf
  SmallList<Shortcut, 2> shortcuts;
  bool trusts_versions;
  bool allows_get;

  template <class F>
  void each_reference(F visit) {
    visit(routes);
    for (Shortcut& shortcut : shortcuts) visit(shortcut.shelf);
  }
  void release_hidden() { shortcuts.free(); }
};

extern PyObject* entry_type;
bool add_cache_types(PyObject* module);

struct CurrentStream {
  Ref handle;
  void* cuda_stream = nullptr;
  bool may_be_capturing = false;

  bool read(Shelf* shelf);  // false on error
};

// Visits each entry once, starting at the last one lent, until `visit` answers other than No.
template <class F>
Verdict scan(Shelf* shelf, F visit) {
  const Py_ssize_t count = Py_SIZE(shelf->entries);
  Py_ssize_t position = shelf->recent < count ? shelf->recent : 0;
  for (Py_ssize_t step = 0; step < count;
       ++step, position = position + 1 < count ? position + 1 : 0) {
    if (position >= Py_SIZE(shelf->entries)) continue;
    Ref entry = Ref::borrow(PyList_GetItem(shelf->entries, position));
    const Verdict found = visit(as<Entry>(entry));
    if (found == Verdict::Yes) shelf->recent = position;
    if (found != Verdict::No) return found;
  }
  return Verdict::No;
}

}  // namespace devres
