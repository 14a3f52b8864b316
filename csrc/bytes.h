// The memory behind tensors and arrays, and its comparison on the host.
#pragma once

#include <cstdint>

#include "capi.h"

namespace devres {

// DLPack's DLTensor, whose layout is fixed for major version 1.
struct TensorView {
  static constexpr int32_t kHost = 1, kCuda = 2;
  static constexpr uint8_t kComplex = 5;

  char* data;
  int32_t device_type, device_index;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  const char* first() const { return data + byte_offset; }
  size_t item_size() const { return size_t{type_bits} * type_lanes / 8; }
  size_t nbytes() const;
  bool is_contiguous() const;
  bool same_layout(const TensorView& other) const;  // dtype and shape
};

// Takes torch's exchange capsule. Without a usable one, `view_tensor` always declines.
void load_dlpack(PyObject* capsule);

// False, with no exception, where the tensor has no plain memory. The view is valid only until
// the next call into Python, and ignores lazy conjugation and negation.
bool view_tensor(PyObject* tensor, TensorView* view);

// The snapshot is contiguous; the layouts are the same.
bool same_host_bytes(const TensorView& snapshot, const TensorView& source);

// For two NumPy arrays of one dtype, the first contiguous.
Verdict same_array_bytes(PyObject* snapshot, PyObject* source);

}  // namespace devres
