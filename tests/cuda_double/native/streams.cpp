// The CUDA runtime's streams, events and graphs.
#include <algorithm>
#include <chrono>
#include <utility>

#include "model.h"

using namespace model;
using Status = cudaError_t;

// Like streams, events and graphs are never freed, so a dead handle stays recognisable.
struct CUevent_st {
  int device;
  bool alive = true;
  bool recorded = false;
  Clock clock;
  std::shared_ptr<Capture> capture;
  std::chrono::steady_clock::time_point time;
};

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUgraphExec_st {
  std::vector<Work> work;
};

namespace {

Status check_alive(cudaEvent_t event, const char* label) {
  if (event && event->alive) return cudaSuccess;
  return violation(std::string("dead event: ") + label, cudaErrorInvalidResourceHandle);
}

bool is_under_way(const std::shared_ptr<Capture>& capture) {
  return std::find(captures().begin(), captures().end(), capture) != captures().end();
}

Status wait_for(cudaEvent_t event, const char* label) {
  Lock lock(mutex());
  TRY(check_alive(event, label))
  if (is_under_way(event->capture)) TRY(ruin(*event->capture, label))
  TRY(require_no_capture(label))
  mark_finished(event->clock);
  return cudaSuccess;
}

// The streams that each capture has spread to, its origin included.
std::multimap<Capture*, CUstream_st*>& members = *new std::multimap<Capture*, CUstream_st*>;

void join(CUstream_st* stream, const std::shared_ptr<Capture>& capture) {
  stream->capture = capture;
  members.emplace(capture.get(), stream);
}

}  // namespace

extern "C" {

Status cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

Status cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  ENTER
  *stream = create_stream(!(flags & cudaStreamNonBlocking));
  return cudaSuccess;
}

Status cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

Status cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
Status cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }

Status cudaStreamDestroy(cudaStream_t handle) {
  ENTER
  FIND_STREAM(stream, handle)
  Lock lock(mutex());
  stream->alive = false;
  return cudaSuccess;
}

Status cudaStreamSynchronize(cudaStream_t handle) {
  ENTER
  FIND_STREAM(stream, handle)
  TRY(synchronize(stream, __func__))
  return cudaSuccess;
}

// A query always finds the work done, and so tells the host as much as waiting would.
Status cudaStreamQuery(cudaStream_t handle) {
  ENTER
  FIND_STREAM(stream, handle)
  TRY(synchronize(stream, __func__))
  return cudaSuccess;
}

Status cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  ENTER
  *event = new CUevent_st{bind_context()};
  return cudaSuccess;
}

Status cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

Status cudaEventDestroy(cudaEvent_t event) {
  ENTER
  Lock lock(mutex());
  if (!event->alive) TRY(violation("double destroy: an event", cudaErrorInvalidResourceHandle))
  *event = {event->device, false};
  return cudaSuccess;
}

Status cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  ENTER
  FIND_STREAM(stream, handle)
  Lock lock(mutex());
  TRY(check_alive(event, __func__))
  if (event->device != stream->device) {
    TRY(violation("wrong device: an event recorded on another device's stream",
                  cudaErrorInvalidResourceHandle))
  }
  if (!stream->capture) TRY(enqueue(stream, {__func__}))
  *event = {
      event->device, true, true, stream->clock, stream->capture, std::chrono::steady_clock::now()};
  return cudaSuccess;
}

Status cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t handle, unsigned) {
  return cudaEventRecord(event, handle);
}

Status cudaEventQuery(cudaEvent_t event) {
  ENTER
  return wait_for(event, __func__);
}

Status cudaEventSynchronize(cudaEvent_t event) {
  ENTER
  return wait_for(event, __func__);
}

Status cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return cudaSuccess;
}

Status cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  ENTER
  FIND_STREAM(stream, handle)
  Lock lock(mutex());
  TRY(check_alive(event, __func__))
  if (!event->recorded) return cudaSuccess;
  if (stream->capture && event->capture != stream->capture) {
    TRY(ruin(*stream->capture, "waiting for an event from outside the capture"))
  }
  if (!is_under_way(event->capture)) {
    merge(stream->clock, event->clock);
  } else if (reinterpret_cast<uintptr_t>(handle) <= 2) {
    TRY(ruin(*event->capture, "making the null stream wait for captured work"))
  } else if (!stream->capture) {
    join(stream, event->capture);
  }
  return cudaSuccess;
}

Status cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

Status cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  ENTER
  if (reinterpret_cast<uintptr_t>(handle) <= 1) TRY(cudaErrorStreamCaptureUnsupported)
  FIND_STREAM(stream, handle)
  Lock lock(mutex());
  if (stream->capture) TRY(cudaErrorIllegalState)
  static unsigned long long count = 0;
  join(stream, captures().emplace_back(new Capture{std::this_thread::get_id(), mode, ++count}));
  return cudaSuccess;
}

Status cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  ENTER
  FIND_STREAM(stream, handle)
  Lock lock(mutex());
  const std::shared_ptr<Capture> capture = stream->capture;
  if (!capture) TRY(cudaErrorIllegalState)
  const auto [first, last] = members.equal_range(capture.get());
  for (auto member = first; member != last; ++member) member->second->capture = nullptr;
  members.erase(first, last);
  captures().erase(std::find(captures().begin(), captures().end(), capture));
  *graph = nullptr;
  if (capture->invalidated) TRY(cudaErrorStreamCaptureInvalidated)
  *graph = new CUgraph_st{std::move(capture->work)};
  return cudaSuccess;
}

Status cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                const cudaGraphEdgeData**, size_t*) {
  ENTER
  FIND_STREAM(stream, handle)
  Lock lock(mutex());
  *status = !stream->capture               ? cudaStreamCaptureStatusNone
            : stream->capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                           : cudaStreamCaptureStatusActive;
  if (id && stream->capture) *id = stream->capture->id;
  if (graph) *graph = nullptr;
  return cudaSuccess;
}

Status cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

Status cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

Status cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                     unsigned long long) {
  *executable = new CUgraphExec_st{graph->work};
  return cudaSuccess;
}

// Replaying checks every pointer again, so memory freed since the capture is noticed.
Status cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  ENTER
  FIND_STREAM(stream, handle)
  for (const Work& work : executable->work) TRY(enqueue(stream, work))
  return cudaSuccess;
}

Status cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
Status cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

}  // extern "C"
