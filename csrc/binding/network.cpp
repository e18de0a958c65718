#include "binding/network.h"

#include <pybind11/stl.h>

#include "binding/tensors.h"
#include "network/network.h"

namespace gcdm::binding {
namespace {

using namespace network;

template <class T>
T field(py::handle record, const char* name) {
  return record.attr(name).cast<T>();
}

template <class T>
T* data_of(py::handle tensor) {
  return tensor.is_none() ? nullptr
                          : reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

Place read_place(py::handle place) {
  if (place.is_none()) return {kNowhere, Element::kFloat32, 0, 0};
  const auto [memory, element, offset, stride] = place.cast<std::array<int64_t, 4>>();
  return {static_cast<Memory>(memory), static_cast<Element>(element), offset, stride};
}

Step read_step(py::handle step) {
  const auto number = [&](const char* name) { return field<int>(step, name); };
  const auto [height, width, rows, columns] = field<std::array<int, 4>>(step, "frame");
  return {Kind{number("kind")},
          Activation{number("activation")},
          field<bool>(step, "rescales"),
          read_place(step.attr("input")),
          read_place(step.attr("output")),
          read_place(step.attr("other")),
          read_place(step.attr("keys")),
          read_place(step.attr("values")),
          number("in_channels"),
          number("out_channels"),
          number("groups"),
          number("pixels"),
          number("taps"),
          data_of<int32_t>(step.attr("sources")),
          data_of<char>(step.attr("weights")),
          number("panel_vectors"),
          data_of<float>(step.attr("constants")),
          step.attr("constants").attr("stride")(0).cast<int64_t>(),
          data_of<char>(step.attr("zeros")),
          field<float>(step, "scalar"),
          height,
          width,
          rows,
          columns};
}

Program read_program(py::handle source) {
  const auto [channels, height, width] = field<std::array<int, 3>>(source, "input_shape");
  Program program{{},
                  channels,
                  height,
                  width,
                  field<int>(source, "classes"),
                  field<int64_t>(source, "scratch_size"),
                  field<int64_t>(source, "kept_size"),
                  field<int64_t>(source, "outgoing_size"),
                  data_of<float>(source.attr("constants")),
                  field<int>(source, "group_size")};
  for (py::handle stage : source.attr("stages")) {
    program.stages.push_back({{}, read_place(stage.attr("logits"))});
    for (py::handle step : stage.attr("steps"))
      program.stages.back().steps.push_back(read_step(step));
  }
  return program;
}

py::tuple run(Network& network, py::handle images, int first_stage, int end_stage, py::handle kept,
              py::handle outgoing, const std::vector<float>& thresholds, bool softmax_score,
              const std::vector<float>& mixtures, py::handle logits,
              const std::array<py::handle, 4>& results, int threads) {
  const Program& program = network.program();
  const auto shape = field<std::array<int64_t, 4>>(images, "shape");
  const auto strides = images.attr("stride")().cast<std::array<int64_t, 4>>();
  const TensorReader& read = TensorReader::instance();
  const int64_t samples = shape[0], stages = program.stages.size();
  if (shape != std::array<int64_t, 4>{samples, program.channels, program.height, program.width} ||
      samples < 1 || samples > kMaxSamples || read.dtype_of(images) != Dtype::kFloat32 ||
      first_stage < 0 || first_stage >= end_stage || end_stage > stages ||
      std::ssize(thresholds) < end_stage - 1 || (first_stage > 0 && kept.is_none()) ||
      (logits.is_none() && std::ssize(mixtures) < 2 * end_stage) ||
      outgoing.is_none() != !program.outgoing_size) {
    throw std::invalid_argument("a compiled network got a request that it was not made for");
  }
  const Request request{data_of<float>(images),
                        {strides[0], strides[1], strides[2], strides[3]},
                        static_cast<int>(samples),
                        first_stage,
                        end_stage,
                        read.dense<float>(kept, samples * program.kept_size),
                        read.dense<float>(outgoing, samples * program.outgoing_size),
                        thresholds.data(),
                        softmax_score,
                        mixtures.data(),
                        read.dense<float>(logits, stages * samples * program.classes),
                        read.dense<int64_t>(results[0], samples),
                        read.dense<float>(results[1], samples),
                        read.dense<float>(results[2], samples),
                        read.dense<int64_t>(results[3], samples)};
  Profile profile;
  {
    const py::gil_scoped_release released;
    profile = network.run(request, threads);
  }
  return py::make_tuple(profile.samples_by_stage, profile.decision_seconds);
}

}  // namespace

void bind_network(py::module_& module) {
  using network::Kernels;
  py::class_<Kernels>(module, "NetworkKernels")
      .def_readonly("name", &Kernels::name)
      .def_property_readonly("lanes", [](const Kernels& k) { return k.steps->lanes; })
      .def_property_readonly("panel_vectors",
                             [](const Kernels& k) { return k.steps->max_panel_vectors; })
      .def_property_readonly("weight_bits", [](const Kernels& k) { return k.bytes->weight_bits; })
      .def_property_readonly("input_offset", [](const Kernels& k) { return k.bytes->input_offset; })
      .def_property_readonly("has_int8", [](const Kernels& k) { return k.bytes != &dots_baseline; })
      .def_property_readonly("has_bfloat16",
                             [](const Kernels& k) { return k.bfloat16 != nullptr; });
  module.def("network_kernels", &available_kernels);
  module.def("prefer_huge_pages", [](py::handle tensor) {
    cpu::prefer_huge_pages(data_of<char>(tensor), field<int64_t>(tensor, "nbytes"));
  });
  py::class_<Network>(module, "Network")
      // The program's tensors are read in place.
      .def(py::init([](py::handle program, const Kernels& kernels) {
             return std::make_unique<Network>(read_program(program), kernels);
           }),
           py::keep_alive<1, 2>())
      .def("run", &run);
}

}  // namespace gcdm::binding
