// Views of torch tensors, read through their Python attributes so that we need not link to torch.
// Shapes and dtypes are checked here, as a last guard; devices are the caller's to check.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <stdexcept>

#include "rows/views.h"

namespace gcdm::binding {

namespace py = pybind11;

class TensorReader {
 public:
  // Never freed, since Python may be gone before static objects are destroyed.
  static const TensorReader& instance() {
    static const TensorReader* reader = new TensorReader;
    return *reader;
  }

  // One tensor of up to three dimensions, or a tuple of [samples, classes] tensors laid out alike.
  void read_logits(py::handle source, Logits& logits) const {
    const bool separate = PyTuple_Check(source.ptr());
    const py::handle first = separate ? py::reinterpret_borrow<py::tuple>(source)[0] : source;
    const Triple sizes = trailing(get(first, shape_), 1);
    const Triple strides = trailing(call(first, stride_), 0);
    const int64_t exits = separate ? PyTuple_GET_SIZE(source.ptr()) : sizes[0];
    require(exits >= 1 && exits <= kMaxExits && sizes[1] >= 1 && sizes[1] <= kMaxSamples &&
            sizes[2] >= 1 && sizes[2] <= kMaxClasses);
    logits.exits = exits;
    logits.samples = sizes[1];
    logits.classes = sizes[2];
    logits.dtype = dtype_of(first);
    logits.sample_stride = strides[1];
    logits.class_stride = sizes[2] == 1 ? 1 : strides[2];
    logits.exit_data[0] = address(first);
    for (int exit = 1; exit < exits; ++exit) {
      logits.exit_data[exit] =
          separate ? address(PyTuple_GET_ITEM(source.ptr(), exit))
                   : logits.exit_data[0] + exit * strides[0] * item_size(logits.dtype);
    }
  }

  // None gives an absent tensor. Leading dimensions of size 1 may be left out.
  Tensor strided(py::handle source, int exits, const Logits& like) const {
    if (source.is_none()) return {};
    require(trailing(get(source, shape_), 1) == Triple{exits, like.samples, like.classes});
    char* const data = address(source);
    const Triple strides = trailing(call(source, stride_), 0);
    return {data, strides[0], strides[1], like.classes == 1 ? 1 : strides[2], dtype_of(source)};
  }

  // A contiguous [exits, samples, classes] output, or None.
  Tensor output(py::handle source, int exits, const Logits& like, Dtype dtype) const {
    if (source.is_none()) return {};
    const int64_t exit_stride = int64_t{like.samples} * like.classes;
    char* const data = contiguous(source, exits * exit_stride * item_size(dtype));
    return {data, exit_stride, like.classes, 1, dtype};
  }

  // A contiguous tensor of `count` elements, or None.
  template <class T>
  T* dense(py::handle source, int64_t count) const {
    return source.is_none() ? nullptr : reinterpret_cast<T*>(contiguous(source, count * sizeof(T)));
  }

  Dtype dtype_of(py::handle source) const {
    const py::object dtype = get(source, dtype_);
    if (dtype.is(float32_)) return Dtype::kFloat32;
    if (dtype.is(bfloat16_)) return Dtype::kBfloat16;
    require(dtype.is(float16_));
    return Dtype::kFloat16;
  }

  char* address(py::handle source) const {
    void* const data = PyLong_AsVoidPtr(call(source, data_ptr_).ptr());
    if (!data) throw std::invalid_argument("a kernel got a tensor that has no memory");
    return static_cast<char*>(data);
  }

 private:
  using Triple = std::array<int64_t, 3>;

  static void require(bool holds) {
    if (!holds) throw std::invalid_argument("a kernel got a tensor of the wrong shape or dtype");
  }

  static py::object owned(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  static py::object name(const char* text) { return owned(PyUnicode_InternFromString(text)); }

  static py::object get(py::handle source, py::handle attribute) {
    return owned(PyObject_GetAttr(source.ptr(), attribute.ptr()));
  }

  static py::object call(py::handle source, py::handle method) {
    return owned(PyObject_CallMethodNoArgs(source.ptr(), method.ptr()));
  }

  static Triple trailing(const py::object& tuple, int64_t missing) {
    require(PyTuple_Check(tuple.ptr()) && PyTuple_GET_SIZE(tuple.ptr()) <= 3);
    const int count = PyTuple_GET_SIZE(tuple.ptr());
    Triple values{missing, missing, missing};
    for (int i = 0; i < count; ++i) {
      values[3 - count + i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i));
    }
    return values;
  }

  char* contiguous(py::handle source, int64_t bytes) const {
    require(PyLong_AsLongLong(get(source, nbytes_).ptr()) == bytes &&
            call(source, is_contiguous_).ptr() == Py_True);
    return address(source);
  }

  py::object torch_ = py::module_::import("torch");
  py::object float32_ = torch_.attr("float32");
  py::object bfloat16_ = torch_.attr("bfloat16");
  py::object float16_ = torch_.attr("float16");
  py::object data_ptr_ = name("data_ptr");
  py::object dtype_ = name("dtype");
  py::object is_contiguous_ = name("is_contiguous");
  py::object nbytes_ = name("nbytes");
  py::object shape_ = name("shape");
  py::object stride_ = name("stride");
};

}  // namespace gcdm::binding
