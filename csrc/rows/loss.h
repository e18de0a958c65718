// The evidential and Jensen-Shannon terms of the loss.
#pragma once

#include "rows/loss_state.h"

namespace gcdm {

// kRates bounds the rate count, since a GPU's registers cannot be indexed at run time.
template <int kRates>
struct Loss : LossJob {
  float* loss;   // [exits, samples] without a reduction; else LossTotal fills it
  float* parts;  // [2, exits, samples]: the weighted evidential term, and the JS term

  // "Shifted" is evidence minus its peak. The teacher has one softmax for each rate.
  enum BufferName { kEvidence, kMass, kTeacherShifted, kTeacherSoftmax };

  static constexpr int kMaxLanes = 512;
  static constexpr int kRegisterBuffers = kRates == kUsualRates ? kTeacherSoftmax + kRates : 0;

  GCDM_INLINE Shape shape() const {
    const int buffers = options.js_rates() ? kTeacherSoftmax + options.rate_count : 1;
    return {logits.exits, logits.samples, logits.classes, buffers, logits.exits - 1};
  }
  void visit_tensors(auto visit) const { visit(logits); }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    using S = typename Group::Scalar;
    const int last = logits.exits - 1;
    auto coming = group.request(logits.rows(last, sample));
    const S label = labels(group, sample);
    const Share share = group.share();
    std::array<S, kRates> teacher_log_partitions{};
    // The teacher comes first.
    for (int exit = last, next = share.first;; exit = next, next += share.stride) {
      const auto in = group.receive(coming);
      const Rows later =
          next < last ? logits.rows(next, sample) : group.following(logits.rows(last, sample));
      coming = group.request(later);
      Sums<S> sums = read_exit(group, in, later, label);
      group.write(stats.of(exit, sample, kPeak), sums.peak);
      const auto ignored = label == float{kIgnoredLabel};
      const S js = select(ignored, S{}, js_term(group, exit, sample, sums, teacher_log_partitions));
      const S evidential = select(ignored, S{}, evidential_term(group, exit, sample, sums, label));
      const int64_t index = logits.index(exit, sample);
      const S exit_loss = evidential + options.js_weight * js;
      group.write(parts + index, evidential);
      group.write(parts + stats.rows() + index, js);
      group.write(stats.losses() + index, exit_loss);
      group.write(stats.counted() + index, select(ignored, S{}, S{} + 1.0f));
      if (options.reduction == Reduction::kNone) group.write(loss + index, exit_loss);
      if (next >= last) break;
    }
    if (target) group.assert_label(target + sample, logits.classes);
  }

 private:
  template <class S>
  struct Sums {
    S total, peak, at_label;
    S log_partition, q_squared;  // at the first rate
  };

  template <class S>
  struct EvidentialTerm {
    S value, by_q, by_q_squared, by_evidence, constant, at_label;
  };

  template <class Group, class Received, class S>
  GCDM_INLINE Sums<S> read_exit(Group& group, const Received& in, Rows next, S label) const {
    using V = typename Group::Values;
    const auto evidence = group.buffer(kEvidence);
    const auto [total, peak, at_label] = group.reduce(
        [&](auto at) {
          const V e = evidence_of(at.load(in)).value;
          at.store(evidence, e);
          return terms(sum(e), largest(e), sum(select(at.classes() == V{} + at(label), e, V{})));
        },
        next);
    return {total, peak, at_label, S{}, S{}};
  }

  // Takes the softmax at every rate, and completes `sums` from the first.
  template <class Group, class S>
  GCDM_INLINE S js_term(Group& group, int exit, int64_t sample, Sums<S>& sums,
                        std::array<S, kRates>& teacher_log_partitions) const {
    const bool has_js = options.js_rates() > 0;
    const auto evidence = group.buffer(kEvidence);
    const auto mass = group.buffer(kMass);
    const S peak = sums.peak;
    std::array<S, 2> powers{};  // The sums of the exponentials, and of their squares.
    S js{};
    for_each_rate([&](int slot) {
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
      S log_scale_ratio{};
      GCDM_UNROLL
      for (int constant = 0; constant < kRates; ++constant) {
        S& teachers = teacher_log_partitions[constant];
        teachers = constant == slot && exit == logits.exits - 1 ? log_partition : teachers;
        log_scale_ratio = constant == slot ? teachers - log_partition : log_scale_ratio;
      }
      std::array<S, 2> divergence{};
      if (slot >= options.first_js_rate) {
        divergence = divergences(group, exit, slot, peak, scale, log_scale_ratio);
        js += (divergence[0] + divergence[1]) * (0.5f / options.js_rates());
      }
      group.write(stats.of(exit, sample, slot, kOwnDivergence), divergence[0]);
      group.write(stats.of(exit, sample, slot, kTeacherDivergence), divergence[1]);
    });
    // Rounding can leave nearly equal exits just below zero.
    return select(js < 0.0f, S{}, js);
  }

  template <class Body>
  GCDM_INLINE void for_each_rate(Body body) const {
    if constexpr (kRates == kUsualRates) {
      body(0);
      if (options.rate_count > 1) body(1);
    } else {
      for (int slot = 0; slot < options.rate_count; ++slot) body(slot);
    }
  }

  // This exit's and the teacher's, from their mixture. The teacher only fills its buffers.
  template <class Group, class S>
  GCDM_INLINE std::array<S, 2> divergences(Group& group, int exit, int slot, S peak, S scale,
                                           S log_scale_ratio) const {
    using V = typename Group::Values;
    const auto evidence = group.buffer(kEvidence), mass = group.buffer(kMass);
    const auto teacher_shifted = group.buffer(kTeacherShifted);
    const auto teacher = group.buffer(kTeacherSoftmax + slot);
    const float rate = options.rates[slot];
    const bool squared = options.squares_previous(slot);
    const auto softmax = [&](auto at) {
      const V exponential = at.load(mass);
      return (squared ? exponential * exponential : exponential) * at(scale);
    };
    if (exit == logits.exits - 1) {
      group.each([&](auto at) {
        at.store(teacher, softmax(at) + kTiny);
        at.store(teacher_shifted, at.load(evidence) - at(peak));
      });
      return {};
    }
    return group.reduce([&](auto at) {
      const V p = softmax(at);
      const V q = at.load(teacher);
      const V gap = at.load(evidence) - at(peak) - at.load(teacher_shifted);
      const auto ratios = log_ratios(p, q, gap * rate + at(log_scale_ratio));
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

// Adds up the losses of all exits and samples in a fixed order, taking them as one row.
struct LossTotal : Job {
  LossStats stats;
  Reduction reduction;
  float* loss;

  GCDM_INLINE Shape shape() const { return {1, 1, static_cast<int>(stats.rows()), 0}; }
  GCDM_INLINE static Tensor row_at(float* data) { return {reinterpret_cast<char*>(data)}; }
  void visit_tensors(auto visit) const {
    visit(row_at(stats.losses())), visit(row_at(stats.counted()));
  }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t) const {
    using S = typename Group::Scalar;
    const Rows losses = row_at(stats.losses()).rows(0, 0);
    const Rows counted = row_at(stats.counted()).rows(0, 0);
    const auto [total, count] =
        group.reduce([&](auto at) { return terms(sum(at.load(losses)), sum(at.load(counted))); });
    const S factor =
        reduction == Reduction::kMean ? static_cast<float>(stats.exits) / count : S{} + 1.0f;
    group.write(stats.factor(), factor);
    group.write(loss, total * factor);
  }
};

}  // namespace gcdm
