// Simulated accelerators on host memory, as torch's PrivateUse1 backend. It is compiled against
// the installed torch on first use and loaded with ctypes, so it needs no Python headers.
// The parts are headers of this one unit because parsing torch's headers is most of the build.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pthread.h>

#include "autograd_threads.h"
#include "direct_kernels.h"
#include "host_kernel.h"

namespace sim {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::detail::createCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    auto data = allocate_on(storage.device().index(), nbytes);
    if (auto kept = std::min(nbytes, storage.nbytes()))
      std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(nbytes);
  }
};

// Never destroyed: registrations last as long as the process.
torch::Library& library(const char* name_space,
                        c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

torch::CppFunction host_kernel() {
  return torch::CppFunction::makeFromBoxedFunction<&run_on_host>();
}

}  // namespace sim

using namespace sim;

extern "C" {

bool sim_autograd_has_started() { return EngineState::has_started(); }
void sim_drain_autograd_threads() { drain_autograd_threads(); }
void sim_set_device_count(int count) { device_count = count; }
void sim_set_like_mps(int device, bool limited) { like_mps[device] = limited; }

void sim_set_capacity(int device, int64_t nbytes) {
  ledgers[device].capacity = nbytes < 0 ? kDefaultCapacity : nbytes;
}

void sim_install() {
  auto unlock = [] { table_mutex.unlock(); };
  pthread_atfork([] { table_mutex.lock(); }, unlock, unlock);
  c10::SetAllocator(kSim, &device_allocator);
  c10::impl::registerDeviceGuard(kSim, new sim::DeviceGuard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library("_").fallback(host_kernel());
  register_direct_kernels(library("aten"), library("aten", c10::DispatchKey::AutogradPrivateUse1));
}

void sim_run_on_host(const char* name_space, const char* op) {
  // Replacing c10d's own kernels for a custom device is deliberate; torch would warn of it.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  library(name_space).impl(op, host_kernel());
}

// Returns the position from which this reader's entries start.
int64_t sim_open_log() {
  std::lock_guard lock(table_mutex);
  if (log_readers++ == 0) stream_log.clear();
  return stream_log.size();
}

void sim_close_log() { log_readers--; }

bool sim_read_log(int64_t position, LogEntry* entry) {
  std::lock_guard lock(table_mutex);
  if (position >= int64_t(stream_log.size())) return false;
  *entry = stream_log[position];
  return true;
}

}  // extern "C"
