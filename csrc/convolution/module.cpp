// devres.nufft._convolution: the loops around the FFTs of `normal` on the CPU, without the GIL.
//
// It keeps nothing between calls. devres/nufft/convolution/ makes the buffers and the plans.
#include <deque>

#include "../capi.h"
#include "passes.h"
#include "team.h"

namespace devres::convolution {
namespace {

bool require(bool condition, const char* what) {
  if (!condition) PyErr_Format(PyExc_ValueError, "convolve got %s", what);
  return condition;
}

// Holds the arrays' memory for the length of a call.
class Views {
 public:
  ~Views() {
    for (Py_buffer& view : views_) PyBuffer_Release(&view);
  }

  const Py_buffer* take(PyObject* array, int flags, const char* format) {
    Py_buffer& view = views_.emplace_back();
    if (PyObject_GetBuffer(array, &view, flags | PyBUF_FORMAT)) return views_.pop_back(), nullptr;
    const bool fits = !format || !std::strcmp(view.format, format);
    return require(fits, "an array of another dtype") ? &view : nullptr;
  }

 private:
  std::deque<Py_buffer> views_;
};

// Lets go of the GIL, but for FFTs that are Python functions. After one fails the rest are skipped.
class Interpreter {
 public:
  Fft wrap(PyObject* function) { return {call_back, &callbacks_.emplace_back(this, function)}; }
  bool is_called_back() const { return !callbacks_.empty(); }

  template <class F>
  bool without_gil(F work) {
    state_ = PyEval_SaveThread();
    work();
    PyEval_RestoreThread(state_);
    return !failed_;
  }

 private:
  using Callback = std::pair<Interpreter*, PyObject*>;

  static void call_back(void* given) {
    const auto [self, function] = *static_cast<Callback*>(given);
    if (self->failed_) return;
    PyEval_RestoreThread(self->state_);
    self->failed_ = !Ref(PyObject_CallNoArgs(function));
    self->state_ = PyEval_SaveThread();
  }

  std::deque<Callback> callbacks_;
  PyThreadState* state_ = nullptr;
  bool failed_ = false;
};

struct Request {
  PyObject *lanes, *kernel, *matrix, *images, *maps, *out;
  int add, fft_order, whole_images;
  Py_ssize_t threads;
  int borrow;
};

// A contiguous array with an item for each image. Its leading axes broadcast to those of the
// result.
template <class E>
struct Items {
  E* data = nullptr;
  const Py_ssize_t* shape = nullptr;
  size_t count = 1;  // along the axis that follows the leading ones: channels, coils or planes
  size_t item_size = 0;
};

template <class T>
class Call {
 public:
  Call(const Request& request, Views& views) : request_(request), views_(views) {}

  bool run() {
    return read_matrix() && read_lanes() && read_operands() &&
           interpreter_.without_gil([&] { compute(); });
  }

 private:
  static constexpr const char* kReal = sizeof(T) == 4 ? "f" : "d";
  static constexpr const char* kComplex = sizeof(T) == 4 ? "Zf" : "Zd";

  void compute() {
    Stages stages(lanes_);
    std::atomic<size_t> arrivals{0};
    auto work = [&] {
      const size_t lane = arrivals++;
      if (lane >= lanes_) return;
      size_t start = 0;
      if (request_.whole_images) {
        stages.share(start, images_, [&](size_t image) {
          for (size_t coil = 0; coil < maps_.count; ++coil)
            passes(lane, lane, image, coil).run_all();
        });
        return;
      }
      for (size_t image = 0; image < images_; ++image)
        for (size_t coil = 0; coil < maps_.count; ++coil) {
          const Passes<T> shared = passes(lane, 0, image, coil);
          for (size_t pass = 0; pass < shared.kCount; ++pass)
            stages.share(start, shared.parts(pass), [&](size_t part) { shared.run(pass, part); });
        }
    };
    lanes_ == 1 ? work() : run_on_threads(request_.threads, request_.borrow, work);
  }

  // With the buffers of `lane`, on the transposed grid of `owner`.
  Passes<T> passes(size_t lane, size_t owner, size_t image, size_t coil) const {
    const size_t last = ndim_ - 1;
    const Kernel<T> kernel{item(kernel_, image), padded_size_, matrix_, channels_};
    return {&axes_[lane * ndim_],
            last,
            axes_[owner * ndim_ + last].transposed,
            {kernel, item(source_, image),
             maps_.data ? item(maps_, image) + coil * pixels_ : nullptr, item(target_, image),
             axes_[last].size, pixels_, request_.add || coil > 0, request_.fft_order != 0}};
  }

  template <class E>
  E* item(const Items<E>& items, size_t image) const {
    size_t offset = 0, step = items.item_size;
    for (size_t axis = leading_axes_; axis--;) {
      if (items.shape[axis] > 1) offset += image % items.shape[axis] * step;
      image /= target_.shape[axis];
      step *= items.shape[axis];
    }
    return items.data + offset;
  }

  bool read_matrix() {
    const Py_buffer* view = views_.take(request_.matrix, PyBUF_C_CONTIGUOUS, "i");
    if (!view || !require(view->ndim == 3 && view->len && view->shape[0] == view->shape[1] &&
                              view->shape[2] == 3,
                          "a matrix of a wrong shape"))
      return false;
    matrix_ = static_cast<const Element*>(view->buf);
    channels_ = view->shape[0];
    return true;
  }

  bool read_lanes() {
    lanes_ = PyTuple_Size(request_.lanes);
    for (size_t lane = 0; lane < lanes_; ++lane) {
      PyObject* axes = PyTuple_GetItem(request_.lanes, lane);
      if (!require(PyTuple_Check(axes), "a lane that is no tuple")) return false;
      const size_t ndim = PyTuple_Size(axes);
      if (lane == 0) ndim_ = ndim;
      if (!require(ndim == ndim_ && ndim >= 1 && ndim <= kMaxAxes, "a wrong number of axes"))
        return false;
      pixels_ = padded_size_ = 1;
      for (size_t index = 0; index < ndim; ++index) {
        Axis<T>& axis = axes_.emplace_back();
        if (!read_axis(PyTuple_GetItem(axes, index), axis)) return false;
        const bool transposes = index && (index + 1 < ndim || !lane || request_.whole_images);
        const bool holds_channels = index || axis.padded.rows >= channels_;
        if (!require(holds_channels && fits(axis, axes_[index], transposes),
                     "buffers of a wrong shape"))
          return false;
        pixels_ *= axis.size;
        padded_size_ *= axis.padded.columns;
      }
    }
    return require(lanes_ >= 1 && request_.threads >= 1, "no threads") &&
           require(lanes_ == 1 || !interpreter_.is_called_back(), "Python FFTs for several lanes");
  }

  bool fits(const Axis<T>& axis, const Axis<T>& model, bool transposes) const {
    const size_t block = model.padded.rows, length = model.padded.columns;
    const auto is = [](const Matrix<T>& matrix, size_t rows, size_t columns) {
      return matrix.rows == rows && matrix.columns == columns;
    };
    return block >= 1 && axis.size >= 1 && axis.size == model.size && axis.size <= length &&
           is(axis.padded, block, length) && is(axis.spectrum, block, length) &&
           is(axis.result, block, length) &&
           (!transposes || is(axis.transposed, channels_ * length, pixels_));
  }

  bool read_axis(PyObject* fields, Axis<T>& axis) {
    Py_ssize_t size;
    PyObject *padded, *spectrum, *result, *forward, *inverse, *transposed;
    if (!PyArg_ParseTuple(fields, "nOOOOOO", &size, &padded, &spectrum, &result, &forward, &inverse,
                          &transposed))
      return false;
    axis.size = size;
    return read_rows(padded, axis.padded) && read_rows(spectrum, axis.spectrum) &&
           read_rows(result, axis.result) && read_fft(forward, axis.forward) &&
           read_fft(inverse, axis.inverse) &&
           (transposed == Py_None || read_rows(transposed, axis.transposed));
  }

  bool read_rows(PyObject* array, Matrix<T>& matrix) {
    constexpr Py_ssize_t item = sizeof(Complex<T>);
    const Py_buffer* view = views_.take(array, PyBUF_STRIDES | PyBUF_WRITABLE, kComplex);
    if (!view || !require(view->ndim == 2 && (view->shape[1] == 1 || view->strides[1] == item) &&
                              view->strides[0] >= 0 && view->strides[0] % item == 0,
                          "a buffer whose rows are not contiguous"))
      return false;
    matrix = {static_cast<Complex<T>*>(view->buf), size_t(view->shape[0]), size_t(view->shape[1]),
              size_t(view->strides[0] / item)};
    return true;
  }

  // A Python function, or the address of a C function and the object to call it with.
  bool read_fft(PyObject* given, Fft& fft) {
    if (!PyTuple_Check(given)) return fft = interpreter_.wrap(given), true;
    PyObject *address, *plan;
    if (!PyArg_ParseTuple(given, "OO", &address, &plan)) return false;
    fft = {reinterpret_cast<void (*)(void*)>(PyLong_AsVoidPtr(address)), plan};
    return !PyErr_Occurred() && require(fft.execute, "a null FFT");
  }

  // The result must be read first, since the other arrays are held against its shape.
  template <class E>
  bool read_items(PyObject* array, const char* format, size_t unit, Items<E>& items) {
    constexpr bool is_result = !std::is_const_v<E>;
    const Py_buffer* view =
        views_.take(array, PyBUF_C_CONTIGUOUS | (is_result ? PyBUF_WRITABLE : 0), format);
    if (!view || !require(size_t(view->ndim) > ndim_, "too few axes")) return false;
    const size_t leading = view->ndim - ndim_ - 1, count = view->shape[leading];
    items = {static_cast<E*>(view->buf), view->shape, count, count * unit};
    if (is_result) leading_axes_ = leading;
    if (!require(leading == leading_axes_, "a wrong number of leading axes")) return false;
    size_t total = 1;
    for (size_t axis = 0; axis < leading; ++axis) {
      const Py_ssize_t size = view->shape[axis];
      if (!require(size == 1 || size == target_.shape[axis], "axes that do not broadcast"))
        return false;
      total *= size;
    }
    if (is_result) images_ = total;
    return require(view->len && total * items.item_size * sizeof(E) == size_t(view->len),
                   "a wrong size");
  }

  bool read_operands() {
    const bool has_maps = request_.maps != Py_None;
    const auto is_in_kernel = [&](const Element& element) {
      return size_t(element.real) < kernel_.count && size_t(element.imag) < kernel_.count;
    };
    return read_items(request_.out, kComplex, pixels_, target_) &&
           read_items(request_.images, kComplex, pixels_, source_) &&
           read_items(request_.kernel, kReal, padded_size_, kernel_) &&
           (!has_maps || read_items(request_.maps, kComplex, pixels_, maps_)) &&
           require(source_.count == channels_ && target_.count == channels_,
                   "a wrong number of channels") &&
           require(std::all_of(matrix_, matrix_ + channels_ * channels_, is_in_kernel),
                   "a matrix that names a missing plane") &&
           require(has_maps || !request_.add, "nothing to add without maps");
  }

  const Request& request_;
  Views& views_;
  Interpreter interpreter_;
  std::vector<Axis<T>> axes_;  // lane by lane
  size_t lanes_ = 0, ndim_ = 0, pixels_ = 0, padded_size_ = 0;
  size_t channels_ = 0, leading_axes_ = 0, images_ = 0;
  const Element* matrix_ = nullptr;
  Items<const T> kernel_;
  Items<const Complex<T>> source_, maps_;
  Items<Complex<T>> target_;
};

PyObject* convolve(PyObject*, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"lanes", "kernel",    "matrix",       "images",  "maps",   "out",
                                "add",   "fft_order", "whole_images", "threads", "borrow", nullptr};
  Request given;
  if (!PyArg_ParseTupleAndKeywords(
          args, keywords, "O!OOOOOpppnp", const_cast<char**>(names), &PyTuple_Type, &given.lanes,
          &given.kernel, &given.matrix, &given.images, &given.maps, &given.out, &given.add,
          &given.fft_order, &given.whole_images, &given.threads, &given.borrow))
    return nullptr;
  Views views;
  const Py_buffer* kernel = views.take(given.kernel, PyBUF_STRIDES, nullptr);
  const bool done = kernel && (kernel->itemsize == 4 ? Call<float>(given, views).run()
                                                     : Call<double>(given, views).run());
  return done ? Py_NewRef(Py_None) : nullptr;
}

PyMethodDef functions[] = {
    {"convolve", method(convolve), METH_VARARGS | METH_KEYWORDS, nullptr},
    {},
};

PyModuleDef definition = define_module("devres.nufft._convolution", functions);

}  // namespace
}  // namespace devres::convolution

PyMODINIT_FUNC PyInit__convolution() { return PyModule_Create(&devres::convolution::definition); }
