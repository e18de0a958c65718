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
  // `output` is a tensor on the device that the job is for.
  virtual void run(AnyJob job, Shape shape, Arg output) = 0;

  // Only host memory can be checked before the launch.
  virtual void check_labels(const int64_t*, const Logits&) {}

 private:
  template <class SomeJob>
  void submit(const SomeJob& job, Arg output) {
    run(&job, job.shape(), output);
  }

  template <class LossJob>
  void read_loss_inputs(LossJob& job, Arg logits, Arg target, const py::tuple& options, Arg stats);

  const TensorReader& read_ = TensorReader::instance();
};

}  // namespace gcdm::binding
