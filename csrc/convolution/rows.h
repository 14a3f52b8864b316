// What happens to rows of complex numbers between two FFTs: products and transposition.
#pragma once

#include <cstddef>
#include <cstring>

// A second copy for AVX2, picked when the library loads. Without FMA, both round alike.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define DEVRES_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define DEVRES_VECTORISED
#endif

namespace devres::convolution {

// std::complex multiplies through a library call, to treat infinities as C does. torch does not.
template <class T>
struct Complex {
  T real, imag;
};

template <class T>
struct Matrix {
  Complex<T>* data;
  size_t rows, columns, pitch;

  Complex<T>* operator[](size_t row) const { return data + row * pitch; }
};

template <class T>
DEVRES_VECTORISED void multiply(const Complex<T>* __restrict a, const Complex<T>* __restrict b,
                                Complex<T>* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    out[i].real = a[i].real * b[i].real - a[i].imag * b[i].imag;
    out[i].imag = a[i].real * b[i].imag + a[i].imag * b[i].real;
  }
}

// out (+)= a · conj(b)
template <bool kAdd, class T>
DEVRES_VECTORISED void multiply_conjugate(const Complex<T>* __restrict a,
                                          const Complex<T>* __restrict b,
                                          Complex<T>* __restrict out, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const T real = a[i].real * b[i].real + a[i].imag * b[i].imag;
    const T imag = a[i].imag * b[i].real - a[i].real * b[i].imag;
    out[i].real = kAdd ? out[i].real + real : real;
    out[i].imag = kAdd ? out[i].imag + imag : imag;
  }
}

// out (+)= values · (real + i · sign · imag), where `imag` is read only if `kComplex`.
//
// Spelled out, since GCC would take the values apart and put them together again.
template <bool kAdd, bool kComplex, class T>
DEVRES_VECTORISED void scale(const Complex<T>* __restrict values, const T* __restrict real,
                             const T* __restrict imag, T sign, Complex<T>* __restrict out,
                             size_t count) {
  typedef T Eight __attribute__((vector_size(8 * sizeof(T))));
  const Eight signs{-sign, sign, -sign, sign, -sign, sign, -sign, sign};
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    Eight a, b = {};
    std::memcpy(&a, real + i, sizeof a);
    if (kComplex) std::memcpy(&b, imag + i, sizeof b);
#pragma GCC unroll 2
    for (size_t j = 0; j < 8; j += 4) {
      Eight v, sum;
      std::memcpy(&v, values + i + j, sizeof v);
      Eight product =
          v * Eight{a[j], a[j], a[j + 1], a[j + 1], a[j + 2], a[j + 2], a[j + 3], a[j + 3]};
      if (kComplex)
        product += Eight{v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]} * signs *
                   Eight{b[j], b[j], b[j + 1], b[j + 1], b[j + 2], b[j + 2], b[j + 3], b[j + 3]};
      if (kAdd) std::memcpy(&sum, out + i + j, sizeof sum), product += sum;
      std::memcpy(out + i + j, &product, sizeof product);
    }
  }
  for (; i < count; ++i) {
    const T a = real[i], b = kComplex ? sign * imag[i] : 0;
    const T re = values[i].real * a - values[i].imag * b;
    const T im = values[i].imag * a + values[i].real * b;
    out[i] = kAdd ? Complex<T>{out[i].real + re, out[i].imag + im} : Complex<T>{re, im};
  }
}

// The side of a square whose rows are a cache line each.
template <class T>
constexpr size_t kTile = 64 / sizeof(Complex<T>);

// Inlined by force, so that it gets its caller's instruction set.
template <class T>
[[gnu::always_inline]] inline void transpose_tile(const Complex<T>* from, size_t from_pitch,
                                                  Complex<T>* to, size_t to_pitch) {
  for (size_t column = 0; column < kTile<T>; ++column)
    for (size_t row = 0; row < kTile<T>; ++row)
      to[column * to_pitch + row] = from[row * from_pitch + column];
}

#if defined(__clang__) || __GNUC__ >= 12
// Twice as fast. Each double only carries the bits of a complex number.
[[gnu::always_inline]] inline void transpose_tile(const Complex<float>* from, size_t from_pitch,
                                                  Complex<float>* to, size_t to_pitch) {
  typedef double Two __attribute__((vector_size(16), aligned(4), may_alias));
  typedef double Four __attribute__((vector_size(32), aligned(4), may_alias));
  for (size_t column = 0; column < kTile<float>; column += 2)
    for (size_t row = 0; row < kTile<float>; row += 4) {
      Two in[4];
      for (size_t i = 0; i < 4; ++i)
        in[i] = *reinterpret_cast<const Two*>(from + (row + i) * from_pitch + column);
      const Four even = __builtin_shufflevector(in[0], in[2], 0, 1, 2, 3);
      const Four odd = __builtin_shufflevector(in[1], in[3], 0, 1, 2, 3);
      Complex<float>* out = to + column * to_pitch + row;
      *reinterpret_cast<Four*>(out) = __builtin_shufflevector(even, odd, 0, 4, 2, 6);
      *reinterpret_cast<Four*>(out + to_pitch) = __builtin_shufflevector(even, odd, 1, 5, 3, 7);
    }
}
#endif

// Copies between the first `count` rows of `block` and the columns of `tall` from `first` on.
template <bool kIntoTall, class T>
DEVRES_VECTORISED void transpose(Matrix<T> block, size_t count, Matrix<T> tall, size_t first) {
  constexpr size_t tile = kTile<T>, ahead = 16;
  const size_t tiled_count = count / tile * tile, tiled_length = tall.rows / tile * tile;
  for (size_t i = 0; i < tiled_count; i += tile)
    for (size_t k = 0; k < tiled_length; k += tile) {
      // No processor foresees steps as long as these.
      if (k + ahead + tile <= tall.rows)
        for (size_t j = 0; j < tile; ++j)
          __builtin_prefetch(tall[k + ahead + j] + first + i, kIntoTall);
      if (kIntoTall)
        transpose_tile(block[i] + k, block.pitch, tall[k] + first + i, tall.pitch);
      else
        transpose_tile(tall[k] + first + i, tall.pitch, block[i] + k, block.pitch);
    }
  for (size_t k = tiled_count == count ? tiled_length : 0; k < tall.rows; ++k)
    for (size_t i = k < tiled_length ? tiled_count : 0; i < count; ++i)
      kIntoTall ? tall[k][first + i] = block[i][k] : block[i][k] = tall[k][first + i];
}

}  // namespace devres::convolution
