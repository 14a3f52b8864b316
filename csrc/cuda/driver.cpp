// Asks the CUDA driver about capture, and runs compare.cu through it.
//
// The GIL protects every variable in this file. Calls that can wait are made without it, on
// copies, because the stream being awaited may hold a host function that needs it.
//
// Nothing is unloaded or released: at exit the driver may already be gone, and one context
// reference, one module and one pinned page per device are all there is.
#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <cstdint>

#include "libcuda.h"

namespace devres::cuda {
namespace {

constexpr int kMaxDevices = 128;  // torch keeps a device's index in a signed byte

// The kernel reports through pinned host memory, so a comparison is one launch and one wait, with
// no memset before it and no copy after. Each comparison in flight has a flag to itself.
struct alignas(64) Flag {
  volatile unsigned differs;
};
constexpr int kFlags = 64;  // one for each bit of Device::free_flags

constexpr unsigned kThreadsPerBlock = 256;
constexpr size_t kBytesPerBlock = kThreadsPerBlock * 16;
constexpr size_t kMaxBlocks = 1024;

struct Device {
  int handle;
  Context context;  // the primary context, which is torch's; null until attached
  Function kernel;  // null until loaded
  bool trusted;     // the kernel passed its self-check
  Flag* flags;
  DevicePointer mapped_flags;
  uint64_t free_flags;
};

Driver driver;
bool driver_is_open;
bool forked;
Device devices[kMaxDevices];

// A forked child inherits neither the contexts nor the pinned pages.
void forget_devices() {
  forked = true;
  std::fill(devices, devices + kMaxDevices, Device{});
}

Device* find_attached(int index) {
  return index >= 0 && index < kMaxDevices && devices[index].context ? &devices[index] : nullptr;
}

// Makes a device's context current for a scope. The null stream and a kernel's handle mean
// nothing without it, and a new thread has no context until its first runtime call.
class ContextScope {
 public:
  explicit ContextScope(const Device& device) {
    Context current = nullptr;
    if (driver.current_context(&current) != kSuccess) return;
    if (current == device.context) {
      entered_ = true;
      return;
    }
    // Under another context of the same device, such as a green one, torch's null stream is that
    // context's, and work on ours would not wait for it.
    int handle = 0;
    if (current && (driver.current_device(&handle) != kSuccess || handle == device.handle)) return;
    entered_ = pushed_ = driver.push_context(device.context) == kSuccess;
  }
  ~ContextScope() {
    Context popped;
    if (pushed_) driver.pop_context(&popped);
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

  bool entered() const { return entered_; }

 private:
  bool entered_ = false;
  bool pushed_ = false;
};

// By default a capture anywhere in the process makes waiting or allocating an error, and is ruined
// by the attempt. Our calls touch no capturing stream, so they opt out, as torch's allocator does.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() : exchanged_(driver.exchange_capture_mode(&mode_) == kSuccess) {}
  ~RelaxedCaptureScope() {
    if (exchanged_) driver.exchange_capture_mode(&mode_);
  }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  CaptureMode mode_ = CaptureMode(kRelaxedCapture);
  bool exchanged_;
};

// Needs no GIL. True if the kernel ran to its end.
bool launch_and_wait(const Device& device, Stream stream, const void* a, const void* b,
                     size_t nbytes, DevicePointer flag) {
  const ContextScope context(device);
  if (!context.entered()) return false;
  const RelaxedCaptureScope relaxed;
  unsigned long long size = nbytes;
  void* arguments[] = {&a, &b, &size, &flag};
  const auto blocks = unsigned(std::min(1 + (nbytes - 1) / kBytesPerBlock, kMaxBlocks));
  return driver.launch(device.kernel, blocks, 1, 1, kThreadsPerBlock, 1, 1, 0, stream, arguments,
                       nullptr) == kSuccess &&
         driver.synchronize(stream) == kSuccess;
}

Answer compare(int index, void* stream, const void* a, const void* b, size_t nbytes) {
  if (nbytes == 0) return Answer::Yes;
  if (is_capturing(index, stream) != Answer::No) return Answer::Unknown;
  Device& device = devices[index];
  if (device.free_flags == 0) return Answer::Unknown;
  const int slot = __builtin_ctzll(device.free_flags);
  device.free_flags &= ~(uint64_t{1} << slot);
  device.flags[slot].differs = 0;

  const Device copy = device;
  PyThreadState* thread = PyEval_SaveThread();
  const bool ran = launch_and_wait(copy, static_cast<Stream>(stream), a, b, nbytes,
                                   copy.mapped_flags + slot * sizeof(Flag));
  PyEval_RestoreThread(thread);

  // A launch is refused before it is queued, and a failed wait means a dead stream or context, so
  // nothing can store to the flag later either way.
  const bool differs = device.flags[slot].differs != 0;
  device.free_flags |= uint64_t{1} << slot;
  return !ran ? Answer::Unknown : differs ? Answer::No : Answer::Yes;
}

// What follows serves devres/core/cuda_compare.py.

PyObject* fail(const char* message) {
  PyErr_SetString(PyExc_RuntimeError, message);
  return nullptr;
}

PyObject* fail(const char* action, Result result) {
  const char* name = nullptr;
  if (driver.error_name(result, &name) != kSuccess || !name) name = "an unknown error";
  return PyErr_Format(PyExc_RuntimeError, "%s failed with %s (%d)", action, name, int(result));
}

PyObject* to_python(Answer answer) {
  return answer == Answer::Unknown ? Py_NewRef(Py_None) : PyBool_FromLong(answer == Answer::Yes);
}

template <class Call>
bool find_symbol(void* library, const char* name, Call& call) {
  call = reinterpret_cast<Call>(dlsym(library, name));
  if (!call) PyErr_Format(PyExc_RuntimeError, "the CUDA driver has no %s", name);
  return call != nullptr;
}

bool open_driver() {
  if (driver_is_open) return true;
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) {
    PyErr_Format(PyExc_RuntimeError, "the CUDA driver did not load: %s", dlerror());
    return false;
  }
#define DEVRES_FIND(field, symbol, parameters) \
  if (!find_symbol(library, #symbol, driver.field)) return false;
  DEVRES_DRIVER_CALLS(DEVRES_FIND)
#undef DEVRES_FIND
  if (pthread_atfork(nullptr, nullptr, forget_devices) != 0) {
    PyErr_NoMemory();
    return false;
  }
  driver_is_open = true;
  return true;
}

// Never calls cuInit: torch has, or there would be no device to prepare.
PyObject* py_attach(PyObject*, PyObject* arguments) {
  int index;
  if (!PyArg_ParseTuple(arguments, "i", &index)) return nullptr;
  if (index < 0 || index >= kMaxDevices) return fail("the device's index is out of range");
  if (forked) return fail("CUDA cannot be used in a forked child");
  if (!open_driver()) return nullptr;
  if (devices[index].context) Py_RETURN_NONE;

  int handle = 0;
  Context context = nullptr;
  PyThreadState* thread = PyEval_SaveThread();
  Result result = driver.get_device(&handle, index);
  if (result == kSuccess) result = driver.retain_primary_context(&context, handle);
  PyEval_RestoreThread(thread);
  if (result != kSuccess) return fail("finding the device's context", result);
  devices[index].handle = handle;
  devices[index].context = context;
  Py_RETURN_NONE;
}

// Needs no GIL. Fills in the kernel and the flags, or names the step that failed.
const char* load_kernel(Device& device, const char* ptx, Result& result) {
  const RelaxedCaptureScope relaxed;
  Module module = nullptr;
  void* flags = nullptr;
  if ((result = driver.load_module(&module, ptx)) != kSuccess) return "loading the kernel";
  if ((result = driver.get_function(&device.kernel, module, "flag_difference")) != kSuccess) {
    return "finding the kernel";
  }
  if ((result = driver.allocate_pinned(&flags, kFlags * sizeof(Flag), kPortableAndMapped)) !=
      kSuccess) {
    return "allocating pinned memory";
  }
  if ((result = driver.map_pinned(&device.mapped_flags, flags, 0)) != kSuccess) {
    return "mapping pinned memory";
  }
  device.flags = static_cast<Flag*>(flags);
  device.free_flags = ~uint64_t{0};
  return nullptr;
}

PyObject* py_load_compare(PyObject*, PyObject* arguments) {
  int index;
  const char* ptx;
  if (!PyArg_ParseTuple(arguments, "iy", &index, &ptx)) return nullptr;
  Device* device = find_attached(index);
  if (!device) return fail("the device is not attached");
  if (device->kernel) Py_RETURN_NONE;

  Device loaded = *device;
  const ContextScope context(loaded);
  if (!context.entered()) return fail("torch's context could not be made current");
  Result result{};
  PyThreadState* thread = PyEval_SaveThread();
  const char* failed_step = load_kernel(loaded, ptx, result);
  PyEval_RestoreThread(thread);
  if (failed_step) return fail(failed_step, result);
  if (!device->kernel) *device = loaded;  // else another thread won, and its flags may be in use
  Py_RETURN_NONE;
}

PyObject* py_trust_compare(PyObject*, PyObject* arguments) {
  int index, trusted;
  if (!PyArg_ParseTuple(arguments, "ip", &index, &trusted)) return nullptr;
  Device* device = find_attached(index);
  if (!device || !device->kernel) return fail("the kernel is not loaded");
  device->trusted = trusted;
  Py_RETURN_NONE;
}

PyObject* py_compare(PyObject*, PyObject* arguments) {
  int index;
  unsigned long long stream, a, b, nbytes;
  if (!PyArg_ParseTuple(arguments, "iKKKK", &index, &stream, &a, &b, &nbytes)) return nullptr;
  const Device* device = find_attached(index);
  if (!device || !device->kernel) Py_RETURN_NONE;
  return to_python(compare(index, reinterpret_cast<void*>(stream), reinterpret_cast<void*>(a),
                           reinterpret_cast<void*>(b), nbytes));
}

PyObject* py_is_capturing(PyObject*, PyObject* arguments) {
  int index;
  unsigned long long stream;
  if (!PyArg_ParseTuple(arguments, "iK", &index, &stream)) return nullptr;
  return to_python(is_capturing(index, reinterpret_cast<void*>(stream)));
}

// The mode is the thread's, and needs no context.
PyObject* py_exchange_capture_mode(PyObject*, PyObject* arguments) {
  int wanted;
  if (!PyArg_ParseTuple(arguments, "i", &wanted)) return nullptr;
  auto mode = CaptureMode(wanted);
  if (driver_is_open && !forked) driver.exchange_capture_mode(&mode);
  return PyLong_FromLong(mode);
}

PyMethodDef functions[] = {
    {"cuda_attach", py_attach, METH_VARARGS, "Open the driver and find a device's context."},
    {"cuda_load_compare", py_load_compare, METH_VARARGS, "Load the compare kernel from PTX."},
    {"cuda_trust_compare", py_trust_compare, METH_VARARGS, "Let lookups use the kernel, or not."},
    {"cuda_compare", py_compare, METH_VARARGS, "Run the kernel, trusted or not. None: it did not."},
    {"cuda_is_capturing", py_is_capturing, METH_VARARGS, "Ask the driver. None: it cannot say."},
    {"cuda_exchange_capture_mode", py_exchange_capture_mode, METH_VARARGS,
     "Set this thread's capture mode and return the old one. Without a driver, do nothing."},
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace

Answer is_capturing(int index, void* stream) {
  if (!stream) return Answer::No;  // CUDA refuses to capture the default stream
  // Only attached devices are asked about, so a ROCm stream never reaches NVIDIA's driver.
  const Device* device = find_attached(index);
  if (!device) return Answer::Unknown;
  const ContextScope context(*device);
  CaptureStatus status{};
  if (!context.entered() ||
      driver.capture_status(static_cast<Stream>(stream), &status) != kSuccess) {
    return Answer::Unknown;
  }
  // A capture that has been invalidated has not ended, and still forbids waiting.
  return status == kNotCapturing ? Answer::No : Answer::Yes;
}

Answer equal_bytes(int index, void* stream, const void* a, const void* b, size_t nbytes) {
  const Device* device = find_attached(index);
  return device && device->trusted ? compare(index, stream, a, b, nbytes) : Answer::Unknown;
}

int add_functions(PyObject* module) { return PyModule_AddFunctions(module, functions); }

}  // namespace devres::cuda
