// The current device and stream of each thread, events, and a log of stream calls for tests.
// Streams are identities only: all work is synchronous, so nothing ever has to wait.
#pragma once
#include <c10/core/ScalarType.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <vector>

namespace sim {

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 64;

inline std::atomic<int> device_count{0};
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream[kMaxDevices] = {};

// Guards the stream log and the set of pinned blocks. Held across fork(), so that a child never
// inherits it locked. Never destroyed, because other threads can outlive static destructors.
inline std::mutex& table_mutex = *new std::mutex;

inline c10::DeviceIndex checked_index(c10::DeviceIndex index) {
  if (index < 0) return current_device;
  TORCH_CHECK(index < device_count, "invalid device ordinal: there is no sim:", int(index),
              ", only ", device_count.load(), " devices are simulated");
  return index;
}

// Devices that have, for now, the limits of Apple's MPS: no double precision, and one queue of work
// that only events and a wait for the whole device can follow.
inline std::atomic<bool> like_mps[kMaxDevices];

inline void check_dtype(c10::DeviceIndex device, c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(!like_mps[device] || (dtype != c10::kDouble && dtype != c10::kComplexDouble),
                   "sim:", int(device), " is like MPS, which doesn't support float64.");
}

inline void check_has_streams(const c10::Stream& stream, const char* action) {
  TORCH_CHECK(!like_mps[stream.device_index()], "Backend doesn't support ", action, " streams.");
}

// The layout and the order of kinds are mirrored in simulation/probes.py.
enum class Call : int64_t {
  Record,
  Wait,
  SynchronizeEvent,
  SynchronizeStream,
  SynchronizeDevice,
  RecordStream
};
struct LogEntry {
  Call kind;
  int64_t device, stream, event;
};
inline std::atomic<int> log_readers{0};
inline std::vector<LogEntry>& stream_log = *new std::vector<LogEntry>;

inline void log_call(Call kind, int64_t device, int64_t stream = -1, int64_t event = -1) {
  if (log_readers == 0) return;
  std::lock_guard lock(table_mutex);
  stream_log.push_back({kind, device, stream, event});
}

struct Event {
  int64_t id;
  c10::DeviceIndex device = -1;
  c10::StreamId stream = -1;
  std::chrono::steady_clock::time_point recorded_at{};
};

class DeviceGuard final : public c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using DeviceIndex = c10::DeviceIndex;
  using Stream = c10::Stream;

  mutable std::atomic<int64_t> next_stream{1}, next_event{1};

  static Stream stream_on(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kSim, checked_index(device.index())), id);
  }
  static Event& event_at(void* handle) { return *static_cast<Event*>(handle); }

 public:
  c10::DeviceType type() const override { return kSim; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(Device device) const override { current_device = checked_index(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(DeviceIndex index) const override {
    log_call(Call::SynchronizeDevice, checked_index(index));
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_stream[checked_index(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override {
    return stream_on(device, like_mps[checked_index(device.index())] ? 0 : next_stream++);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream previous = getStream(stream.device());
    current_stream[previous.device_index()] = stream.id();
    return previous;
  }
  bool queryStream(const Stream& stream) const override {
    check_has_streams(stream, "querying");
    return true;
  }
  void synchronizeStream(const Stream& stream) const override {
    check_has_streams(stream, "synchronizing");
    log_call(Call::SynchronizeStream, stream.device_index(), stream.id());
  }

  void record(void** handle, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*handle) *handle = new Event{next_event++};
    Event& event = event_at(*handle);
    TORCH_CHECK(event.device < 0 || event.device == stream.device_index(),
                "An event of sim:", int(event.device), " cannot be recorded on a stream of ",
                stream.device());
    event = {event.id, stream.device_index(), stream.id(), std::chrono::steady_clock::now()};
    log_call(Call::Record, event.device, event.stream, event.id);
  }
  void block(void* handle, const Stream& stream) const override {
    if (handle) log_call(Call::Wait, stream.device_index(), stream.id(), event_at(handle).id);
  }
  void synchronizeEvent(void* handle) const override {
    if (!handle) return;
    const Event& event = event_at(handle);
    log_call(Call::SynchronizeEvent, event.device, event.stream, event.id);
  }
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    auto elapsed = event_at(end).recorded_at - event_at(start).recorded_at;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void destroyEvent(void* handle, DeviceIndex) const noexcept override {
    delete static_cast<Event*>(handle);
  }
};

}  // namespace sim
