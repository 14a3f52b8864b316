#include "bytes.h"

#include <algorithm>

#include "config.h"

namespace devres {
namespace {

// The start of DLPack's DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* unused[3];
  int (*view)(void* tensor, TensorView* out);
};

int (*dlpack_view)(void*, TensorView*) = nullptr;

// A size known at compile time turns memcmp into one comparison.
template <size_t kSize>
bool same_items(const char* packed, const char* strided, int64_t count, int64_t step, size_t size) {
  if constexpr (kSize != 0) size = kSize;
  for (int64_t i = 0; i < count; ++i, packed += size)
    if (std::memcmp(packed, strided + i * step, size) != 0) return false;
  return true;
}

bool same_row(const char* packed, const char* strided, int64_t count, int64_t step, size_t size) {
  if (step == static_cast<int64_t>(size)) return std::memcmp(packed, strided, count * size) == 0;
  auto compare = size == 4 ? same_items<4> : size == 8 ? same_items<8> : same_items<0>;
  return compare(packed, strided, count, step, size);
}

// Advances `packed` over a block of at least one axis. `unit` is the bytes in a stride of one.
template <class Int>
bool same_block(const char*& packed, const char* strided, int ndim, const Int* shape,
                const Int* strides, int64_t unit, size_t size) {
  const int64_t step = strides[0] * unit;
  if (ndim == 1) {
    const char* row = std::exchange(packed, packed + shape[0] * size);
    return same_row(row, strided, shape[0], step, size);
  }
  for (Int i = 0; i < shape[0]; ++i)
    if (!same_block(packed, strided + i * step, ndim - 1, shape + 1, strides + 1, unit, size))
      return false;
  return true;
}

struct Buffer : Py_buffer {
  const bool valid;
  Buffer(PyObject* array, int flags) : valid(PyObject_GetBuffer(array, this, flags) == 0) {}
  ~Buffer() {
    if (valid) PyBuffer_Release(this);
  }
};

}  // namespace

size_t TensorView::nbytes() const {
  size_t total = item_size();
  for (int axis = 0; axis < ndim; ++axis) total *= shape[axis];
  return total;
}

bool TensorView::is_contiguous() const {
  if (!strides) return true;
  int64_t expected = 1;
  for (int axis = ndim; axis-- > 0; expected *= shape[axis])
    if (shape[axis] != 1 && strides[axis] != expected) return false;
  return true;
}

bool TensorView::same_layout(const TensorView& other) const {
  return type_code == other.type_code && type_bits == other.type_bits &&
         type_lanes == other.type_lanes && ndim == other.ndim &&
         std::equal(shape, shape + ndim, other.shape);
}

void load_dlpack(PyObject* capsule) {
  const char* name = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule, name)) return;
  auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule, name));
  while (api && api->major != 1) api = api->older;
  if (api) dlpack_view = api->view;
}

bool view_tensor(PyObject* tensor, TensorView* view) {
  if (!dlpack_view || !is_plain_tensor(tensor)) return false;
  if (dlpack_view(tensor, view) != 0) return PyErr_Clear(), false;
  return view->data && view->type_bits * view->type_lanes % 8 == 0;
}

bool same_host_bytes(const TensorView& snapshot, const TensorView& source) {
  const char* packed = snapshot.first();
  if (source.is_contiguous()) return std::memcmp(packed, source.first(), source.nbytes()) == 0;
  const size_t size = source.item_size();
  return same_block(packed, source.first(), source.ndim, source.shape, source.strides, size, size);
}

Verdict same_array_bytes(PyObject* snapshot, PyObject* source) {
  Buffer ours(snapshot, PyBUF_C_CONTIGUOUS);
  if (!ours.valid) return Verdict::Error;
  Buffer theirs(source, PyBUF_STRIDES);
  if (!theirs.valid) return Verdict::Error;
  if (ours.ndim != theirs.ndim || ours.itemsize != theirs.itemsize ||
      !std::equal(ours.shape, ours.shape + ours.ndim, theirs.shape))
    return Verdict::No;
  if (ours.len == 0) return Verdict::Yes;
  const char* packed = static_cast<const char*>(ours.buf);
  const char* strided = static_cast<const char*>(theirs.buf);
  if (PyBuffer_IsContiguous(&theirs, 'C'))
    return verdict(std::memcmp(packed, strided, ours.len) == 0);
  return verdict(
      same_block(packed, strided, theirs.ndim, theirs.shape, theirs.strides, 1, theirs.itemsize));
}

}  // namespace devres
