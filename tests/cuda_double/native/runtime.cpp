// The CUDA runtime's devices, memory and launches. A call that is not defined here or in
// streams.cpp reaches NVIDIA's runtime, which finds no driver and returns an error.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <utility>

#include "model.h"

using namespace model;
using Status = cudaError_t;

namespace {

Status check_index(int device) {
  return device >= 0 && device < visible_devices() ? cudaSuccess : cudaErrorInvalidDevice;
}

Status refuse_launch() {
  return last_error =
             violation("unexpected launch: a kernel through the runtime", cudaErrorNotSupported);
}

Status copy(void* to, const void* from, size_t nbytes, CUstream_st* stream) {
  Work work{"a copy", {}, [=] { memmove(to, from, nbytes); }, true};
  const int source = owner_of(from), target = owner_of(to);
  if (source != kNowhere) work.accesses.push_back({from, nbytes, false});
  if (target != kNowhere) work.accesses.push_back({to, nbytes, true});
  if (source >= 0 && target < 0) ++entry("copy to host").calls;
  if (source < 0 && target >= 0) ++entry("copy to device").calls;
  TRY(enqueue(stream, std::move(work)))
  // Only a copy into pinned memory returns before it is done.
  return target == kNowhere ? synchronize(stream, "a copy to pageable memory") : cudaSuccess;
}

}  // namespace

extern "C" {

Status cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
Status cudaPeekAtLastError() { return last_error; }
Status cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
Status cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

Status cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned,
                                        unsigned long long,
                                        cudaDriverEntryPointQueryResult* found) {
  *function = dlsym(RTLD_DEFAULT, symbol);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

Status cudaGetDeviceCount(int* count) {
  ENTER
  *count = visible_devices();
  return cudaSuccess;
}

Status cudaGetDevice(int* device) {
  ENTER
  *device = current_device();
  return cudaSuccess;
}

// Since CUDA 12 this creates the device's context, and so takes memory there.
Status cudaSetDevice(int device) {
  ENTER
  TRY(check_index(device))
  touch(context = device);
  return cudaSuccess;
}

Status cudaDeviceSynchronize() {
  ENTER
  TRY(synchronize_device(bind_context(), __func__))
  return cudaSuccess;
}

Status cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  ENTER
  TRY(check_index(device))
  *properties = {};
  strcpy(properties->name, "CUDA stand-in");
  properties->major = 9;
  properties->totalGlobalMem = capacity(device);
  properties->warpSize = 32;
  properties->multiProcessorCount = 1;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  for (int axis = 0; axis < 3; ++axis) {
    properties->maxGridSize[axis] = 65535;
    properties->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

Status cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  ENTER
  TRY(check_index(device))
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0;
  return cudaSuccess;
}

Status cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

Status cudaMemGetInfo(size_t* free, size_t* total) {
  ENTER
  const int device = bind_context();
  *total = capacity(device);
  *free = *total > used(device) ? *total - used(device) : 0;
  return cudaSuccess;
}

Status cudaMalloc(void** pointer, size_t nbytes) {
  ENTER
  TRY(require_no_capture(__func__))
  TRY(allocate(pointer, nbytes, bind_context()))
  return cudaSuccess;
}

Status cudaFree(void* pointer) {
  ENTER
  const int owner = owner_of(pointer);
  if (owner >= 0) TRY(synchronize_device(owner, __func__))
  if (!pointer) bind_context();
  TRY(release(pointer))
  return cudaSuccess;
}

Status cudaHostAlloc(void** pointer, size_t nbytes, unsigned) {
  ENTER
  bind_context();
  TRY(require_no_capture(__func__))
  return allocate(pointer, nbytes, kPinned);
}

Status cudaFreeHost(void* pointer) {
  ENTER
  return release(pointer);
}

Status cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  ENTER
  const int owner = owner_of(pointer);
  *attributes = {};
  attributes->device = owner >= 0 ? owner : owner == kPinned ? 0 : cudaInvalidDeviceId;
  if (owner != kNowhere) attributes->devicePointer = const_cast<void*>(pointer);
  if (owner < 0) attributes->hostPointer = const_cast<void*>(pointer);
  if (owner != kNowhere) attributes->type = owner >= 0 ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  return cudaSuccess;
}

Status cudaMemcpyAsync(void* to, const void* from, size_t nbytes, cudaMemcpyKind,
                       cudaStream_t handle) {
  ENTER
  FIND_STREAM(stream, handle)
  return copy(to, from, nbytes, stream);
}

Status cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t nbytes,
                           cudaStream_t handle) {
  return cudaMemcpyAsync(to, from, nbytes, cudaMemcpyDefault, handle);
}

Status cudaMemcpy(void* to, const void* from, size_t nbytes, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, nbytes, kind, nullptr))
  return cudaStreamSynchronize(nullptr);
}

Status cudaMemsetAsync(void* start, int value, size_t nbytes, cudaStream_t handle) {
  ENTER
  FIND_STREAM(stream, handle)
  TRY(enqueue(stream, {__func__, {{start, nbytes, true}}, [=] { memset(start, value, nbytes); }}))
  return cudaSuccess;
}

// torch's own kernels cannot run here. cpu_kernels.py stands in for them before they get this far.
Status cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_launch();
}
Status __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t) {
  return refuse_launch();
}
Status cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return refuse_launch();
}
Status __cudaGetKernel(cudaKernel_t*, const void*) { return cudaSuccess; }

}  // extern "C"
