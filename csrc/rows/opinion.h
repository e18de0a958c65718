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
    const Rows in = logits.rows(0, sample);
    const Rows out = as_floats(belief.rows(0, sample));
    const float classes = logits.classes;
    const auto evidence = group.buffer(0);
    const auto [total] = group.reduce(
        [&](auto at) {
          const auto e = evidence_of(at.load(in)).value;
          at.store(evidence, e);
          return terms(sum(e));
        },
        group.following(in), Written{out});
    const auto per_strength = 1.0f / (total + classes);
    group.each([&](auto at) { at.store(out, at.load(evidence) * at(per_strength)); });
    group.write(uncertainty + sample, classes * per_strength);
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
    const Rows in = logits.rows(0, sample);
    const Rows beliefs = belief.rows(0, sample);
    const Rows upstream = grad_belief.rows(0, sample);
    const Rows out = grad_logits.rows(0, sample);
    auto shared = group.reduce(
        [&](auto at) { return terms(sum(load_optional(at, upstream) * at.load(beliefs))); }, in)[0];
    const auto u = group.read(uncertainty + sample);
    if (grad_uncertainty) shared += group.read(grad_uncertainty + sample) * u;
    const auto per_strength = u / static_cast<float>(logits.classes);
    group.each(
        [&](auto at) {
          const auto grad_evidence = (load_optional(at, upstream) - at(shared)) * at(per_strength);
          at.store(out, grad_evidence * evidence_of(at.load(in)).slope);
        },
        group.following(in), group.following(upstream), group.following(beliefs));
  }
};

}  // namespace gcdm
