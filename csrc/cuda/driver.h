// The extension's CUDA half: two questions that a hit asks without returning to Python.
//
// The driver is opened at run time, so the extension builds without CUDA and imports where there
// is no GPU. Both answers need devres/core/cuda_compare.py to have prepared the device.
#pragma once

#include <Python.h>

#include <cstddef>

namespace devres::cuda {

// Unknown makes the caller fall back to torch.
enum class Answer { No, Yes, Unknown };

// All are called with the GIL held, from any thread, with any device current or none. They leave
// the current device as it was. `stream` is torch's raw handle, null for the default stream.

// Whether work sent to `stream` is being recorded into a graph. Never waits.
Answer is_capturing(int device, void* stream);

// Whether two ranges of the device's memory hold the same bytes once the work queued on `stream`
// is done. Releases the GIL while it waits, so the caller must own both ranges and expect the
// cache to have changed. Unknown during capture, where waiting is an error.
Answer equal_bytes(int device, void* stream, const void* a, const void* b, size_t nbytes);

// Adds the functions that cuda_compare.py calls. Returns 0, or -1 with an exception set.
int add_functions(PyObject* module);

}  // namespace devres::cuda
