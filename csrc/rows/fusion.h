// Sequential fusion of the exits' evidence, and the decisions that follow from it.
#pragma once

#include "rows/evidence.h"

namespace gcdm {

// One step is fused = a0 * prior + a1 * own + a2 * prior * own, with scalars that depend only on
// the sums of the two evidences.
template <class S>
struct FusionStep {
  float classes;
  S prior_strength, own_strength;
  S prior_weight, own_weight;
  S scale;
  S a0, a1, a2;

  GCDM_INLINE FusionStep(S prior_total, S own_total, float class_count) {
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

  // The gradients of the two sums, from those of a0 and a1, and that of a2 times a2.
  GCDM_INLINE std::array<S, 2> grad_totals(S grad_a0, S grad_a1, S cross) const {
    const S prior_rate = classes / prior_strength * (own_strength / prior_strength);
    const S own_rate = classes / own_strength * (prior_strength / own_strength);
    const S prior_share = (prior_strength + classes) * scale * prior_weight;
    const S own_share = (own_strength + classes) * scale * own_weight;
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

  static constexpr int kRegisterBuffers = 2;

  // Each share runs the chain as far as it needs, so only the decisions are worth sharing.
  GCDM_INLINE Shape shape() const {
    return {logits.exits, logits.samples, logits.classes, kRegisterBuffers,
            label ? logits.exits : 1};
  }
  void visit_tensors(auto visit) const { visit(logits), visit(initial), visit(evidence); }

  // The pass that fuses one exit also reads the next, so that an exit costs one reduction.
  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    using V = typename Group::Values;
    using S = typename Group::Scalar;
    const auto fused = group.buffer(0);
    const auto own = group.buffer(1);
    const float classes = logits.classes;
    const auto input = [&](int exit) {
      return exit < logits.exits ? logits.rows(exit, sample)
                                 : group.following(logits.rows(0, sample));
    };
    const auto read = [&](auto at, const auto& rows) {
      const V e = evidence_of(at.load(rows)).value;
      at.store(own, e);
      return e;
    };
    const auto first_request = group.request(input(0));
    const auto prior_request = group.request(initial.rows(0, sample));
    auto coming = group.request(input(1));
    const auto first = group.receive(first_request), prior = group.receive(prior_request);
    // The sums of the fused evidence, and of the next exit's own.
    std::array<S, 2> totals = group.reduce(
        [&](auto at) {
          const V e = load_optional(at, prior);
          at.store(fused, e);
          return terms(sum(e), sum(read(at, first)));
        },
        input(1), group.following(initial.rows(0, sample)), Written{evidence.rows(0, sample)});

    const Share share = group.share();
    for (int exit = 0, wanted = share.first; wanted < logits.exits; ++exit) {
      const Rows out = as_floats(evidence.rows(exit, sample));
      const bool starts = exit == 0 && !initial, stores = evidence && exit == wanted;
      const FusionStep<S> step(totals[0], totals[1], classes);
      const auto advance = [&](auto at) {
        V e = at.load(own);
        // a2 * e is below 1/2, so this order cannot overflow before the result does.
        if (!starts) e = (e * at(step.a2) + at(step.a0)) * at.load(fused) + e * at(step.a1);
        at.store(fused, e);
        if (stores) at.store(out, e);
        return e;
      };
      S best{};
      if (exit + 1 == logits.exits) {
        const auto last = group.reduce([&](auto at) {
          const V e = advance(at);
          return terms(sum(e), largest(e));
        });
        totals[0] = last[0], best = last[1];
      } else {
        const auto next = group.receive(coming);
        const Rows later = input(exit + 2);
        const Written next_out{evidence.rows(exit + 1, sample)};
        coming = group.request(later);
        if (label && exit == wanted) {
          const auto three = group.reduce(
              [&](auto at) {
                const V e = advance(at);
                return terms(sum(e), sum(read(at, next)), largest(e));
              },
              later, next_out);
          totals = {three[0], three[1]}, best = three[2];
        } else {
          totals = group.reduce(
              [&](auto at) {
                const V e = advance(at);
                return terms(sum(e), sum(read(at, next)));
              },
              later, next_out);
        }
      }
      if (exit != wanted) continue;
      wanted += share.stride;
      const int64_t index = logits.index(exit, sample);
      group.write(uncertainty + index, classes / (totals[0] + classes));
      if (label) decide(group, totals[0], best, index);
    }
  }

 private:
  template <class Group, class S>
  GCDM_INLINE void decide(Group& group, S total, S best, int64_t index) const {
    using V = typename Group::Values;
    const auto fused = group.buffer(0);
    const V zero{};
    const float classes = logits.classes;
    // Counting down from the class count makes the lowest index win, and leaves 0 for "not best".
    const auto [countdown, ties, below_best] = group.reduce([&](auto at) {
      const V e = at.load(fused);
      const auto is_best = e == zero + at(best);
      return terms(largest(select(is_best, -at.classes() + classes, zero)),
                   sum(select(is_best, zero + 1.0f, zero)), largest(select(is_best, zero, e)));
    });
    const S winner = select(countdown > 0.0f, classes - countdown, S{});
    const S second = select(ties > 1.0f, best, below_best);
    S score = best - second;
    if (softmax_score) {
      score -= logarithm(group.reduce([&](auto at) {
        const V e = select(at.classes() == zero + at(winner), zero - INFINITY, at.load(fused));
        return terms(sum(exp2_nonpositive((e - at(second)) * kLog2E)));
      })[0]);
    }
    group.write(label + index, winner);
    // Comparisons skip a NaN, but the sum keeps it.
    group.write(confidence + index, select(total < INFINITY, score, S{} + NAN));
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
  static constexpr int kRegisterBuffers = 3;

  GCDM_INLINE Shape shape() const {
    return {logits.exits, logits.samples, logits.classes, kRegisterBuffers};
  }
  void visit_tensors(auto visit) const {
    visit(logits), visit(initial), visit(evidence);
    visit(grad_evidence), visit(grad_logits), visit(grad_initial);
  }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    using V = typename Group::Values;
    using S = typename Group::Scalar;
    const auto grad_fused = group.buffer(0);
    const auto own = group.buffer(1);
    const auto slope = group.buffer(2);
    const float classes = logits.classes;
    const int last = logits.exits - 1;
    auto coming_in = group.request(logits.rows(last, sample));
    auto coming_upstream = group.request(grad_evidence.rows(last, sample));
    auto coming_prior = group.request(prior_of(last, sample));
    const auto uncertainty_and_grad = [&](int exit) {
      const int64_t index = logits.index(exit, sample);
      return std::array{group.read(uncertainty + index),
                        grad_uncertainty ? group.read(grad_uncertainty + index) : S{}};
    };
    auto coming_scalars = uncertainty_and_grad(last);
    S grad_total{};
    for (int exit = last; exit >= 0; --exit) {
      const auto in = group.receive(coming_in), upstream = group.receive(coming_upstream);
      const auto prior = group.receive(coming_prior);
      const Rows out = grad_logits.rows(exit, sample);
      const bool starts = exit == 0 && !initial;
      const S u = coming_scalars[0];
      if (grad_uncertainty) grad_total -= coming_scalars[1] * u * u / classes;
      const auto incoming = [&](auto at) {
        const V own_part = load_optional(at, upstream) + at(grad_total);
        return exit == last ? own_part : own_part + at.load(grad_fused);
      };
      const int next = exit > 0 ? exit - 1 : last;
      const auto upcoming = [&](Rows rows) { return exit > 0 ? rows : group.following(rows); };
      const Rows next_in = upcoming(logits.rows(next, sample));
      const Rows next_upstream = upcoming(grad_evidence.rows(next, sample));
      const Rows next_prior = upcoming(prior_of(next, sample));
      coming_in = group.request(next_in), coming_upstream = group.request(next_upstream);
      coming_prior = group.request(next_prior);
      coming_scalars = uncertainty_and_grad(next);
      if (starts) {
        group.each([&](auto at) { at.store(out, incoming(at) * evidence_of(at.load(in)).slope); },
                   next_in, next_upstream, next_prior);
        return;
      }

      const auto [prior_total, own_total, grad_a0, grad_a1, cross] = group.reduce(
          [&](auto at) {
            const Evidence<V> e = evidence_of(at.load(in));
            const V grad = incoming(at);
            const V p = at.load(prior);
            at.store(grad_fused, grad);
            at.store(own, e.value);
            at.store(slope, e.slope);
            // The product of two evidences is scaled down by the fused strength, lest it overflow.
            return terms(sum(p), sum(e.value), sum(grad * p), sum(grad * e.value),
                         sum(grad * p * (e.value * at(u))));
          },
          next_in, next_upstream, next_prior, Written{out});
      const FusionStep<S> step(prior_total, own_total, classes);
      const auto totals = step.grad_totals(grad_a0, grad_a1, cross * (step.a2 / u));
      group.each([&](auto at) {
        const V grad = at.load(grad_fused);
        const V grad_own = grad * (at.load(prior) * at(step.a2) + at(step.a1)) + at(totals[1]);
        at.store(grad_fused, grad * (at.load(own) * at(step.a2) + at(step.a0)));
        at.store(out, grad_own * at.load(slope));
      });
      grad_total = totals[0];
    }
    const Rows out = grad_initial.rows(0, sample);
    group.each([&](auto at) { at.store(out, at.load(grad_fused) + at(grad_total)); });
  }

 private:
  GCDM_INLINE Rows prior_of(int exit, int64_t sample) const {
    return exit > 0 ? evidence.rows(exit - 1, sample) : initial.rows(0, sample);
  }
};

}  // namespace gcdm
