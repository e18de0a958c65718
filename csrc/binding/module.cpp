// The extension module gcdm_fast.ops.backends._native.
#include <pybind11/pybind11.h>

#include "binding/kernels.h"
#include "binding/network.h"
#include "binding/training.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace gcdm::binding {
namespace {

class CpuKernels : public Kernels {
 public:
  explicit CpuKernels(cpu::SliceRunner runner) : runner_(runner) {}

 private:
  void run(AnyJob job, Shape shape, Arg) override {
    // Small jobs end before another Python thread could make use of the interpreter.
    if (cpu::is_small(shape)) return cpu::run(job, shape, runner_, 1);
    const int threads = thread_count_().cast<int>();
    const py::gil_scoped_release released;
    cpu::run(job, shape, runner_, threads);
  }

  void prepare_output(char* data, int64_t bytes) override { cpu::prefer_huge_pages(data, bytes); }

  void check_labels(const int64_t* target, const Logits& logits) override {
    for (int sample = 0; sample < logits.samples; ++sample) {
      const int64_t label = target[sample];
      if (is_label(label, logits.classes)) continue;
      throw py::index_error("target " + std::to_string(label) + " is out of bounds for " +
                            std::to_string(logits.classes) + " classes");
    }
  }

  cpu::SliceRunner runner_;
  py::object thread_count_ = py::module_::import("torch").attr("get_num_threads");
};

#ifdef GCDM_CUDA_ARCHITECTURES
class CudaKernels : public Kernels {
 public:
  explicit CudaKernels(py::object current_stream) : current_stream_(current_stream) {}

 private:
  void run(AnyJob job, Shape, Arg result) override {
    const int device = result.attr("get_device")().cast<int>();
    // Torch's allocator reuses this memory only in stream order, so it may be freed once queued.
    py::object workspace;
    cuda::launch(job, device, current_stream_(device).cast<uintptr_t>(), [&](int64_t floats) {
      workspace = result.attr("new_empty")(floats, py::arg("dtype") = float32_);
      return TensorReader::instance().dense<float>(workspace, floats);
    });
  }

  py::object current_stream_;
  py::object float32_ = py::module_::import("torch").attr("float32");
};
#endif

#ifdef GCDM_CUDA_SIMULATOR
class SimulatedCudaKernels : public Kernels {
 public:
  SimulatedCudaKernels(int multiprocessors, int shared_bytes, bool has_clusters,
                       bool allows_untried)
      : device_{multiprocessors, shared_bytes, has_clusters, allows_untried} {}

 private:
  void run(AnyJob job, Shape, Arg) override { cuda::simulate(job, device_); }

  cuda::DeviceLimits device_;
};
#endif

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::class_<Kernels>(module, "Kernels")
      .def("opinion", &Kernels::opinion)
      .def("opinion_backward", &Kernels::opinion_backward)
      .def("fuse", &Kernels::fuse)
      .def("fuse_backward", &Kernels::fuse_backward)
      .def("loss", &Kernels::loss)
      .def("loss_backward", &Kernels::loss_backward);

  bind_network(module);
  bind_training(module);

  py::class_<CpuKernels, Kernels>(module, "CpuKernels");
  module.def("cpu_kernels", [] {
    py::dict by_name;
    for (const auto& set : cpu::instruction_sets())
      by_name[set.name.c_str()] = CpuKernels(set.runner);
    return by_name;
  });

#ifdef GCDM_CUDA_ARCHITECTURES
  module.attr("cuda_architectures") = GCDM_CUDA_ARCHITECTURES;
  module.def("allow_untried_plans", [](bool allowed) { cuda::allows_untried_plans = allowed; });
  module.def("cuda_runtime_problem", &cuda::runtime_problem);
  py::class_<CudaKernels, Kernels>(module, "CudaKernels")
      .def(py::init<py::object>(), py::arg("current_stream"));
#else
  module.attr("cuda_architectures") = "";
#endif

#ifdef GCDM_CUDA_SIMULATOR
  py::class_<SimulatedCudaKernels, Kernels>(module, "SimulatedCudaKernels")
      .def(py::init<int, int, bool, bool>(), py::arg("multiprocessors"), py::arg("shared_bytes"),
           py::arg("has_clusters"), py::arg("allows_untried") = true);
#endif
}

}  // namespace gcdm::binding
