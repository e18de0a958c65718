#include "binding/kernels.h"

namespace gcdm::binding {
namespace {

// The positions of the fields of Python's LossOptions.
enum Option {
  kRates,
  kFirstJsRate,
  kJsWeight,
  kDetachTeacher,
  kKind,
  kExitWeights,
  kLabelSmoothing,
  kReduction
};

int read_floats(py::handle source, float* values, int capacity) {
  int count = 0;
  for (py::handle value : source) {
    if (count == capacity) throw std::invalid_argument("a kernel got too many values in an option");
    values[count++] = value.cast<float>();
  }
  return count;
}

void read_options(const py::tuple& source, int exits, LossOptions& options) {
  options.rate_count = read_floats(source[kRates], options.rates, kMaxRates);
  options.first_js_rate = source[kFirstJsRate].cast<int>();
  options.js_weight = source[kJsWeight].cast<float>();
  options.detach_teacher = source[kDetachTeacher].cast<bool>();
  options.kind = LossKind{source[kKind].cast<int>()};
  std::fill_n(options.exit_weights, exits, 1.0f);
  read_floats(source[kExitWeights], options.exit_weights, exits);
  options.label_smoothing = source[kLabelSmoothing].cast<float>();
  options.reduction = Reduction{source[kReduction].cast<int>()};
}

int64_t row_count(const Logits& logits) { return int64_t{logits.exits} * logits.samples; }

int64_t loss_count(const Logits& logits, const LossOptions& options) {
  return options.reduction == Reduction::kNone ? row_count(logits) : 1;
}

void with_rate_capacity(const py::tuple& options, auto run) {
  if (py::len(options[kRates]) <= kUsualRates) {
    run.template operator()<kUsualRates>();
  } else {
    run.template operator()<kMaxRates>();
  }
}

}  // namespace

Tensor Kernels::output(Arg tensor, int exits, const Logits& like, Dtype dtype) {
  const Tensor view = read_.output(tensor, exits, like, dtype);
  if (view) prepare_output(view.data, exits * view.exit_stride * item_size(dtype));
  return view;
}

void Kernels::opinion(Arg logits, Arg belief, Arg uncertainty) {
  Opinion job;
  read_.read_logits(logits, job.logits);
  job.belief = output(belief, 1, job.logits, Dtype::kFloat32);
  job.uncertainty = read_.dense<float>(uncertainty, job.logits.samples);
  submit(job, belief);
}

void Kernels::opinion_backward(Arg logits, Arg belief, Arg uncertainty, Arg grad_belief,
                               Arg grad_uncertainty, Arg grad_logits) {
  OpinionBackward job;
  read_.read_logits(logits, job.logits);
  job.belief = read_.strided(belief, 1, job.logits);
  job.uncertainty = read_.dense<float>(uncertainty, job.logits.samples);
  job.grad_belief = read_.strided(grad_belief, 1, job.logits);
  job.grad_uncertainty = read_.dense<float>(grad_uncertainty, job.logits.samples);
  job.grad_logits = output(grad_logits, 1, job.logits, job.logits.dtype);
  submit(job, grad_logits);
}

void Kernels::fuse(Arg logits, Arg initial, Arg evidence, Arg uncertainty, Arg label,
                   Arg confidence, bool softmax_score) {
  Fusion job;
  read_.read_logits(logits, job.logits);
  job.initial = read_.strided(initial, 1, job.logits);
  job.evidence = output(evidence, job.logits.exits, job.logits, Dtype::kFloat32);
  job.uncertainty = read_.dense<float>(uncertainty, row_count(job.logits));
  job.label = read_.dense<int64_t>(label, row_count(job.logits));
  job.confidence = read_.dense<float>(confidence, row_count(job.logits));
  job.softmax_score = softmax_score;
  submit(job, uncertainty);
}

void Kernels::fuse_backward(Arg logits, Arg initial, Arg evidence, Arg uncertainty,
                            Arg grad_evidence, Arg grad_uncertainty, Arg grad_logits,
                            Arg grad_initial) {
  FusionBackward job;
  read_.read_logits(logits, job.logits);
  const int exits = job.logits.exits;
  job.initial = read_.strided(initial, 1, job.logits);
  job.evidence = read_.strided(evidence, exits, job.logits);
  job.uncertainty = read_.dense<float>(uncertainty, row_count(job.logits));
  job.grad_evidence = read_.strided(grad_evidence, exits, job.logits);
  job.grad_uncertainty = read_.dense<float>(grad_uncertainty, row_count(job.logits));
  job.grad_logits = output(grad_logits, exits, job.logits, job.logits.dtype);
  job.grad_initial = output(grad_initial, 1, job.logits, job.initial.dtype);
  submit(job, grad_logits);
}

void Kernels::read_loss_inputs(LossJob& job, Arg logits, Arg target, const py::tuple& options,
                               Arg stats) {
  read_.read_logits(logits, job.logits);
  read_options(options, job.logits.exits, job.options);
  job.target = read_.dense<int64_t>(target, job.logits.samples);
  job.stats = {nullptr, job.logits.exits, job.logits.samples, job.options.rate_count,
               job.options.reduction != Reduction::kNone};
  if (job.stats.reduced && job.stats.rows() > kMaxSamples) {
    throw std::invalid_argument("a loss can reduce at most 2**30 exits times samples");
  }
  job.stats.data = read_.dense<float>(stats, job.stats.size());
}

void Kernels::loss(Arg logits, Arg target, const py::tuple& options, Arg loss, Arg parts,
                   Arg stats) {
  with_rate_capacity(options, [&]<int kCapacity>() {
    Loss<kCapacity> job;
    read_loss_inputs(job, logits, target, options, stats);
    if (job.target) check_labels(job.target, job.logits);
    job.loss = read_.dense<float>(loss, loss_count(job.logits, job.options));
    job.parts = read_.dense<float>(parts, 2 * row_count(job.logits));
    submit(job, loss);
    if (job.stats.reduced) submit(LossTotal{{}, job.stats, job.options.reduction, job.loss}, loss);
  });
}

void Kernels::loss_backward(Arg logits, Arg target, const py::tuple& options, Arg stats,
                            Arg grad_loss, Arg grad_logits) {
  with_rate_capacity(options, [&]<int kCapacity>() {
    LossBackward<kCapacity> job;
    read_loss_inputs(job, logits, target, options, stats);
    job.grad_loss = read_.dense<float>(grad_loss, loss_count(job.logits, job.options));
    job.grad_logits = output(grad_logits, job.logits.exits, job.logits, job.logits.dtype);
    submit(job, grad_logits);
  });
}

}  // namespace gcdm::binding
