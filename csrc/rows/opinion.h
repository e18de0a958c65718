// Belief and uncertainty of one exit.
#pragma once

#include "rows/evidence.h"

namespace gcdm {

struct Opinion : Job {
  Logits logits;
  Tensor belief;
  float* uncertainty;

  GCDM_INLINE Shape shape() const { return {1, logits.samples, logits.classes, 1}; }
  void visit_tensors(auto visit) const { visit(logits), visit(belief); }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    const Row in = logits.row(0, sample);
    const Row out = as_dense(belief.row(0, sample));
    const auto evidence = group.buffer(0);
    const auto [total] = group.reduce([&](auto at) {
      const auto e = evidence_of(at.load(in)).value;
      at.store(evidence, e);
      return terms(sum(e));
    });
    const float per_strength = 1.0f / (total + logits.classes);
    group.each([&](auto at) { at.store(out, at.load(evidence) * per_strength); });
    if (group.leads()) uncertainty[sample] = logits.classes * per_strength;
  }
};

struct OpinionBackward : Job {
  Logits logits;
  Tensor belief;
  const float* uncertainty;
  Tensor grad_belief;             // optional
  const float* grad_uncertainty;  // optional
  Tensor grad_logits;

  GCDM_INLINE Shape shape() const { return {1, logits.samples, logits.classes, 0}; }
  void visit_tensors(auto visit) const {
    visit(logits), visit(belief), visit(grad_belief), visit(grad_logits);
  }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    const Row in = logits.row(0, sample);
    const Row beliefs = belief.row(0, sample);
    const Row upstream = grad_belief.row(0, sample);
    const Row out = grad_logits.row(0, sample);
    const auto [through_belief] = group.reduce(
        [&](auto at) { return terms(sum(load_optional(at, upstream) * at.load(beliefs))); });
    const float u = uncertainty[sample];
    const float shared = through_belief + (grad_uncertainty ? grad_uncertainty[sample] * u : 0.0f);
    const float per_strength = u / logits.classes;
    group.each([&](auto at) {
      const auto grad_evidence = (load_optional(at, upstream) - shared) * per_strength;
      at.store(out, grad_evidence * evidence_of(at.load(in)).slope);
    });
  }
};

}  // namespace gcdm
