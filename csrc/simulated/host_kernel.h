// One kernel for every operator: check the devices as a GPU would, relabel the tensors as CPU
// tensors over the same memory, run the CPU's kernel, and relabel the results.
#pragma once
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/SmallVector.h>

#include "memory.h"

namespace sim {

inline void copy_layout(const at::Tensor& to, const at::Tensor& from) {
  auto* impl = to.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
  impl->_set_conj(from.is_conj());
  impl->_set_neg(from.is_neg());
}

inline at::Tensor relabel(const at::Tensor& tensor, c10::Storage storage, c10::DispatchKey key) {
  // A view of a normal tensor stays normal in inference mode, and the other way round.
  std::optional<c10::InferenceMode> mode;
  if (tensor.is_inference() != c10::InferenceMode::is_enabled())
    mode.emplace(tensor.is_inference());
  // Autograd's symbolic zeros have no memory; without their key, a kernel would read it.
  auto keys = (tensor.key_set() & c10::DispatchKeySet(c10::DispatchKey::ZeroTensor)).add(key);
  auto alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  copy_layout(alias, tensor);
  return alias;
}

// The host twin of each simulated tensor and storage in one call. Twins are made once, so the CPU
// kernel sees the same aliasing as the caller, and results map back to the caller's own objects.
class Twins {
  template <class T>
  struct Pair {
    T simulated, host;
  };
  c10::SmallVector<Pair<c10::Storage>, 6> storages;
  c10::SmallVector<Pair<at::Tensor>, 6> tensors;

 public:
  c10::Storage to_host(const c10::Storage& storage) {
    for (auto& pair : storages)
      if (pair.simulated.is_alias_of(storage)) return pair.host;
    // The twin owns a reference, because a collective keeps working after its operator returns.
    c10::DataPtr data(const_cast<void*>(storage.data()), new c10::Storage(storage),
                      delete_as<c10::Storage>, c10::Device(c10::kCPU));
    c10::Storage host({}, storage.nbytes(), std::move(data), c10::GetCPUAllocator(), true);
    storages.push_back({storage, host});
    return host;
  }

  at::Tensor to_host(const at::Tensor& tensor) {
    if (!tensor.is_privateuseone()) {
      tensors.push_back({tensor, tensor});
      return tensor;
    }
    for (auto& pair : tensors)
      if (pair.simulated.is_same(tensor)) return pair.host;
    tensors.push_back({tensor, relabel(tensor, to_host(tensor.storage()), c10::DispatchKey::CPU)});
    return tensors.back().host;
  }

  c10::Storage to_device(const c10::Storage& host, c10::DeviceIndex device) {
    for (auto& pair : storages)
      if (pair.host.is_alias_of(host)) return pair.simulated;
    c10::Storage storage({}, host.nbytes(), adopt(host, device), &device_allocator, true);
    storages.push_back({storage, host});
    return storage;
  }

  at::Tensor to_device(const at::Tensor& host, c10::DeviceIndex device) {
    for (auto& pair : tensors)
      if (pair.host.is_same(host)) return pair.simulated;
    check_dtype(device, host.scalar_type());
    return relabel(host, to_device(host.storage(), device), c10::DispatchKey::PrivateUse1);
  }

  // Carries over what resize_, set_ and out= did to the twins.
  void write_back() {
    for (auto& [storage, host] : storages) {
      if (storage.data() == host.data()) continue;
      storage.set_data_ptr_noswap(adopt(host, storage.device().index()));
      storage.set_nbytes(host.nbytes());
    }
    for (auto& [tensor, host] : tensors) {
      if (tensor.is_same(host)) continue;
      auto storage = to_device(host.storage(), tensor.device().index());
      if (!storage.is_alias_of(tensor.storage()))
        tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
      if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides() ||
          tensor.storage_offset() != host.storage_offset() || tensor.is_conj() != host.is_conj())
        copy_layout(tensor, host);
    }
  }
};

template <class Function>
void map_tensors(c10::IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) {
      c10::IValue element = list.get(i);
      map_tensors(element, function);
      list.set(i, std::move(element));
    }
    value = std::move(list);
  }
}

// As on a GPU, host scalars and host indices may meet device tensors.
inline bool may_stay_on_host(const at::Tensor& tensor, const c10::Argument& argument) {
  const bool written = argument.alias_info() && argument.alias_info()->isWrite();
  const bool index = argument.name() == "indices" && argument.type()->kind() == c10::ListType::Kind;
  return tensor.is_cpu() && !written && (tensor.dim() == 0 || index);
}

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const bool crosses_devices = schema.name() == "aten::copy_" || schema.name() == "aten::is_set_to";
  const size_t first = stack->size() - schema.arguments().size();
  Twins twins;
  std::optional<c10::Device> common, requested;

  if (schema.name() == "aten::copy_") {  // A download converts on the device that it leaves.
    const at::Tensor &to = (*stack)[first].toTensor(), &from = (*stack)[first + 1].toTensor();
    if (from.is_privateuseone()) check_dtype(from.device().index(), to.scalar_type());
  }

  for (size_t i = first; i < stack->size(); i++) {
    c10::IValue& value = (*stack)[i];
    if (value.isDevice() && value.toDevice().is_privateuseone()) {
      requested = value.toDevice();
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage() && value.toStorage().device_type() == kSim) {
      value = twins.to_host(value.toStorage());
    } else {
      map_tensors(value, [&](const at::Tensor& tensor) {
        if (!crosses_devices && !may_stay_on_host(tensor, schema.arguments()[i - first])) {
          TORCH_CHECK(!common || *common == tensor.device(),
                      "Expected all tensors to be on the same device, but found at least two "
                      "devices, ",
                      *common, " and ", tensor.device(), "! (in ", schema.name(), ")");
          common = tensor.device();
        }
        return twins.to_host(tensor);
      });
    }
  }
  const auto device = checked_index(requested ? requested->index() : common ? common->index() : -1);
  {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  if (schema.is_mutable()) twins.write_back();
  for (size_t i = first; i < stack->size(); i++)
    map_tensors((*stack)[i], [&](const at::Tensor& host) { return twins.to_device(host, device); });
}

}  // namespace sim
