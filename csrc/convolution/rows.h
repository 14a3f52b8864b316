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
  Matrix slice(size_t first, size_t count) const { return {(*this)[first], count, columns, pitch}; }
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

// Spelled out, since GCC would take the values apart and put them together again.
template <class T>
DEVRES_VECTORISED void scale(Complex<T>* __restrict values, const T* __restrict factors,
                             size_t count) {
  typedef T Eight __attribute__((vector_size(8 * sizeof(T))));
  size_t i = 0;
  for (; i + 8 <= count; i += 8) {
    Eight by, low, high;
    __builtin_prefetch(factors + i + count);  // the next row's
    std::memcpy(&by, factors + i, sizeof by);
    std::memcpy(&low, values + i, sizeof low);
    std::memcpy(&high, values + i + 4, sizeof high);
    low *= Eight{by[0], by[0], by[1], by[1], by[2], by[2], by[3], by[3]};
    high *= Eight{by[4], by[4], by[5], by[5], by[6], by[6], by[7], by[7]};
    std::memcpy(values + i, &low, sizeof low);
    std::memcpy(values + i + 4, &high, sizeof high);
  }
  for (; i < count; ++i) values[i] = {values[i].real * factors[i], values[i].imag * factors[i]};
}

// One element of a kernel's matrix: planes[real] + i · sign · planes[imag].
struct Element {
  int real, imag, sign;
};

template <class T>
struct Kernel {
  const T* planes;  // with their axes reversed, which is the order in which the passes meet them
  size_t plane_size;
  const Element* matrix;
  size_t channels;

  Kernel from(size_t offset) const { return {planes + offset, plane_size, matrix, channels}; }
};

// A stretch of one row of `mix`, from column `first` on, summed in `kCount` registers for each
// part. V is a vector of T, or T itself. Inlined by force, so that it gets its caller's instruction
// set.
template <class V, size_t kCount, class T>
[[gnu::always_inline]] inline void mix_stretch(const Kernel<T>& kernel, const Element* row,
                                               Matrix<T> parts, size_t first, Complex<T>* out) {
  constexpr size_t width = sizeof(V) / sizeof(T);
  V real[kCount] = {}, imag[kCount] = {};
  // Adds the channel times the plane, and times sign · i unless the sign is zero.
  const auto add = [&](size_t channel, int plane, int sign) __attribute__((always_inline)) {
    const T* given = reinterpret_cast<const T*>(parts[channel]) + first;
    const T* factors = kernel.planes + plane * kernel.plane_size + first;
    for (size_t j = 0; j < kCount; ++j) {
      // The next row's, but not into the nearest cache, where the planes would evict each other.
      if (j % 2 == 0) __builtin_prefetch(factors + j * width + parts.columns, 0, 2);
      V factor, x, y;
      std::memcpy(&factor, factors + j * width, sizeof(V));
      std::memcpy(&x, given + j * width, sizeof(V));
      std::memcpy(&y, given + j * width + parts.columns, sizeof(V));
      x *= factor, y *= factor;
      if (sign == 0) real[j] += x, imag[j] += y;
      if (sign > 0) real[j] -= y, imag[j] += x;
      if (sign < 0) real[j] += y, imag[j] -= x;
    }
  };
  for (size_t channel = 0; channel < kernel.channels; ++channel) {
    add(channel, row[channel].real, 0);
    if (row[channel].sign > 0) add(channel, row[channel].imag, 1);
    if (row[channel].sign < 0) add(channel, row[channel].imag, -1);
  }
  for (size_t j = 0; j < kCount; ++j) {
    T reals[width], imags[width];
    std::memcpy(reals, &real[j], sizeof(V));
    std::memcpy(imags, &imag[j], sizeof(V));
    for (size_t i = 0; i < width; ++i) out[first + j * width + i] = {reals[i], imags[i]};
  }
}

// Multiplies the rows of `values`, one for each channel, by the kernel's matrix, column by column.
//
// Each row is used by every other, so it pays to take its real and imaginary parts apart first.
template <class T>
DEVRES_VECTORISED void mix(Kernel<T> kernel, Matrix<T> values, Matrix<T> scratch) {
  typedef T Vector __attribute__((vector_size(32)));
  const size_t count = values.columns, width = 4 * sizeof(Vector) / sizeof(T);
  for (size_t channel = 0; channel < kernel.channels; ++channel) {
    const Complex<T>* __restrict given = values[channel];
    T* __restrict parts = reinterpret_cast<T*>(scratch[channel]);
    for (size_t i = 0; i < count; ++i) parts[i] = given[i].real, parts[count + i] = given[i].imag;
  }
  for (size_t channel = 0; channel < kernel.channels; ++channel) {
    const Element* row = kernel.matrix + channel * kernel.channels;
    size_t i = 0;
    for (; i + width <= count; i += width)
      mix_stretch<Vector, 4>(kernel, row, scratch, i, values[channel]);
    for (; i < count; ++i) mix_stretch<T, 1>(kernel, row, scratch, i, values[channel]);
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
