// A block of simulated memory is host memory plus an entry in its device's ledger.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include <cstdlib>
#include <cstring>
#include <unordered_set>

#include "devices.h"

namespace sim {

constexpr int64_t kDefaultCapacity = int64_t(1) << 40;

struct Ledger {
  std::atomic<int64_t> used{0}, peak{0}, capacity{kDefaultCapacity};
};
inline Ledger ledgers[kMaxDevices];

// A claim on a device's capacity, for as long as it lives.
class Reservation {
  Ledger& ledger;
  const int64_t nbytes;

 public:
  Reservation(c10::DeviceIndex device, int64_t nbytes) : ledger(ledgers[device]), nbytes(nbytes) {
    int64_t used = ledger.used;
    do {
      TORCH_CHECK_WITH(OutOfMemoryError, nbytes == 0 || nbytes <= ledger.capacity - used,
                       "sim out of memory. Tried to allocate ", nbytes,
                       " bytes on sim:", int(device), ", where ", used, " of ",
                       ledger.capacity.load(), " bytes are in use.");
    } while (!ledger.used.compare_exchange_weak(used, used + nbytes));
    int64_t peak = ledger.peak;
    while (peak < used + nbytes && !ledger.peak.compare_exchange_weak(peak, used + nbytes)) {
    }
  }
  Reservation(const Reservation&) = delete;
  ~Reservation() { ledger.used -= nbytes; }
};

template <class T>
void delete_as(void* object) {
  delete static_cast<T*>(object);
}

// Reserves first, so that a request beyond the capacity never reaches the host's allocator.
inline c10::DataPtr allocate_on(c10::DeviceIndex device, size_t nbytes) {
  struct Block {
    Reservation reservation;
    c10::DataPtr host;
  };
  auto* block = new Block{{device, int64_t(nbytes)}, c10::GetCPUAllocator()->allocate(nbytes)};
  return {block->host.get(), block, delete_as<Block>, c10::Device(kSim, device)};
}

// Makes memory that a CPU kernel has allocated the device's own, without a copy.
inline c10::DataPtr adopt(const c10::Storage& host, c10::DeviceIndex device) {
  struct Block {
    Reservation reservation;
    c10::Storage host;
  };
  auto* block = new Block{{device, int64_t(host.nbytes())}, host};
  return {host.mutable_data(), block, delete_as<Block>, c10::Device(kSim, device)};
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override { return allocate_on(current_device, nbytes); }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    std::memcpy(to, from, nbytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override {
    Ledger& ledger = ledgers[checked_index(device)];
    ledger.peak = ledger.used.load();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const Ledger& ledger = ledgers[checked_index(device)];
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* totals : {&stats.allocated_bytes[0], &stats.reserved_bytes[0]}) {
      totals->current = ledger.used;
      totals->peak = ledger.peak;
    }
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const Ledger& ledger = ledgers[checked_index(device)];
    return {std::max<int64_t>(ledger.capacity - ledger.used, 0), ledger.capacity};
  }
};
inline DeviceAllocator& device_allocator = *new DeviceAllocator;

// Ordinary host memory that remembers being "pinned", which DDP and DataLoader assert.
class PinnedAllocator final : public c10::Allocator {
  static inline auto& blocks = *new std::unordered_set<const void*>;

  static void release(void* block) {
    std::lock_guard lock(table_mutex);
    blocks.erase(block);
    std::free(block);
  }

 public:
  static bool owns(const void* block) {
    std::lock_guard lock(table_mutex);
    return blocks.count(block);
  }
  c10::DataPtr allocate(size_t nbytes) override {
    constexpr size_t alignment = 64;
    void* block = std::aligned_alloc(alignment, (nbytes / alignment + 1) * alignment);
    TORCH_CHECK_WITH(OutOfMemoryError, block, "Could not allocate ", nbytes, " pinned bytes.");
    std::lock_guard lock(table_mutex);
    blocks.insert(block);
    return {block, block, release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    std::memcpy(to, from, nbytes);
  }
};
inline PinnedAllocator& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
