// cuFFT's contiguous complex transforms, by the direct sum along each axis. As in cuFFT, a plan
// belongs to the context that was current when it was made, and overwrites its work area.
#include <cufft.h>

#include <complex>
#include <cstring>

#include "model.h"

using namespace model;
using Status = cufftResult;

#undef TRY
#define TRY(call)                        \
  if (const cudaError_t error_ = (call)) \
    return error_ == cudaErrorMemoryAllocation ? CUFFT_ALLOC_FAILED : CUFFT_EXEC_FAILED;

namespace {

struct Plan {
  int device;
  bool alive = true;
  std::vector<int> shape;
  size_t count = 0;  // of elements, over the whole batch
  cufftType type;
  size_t work_nbytes = 0;
  void* work_area = nullptr;
  void* tables = nullptr;  // the plan's own device memory, through which its use is tracked
  cudaStream_t stream = nullptr;
};

std::vector<Plan*>& plans = *new std::vector<Plan*>;

Plan* find_plan(cufftHandle handle, const std::string& label) {
  Lock lock(mutex());
  Plan* plan = handle > 0 && size_t(handle) <= plans.size() ? plans[handle - 1] : nullptr;
  if (!plan || !plan->alive) {
    violation((label == "cufftDestroy" ? "double destroy: " : "dead plan: ") + label, cudaSuccess);
    return nullptr;
  }
  if (plan->device != context) {
    violation((context == kNowhere ? "no context: " : "wrong device: ") + label, cudaSuccess);
    if (label != "cufftDestroy") return nullptr;  // a destructor could do nothing with the error
  }
  return plan;
}

#define FIND_PLAN                           \
  Plan* plan = find_plan(handle, __func__); \
  if (!plan) return CUFFT_INVALID_PLAN;

template <class Real>
void transform(const Plan& plan, const std::complex<Real>* in, std::complex<Real>* out, int sign) {
  std::vector<std::complex<double>> from(in, in + plan.count), to(plan.count);
  size_t stride = 1;
  for (auto axis = plan.shape.rbegin(); axis != plan.shape.rend(); stride *= *axis++) {
    const size_t length = *axis;
    std::vector<std::complex<double>> roots(length);
    for (size_t k = 0; k < length; ++k) roots[k] = std::polar(1.0, sign * 2 * M_PI * k / length);
    for (size_t i = 0; i < plan.count; ++i) {
      const size_t k = i / stride % length;
      to[i] = 0;
      for (size_t n = 0; n < length; ++n)
        to[i] += from[i - k * stride + n * stride] * roots[k * n % length];
    }
    from.swap(to);
  }
  std::copy(from.begin(), from.end(), out);
  memset(plan.work_area, 0xff, plan.work_nbytes);
}

template <class Real>
Status execute(const Plan* plan, cufftType type, void* in, void* out, int sign) {
  using Complex = std::complex<Real>;
  if (plan->type != type || !plan->work_area) return CUFFT_INVALID_PLAN;
  if ((uintptr_t(in) | uintptr_t(out)) % sizeof(Complex)) return CUFFT_INVALID_VALUE;
  CUstream_st* stream = find_stream(plan->stream, "a cuFFT transform");
  if (!stream) return CUFFT_EXEC_FAILED;
  const size_t nbytes = plan->count * sizeof(Complex);
  TRY(enqueue(stream, {"a cuFFT transform",
                       {{in, nbytes, false},
                        {out, nbytes, true},
                        {plan->work_area, plan->work_nbytes, true},
                        {plan->tables, 1, false}},
                       [copy = *plan, in, out, sign] {
                         transform(copy, static_cast<Complex*>(in), static_cast<Complex*>(out),
                                   sign);
                       }}))
  return CUFFT_SUCCESS;
}

}  // namespace

extern "C" {

int double_live_cufft_plans() {
  Lock lock(mutex());
  int count = 0;
  for (const Plan* plan : plans) count += plan->alive;
  return count;
}

Status cufftCreate(cufftHandle* handle) {
  ENTER
  Lock lock(mutex());
  plans.push_back(new Plan{bind_context()});
  *handle = int(plans.size());
  return CUFFT_SUCCESS;
}

Status cufftDestroy(cufftHandle handle) {
  ENTER
  FIND_PLAN
  require_idle(plan->tables, 1, __func__);
  require_no_capture(__func__);
  plan->alive = false;
  TRY(release(plan->tables))
  return CUFFT_SUCCESS;
}

Status cufftSetAutoAllocation(cufftHandle, int automatic) {
  return automatic ? CUFFT_NOT_SUPPORTED : CUFFT_SUCCESS;
}

Status cufftSetWorkArea(cufftHandle handle, void* work_area) {
  ENTER
  FIND_PLAN
  plan->work_area = work_area;
  return CUFFT_SUCCESS;
}

Status cufftSetStream(cufftHandle handle, cudaStream_t stream_handle) {
  ENTER
  FIND_PLAN
  const CUstream_st* stream = find_stream(stream_handle, __func__);
  if (!stream) return CUFFT_INVALID_VALUE;
  if (stream->device != plan->device)
    TRY(violation("wrong device: cufftSetStream", cudaErrorInvalidValue))
  plan->stream = stream_handle;
  return CUFFT_SUCCESS;
}

Status cufftMakePlanMany(cufftHandle handle, int rank, int* shape, int* in_layout, int in_stride,
                         int, int* out_layout, int out_stride, int, cufftType type, int batch,
                         size_t* work_nbytes) {
  ENTER
  FIND_PLAN
  if (rank < 1 || rank > 3 || batch < 1) return CUFFT_INVALID_SIZE;
  if ((in_layout && in_stride != 1) || (out_layout && out_stride != 1)) return CUFFT_NOT_SUPPORTED;
  if (type != CUFFT_C2C && type != CUFFT_Z2Z) return CUFFT_NOT_SUPPORTED;
  TRY(require_no_capture(__func__))
  TRY(allocate(&plan->tables, 4096, plan->device))
  plan->shape.assign(shape, shape + rank);
  plan->type = type;
  plan->count = batch;
  for (int length : plan->shape) plan->count *= length;
  *work_nbytes = plan->work_nbytes = plan->count * (type == CUFFT_C2C ? 8 : 16);
  return CUFFT_SUCCESS;
}

Status cufftMakePlan1d(cufftHandle handle, int length, cufftType type, int batch,
                       size_t* work_nbytes) {
  return cufftMakePlanMany(handle, 1, &length, nullptr, 1, 0, nullptr, 1, 0, type, batch,
                           work_nbytes);
}

Status cufftExecC2C(cufftHandle handle, cufftComplex* in, cufftComplex* out, int sign) {
  ENTER
  FIND_PLAN
  return execute<float>(plan, CUFFT_C2C, in, out, sign);
}

Status cufftExecZ2Z(cufftHandle handle, cufftDoubleComplex* in, cufftDoubleComplex* out, int sign) {
  ENTER
  FIND_PLAN
  return execute<double>(plan, CUFFT_Z2Z, in, out, sign);
}

}  // extern "C"
