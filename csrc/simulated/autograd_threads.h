// Autograd starts one thread per device at the first backward(), and never adds or joins one.
#pragma once
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/engine.h>

#include <thread>

#include "devices.h"

namespace sim {

// The engine has no public way to say this. A subclass may name its protected members.
struct EngineState : torch::autograd::Engine {
  static bool has_started() {
    return get_default_engine().*(&EngineState::thread_pool_shared_) != nullptr;
  }
};

// backward() returns while a device thread still holds the finished task, and dropping that task
// takes the GIL. If Python is finalizing by then, it ends the thread inside a destructor and the
// process aborts. A thread takes tasks in turn, so once it has run one more, which holds nothing
// of Python's, it has dropped all earlier ones. Call this without the GIL.
inline void drain_autograd_threads() {
  if (!EngineState::has_started()) return;
  // A new thread has none of the caller's modes or hooks, which the task would capture.
  std::thread([] {
    for (c10::DeviceIndex device = 0; device < device_count; device++) {
      try {
        auto empty = at::zeros({0}, at::device({kSim, device}).dtype(at::kFloat));
        empty.set_requires_grad(true);
        empty.backward(empty.detach());
      } catch (const std::exception&) {
        return;  // Autograd refuses to run in a forked child, which has no such threads.
      }
    }
  }).join();
}

}  // namespace sim
