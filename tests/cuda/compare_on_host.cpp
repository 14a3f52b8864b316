// Runs the compare kernel's own source on the host. test_kernels.py builds it with sanitizers, so a
// read beyond either range, or a misaligned one, aborts as it would fault on a GPU.
#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "host_kernel.h"
// The kernel itself.
#include "compare.cu"

namespace {

constexpr Size kRoom = 4400;
alignas(64) unsigned char left_room[kRoom], right_room[kRoom];
long checks = 0;

unsigned char* fill(unsigned char* room, Size offset, Size nbytes, int margin) {
  ASAN_UNPOISON_MEMORY_REGION(room, kRoom);
  memset(room, margin, kRoom);
  for (Size i = 0; i < nbytes; ++i) room[offset + i] = (i * 131 + 7) % 256;
  ASAN_POISON_MEMORY_REGION(room + offset + nbytes, kRoom - offset - nbytes);
  return room + offset;
}

void expect(bool differ, const unsigned char* a, const unsigned char* b, Size nbytes,
            unsigned blocks, unsigned threads) {
  unsigned flag = 0, *flag_pointer = &flag;
  void* arguments[] = {&a, &b, &nbytes, &flag_pointer};
  HOST_KERNEL(flag_difference).run({blocks, 1, 1}, {threads, 1, 1}, arguments);
  ++checks;
  if (flag == unsigned(differ)) return;
  printf("wrong for %llu bytes at offsets %td and %td on %u x %u threads\n", nbytes, a - left_room,
         b - right_room, blocks, threads);
  exit(1);
}

// Equal ranges, and then one flipped bit in every `step`th byte, counted from the last.
void sweep(Size left_offset, Size right_offset, Size nbytes, Size step, unsigned blocks,
           unsigned threads) {
  const unsigned char* a = fill(left_room, left_offset, nbytes, 0x00);
  unsigned char* b = fill(right_room, right_offset, nbytes, 0xff);
  expect(false, a, b, nbytes, blocks, threads);
  for (Size back = 0; back < nbytes; back += step) {
    b[nbytes - 1 - back] ^= 1 << back % 8;
    expect(true, a, b, nbytes, blocks, threads);
    b[nbytes - 1 - back] ^= 1 << back % 8;
  }
}

}  // namespace

int main() {
  for (Size left = 0; left <= 16; ++left) {
    for (Size right = 0; right <= 16; ++right) {
      for (Size nbytes = 0; nbytes <= 50; ++nbytes) sweep(left, right, nbytes, 1, 1, 2);
      for (Size nbytes : {255, 1021}) sweep(left, right, nbytes, 17, 3, 5);
      sweep(left, right, 4099, 683, 2, 256);
    }
  }
  printf("%ld checks\n", checks);
}
