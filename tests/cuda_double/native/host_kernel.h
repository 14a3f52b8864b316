// Lets a .cu file compile for the host, where its threads run one after another. That suits any
// kernel whose threads do not wait for each other.
#pragma once

#include <cstddef>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

#undef __global__
#undef __device__
#define __global__
#define __device__

namespace host_kernel {

struct Index {
  unsigned x, y, z;
};

// Parameters are described by one letter each: r and w for pointers to read and write through,
// and the size in bytes, as a digit, for anything else.
struct Kernel {
  const char* parameters;
  void (*run)(Index grid, Index block, void** arguments);
};

}  // namespace host_kernel

static thread_local host_kernel::Index gridDim, blockDim, blockIdx, threadIdx;

namespace host_kernel {

template <class Step>
static void for_each(Index extent, Index& index, Step step) {
  for (index.z = 0; index.z < extent.z; ++index.z)
    for (index.y = 0; index.y < extent.y; ++index.y)
      for (index.x = 0; index.x < extent.x; ++index.x) step();
}

template <class... Parameters, size_t... I>
static void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
  for_each(gridDim, blockIdx, [&] {
    for_each(blockDim, threadIdx, [&] { kernel(*static_cast<Parameters*>(arguments[I])...); });
  });
}

template <class T>
constexpr char letter() {
  static_assert(sizeof(T) <= 8);
  if (!std::is_pointer_v<T>) return char('0' + sizeof(T));
  return std::is_const_v<std::remove_pointer_t<T>> ? 'r' : 'w';
}

template <auto kernel, class... Parameters>
static Kernel describe(void (*)(Parameters...)) {
  static const char parameters[] = {letter<Parameters>()..., 0};
  return {parameters, [](Index grid, Index block, void** arguments) {
            gridDim = grid;
            blockDim = block;
            call(kernel, arguments, std::index_sequence_for<Parameters...>{});
          }};
}

}  // namespace host_kernel

#define HOST_KERNEL(name) host_kernel::describe<name>(name)
