// The few driver calls that devres makes, declared here so that building needs no CUDA headers.
// tests/cuda/test_kernels.py checks every name, signature and constant against NVIDIA's cuda.h.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace devres::cuda {

using Context = CUctx_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using Stream = CUstream_st*;
using DevicePointer = unsigned long long;

#ifdef CUDA_VERSION
using Result = CUresult;
using CaptureMode = CUstreamCaptureMode;
using CaptureStatus = CUstreamCaptureStatus;
#else
using Result = int;
using CaptureMode = int;
using CaptureStatus = int;
#endif

constexpr int kSuccess = 0;
constexpr int kNotCapturing = 0;
constexpr int kRelaxedCapture = 2;
constexpr unsigned kPortableAndMapped = 0x01 | 0x02;

// X(field, exported symbol, parameters). cuda.h renames some calls to _v2 with macros; the
// unsuffixed symbols exist too, with an older ABI.
#define DEVRES_DRIVER_CALLS(X)                                                               \
  X(error_name, cuGetErrorName, (Result, const char**))                                      \
  X(get_device, cuDeviceGet, (int*, int))                                                    \
  X(retain_primary_context, cuDevicePrimaryCtxRetain, (Context*, int))                       \
  X(current_context, cuCtxGetCurrent, (Context*))                                            \
  X(current_device, cuCtxGetDevice, (int*))                                                  \
  X(push_context, cuCtxPushCurrent_v2, (Context))                                            \
  X(pop_context, cuCtxPopCurrent_v2, (Context*))                                             \
  X(load_module, cuModuleLoadData, (Module*, const void*))                                   \
  X(get_function, cuModuleGetFunction, (Function*, Module, const char*))                     \
  X(allocate_pinned, cuMemHostAlloc, (void**, size_t, unsigned))                             \
  X(map_pinned, cuMemHostGetDevicePointer_v2, (DevicePointer*, void*, unsigned))             \
  X(capture_status, cuStreamIsCapturing, (Stream, CaptureStatus*))                           \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (CaptureMode*))                \
  X(synchronize, cuStreamSynchronize, (Stream))                                              \
  X(launch, cuLaunchKernel,                                                                  \
    (Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, \
     void**, void**))

struct Driver {
#define DEVRES_DECLARE(field, symbol, parameters) Result(*field) parameters;
  DEVRES_DRIVER_CALLS(DEVRES_DECLARE)
#undef DEVRES_DECLARE
};

}  // namespace devres::cuda
