// Operators that bypass run_on_host: those that touch no data and are called all the time, and
// those whose answer on a GPU is not the CPU's.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "memory.h"

namespace sim {

constexpr c10::DispatchKeySet kSimKeys(c10::DispatchKey::PrivateUse1);

inline at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout>, std::optional<at::Device> device,
                        std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  check_dtype(current_device, c10::dtype_or_default(dtype));
  return at::detail::empty_generic(size, &device_allocator, kSimKeys, c10::dtype_or_default(dtype),
                                   format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                                std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                                std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  check_dtype(current_device, c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kSimKeys,
                                           c10::dtype_or_default(dtype));
}

inline void record_stream(at::Tensor&, c10::Stream stream) {
  check_has_streams(stream, "recording");
  log_call(Call::RecordStream, stream.device_index(), stream.id());
}

// Lets Module.to() keep its Parameter objects between the CPU and a device, as it does with CUDA.
inline bool can_swap_data(const at::Tensor& self, const at::Tensor& from) {
  auto plain = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return (plain(self) && plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

inline void register_direct_kernels(torch::Library& aten, torch::Library& aten_autograd) {
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("record_stream", TORCH_FN(record_stream));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
  aten_autograd.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_swap_data));
}

}  // namespace sim
