#include "model.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace model {

thread_local int context = kNowhere;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

namespace {

// An access that the host does not know to be over.
struct Pending {
  const char *start, *end;
  bool writes;
  const CUstream_st* stream;
  uint64_t tick;
  std::string label;
};

struct Allocation {
  size_t nbytes;
  int owner;
  std::vector<Pending> pending;
};

struct State {
  std::recursive_mutex mutex;
  std::map<std::string, Entry> entries;
  std::string violations;
  std::atomic<bool> initialised{false};
  bool forked = false;
  std::atomic<bool> touched[kDevices] = {};
  size_t capacity[kDevices] = {size_t{1} << 32, size_t{1} << 32};
  size_t used[kDevices] = {};
  std::map<const char*, Allocation> allocations;
  std::vector<CUstream_st*> streams;  // the first kDevices are the null streams
  std::vector<std::shared_ptr<Capture>> captures;
  Clock finished;
};

// Never destroyed, since torch makes calls from its own static destructors.
State& state() {
  static State& state = *[] {
    auto* fresh = new State;
    for (int device = 0; device < kDevices; ++device) {
      fresh->streams.push_back(new CUstream_st{device, true});
    }
    pthread_atfork([] { mutex().lock(); }, [] { mutex().unlock(); },
                   [] {
                     new (&mutex()) std::recursive_mutex;
                     model::state().forked = model::state().initialised;
                     model::state().violations.clear();
                   });
    return fresh;
  }();
  return state;
}

std::pair<const char* const, Allocation>* find_allocation(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  auto after = state().allocations.upper_bound(address);
  if (after == state().allocations.begin()) return nullptr;
  auto& found = *std::prev(after);
  return address < found.first + found.second.nbytes ? &found : nullptr;
}

bool precedes(const Pending& access, const Clock& clock) {
  const auto seen = clock.find(access.stream);
  return seen != clock.end() && seen->second >= access.tick;
}

const Pending* find_unfinished(const void* pointer, size_t nbytes) {
  const auto* start = static_cast<const char*>(pointer);
  const auto* allocation = find_allocation(pointer);
  if (!allocation) return nullptr;
  for (const Pending& access : allocation->second.pending) {
    const bool overlaps = access.start < start + nbytes && start < access.end;
    if (overlaps && !precedes(access, state().finished)) return &access;
  }
  return nullptr;
}

std::string name_of(int owner) {
  return owner >= 0 ? "cuda:" + std::to_string(owner) : "the host or freed memory";
}

cudaError_t check_owner(const CUstream_st* stream, const Work& work, const Access& access) {
  const auto* allocation = find_allocation(access.start);
  const int owner = allocation ? allocation->second.owner : kNowhere;
  if (owner != stream->device && owner != kPinned && !(work.may_cross_devices && owner >= 0)) {
    return violation("wrong device: " + work.label + " on " + name_of(stream->device) +
                         " was given a pointer into " + name_of(owner),
                     cudaErrorIllegalAddress);
  }
  const char* end = static_cast<const char*>(access.start) + access.nbytes;
  if (end > allocation->first + allocation->second.nbytes) {
    return violation("out of bounds: " + work.label, cudaErrorIllegalAddress);
  }
  return cudaSuccess;
}

void book(const CUstream_st* stream, const Work& work, const Access& access) {
  const auto* start = static_cast<const char*>(access.start);
  const char* end = start + access.nbytes;
  auto& pending = find_allocation(start)->second.pending;
  const auto is_settled = [&](const Pending& earlier) {
    if (precedes(earlier, state().finished)) return true;
    if (earlier.end <= start || end <= earlier.start) return false;
    const bool ordered = precedes(earlier, stream->clock);
    if (!ordered && (earlier.writes || access.writes)) {
      violation("race: " + work.label + " does not wait for " + earlier.label +
                    ", which uses the same memory on another stream",
                cudaSuccess);
      return true;
    }
    const bool covered = start <= earlier.start && earlier.end <= end;
    return ordered && covered && (access.writes || !earlier.writes);
  };
  pending.erase(std::remove_if(pending.begin(), pending.end(), is_settled), pending.end());
  pending.push_back({start, end, access.writes, stream, stream->clock.at(stream), work.label});
}

// The null stream and the blocking streams of a device take turns.
void order_implicitly(CUstream_st* stream) {
  if (!stream->blocking) return;
  const CUstream_st* null_stream = state().streams[stream->device];
  for (const CUstream_st* other : state().streams) {
    if (other->device == stream->device && other->blocking &&
        (other == null_stream) != (stream == null_stream)) {
      merge(stream->clock, other->clock);
    }
  }
}

__attribute__((destructor)) void fail_on_unclaimed_violations() {
  if (state().violations.empty()) return;
  fputs("CUDA stand-in: exiting with an error because of the violations above\n", stderr);
  fflush(nullptr);
  _exit(70);
}

}  // namespace

std::recursive_mutex& mutex() { return state().mutex; }
std::vector<std::shared_ptr<Capture>>& captures() { return state().captures; }

Entry& entry(const std::string& name) {
  Lock lock(mutex());
  return state().entries[name];
}

cudaError_t enter(Entry& entry, const char* name) {
  entry.calls.fetch_add(1, std::memory_order_relaxed);
  // torch itself asks for the device in a child, and copes with the error.
  if (state().forked) {
    if (strncmp(name, "cudaGetDevice", 13) == 0) return cudaErrorInitializationError;
    return violation(std::string("call in a forked child: ") + name, cudaErrorInitializationError);
  }
  state().initialised.store(true, std::memory_order_relaxed);
  const auto hook = entry.hook.load();
  return hook ? cudaError_t(hook()) : cudaSuccess;
}

cudaError_t violation(const std::string& text, cudaError_t error) {
  Lock lock(mutex());
  fprintf(stderr, "CUDA stand-in: %s\n", text.c_str());
  state().violations += text + "\n";
  return error;
}

void touch(int device) { state().touched[device] = true; }
bool touched(int device) { return state().touched[device]; }

int bind_context() {
  touch(context = current_device());
  return context;
}

cudaError_t allocate(void** pointer, size_t nbytes, int owner) {
  Lock lock(mutex());
  *pointer = nullptr;
  if (nbytes == 0) return cudaSuccess;
  if (owner >= 0) {
    if (used(owner) + nbytes > capacity(owner)) return cudaErrorMemoryAllocation;
    state().used[owner] += nbytes;
  }
  *pointer = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // Device memory is not handed out zeroed. These bytes read as NaN.
  memset(*pointer, 0xff, std::min(nbytes, size_t{2} << 20));
  state().allocations[static_cast<char*>(*pointer)] = {nbytes, owner, {}};
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  Lock lock(mutex());
  if (!pointer) return cudaSuccess;
  const auto found = state().allocations.find(static_cast<char*>(pointer));
  if (found == state().allocations.end()) {
    return violation("double destroy: memory that is not allocated", cudaErrorInvalidValue);
  }
  if (found->second.owner >= 0) state().used[found->second.owner] -= found->second.nbytes;
  // The addresses stay reserved, so a stale pointer can never look valid.
  mmap(pointer, found->second.nbytes, PROT_NONE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  state().allocations.erase(found);
  return cudaSuccess;
}

int owner_of(const void* pointer) {
  Lock lock(mutex());
  const auto* allocation = find_allocation(pointer);
  return allocation ? allocation->second.owner : kNowhere;
}

size_t capacity(int device) { return state().capacity[device]; }
size_t used(int device) { return state().used[device]; }

CUstream_st* create_stream(bool blocking) {
  Lock lock(mutex());
  return state().streams.emplace_back(new CUstream_st{bind_context(), blocking});
}

CUstream_st* find_stream(cudaStream_t handle, const std::string& label) {
  Lock lock(mutex());
  const auto& streams = state().streams;
  if (reinterpret_cast<uintptr_t>(handle) <= 2) return streams[bind_context()];
  if (std::find(streams.begin(), streams.end(), handle) != streams.end() && handle->alive) {
    return handle;
  }
  violation("dead stream: " + label, cudaSuccess);
  return nullptr;
}

cudaError_t enqueue(CUstream_st* stream, Work work) {
  {
    Lock lock(mutex());
    touch(stream->device);
    auto& accesses = work.accesses;
    accesses.erase(std::remove_if(accesses.begin(), accesses.end(),
                                  [](const Access& access) { return access.nbytes == 0; }),
                   accesses.end());
    for (const Access& access : accesses) {
      if (const cudaError_t error = check_owner(stream, work, access)) return error;
    }
    if (stream->capture) {
      if (stream->capture->invalidated) return cudaErrorStreamCaptureInvalidated;
      stream->capture->work.push_back(std::move(work));
      return cudaSuccess;
    }
    order_implicitly(stream);
    ++stream->clock[stream];
    for (const Access& access : accesses) book(stream, work, access);
  }
  if (work.run) work.run();
  return cudaSuccess;
}

void merge(Clock& into, const Clock& from) {
  for (const auto& [stream, tick] : from) into[stream] = std::max(into[stream], tick);
}

void mark_finished(const Clock& clock) { merge(state().finished, clock); }

cudaError_t synchronize(CUstream_st* stream, const std::string& label) {
  Lock lock(mutex());
  if (stream->capture) return ruin(*stream->capture, label);
  if (const cudaError_t error = require_no_capture(label)) return error;
  order_implicitly(stream);
  mark_finished(stream->clock);
  return cudaSuccess;
}

cudaError_t synchronize_device(int device, const std::string& label) {
  Lock lock(mutex());
  for (CUstream_st* stream : state().streams) {
    if (stream->device != device) continue;
    if (const cudaError_t error = synchronize(stream, label)) return error;
  }
  return cudaSuccess;
}

cudaError_t require_idle(const void* start, size_t nbytes, const std::string& label) {
  Lock lock(mutex());
  const Pending* access = find_unfinished(start, nbytes);
  if (!access) return cudaSuccess;
  return violation("still in use: " + label + " does not wait for " + access->label,
                   cudaErrorUnknown);
}

cudaError_t require_no_capture(const std::string& label) {
  Lock lock(mutex());
  if (capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (const auto& capture : captures()) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != cudaStreamCaptureModeRelaxed
                             : capture->mode == cudaStreamCaptureModeGlobal &&
                                   capture_mode == cudaStreamCaptureModeGlobal;
    if (forbids) return ruin(*capture, label);
  }
  return cudaSuccess;
}

cudaError_t ruin(Capture& capture, const std::string& label) {
  capture.invalidated = true;
  return violation("forbidden during capture: " + label, cudaErrorStreamCaptureUnsupported);
}

// The controls, for binding.py.
extern "C" {

const char* double_take_violations() {
  Lock lock(mutex());
  static thread_local std::string taken;
  taken.clear();
  taken.swap(state().violations);
  return taken.c_str();
}

void double_violation(const char* text) { violation(text, cudaSuccess); }
long double_calls(const char* name) { return entry(name).calls; }
void double_set_hook(const char* name, int (*hook)()) { entry(name).hook = hook; }
int double_initialised() { return state().initialised; }
int double_touched(int device) { return touched(device); }
int double_context() { return context; }
void double_set_capacity(int device, size_t nbytes) { state().capacity[device] = nbytes; }

int double_in_use(const void* start, size_t nbytes) {
  Lock lock(mutex());
  return find_unfinished(start, nbytes) != nullptr;
}

int double_require_idle(const void* start, size_t nbytes, const char* label) {
  return require_idle(start, nbytes, label);
}

// Frees without cudaFree's wait for the device.
int double_release(void* pointer, const char* label) {
  require_no_capture(label);
  return release(pointer);
}

// `run(token)` is called now, or on every replay if the stream is being captured.
int double_enqueue(int device, cudaStream_t handle, const char* label, const Access* accesses,
                   int count, void (*run)(long), long token) {
  const int previous = context;
  context = device;
  CUstream_st* stream = find_stream(handle, label);
  context = previous;
  if (!stream) return cudaErrorInvalidResourceHandle;
  if (stream->device != device) {
    return violation(std::string("wrong device: ") + label + " on " + name_of(device) +
                         " was given a stream of " + name_of(stream->device),
                     cudaErrorInvalidResourceHandle);
  }
  Work work{label, {accesses, accesses + count}, nullptr};
  if (run) work.run = [run, token] { run(token); };
  return enqueue(stream, std::move(work));
}

int double_is_capturing(cudaStream_t handle) {
  Lock lock(mutex());
  const auto& streams = state().streams;
  return std::find(streams.begin(), streams.end(), handle) != streams.end() && handle->capture;
}

}  // extern "C"
}  // namespace model
