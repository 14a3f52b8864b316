// What the stand-in knows about devices, streams and memory, and the rules it enforces.
//
// Work runs at once, on the host, but is booked as if it were only queued. Every stream has a
// vector clock, and the host learns of progress only by synchronising. So a missing wait is
// reported every time, although the race it allows cannot happen here.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace model {

constexpr int kDevices = 2;
constexpr int kPinned = -2;   // the owner of pinned host memory
constexpr int kNowhere = -1;  // the owner of all other host memory; also "no context"

// Both devices, or only the first if CUDA_DOUBLE_ONE_DEVICE is set.
inline int visible_devices() { return std::getenv("CUDA_DOUBLE_ONE_DEVICE") ? 1 : kDevices; }

using Clock = std::map<const CUstream_st*, uint64_t>;

// An array of these is also filled in from Python.
struct Access {
  const void* start;
  size_t nbytes;
  bool writes;
};

struct Work {
  std::string label;
  std::vector<Access> accesses;
  std::function<void()> run;
  bool may_cross_devices = false;
};

struct Capture {
  std::thread::id thread;
  cudaStreamCaptureMode mode;
  unsigned long long id;
  bool invalidated = false;
  std::vector<Work> work;
};

// One entry point of the API: counted, and open to a test's hook, whose result is returned if set.
struct Entry {
  std::atomic<long> calls{0};
  std::atomic<int (*)()> hook{nullptr};
};

// Guards everything below. Never held while work or a hook runs, for those may need the GIL.
std::recursive_mutex& mutex();
using Lock = std::lock_guard<std::recursive_mutex>;

Entry& entry(const std::string& name);
cudaError_t enter(Entry& entry, const char* name);

// Records a broken rule. A process with one that no test has claimed exits with an error.
cudaError_t violation(const std::string& text, cudaError_t error);

extern thread_local int context;  // the device whose context is current, or kNowhere
extern thread_local cudaError_t last_error;
extern thread_local cudaStreamCaptureMode capture_mode;
inline int current_device() { return context == kNowhere ? 0 : context; }
void touch(int device);
bool touched(int device);
int bind_context();  // as the runtime does on a thread's first real call

cudaError_t allocate(void** pointer, size_t nbytes, int owner);
cudaError_t release(void* pointer);
int owner_of(const void* pointer);
size_t capacity(int device);
size_t used(int device);

CUstream_st* create_stream(bool blocking);
// The null stream of the current device, or a live stream; otherwise a violation and null.
CUstream_st* find_stream(cudaStream_t handle, const std::string& label);

// Runs work in a stream's order, or records it if the stream is being captured.
cudaError_t enqueue(CUstream_st* stream, Work work);
void merge(Clock& into, const Clock& from);
void mark_finished(const Clock& clock);
cudaError_t synchronize(CUstream_st* stream, const std::string& label);
cudaError_t synchronize_device(int device, const std::string& label);
// A violation if work that uses this range might still be running.
cudaError_t require_idle(const void* start, size_t nbytes, const std::string& label);

std::vector<std::shared_ptr<Capture>>& captures();
// A violation if a capture forbids this thread to allocate, free or wait.
cudaError_t require_no_capture(const std::string& label);
cudaError_t ruin(Capture& capture, const std::string& label);

}  // namespace model

// Streams are never freed, so a dead handle is never mistaken for a new one.
struct CUstream_st {
  int device;
  bool blocking;
  bool alive = true;
  model::Clock clock;
  std::shared_ptr<model::Capture> capture;
};

#define TRY(call)                          \
  if (const cudaError_t error_ = (call)) { \
    model::last_error = error_;            \
    return static_cast<Status>(error_);    \
  }

// Opens an entry point. `Status` is the calling file's result type.
#define ENTER                                           \
  static model::Entry& entry_ = model::entry(__func__); \
  TRY(model::enter(entry_, __func__))

#define FIND_STREAM(name, handle)                           \
  CUstream_st* name = model::find_stream(handle, __func__); \
  TRY(name ? cudaSuccess : cudaErrorInvalidResourceHandle)
