// The loss's gradient, element by element, from the logits and the saved statistics.
#pragma once

#include "rows/loss_state.h"

namespace gcdm {

// kRates is as for Loss.
template <int kRates>
struct LossBackward : LossJob {
  const float* grad_loss;
  Tensor grad_logits;

  // "Shifted" is evidence minus its peak. The teacher has one softmax for each rate.
  enum BufferName {
    kShifted,
    kSlope,
    kMass,
    kGrad,
    kTeacherShifted,
    kTeacherSlope,
    kTeacherGrad,
    kTeacherSoftmax
  };

  static constexpr int kMaxLanes = 256;
  static constexpr int kRegisterBuffers = kTeacherSoftmax + kRates;
  static constexpr bool kReduces = false;

  GCDM_INLINE Shape shape() const {
    return {logits.exits, logits.samples, logits.classes, kTeacherSoftmax + options.rate_count,
            logits.exits - 1};
  }
  void visit_tensors(auto visit) const { visit(logits), visit(grad_logits); }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    const int last = logits.exits - 1;
    const Share share = group.share();
    const auto student = [&](int exit) {
      return exit < last ? logits.rows(exit, sample) : group.following(logits.rows(last, sample));
    };
    const auto teacher_request = group.request(logits.rows(last, sample));
    auto coming = group.request(student(share.first));
    const auto label = labels(group, sample);
    start<true>(group, group.receive(teacher_request), student(share.first), last, sample, label);
    GCDM_UNROLL
    for (int slot = 0; slot < kRates; ++slot) {
      if (slot >= options.rate_count) continue;
      exponentiate(group, slot, group.buffer(kTeacherShifted));
      const auto scale = group.read(stats.of(last, sample, slot, kScale));
      const auto mass = group.buffer(kMass);
      const auto softmax = group.buffer(kTeacherSoftmax + slot);
      group.each([&](auto at) { at.store(softmax, at.load(mass) * at(scale) + kTiny); });
    }
    for (int exit = share.first; exit < last; exit += share.stride) {
      const auto in = group.receive(coming);
      const Rows next = student(exit + share.stride);
      coming = group.request(next);
      start<false>(group, in, next, exit, sample, label);
      GCDM_UNROLL
      for (int slot = 0; slot < kRates; ++slot) {
        if (slot >= options.rate_count) continue;
        exponentiate(group, slot, group.buffer(kShifted));
        if (slot >= options.first_js_rate) add_js(group, exit, sample, slot);
      }
      finish(group, exit, sample, label, group.buffer(kGrad), group.buffer(kSlope));
    }
    group.add_shares(group.buffer(kTeacherGrad));
    if (share.first > 0) return;
    finish(group, last, sample, label, group.buffer(kTeacherGrad), group.buffer(kTeacherSlope));
  }

 private:
  template <class Group>
  GCDM_INLINE auto upstream(Group& group, int exit, int64_t sample) const {
    return options.reduction == Reduction::kNone
               ? group.read(grad_loss + logits.index(exit, sample))
               : typename Group::Scalar{} + *grad_loss * *stats.factor();
  }

  // Reads the exit, takes its exponentials at the first rate, and starts its gradient with the
  // evidential term's.
  template <bool kIsTeacher, class Group, class Received, class S>
  GCDM_INLINE void start(Group& group, const Received& in, Rows next, int exit, int64_t sample,
                         S label) const {
    using V = typename Group::Values;
    const auto shifted = group.buffer(kIsTeacher ? kTeacherShifted : kShifted);
    const auto slope = group.buffer(kIsTeacher ? kTeacherSlope : kSlope);
    const auto grad = group.buffer(kIsTeacher ? kTeacherGrad : kGrad);
    const auto mass = group.buffer(kMass);
    const Rows out = grad_logits.rows(exit, sample);
    group.each(
        [&](auto at) {
          const Evidence<V> e = evidence_of(at.load(in));
          at.store(shifted, e.value);
          at.store(slope, e.slope);
        },
        next);

    const S weight = upstream(group, exit, sample) * options.exit_weights[exit];
    const auto weighted = [&](ExitStat stat) {
      return group.read(stats.of(exit, sample, stat)) * weight;
    };
    const S scale = group.read(stats.of(exit, sample, 0, kScale));
    const S by_mass = weighted(kByQ) * scale;
    const S by_mass_squared = weighted(kByQSquared) * scale * scale;
    const S by_evidence = weighted(kByEvidence);
    const S constant = weighted(kConstant);
    const S at_label = weighted(kAtLabel) + constant;
    const S peak = group.read(stats.of(exit, sample, kPeak));
    const float rate = options.rates[0] * kLog2E;
    const bool has_evidential =
        options.kind != LossKind::kNone && !(kIsTeacher && group.share().first > 0);
    group.each(
        [&](auto at) {
          const V e = at.load(shifted);
          const V m = exp2_nonpositive((e - at(peak)) * rate);
          at.store(shifted, e - at(peak));
          at.store(mass, m);
          if (!has_evidential) return at.store(grad, V{});
          const V base =
              select(at.classes() == V{} + at(label), V{} + at(at_label), V{} + at(constant));
          at.store(grad,
                   (m * at(by_mass_squared) + at(by_mass)) * m + (e * at(by_evidence) + base));
        },
        Written{out});
  }

  template <class Group, class Buffer>
  GCDM_INLINE void exponentiate(Group& group, int slot, Buffer shifted) const {
    if (slot == 0) return;
    const auto mass = group.buffer(kMass);
    if (options.squares_previous(slot)) {
      group.each([&](auto at) { at.store(mass, at.load(mass) * at.load(mass)); });
    } else {
      const float rate = options.rates[slot] * kLog2E;
      group.each([&](auto at) { at.store(mass, exp2_nonpositive(at.load(shifted) * rate)); });
    }
  }

  template <class Group>
  GCDM_INLINE void add_js(Group& group, int exit, int64_t sample, int slot) const {
    using V = typename Group::Values;
    using S = typename Group::Scalar;
    const auto saved = [&](int of_exit, RateStat stat) {
      return group.read(stats.of(of_exit, sample, slot, stat));
    };
    const float rate = options.rates[slot];
    const S scale = saved(exit, kScale);
    const S log_scale_ratio = saved(logits.exits - 1, kLogPartition) - saved(exit, kLogPartition);
    const S own_divergence = saved(exit, kOwnDivergence);
    const S teacher_divergence = saved(exit, kTeacherDivergence);
    const S factor =
        upstream(group, exit, sample) * (options.js_weight * 0.5f / options.js_rates() * rate);
    const bool detach_teacher = options.detach_teacher;
    const auto shifted = group.buffer(kShifted), teacher_shifted = group.buffer(kTeacherShifted);
    const auto mass = group.buffer(kMass), teacher = group.buffer(kTeacherSoftmax + slot);
    const auto grad = group.buffer(kGrad), teacher_grad = group.buffer(kTeacherGrad);
    group.each([&](auto at) {
      const V p = at.load(mass) * at(scale);
      const V q = at.load(teacher);
      const V gap = (at.load(shifted) - at.load(teacher_shifted)) * rate + at(log_scale_ratio);
      const auto ratios = log_ratios(p, q, gap);
      at.store(grad, at.load(grad) + p * at(factor) * (ratios[0] - at(own_divergence)));
      if (detach_teacher) return;
      at.store(teacher_grad,
               at.load(teacher_grad) + q * at(factor) * (ratios[1] - at(teacher_divergence)));
    });
  }

  template <class Group, class S, class Buffer>
  GCDM_INLINE void finish(Group& group, int exit, int64_t sample, S label, Buffer grad,
                          Buffer slope) const {
    using V = typename Group::Values;
    const Rows out = grad_logits.rows(exit, sample);
    group.each([&](auto at) {
      at.store(out, at(label) == kIgnoredLabel ? V{} : at.load(grad) * at.load(slope));
    });
  }
};

}  // namespace gcdm
