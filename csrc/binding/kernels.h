// Turns the arguments of the Python `Kernels` protocol into jobs. Subclasses say where they run.
#pragma once

#include "binding/tensors.h"
#include "rows/jobs.h"

namespace gcdm::binding {

class Kernels {
 public:
  using Arg = py::handle;

  virtual ~Kernels() = default;

  void opinion(Arg logits, Arg belief, Arg uncertainty);
  void opinion_backward(Arg logits, Arg belief, Arg uncertainty, Arg grad_belief,
                        Arg grad_uncertainty, Arg grad_logits);
  void fuse(Arg logits, Arg initial, Arg evidence, Arg uncertainty, Arg label, Arg confidence,
            bool softmax_score);
  void fuse_backward(Arg logits, Arg initial, Arg evidence, Arg uncertainty, Arg grad_evidence,
                     Arg grad_uncertainty, Arg grad_logits, Arg grad_initial);
  void loss(Arg logits, Arg target, const py::tuple& options, Arg loss, Arg parts, Arg stats);
  void loss_backward(Arg logits, Arg target, const py::tuple& options, Arg stats, Arg grad_loss,
                     Arg grad_logits);

 protected:
  // `result` is a tensor on the device that the job is for.
  virtual void run(AnyJob job, Shape shape, Arg result) = 0;

  // Only host memory can be checked before the launch.
  virtual void check_labels(const int64_t*, const Logits&) {}

  virtual void prepare_output(char*, int64_t) {}

 private:
  Tensor output(Arg tensor, int exits, const Logits& like, Dtype dtype);

  template <class SomeJob>
  void submit(const SomeJob& job, Arg result) {
    run(&job, job.shape(), result);
  }

  void read_loss_inputs(LossJob& job, Arg logits, Arg target, const py::tuple& options, Arg stats);

  const TensorReader& read_ = TensorReader::instance();
};

}  // namespace gcdm::binding
