// Compares a source with its snapshot where they lie. compare.ptx is this file, compiled by
// tests/cuda_double/write_ptx.py; the tests also compile it for the host and run it there.
//
// Threads share nothing and only ever store 1, so the result needs no atomics and no reduction.

namespace {

using Size = unsigned long long;

struct alignas(16) Wide {
  unsigned long long low, high;
  __device__ bool operator!=(const Wide& other) const {
    return ((low ^ other.low) | (high ^ other.high)) != 0;
  }
};

// This thread's share of `count` words. Neighbouring threads read neighbouring words.
template <class Word>
__device__ bool words_differ(const unsigned char* a, const unsigned char* b, Size count) {
  const Size stride = Size(gridDim.x) * blockDim.x;
  for (Size i = Size(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += stride) {
    const Word left = reinterpret_cast<const Word*>(a)[i];
    const Word right = reinterpret_cast<const Word*>(b)[i];
    if (left != right) return true;
  }
  return false;
}

// Bytes up to the first aligned word, whole words, then the bytes left over.
template <class Word>
__device__ bool ranges_differ(const unsigned char* a, const unsigned char* b, Size nbytes) {
  Size head = (0 - reinterpret_cast<Size>(a)) % sizeof(Word);
  if (head > nbytes) head = nbytes;
  const Size words = (nbytes - head) / sizeof(Word);
  const Size tail = head + words * sizeof(Word);
  return words_differ<unsigned char>(a, b, head) || words_differ<Word>(a + head, b + head, words) ||
         words_differ<unsigned char>(a + tail, b + tail, nbytes - tail);
}

}  // namespace

// Sets *flag to 1 if the ranges differ, and otherwise leaves it. Any one-dimensional grid will do.
extern "C" __global__ void flag_difference(const unsigned char* a, const unsigned char* b,
                                           Size nbytes, unsigned* flag) {
  // A misaligned load is a fault on the GPU, so the word must suit both addresses at once.
  const Size skew = reinterpret_cast<Size>(a) ^ reinterpret_cast<Size>(b);
  const bool differ = skew % sizeof(Wide) == 0       ? ranges_differ<Wide>(a, b, nbytes)
                      : skew % sizeof(unsigned) == 0 ? ranges_differ<unsigned>(a, b, nbytes)
                                                     : words_differ<unsigned char>(a, b, nbytes);
  if (differ) *flag = 1;
}
