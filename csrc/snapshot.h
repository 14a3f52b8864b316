// A private copy of a source (a tensor or an array), and whether a source still equals it.
#pragma once

#include <cstdint>

#include "capi.h"

namespace devres {

// How sources are compared. devres/core/keys.py mirrors the numbers.
enum class Check {
  Content = 0,   // by bits; a source that is equal becomes the origin
  Stamp = 1,     // only the origin at its recorded version is equal
  Captured = 2,  // as Stamp, ignoring `distrust_stamps`, for a graph capture may not compare
  Quiet = 3,     // by bits, leaving the origin as it is
  Layout = 4,    // by dtype and shape
};

struct Comparison {
  Check check;
  bool records_versions = false;  // reading a version is not free, and few callers need one
  bool has_cuda_stream = false;
  void* cuda_stream = nullptr;
};

// What a tensor looked like when it was last known to equal the snapshot.
struct Stamp {
  bool valid;
  long long version;
  const char* address;
  uint64_t epoch;
};

struct Snapshot {
  PyObject_HEAD
  PyObject* value;
  // Stands for the source that last equalled `value`, without keeping it alive: a weak reference
  // to an array, or a tensor's __dict__. An id could be reused, and a weak reference to a tensor
  // makes torch.utils.swap_tensors raise.
  PyObject* origin;
  Stamp stamp;

  template <class F>
  void each_reference(F visit) {
    visit(value);
    visit(origin);
  }
};

extern PyObject* snapshot_type;
bool add_snapshot_type(PyObject* module);

Verdict compare(Snapshot* snapshot, PyObject* source, const Comparison& how);

// Makes every source in the process pass one more comparison by content.
void distrust_stamps();

}  // namespace devres
