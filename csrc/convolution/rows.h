// What happens to rows of complex numbers between two FFTs.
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

// Spelled out, since GCC would take the values apart and put them together again.
template <class T>
DEVRES_VECTORISED void scale(Complex<T>* __restrict values, const T* __restrict factors,
                             size_t count) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  size_t i = 0;
  for (; i + 4 <= count; i += 4) {
    Four by, low, high;
    std::memcpy(&by, factors + i, sizeof by);
    std::memcpy(&low, values + i, sizeof low);
    std::memcpy(&high, values + i + 2, sizeof high);
    low *= Four{by[0], by[0], by[1], by[1]};
    high *= Four{by[2], by[2], by[3], by[3]};
    std::memcpy(values + i, &low, sizeof low);
    std::memcpy(values + i + 2, &high, sizeof high);
  }
  for (; i < count; ++i) values[i] = {values[i].real * factors[i], values[i].imag * factors[i]};
}

// The columns of a tall matrix are visited a cache line at a time, in an order that no processor
// foresees.
constexpr size_t kLine = 64, kRowsAhead = 16;

// Rows [0, count) of `block` become the columns of `tall` from `first` on.
template <class T>
DEVRES_VECTORISED void rows_to_columns(Matrix<T> block, size_t count, Matrix<T> tall,
                                       size_t first) {
  constexpr size_t width = kLine / sizeof(Complex<T>);
  size_t done = 0;
  for (; done + width <= count; done += width)
    for (size_t k = 0; k < tall.rows; ++k) {
      if (k + kRowsAhead < tall.rows) __builtin_prefetch(tall[k + kRowsAhead] + first + done, 1);
      for (size_t i = done; i < done + width; ++i)
        std::memcpy(tall[k] + first + i, block[i] + k, sizeof(Complex<T>));
    }
  for (; done < count; ++done)
    for (size_t k = 0; k < tall.rows; ++k) tall[k][first + done] = block[done][k];
}

// The reverse.
template <class T>
DEVRES_VECTORISED void columns_to_rows(Matrix<T> tall, size_t first, size_t count,
                                       Matrix<T> block) {
  constexpr size_t width = kLine / sizeof(Complex<T>);
  size_t done = 0;
  for (; done + width <= count; done += width)
    for (size_t k = 0; k < tall.rows; ++k) {
      if (k + kRowsAhead < tall.rows) __builtin_prefetch(tall[k + kRowsAhead] + first + done);
      for (size_t i = done; i < done + width; ++i)
        std::memcpy(block[i] + k, tall[k] + first + i, sizeof(Complex<T>));
    }
  for (; done < count; ++done)
    for (size_t k = 0; k < tall.rows; ++k) block[done][k] = tall[k][first + done];
}

}  // namespace devres::convolution
