// The driver calls that torch, CuPy and devres make. Unlike the runtime's, they fail on a thread
// that has no context. A kernel runs only if its source has been compiled for the host.
#include <cuda.h>

#include <cstring>

#include "model.h"
// After NVIDIA's headers, whose qualifiers it redefines.
#include "host_kernel.h"
// The kernel itself.
#include "compare.cu"

using namespace model;
using Status = CUresult;

struct CUctx_st {
  int device;
};

struct CUmod_st {
  int device;
};

struct CUfunc_st {
  int device;
  std::string name;
};

namespace {

CUctx_st contexts[kDevices] = {{0}, {1}};
thread_local std::vector<int> outer_contexts;

std::map<std::string, host_kernel::Kernel>& kernels() {
  static auto& kernels = *new std::map<std::string, host_kernel::Kernel>{
      {"flag_difference", HOST_KERNEL(flag_difference)}};
  return kernels;
}

Status report(const std::string& text, Status status) {
  violation(text, cudaSuccess);
  return status;
}

// The two APIs share their error numbers, but the driver keeps no last error.
template <class Call>
Status through_runtime(Call call) {
  const cudaError_t previous = last_error;
  const cudaError_t error = call();
  last_error = previous;
  return Status(error);
}

}  // namespace

#undef TRY
#define TRY(call) \
  if (const cudaError_t error_ = (call)) return Status(error_);

#define NEED_CONTEXT       \
  if (context == kNowhere) \
    return report(std::string("no context: ") + __func__, CUDA_ERROR_INVALID_CONTEXT);

extern "C" {

// A null kernel undoes this.
void double_set_kernel(const char* name, const host_kernel::Kernel* kernel) {
  Lock lock(mutex());
  kernels().erase(name);
  if (kernel) kernels()[name] = *kernel;
  kernels().emplace("flag_difference", HOST_KERNEL(flag_difference));
}

Status cuGetErrorName(Status, const char** name) {
  return *name = "CUDA_STAND_IN_ERROR", CUDA_SUCCESS;
}
Status cuGetErrorString(Status error, const char** text) { return cuGetErrorName(error, text); }

Status cuDeviceGet(CUdevice* device, int index) {
  ENTER
  *device = index;
  return index >= 0 && index < visible_devices() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

Status cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = touched(device);
  return CUDA_SUCCESS;
}

Status cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice device) {
  ENTER
  touch(device);
  *primary = &contexts[device];
  return CUDA_SUCCESS;
}

Status cuCtxGetCurrent(CUcontext* current) {
  ENTER
  *current = context == kNowhere ? nullptr : &contexts[context];
  return CUDA_SUCCESS;
}

Status cuCtxSetCurrent(CUcontext current) {
  ENTER
  context = current ? current->device : kNowhere;
  return CUDA_SUCCESS;
}

Status cuCtxPushCurrent(CUcontext pushed) {
  ENTER
  outer_contexts.push_back(std::exchange(context, pushed->device));
  return CUDA_SUCCESS;
}

Status cuCtxPopCurrent(CUcontext* popped) {
  ENTER
  if (outer_contexts.empty())
    return report("no context: cuCtxPopCurrent", CUDA_ERROR_INVALID_CONTEXT);
  if (popped) *popped = &contexts[context];
  context = outer_contexts.back();
  outer_contexts.pop_back();
  return CUDA_SUCCESS;
}

Status cuCtxGetDevice(CUdevice* device) {
  ENTER
  *device = context;
  return context == kNowhere ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

Status cuMemHostAlloc(void** pointer, size_t nbytes, unsigned) {
  ENTER
  NEED_CONTEXT
  TRY(require_no_capture(__func__))
  return Status(allocate(pointer, nbytes, kPinned));
}

Status cuMemHostGetDevicePointer(CUdeviceptr* mapped, void* pointer, unsigned) {
  ENTER
  NEED_CONTEXT
  *mapped = reinterpret_cast<CUdeviceptr>(pointer);
  return owner_of(pointer) == kPinned ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

Status cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Status(
      cudaThreadExchangeStreamCaptureMode(reinterpret_cast<cudaStreamCaptureMode*>(mode)));
}

Status cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  ENTER
  NEED_CONTEXT
  return through_runtime([&] {
    return cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status));
  });
}

Status cuStreamSynchronize(CUstream handle) {
  ENTER
  NEED_CONTEXT
  FIND_STREAM(stream, handle)
  return Status(synchronize(stream, __func__));
}

Status cuModuleLoadData(CUmodule* module, const void*) {
  ENTER
  NEED_CONTEXT
  *module = new CUmod_st{context};
  return CUDA_SUCCESS;
}

Status cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

Status cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER
  *function = new CUfunc_st{module->device, name};
  return CUDA_SUCCESS;
}

Status cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                      unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                      CUstream handle, void** arguments, void**) {
  ENTER
  NEED_CONTEXT
  FIND_STREAM(stream, handle)
  if (function->device != context || stream->device != context) {
    return report("wrong device: " + function->name + " was launched in another device's context",
                  CUDA_ERROR_INVALID_HANDLE);
  }
  const unsigned threads = block_x * block_y * block_z;
  if (!grid_x || !grid_y || !grid_z || !threads || threads > 1024) return CUDA_ERROR_INVALID_VALUE;

  host_kernel::Kernel kernel;
  {
    Lock lock(mutex());
    const auto found = kernels().find(function->name);
    if (found == kernels().end()) {
      return report("unexpected launch: " + function->name, CUDA_ERROR_NOT_SUPPORTED);
    }
    kernel = found->second;
  }

  // Arguments are copied at the launch. How far a pointer reaches is known only for our kernel.
  Work work{function->name};
  std::vector<uint64_t> values;
  for (const char* letter = kernel.parameters; *letter; ++letter) {
    const bool is_pointer = *letter == 'r' || *letter == 'w';
    uint64_t value = 0;
    memcpy(&value, arguments[values.size()], is_pointer ? sizeof(void*) : *letter - '0');
    values.push_back(value);
    if (is_pointer && value)
      work.accesses.push_back({reinterpret_cast<void*>(value), 1, *letter == 'w'});
  }
  if (function->name == "flag_difference") {
    for (Access& access : work.accesses)
      access.nbytes = access.writes ? sizeof(unsigned) : values[2];
  }
  work.run = [=]() mutable {
    std::vector<void*> pointers;
    for (uint64_t& value : values) pointers.push_back(&value);
    kernel.run({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, pointers.data());
  };
  return Status(enqueue(stream, std::move(work)));
}

}  // extern "C"
