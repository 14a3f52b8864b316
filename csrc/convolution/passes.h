// One coil of the Toeplitz convolution: target (+)= conj(coil) · (kernel ⊛ coil · source).
//
// An image has one channel, or one for each row of a basis. The kernel is then a small matrix at
// every frequency, which mixes the channels.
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
  Matrix<T> transposed;  // each channel's padded length by all rows; empty for the first axis
};

template <class T>
struct Operands {
  Kernel<T> kernel;
  const Complex<T>* source;
  const Complex<T>* coil;  // or null
  Complex<T>* target;
  size_t pitch, channel_pitch;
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
    if (pass != 1) return blocks(transposed_.columns, axes_[last_].padded.rows);
    return last_ == 1 ? blocks(length(), axes_[0].padded.rows / channels()) : length();
  }

  void run(size_t pass, size_t part) const {
    if (last_ == 0) return convolve_rows(axes_[0], operands_, 0, 1);
    if (pass == 1) return convolve_transposed(part);
    const Axis<T>& axis = axes_[last_];
    const size_t first = part * axis.padded.rows;
    const size_t count = std::min(axis.padded.rows, transposed_.columns - first);
    for (size_t channel = 0; channel < channels(); ++channel) {
      const Matrix<T> grid = transposed_.slice(channel * length(), length());
      if (pass == 0) {
        for (size_t i = 0; i < count; ++i) load(operands_, channel, stored(first + i), axis, i);
        axis.forward();
        transpose<true>(axis.spectrum, count, grid, first);
      } else {
        transpose<false>(axis.spectrum, count, grid, first);
        axis.inverse();
        for (size_t i = 0; i < count; ++i) store(axis, i, operands_, channel, stored(first + i));
      }
    }
  }

  void run_all() const {
    for (size_t pass = 0; pass < kCount; ++pass)
      for (size_t part = 0, count = parts(pass); part < count; ++part) run(pass, part);
  }

 private:
  static size_t blocks(size_t rows, size_t block) { return (rows + block - 1) / block; }
  size_t channels() const { return operands_.kernel.channels; }
  size_t length() const { return axes_[last_].padded.columns; }

  Operands<T> in_place(Kernel<T> kernel, Complex<T>* rows, size_t pitch) const {
    return {kernel, rows, nullptr, rows, pitch, length() * transposed_.pitch, false, false};
  }

  void convolve_transposed(size_t part) const {
    if (last_ == 1) {
      const size_t block = axes_[0].padded.rows / channels(), first = part * block;
      convolve_rows(axes_[0], in_place(operands_.kernel, transposed_.data, transposed_.pitch),
                    first, std::min(block, length() - first));
    } else {
      const size_t offset = part * axes_[1].padded.columns * axes_[0].padded.columns;
      Passes(axes_, 1, axes_[1].transposed,
             in_place(operands_.kernel.from(offset), transposed_[part], axes_[1].size))
          .run_all();
    }
  }

  // In the block, the channels of a row follow one another.
  static void convolve_rows(const Axis<T>& axis, const Operands<T>& operands, size_t first,
                            size_t count) {
    const size_t length = axis.padded.columns, channels = operands.kernel.channels;
    for (size_t i = 0; i < count; ++i)
      for (size_t k = 0; k < channels; ++k) load(operands, k, first + i, axis, i * channels + k);
    axis.forward();
    for (size_t i = 0; i < count; ++i) {
      const Kernel<T> kernel = operands.kernel.from((first + i) * length);
      if (channels == 1 && !kernel.matrix->sign)
        scale(axis.spectrum[i], kernel.planes + kernel.matrix->real * kernel.plane_size, length);
      else
        mix(kernel, axis.spectrum.slice(i * channels, channels), axis.result.slice(0, channels));
    }
    axis.inverse();
    for (size_t i = 0; i < count; ++i)
      for (size_t k = 0; k < channels; ++k) store(axis, i * channels + k, operands, k, first + i);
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

  static void load(const Operands<T>& from, size_t channel, size_t row, const Axis<T>& axis,
                   size_t slot) {
    const Complex<T>* source = from.source + channel * from.channel_pitch;
    each_stretch(from, row, axis.size, [&](size_t theirs, size_t ours, size_t count) {
      Complex<T>* into = axis.padded[slot] + ours;
      if (from.coil)
        multiply(source + theirs, from.coil + theirs, into, count);
      else
        std::copy_n(source + theirs, count, into);
    });
  }

  static void store(const Axis<T>& axis, size_t slot, const Operands<T>& to, size_t channel,
                    size_t row) {
    Complex<T>* target = to.target + channel * to.channel_pitch;
    each_stretch(to, row, axis.size, [&](size_t theirs, size_t ours, size_t count) {
      const Complex<T>* result = axis.result[slot] + ours;
      if (!to.coil)
        std::copy_n(result, count, target + theirs);
      else if (to.add)
        multiply_conjugate<true>(result, to.coil + theirs, target + theirs, count);
      else
        multiply_conjugate<false>(result, to.coil + theirs, target + theirs, count);
    });
  }

  const Axis<T>* axes_;
  size_t last_;
  Matrix<T> transposed_;
  Operands<T> operands_;
};

}  // namespace devres::convolution
