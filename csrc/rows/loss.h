// The evidential and Jensen-Shannon terms of the loss.
#pragma once

#include "rows/loss_state.h"

namespace gcdm {

struct Loss : LossJob {
  float* loss;   // [exits, samples] without a reduction; else LossTotal fills it
  float* parts;  // [2, exits, samples]: the weighted evidential term, and the JS term

  static constexpr int kMaxLanes = 512;

  GCDM_INLINE Shape shape() const {
    const int buffers = options.js_rates() ? kTeacherSoftmax + 2 * options.js_rates() : 1;
    return {logits.exits, logits.samples, logits.classes, buffers};
  }
  void visit_tensors(auto visit) const { visit(logits); }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    using S = typename Group::Scalar;
    const S label = labels(group, sample);
    if (target) group.assert_label(target + sample, logits.classes);
    const auto ignored = label == float{kIgnoredLabel};
    S sample_loss{};
    // Backwards, so that the teacher comes first.
    for (int exit = logits.exits - 1; exit >= 0; --exit) {
      Sums<S> sums = read_exit(group, exit, sample, label);
      const S js = select(ignored, S{}, js_term(group, exit, sample, sums));
      const S evidential = select(ignored, S{}, evidential_term(group, exit, sample, sums, label));
      const S exit_loss = evidential + options.js_weight * js;
      sample_loss += exit_loss;
      const int64_t index = logits.index(exit, sample);
      group.write(parts + index, evidential);
      group.write(parts + logits.index(logits.exits, 0) + index, js);
      if (options.reduction == Reduction::kNone) group.write(loss + index, exit_loss);
    }
    group.write(stats.sample_losses() + sample, sample_loss);
    group.write(stats.counted() + sample, select(ignored, S{}, S{} + 1.0f));
  }

 private:
  // After the first two, each JS rate has the teacher's softmax and its logarithm.
  enum BufferName { kEvidence, kMass, kTeacherSoftmax };

  template <class S>
  struct Sums {
    S total, peak, at_label;
    S log_partition, q_squared;  // at the first rate
  };

  template <class S>
  struct EvidentialTerm {
    S value, by_q, by_q_squared, by_evidence, constant, at_label;
  };

  template <class Group, class S>
  GCDM_INLINE Sums<S> read_exit(Group& group, int exit, int64_t sample, S label) const {
    using V = typename Group::Values;
    const Rows in = logits.rows(exit, sample);
    const Rows next = logits.rows(exit > 0 ? exit - 1 : 0, sample);
    const auto evidence = group.buffer(kEvidence);
    const auto [total, peak, at_label] = group.reduce(
        [&](auto at) {
          const V e = evidence_of(at.load(in)).value;
          at.store(evidence, e);
          return terms(sum(e), largest(e), sum(select(at.classes() == V{} + at(label), e, V{})));
        },
        next);
    group.write(stats.of(exit, sample, kPeak), peak);
    return {total, peak, at_label, S{}, S{}};
  }

  // Takes the softmax at every rate, and completes `sums` from the first.
  template <class Group, class S>
  GCDM_INLINE S js_term(Group& group, int exit, int64_t sample, Sums<S>& sums) const {
    const bool has_js = options.js_rates() > 0;
    const auto evidence = group.buffer(kEvidence);
    const auto mass = group.buffer(has_js ? kMass : kEvidence);
    const S peak = sums.peak;
    std::array<S, 2> powers{};  // The sums of the exponentials, and of their squares.
    S js{};
    for (int slot = 0; slot < options.rate_count; ++slot) {
      const bool squared = options.squares_previous(slot);
      if (!squared) {
        const float rate = options.rates[slot] * kLog2E;
        powers = group.reduce([&](auto at) {
          const auto exponential = exp2_nonpositive((at.load(evidence) - at(peak)) * rate);
          if (has_js) at.store(mass, exponential);
          return terms(sum(exponential), sum(exponential * exponential));
        });
      }
      const S partition = squared ? powers[1] : powers[0];
      const S scale = 1.0f / partition;
      const S log_partition = logarithm(partition);
      group.write(stats.of(exit, sample, slot, kScale), scale);
      group.write(stats.of(exit, sample, slot, kLogPartition), log_partition);
      if (slot == 0) {
        sums.log_partition = log_partition;
        sums.q_squared = powers[1] * scale * scale;
      }
      std::array<S, 2> divergence{};
      if (slot >= options.first_js_rate) {
        divergence = divergences(group, exit, slot, peak, scale, log_partition);
        js += (divergence[0] + divergence[1]) * (0.5f / options.js_rates());
      }
      group.write(stats.of(exit, sample, slot, kOwnDivergence), divergence[0]);
      group.write(stats.of(exit, sample, slot, kTeacherDivergence), divergence[1]);
    }
    // Rounding can leave nearly equal exits just below zero.
    return select(js < 0.0f, S{}, js);
  }

  // This exit's and the teacher's, from their mixture. The teacher only fills its buffers.
  template <class Group, class S>
  GCDM_INLINE std::array<S, 2> divergences(Group& group, int exit, int slot, S peak, S scale,
                                           S log_partition) const {
    using V = typename Group::Values;
    const auto evidence = group.buffer(kEvidence);
    const auto mass = group.buffer(kMass);
    const auto teacher = group.buffer(kTeacherSoftmax + 2 * (slot - options.first_js_rate));
    const auto log_teacher = group.buffer(kTeacherSoftmax + 2 * (slot - options.first_js_rate) + 1);
    const float rate = options.rates[slot];
    const bool squared = options.squares_previous(slot);
    const auto softmax = [&](auto at) {
      const V exponential = at.load(mass);
      return (squared ? exponential * exponential : exponential) * at(scale);
    };
    const auto log_softmax = [&](auto at) {
      return (at.load(evidence) - at(peak)) * rate - at(log_partition);
    };
    if (exit == logits.exits - 1) {
      group.each([&](auto at) {
        at.store(teacher, softmax(at) + kTiny);
        at.store(log_teacher, log_softmax(at));
      });
      return {};
    }
    return group.reduce([&](auto at) {
      const V p = softmax(at);
      const V q = at.load(teacher);
      const auto ratios = log_ratios(p, q, log_softmax(at) - at.load(log_teacher));
      return terms(sum(p * ratios[0]), sum(q * ratios[1]));
    });
  }

  template <class Group, class S>
  GCDM_INLINE S evidential_term(Group& group, int exit, int64_t sample, const Sums<S>& sums,
                                S label) const {
    EvidentialTerm<S> term{};
    if (options.kind != LossKind::kNone) {
      term = options.kind == LossKind::kSquaredError ? squared_error(group, sums, label)
                                                     : cross_entropy(sums);
    }
    group.write(stats.of(exit, sample, kByQ), term.by_q);
    group.write(stats.of(exit, sample, kByQSquared), term.by_q_squared);
    group.write(stats.of(exit, sample, kByEvidence), term.by_evidence);
    group.write(stats.of(exit, sample, kConstant), term.constant);
    group.write(stats.of(exit, sample, kAtLabel), term.at_label);
    return term.value * options.exit_weights[exit];
  }

  template <class S>
  GCDM_INLINE EvidentialTerm<S> cross_entropy(const Sums<S>& sums) const {
    const float classes = logits.classes;
    const float on_label = 1.0f - options.label_smoothing;
    EvidentialTerm<S> term{};
    term.value = sums.log_partition + on_label * (sums.peak - sums.at_label) +
                 options.label_smoothing * (sums.peak - sums.total / classes);
    term.by_q += 1.0f;
    term.constant -= options.label_smoothing / classes;
    term.at_label -= on_label;
    if (options.kind == LossKind::kCrossEntropy) return term;

    const S damping = 1.0f / (sums.total + (classes + 1.0f));
    const S variance = (1.0f - sums.q_squared) * damping / classes;
    term.value += variance;
    term.by_q_squared = -2.0f * damping / classes;
    term.by_q -= term.by_q_squared * sums.q_squared;
    term.constant -= variance * damping;
    return term;
  }

  template <class Group, class S>
  GCDM_INLINE EvidentialTerm<S> squared_error(Group& group, const Sums<S>& sums, S label) const {
    using V = typename Group::Values;
    const auto evidence = group.buffer(kEvidence);
    const float classes = logits.classes;
    const float on_label = 1.0f - options.label_smoothing;
    const float spread = options.label_smoothing / classes;
    const S unit = 1.0f / (sums.total + classes);
    const auto [squares, along_belief, p_squared] = group.reduce([&](auto at) {
      const V belief = at.load(evidence) * at(unit);
      const V y = select(at.classes() == V{} + at(label), V{} + on_label, V{}) + spread;
      const V p = belief + at(unit);
      return terms(sum((belief - y) * (belief - y)), sum((belief - y) * belief), sum(p * p));
    });
    const S damping = 1.0f / (sums.total + (classes + 1.0f));
    const S variance = (1.0f - p_squared) * damping;
    EvidentialTerm<S> term{};
    term.value = squares + variance;
    term.by_evidence = 2.0f * unit * damping;
    term.constant =
        -2.0f * unit * (spread + along_belief + (unit - p_squared) * damping) - variance * damping;
    term.at_label = -2.0f * unit * on_label;
    return term;
  }
};

// Adds up the samples' losses in a fixed order, taking the batch as one row.
struct LossTotal : Job {
  LossStats stats;
  Reduction reduction;
  float* loss;

  GCDM_INLINE Shape shape() const { return {1, 1, stats.samples, 0}; }
  GCDM_INLINE static Tensor row_at(float* data) { return {reinterpret_cast<char*>(data)}; }
  void visit_tensors(auto visit) const {
    visit(row_at(stats.sample_losses())), visit(row_at(stats.counted()));
  }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t) const {
    using S = typename Group::Scalar;
    const Rows losses = row_at(stats.sample_losses()).rows(0, 0);
    const Rows counted = row_at(stats.counted()).rows(0, 0);
    const auto [total, count] =
        group.reduce([&](auto at) { return terms(sum(at.load(losses)), sum(at.load(counted))); });
    const S factor = reduction == Reduction::kMean ? 1.0f / count : S{} + 1.0f;
    group.write(stats.factor(), factor);
    group.write(loss, total * factor);
  }
};

}  // namespace gcdm
