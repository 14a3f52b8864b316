// One coil of the Toeplitz convolution: target (+)= conj(coil) · (kernel ⊛ coil · source).
//
// The FFTs are a library's. Each takes a few contiguous rows from one small buffer to another,
// which is what libraries do fastest, and without a long search for a plan.
//
// Three passes handle the last axis. The first transforms a block of rows at a time, and stores
// them as columns. Each row of that transposed grid is an image with one axis less, which the
// second pass convolves in place. The third transforms back. So no FFT is spent on a row that is
// all padding or will be cut, and the padded grid never exists as a whole.
#pragma once

#include <algorithm>

#include "rows.h"

namespace devres::convolution {

constexpr size_t kMaxAxes = 3;

struct Fft {
  void (*execute)(void*);
  void* plan;

  void operator()() const { execute(plan); }
};

// What one thread keeps for one axis.
template <class T>
struct Axis {
  size_t size;
  Matrix<T> padded, spectrum, result;  // a block of rows each; `padded` is zero from `size` on
  Fft forward, inverse;                // from padded to spectrum, and from there to result
  Matrix<T> transposed;                // the padded length by all rows; empty for the first axis
};

template <class T>
struct Operands {
  const T* kernel;  // with its axes reversed, which is the order in which the passes meet them
  const Complex<T>* source;
  const Complex<T>* coil;  // or null
  Complex<T>* target;
  size_t pitch;
  bool add;  // only with a coil
  bool fft_order;
};

// Each pass consists of parts that may run in any order, or at once on several threads' axes.
template <class T>
class Passes {
 public:
  static constexpr size_t kCount = 3;

  Passes(const Axis<T>* axes, size_t last, Matrix<T> transposed, const Operands<T>& operands)
      : axes_(axes), last_(last), transposed_(transposed), operands_(operands) {}

  size_t parts(size_t pass) const {
    if (last_ == 0) return pass == 0;
    if (pass != 1) return blocks(transposed_.columns, axes_[last_]);
    return last_ == 1 ? blocks(transposed_.rows, axes_[0]) : transposed_.rows;
  }

  void run(size_t pass, size_t part) const {
    if (last_ == 0) return convolve_rows(axes_[0], operands_, 0, 1);
    if (pass == 1) return convolve_transposed(part);
    const Axis<T>& axis = axes_[last_];
    const size_t first = part * axis.padded.rows;
    const size_t count = std::min(axis.padded.rows, transposed_.columns - first);
    if (pass == 0) {
      for (size_t i = 0; i < count; ++i) load(operands_, stored(first + i), axis, i);
      axis.forward();
      transpose<true>(axis.spectrum, count, transposed_, first);
    } else {
      transpose<false>(axis.spectrum, count, transposed_, first);
      axis.inverse();
      for (size_t i = 0; i < count; ++i) store(axis, i, operands_, stored(first + i));
    }
  }

  void run_all() const {
    for (size_t pass = 0; pass < kCount; ++pass)
      for (size_t part = 0, count = parts(pass); part < count; ++part) run(pass, part);
  }

 private:
  static size_t blocks(size_t rows, const Axis<T>& axis) {
    return (rows + axis.padded.rows - 1) / axis.padded.rows;
  }

  void convolve_transposed(size_t part) const {
    if (last_ == 1) {
      Complex<T>* rows = transposed_.data;
      const size_t block = axes_[0].padded.rows, first = part * block;
      convolve_rows(axes_[0], {operands_.kernel, rows, nullptr, rows, transposed_.pitch, 0, 0},
                    first, std::min(block, transposed_.rows - first));
    } else {
      Complex<T>* plane = transposed_[part];
      const T* kernel = operands_.kernel + part * axes_[1].padded.columns * axes_[0].padded.columns;
      Passes(axes_, 1, axes_[1].transposed, {kernel, plane, nullptr, plane, axes_[1].size, 0, 0})
          .run_all();
    }
  }

  static void convolve_rows(const Axis<T>& axis, const Operands<T>& operands, size_t first,
                            size_t count) {
    const size_t length = axis.padded.columns;
    for (size_t i = 0; i < count; ++i) load(operands, first + i, axis, i);
    axis.forward();
    for (size_t i = 0; i < count; ++i)
      scale(axis.spectrum[i], operands.kernel + (first + i) * length, length);
    axis.inverse();
    for (size_t i = 0; i < count; ++i) store(axis, i, operands, first + i);
  }

  // Where the operands keep a row of the centred image.
  size_t stored(size_t row) const {
    if (!operands_.fft_order) return row;
    size_t result = 0, step = 1;
    for (size_t index = last_; index--;) {
      const size_t size = axes_[index].size;
      result += (row % size + size - size / 2) % size * step;
      row /= size;
      step *= size;
    }
    return result;
  }

  // Calls `visit(offset in the operands, offset in the centred row, count)`.
  template <class F>
  static void each_stretch(const Operands<T>& operands, size_t row, size_t size, F visit) {
    const size_t start = row * operands.pitch, negative = operands.fft_order ? size / 2 : 0;
    if (negative) visit(start + size - negative, 0, negative);
    visit(start, negative, size - negative);
  }

  static void load(const Operands<T>& from, size_t row, const Axis<T>& axis, size_t slot) {
    each_stretch(from, row, axis.size, [&](size_t theirs, size_t ours, size_t count) {
      Complex<T>* into = axis.padded[slot] + ours;
      if (from.coil)
        multiply(from.source + theirs, from.coil + theirs, into, count);
      else
        std::copy_n(from.source + theirs, count, into);
    });
  }

  static void store(const Axis<T>& axis, size_t slot, const Operands<T>& to, size_t row) {
    each_stretch(to, row, axis.size, [&](size_t theirs, size_t ours, size_t count) {
      const Complex<T>* result = axis.result[slot] + ours;
      if (!to.coil)
        std::copy_n(result, count, to.target + theirs);
      else if (to.add)
        multiply_conjugate<true>(result, to.coil + theirs, to.target + theirs, count);
      else
        multiply_conjugate<false>(result, to.coil + theirs, to.target + theirs, count);
    });
  }

  const Axis<T>* axes_;
  size_t last_;
  Matrix<T> transposed_;
  Operands<T> operands_;
};

}  // namespace devres::convolution
