// Sequential fusion of the exits' evidence, and the decisions that follow from it.
#pragma once

#include "rows/evidence.h"

namespace gcdm {

// One step is fused = a0 * prior + a1 * own + a2 * prior * own, with scalars that depend only on
// the sums of the two evidences.
struct FusionStep {
  float classes;
  float prior_strength, own_strength;
  float prior_weight, own_weight;
  float scale;
  float a0, a1, a2;

  GCDM_INLINE FusionStep(float prior_total, float own_total, float class_count) {
    classes = class_count;
    prior_strength = prior_total + classes;
    own_strength = own_total + classes;
    prior_weight = 0.25f + prior_total / prior_strength;
    own_weight = 0.25f + own_total / own_strength;
    scale = 1.0f / (prior_strength + own_strength + classes);
    a0 = own_strength * scale * prior_weight;
    a1 = prior_strength * scale * own_weight;
    a2 = 0.5f * scale;
  }

  // a2 * own is below 1/2, so this order cannot overflow before the result does.
  template <class V>
  GCDM_INLINE V fuse(V prior, V own) const {
    return (own * a2 + a0) * prior + own * a1;
  }

  // The gradients of the two sums, from those of a0 and a1, and that of a2 times a2.
  GCDM_INLINE std::array<float, 2> grad_totals(float grad_a0, float grad_a1, float cross) const {
    const float prior_rate = classes / prior_strength * (own_strength / prior_strength);
    const float own_rate = classes / own_strength * (prior_strength / own_strength);
    const float prior_share = (prior_strength + classes) * scale * prior_weight;
    const float own_share = (own_strength + classes) * scale * own_weight;
    return {(grad_a0 * (prior_rate - a0) + grad_a1 * own_share - cross) * scale,
            (grad_a1 * (own_rate - a1) + grad_a0 * prior_share - cross) * scale};
  }
};

struct Fusion : Job {
  Logits logits;
  Tensor initial;   // optional: the fused evidence before the first of these exits
  Tensor evidence;  // optional
  float* uncertainty;
  int64_t* label;  // optional, with confidence
  float* confidence;
  bool softmax_score;

  GCDM_INLINE Shape shape() const { return {logits.exits, logits.samples, logits.classes, 2}; }
  void visit_tensors(auto visit) const { visit(logits), visit(initial), visit(evidence); }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    const auto fused = group.buffer(0);
    const auto own = group.buffer(1);
    const float classes = logits.classes;
    float fused_total = 0.0f;
    if (initial) {
      const Row in = initial.row(0, sample);
      fused_total = group.reduce([&](auto at) {
        const auto prior = at.load(in);
        at.store(fused, prior);
        return terms(sum(prior));
      })[0];
    }
    for (int exit = 0; exit < logits.exits; ++exit) {
      if (exit + 1 < logits.exits) group.prefetch(logits.row(exit + 1, sample));
      const Row in = logits.row(exit, sample);
      const auto [own_total] = group.reduce([&](auto at) {
        const auto e = evidence_of(at.load(in)).value;
        at.store(own, e);
        return terms(sum(e));
      });

      const bool starts = exit == 0 && !initial;
      const FusionStep step(fused_total, own_total, classes);
      const Row out = as_dense(evidence.row(exit, sample));
      const auto advance = [&](auto at) {
        const auto e = starts ? at.load(own) : step.fuse(at.load(fused), at.load(own));
        at.store(fused, e);
        if (out.data) at.store(out, e);
        return e;
      };
      const int64_t index = logits.index(exit, sample);
      if (label) {
        const auto [total, best] = group.reduce([&](auto at) {
          const auto e = advance(at);
          return terms(sum(e), largest(e));
        });
        fused_total = total;
        decide(group, fused, total, best, index);
      } else {
        fused_total = group.reduce([&](auto at) { return terms(sum(advance(at))); })[0];
      }
      if (group.leads()) uncertainty[index] = classes / (fused_total + classes);
    }
  }

 private:
  template <class Group, class Buffer>
  GCDM_INLINE void decide(Group& group, Buffer fused, float total, float best,
                          int64_t index) const {
    using V = typename Group::Values;
    const V zero{};
    const float classes = logits.classes;
    // Counting down from the class count makes the lowest index win, and leaves 0 for "not best".
    const auto [countdown, ties, below_best] = group.reduce([&](auto at) {
      const V e = at.load(fused);
      const auto is_best = e == zero + best;
      return terms(largest(select(is_best, -at.classes() + classes, zero)),
                   sum(select(is_best, zero + 1.0f, zero)), largest(select(is_best, zero, e)));
    });
    const float winner = countdown > 0.0f ? classes - countdown : 0.0f;
    const float second = ties > 1.0f ? best : below_best;
    float score = best - second;
    if (softmax_score) {
      const auto [rivals] = group.reduce([&, second = second](auto at) {
        const V others = select(at.classes() == zero + winner, zero - INFINITY, at.load(fused));
        return terms(sum(exp_nonpositive(others - second)));
      });
      score -= logf(rivals);
    }
    if (group.leads()) {
      label[index] = static_cast<int64_t>(winner);
      // Comparisons skip a NaN, but the sum keeps it.
      confidence[index] = total < INFINITY ? score : NAN;
    }
  }
};

struct FusionBackward : Job {
  Logits logits;
  Tensor initial;  // optional, with grad_initial
  Tensor evidence;
  const float* uncertainty;
  Tensor grad_evidence;           // optional
  const float* grad_uncertainty;  // optional
  Tensor grad_logits;
  Tensor grad_initial;

  static constexpr int kMaxLanes = 512;

  GCDM_INLINE Shape shape() const { return {logits.exits, logits.samples, logits.classes, 3}; }
  void visit_tensors(auto visit) const {
    visit(logits), visit(initial), visit(evidence);
    visit(grad_evidence), visit(grad_logits), visit(grad_initial);
  }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    using V = typename Group::Values;
    const auto grad_fused = group.buffer(0);
    const auto own = group.buffer(1);
    const auto slope = group.buffer(2);
    const float classes = logits.classes;
    float grad_total = 0.0f;
    for (int exit = logits.exits - 1; exit >= 0; --exit) {
      if (exit > 0) group.prefetch(logits.row(exit - 1, sample));
      if (exit > 0 && grad_evidence) group.prefetch(grad_evidence.row(exit - 1, sample));
      if (exit > 1) group.prefetch(evidence.row(exit - 2, sample));
      if (grad_uncertainty) {
        const int64_t index = logits.index(exit, sample);
        grad_total -= grad_uncertainty[index] * uncertainty[index] * uncertainty[index] / classes;
      }
      const Row in = logits.row(exit, sample);
      const Row upstream = grad_evidence.row(exit, sample);
      const Row out = grad_logits.row(exit, sample);
      const bool is_last = exit == logits.exits - 1;
      const auto incoming = [&](auto at) {
        return load_optional(at, upstream) + (is_last ? V{} : at.load(grad_fused)) + grad_total;
      };
      if (exit == 0 && !initial) {
        group.each([&](auto at) { at.store(out, incoming(at) * evidence_of(at.load(in)).slope); });
        return;
      }

      const Row prior = exit > 0 ? evidence.row(exit - 1, sample) : initial.row(0, sample);
      // The product of two evidences is scaled down by the fused strength, lest it overflow.
      const float shrink = uncertainty[logits.index(exit, sample)];
      const auto [prior_total, own_total, grad_a0, grad_a1, cross] = group.reduce([&](auto at) {
        const V grad = incoming(at);
        const V p = at.load(prior);
        const Evidence<V> e = evidence_of(at.load(in));
        at.store(grad_fused, grad);
        at.store(own, e.value);
        at.store(slope, e.slope);
        return terms(sum(p), sum(e.value), sum(grad * p), sum(grad * e.value),
                     sum(grad * p * (e.value * shrink)));
      });
      const FusionStep step(prior_total, own_total, classes);
      const auto totals = step.grad_totals(grad_a0, grad_a1, cross * (step.a2 / shrink));
      group.each([&](auto at) {
        const V grad = at.load(grad_fused);
        const V grad_own = grad * (at.load(prior) * step.a2 + step.a1) + totals[1];
        at.store(out, grad_own * at.load(slope));
        at.store(grad_fused, grad * (at.load(own) * step.a2 + step.a0));
      });
      grad_total = totals[0];
    }
    const Row out = grad_initial.row(0, sample);
    group.each([&](auto at) { at.store(out, at.load(grad_fused) + grad_total); });
  }
};

}  // namespace gcdm
