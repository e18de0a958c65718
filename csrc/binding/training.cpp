#include "binding/training.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "binding/tensors.h"
#include "cpu/cpu.h"
#include "training/layers.h"

namespace gcdm::binding {
namespace {

using namespace py::literals;
using namespace training;

void require(bool holds) {
  if (!holds) throw std::invalid_argument("a training kernel got tensors that do not fit together");
}

float* floats(py::handle tensor, int64_t count) {
  const TensorReader& read = TensorReader::instance();
  require(read.dtype_of(tensor) == Dtype::kFloat32);
  return read.dense<float>(tensor, count);
}

// Features are [groups, height, width, channels * lanes], or the first channels of a wider one.
Map read_map(const training::Kernels& kernels, py::handle tensor) {
  const auto shape = tensor.attr("shape").cast<std::array<int64_t, 4>>();
  const py::object rows = tensor.attr("view")(-1, shape[3]);
  const auto strides = rows.attr("stride")().cast<std::array<int64_t, 2>>();
  require(TensorReader::instance().dtype_of(tensor) == kernels.dtype() && strides[1] == 1 &&
          shape[3] % kernels.lanes == 0);
  return {TensorReader::instance().address(tensor), shape[0], shape[1] * shape[2],
          static_cast<int>(shape[3] / kernels.lanes), strides[0]};
}

Map read_like(const training::Kernels& kernels, py::handle tensor, const Map& like) {
  const Map map = read_map(kernels, tensor);
  require(map.groups == like.groups && map.pixels == like.pixels && map.channels == like.channels);
  return map;
}

Taps read_taps(py::handle table, const Map& source, const Map& target) {
  const int width = table.attr("shape").cast<std::array<int, 2>>()[1];
  const int64_t size = target.pixels * width;
  const int32_t* const entries = TensorReader::instance().dense<int32_t>(table, size);
  int32_t last_source = 0;
  for (const int32_t* entry = entries; entry < entries + size; entry += width) {
    last_source = std::max(last_source, *std::max_element(entry + 1, entry + width));
  }
  require(source.groups == target.groups && last_source < source.pixels);
  return {entries, width - 1};
}

Norm read_norm(py::handle module, py::handle statistics, int64_t samples, const Map& convolved,
               int lanes) {
  require((samples + lanes - 1) / lanes == convolved.groups && samples * convolved.pixels > 1);
  const int channels = convolved.channels;
  float* const mean = floats(statistics, 2 * channels);
  return {floats(module.attr("weight"), channels), floats(module.attr("bias"), channels), mean,
          mean + channels, samples};
}

// Calls a method of Layers without the GIL, on torch's number of threads.
template <class... Parameters, class... Arguments>
void call(const training::Kernels& kernels, void (Layers::*method)(Parameters...) const,
          Arguments... arguments) {
  const int threads = py::module_::import("torch").attr("get_num_threads")().cast<int>();
  const py::gil_scoped_release released;
  (Layers(kernels, cpu::usable_threads(threads)).*method)(arguments...);
}

void convolve(const training::Kernels& kernels, py::handle source, py::handle weight,
              py::handle table, const std::vector<int32_t>& run_ends, py::handle target,
              bool transposed, bool adds) {
  Convolution job{};
  job.source = read_map(kernels, source);
  job.target = read_map(kernels, target);
  job.taps = read_taps(table, job.source, job.target);
  require(!run_ends.empty() && run_ends.back() == job.target.pixels);
  job.run_ends = run_ends.data();
  job.runs = run_ends.size();
  job.adds = adds;
  const int64_t size = int64_t{job.target.channels} * job.taps.count * job.source.channels;
  call(kernels, &Layers::convolve, job, floats(weight, size), transposed);
}

void weight_gradient(const training::Kernels& kernels, py::handle source, py::handle grad,
                     py::handle table, py::handle result) {
  const Map inputs = read_map(kernels, source), outputs = read_map(kernels, grad);
  const Taps taps = read_taps(table, inputs, outputs);
  const int64_t size = int64_t{outputs.channels} * taps.count * inputs.channels;
  call(kernels, &Layers::weight_gradient, inputs, outputs, taps, floats(result, size));
}

void activate(const training::Kernels& kernels, py::handle convolved, py::handle module,
              py::handle statistics, int64_t samples, py::handle target) {
  const Map map = read_map(kernels, convolved);
  const RunningStatistics running{floats(module.attr("running_mean"), map.channels),
                                  floats(module.attr("running_var"), map.channels),
                                  module.attr("momentum").cast<double>(),
                                  module.attr("eps").cast<double>()};
  call(kernels, &Layers::activate, map, read_norm(module, statistics, samples, map, kernels.lanes),
       running, read_like(kernels, target, map));
}

void activate_backward(const training::Kernels& kernels, py::handle convolved, py::handle module,
                       py::handle statistics, int64_t samples, py::handle grad,
                       py::handle weight_grad, py::handle bias_grad) {
  const Map map = read_map(kernels, convolved);
  call(kernels, &Layers::activate_backward, map,
       read_norm(module, statistics, samples, map, kernels.lanes), read_like(kernels, grad, map),
       floats(weight_grad, map.channels), floats(bias_grad, map.channels));
}

}  // namespace

void bind_training(py::module_& module) {
  py::class_<training::Kernels>(module, "TrainingKernels")
      .def_readonly("lanes", &training::Kernels::lanes)
      .def("convolve", &convolve, "source"_a, "weight"_a, "table"_a, "run_ends"_a, "target"_a,
           "transposed"_a = false, "adds"_a = false)
      .def("weight_gradient", &weight_gradient)
      .def("activate", &activate)
      .def("activate_backward", &activate_backward);
  // By instruction set, the fastest first, for bfloat16 features or for float32 ones.
  module.def("training_kernels", [](bool bfloat16) {
    py::dict by_name;
    for (const auto& set : cpu::instruction_sets()) {
      const training::Kernels* kernels = bfloat16 ? set.bfloat16_training : set.training;
      if (kernels) by_name[set.name.c_str()] = *kernels;
    }
    return by_name;
  });
}

}  // namespace gcdm::binding
