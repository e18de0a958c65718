// The evidential and Jensen-Shannon terms of the loss. The forward pass saves a few scalars for
// each sample and exit, which leave the backward pass nothing to reduce.
#pragma once

#include "rows/evidence.h"

namespace gcdm {

// Eight temperatures, and one more where the evidential term cannot share a temperature of 1.
inline constexpr int kMaxRates = 9;
inline constexpr int64_t kIgnoredLabel = -100;

enum class LossKind : int32_t { kNone, kSoftmax, kCrossEntropy, kSquaredError };
enum class Reduction : int32_t { kNone, kMean, kSum };

struct LossOptions {
  // Inverse temperatures. The evidential term uses the first, and JS those from first_js_rate on.
  float rates[kMaxRates];
  int rate_count;
  int first_js_rate;
  float js_weight;
  bool detach_teacher;
  LossKind kind;
  float exit_weights[kMaxExits];
  float label_smoothing;
  Reduction reduction;

  GCDM_INLINE float js_share() const { return 0.5f / (rate_count - first_js_rate); }
};

// The evidential term's gradient with respect to the evidence e, where q = softmax(e), is
// by_q * q + by_q_squared * q^2 + by_evidence * e + constant, plus at_label at the label.
struct EvidentialSlope {
  float by_q, by_q_squared, by_evidence, constant, at_label;
};

struct ExitStats {
  float peak;
  EvidentialSlope slope;
};

struct RateStats {
  float scale, log_partition;  // softmax = exp(rate * (e - peak)) * scale
  float own_divergence, teacher_divergence;
};

// What the forward pass saves, in one float32 tensor: for each sample and exit an ExitStats and a
// RateStats per rate; each sample's loss; 1 for each sample that counts; the reduction's factor.
struct LossStats {
  float* data;
  int exits, samples, rate_count;

  GCDM_INLINE int width() const {
    return (sizeof(ExitStats) + rate_count * sizeof(RateStats)) / sizeof(float);
  }
  GCDM_INLINE int64_t size() const { return (int64_t{exits} * width() + 2) * samples + 1; }
  GCDM_INLINE ExitStats* of(int exit, int64_t sample) const {
    return reinterpret_cast<ExitStats*>(data + (sample * exits + exit) * width());
  }
  static GCDM_INLINE RateStats* rates(ExitStats* exit) {
    return reinterpret_cast<RateStats*>(exit + 1);
  }
  GCDM_INLINE float* sample_losses() const { return counted() - samples; }
  GCDM_INLINE float* counted() const { return factor() - samples; }
  GCDM_INLINE float* factor() const { return data + size() - 1; }
};

// log(p / m) and log(q / m) for the mixture m = (p + q) / 2, exact even where p or q underflows.
template <class V>
GCDM_INLINE std::array<V, 2> log_ratios(V p, V q, V log_p_over_q) {
  const V larger_ratio = log1p_ratio(magnitude(p - q), p + q + 1e-37f);
  return {larger_ratio - maximum(-log_p_over_q, V{}), larger_ratio - maximum(log_p_over_q, V{})};
}

struct Loss : Job {
  Logits logits;
  const int64_t* target;  // optional
  LossOptions options;
  float* loss;   // [exits, samples] without a reduction; else LossTotal fills it
  float* parts;  // [2, exits, samples]: the weighted evidential term, and the JS term
  LossStats stats;

  static constexpr int kMaxLanes = 512;
  static constexpr bool kFlushSubnormals = true;

  GCDM_INLINE Shape shape() const {
    const int js_rates = options.rate_count - options.first_js_rate;
    return {logits.exits, logits.samples, logits.classes, js_rates ? 2 + 2 * js_rates : 1};
  }
  void visit_tensors(auto visit) const { visit(logits); }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    const int64_t label = target ? target[sample] : 0;
    const bool counts = label != kIgnoredLabel;
    // A GPU cannot raise, so a label out of range spoils its sample's loss instead.
    const float poison = label < 0 || label >= logits.classes ? NAN : 0.0f;
    float sample_loss = 0.0f;
    // Backwards, so that the teacher comes first.
    for (int exit = logits.exits - 1; exit >= 0; --exit) {
      std::array<float, 2> term{};
      if (counts) {
        if (exit > 0) group.prefetch(logits.row(exit - 1, sample));
        term = exit_terms(group, exit, sample, static_cast<float>(label), poison);
      }
      const float exit_loss = term[0] + options.js_weight * term[1];
      sample_loss += exit_loss;
      if (group.leads()) {
        const int64_t index = logits.index(exit, sample);
        parts[index] = term[0];
        parts[logits.index(logits.exits, 0) + index] = term[1];
        if (options.reduction == Reduction::kNone) loss[index] = exit_loss;
      }
    }
    if (group.leads()) {
      stats.sample_losses()[sample] = sample_loss;
      stats.counted()[sample] = counts ? 1.0f : 0.0f;
    }
  }

 private:
  struct ExitSums {
    float total, peak, at_label, log_partition, q_squared;
  };

  template <class Group>
  GCDM_INLINE std::array<float, 2> exit_terms(Group& group, int exit, int64_t sample, float label,
                                              float poison) const {
    using V = typename Group::Values;
    const Row in = logits.row(exit, sample);
    const auto evidence = group.buffer(0);
    const auto [total, peak, at_label] = group.reduce([&](auto at) {
      const V e = evidence_of(at.load(in)).value;
      at.store(evidence, e);
      return terms(sum(e), largest(e), sum(select(at.classes() == V{} + label, e, V{})));
    });
    ExitSums sums{total, peak, at_label, 0.0f, 0.0f};
    ExitStats* const saved = stats.of(exit, sample);

    float js = 0.0f;
    for (int slot = 0; slot < options.rate_count; ++slot) {
      const float rate = options.rates[slot];
      const bool has_js = slot >= options.first_js_rate;
      const auto mass = group.buffer(has_js ? 1 : 0);
      const auto [partition, squares] = group.reduce([&](auto at) {
        const V unnormalised = exp_nonpositive((at.load(evidence) - sums.peak) * rate);
        if (has_js) at.store(mass, unnormalised);
        return terms(sum(unnormalised), sum(unnormalised * unnormalised));
      });
      RateStats softmax{1.0f / partition, logf(partition), 0.0f, 0.0f};
      if (slot == 0) {
        sums.log_partition = softmax.log_partition;
        sums.q_squared = squares * softmax.scale * softmax.scale;
      }
      if (has_js) js += divergence(group, exit, slot, sums.peak, softmax);
      if (group.leads()) LossStats::rates(saved)[slot] = softmax;
    }
    // Rounding can leave nearly equal exits just below zero.
    js = js < 0.0f ? 0.0f : js;

    EvidentialSlope slope{};
    float evidential = 0.0f;
    if (options.kind != LossKind::kNone) {
      evidential = options.kind == LossKind::kSquaredError
                       ? squared_error(group, sums, label, slope)
                       : cross_entropy(sums, slope);
      evidential = evidential * options.exit_weights[exit] + poison;
      slope.constant += poison;
    }
    if (group.leads()) *saved = {sums.peak, slope};
    return {evidential, js};
  }

  // One rate's share of the JS term. The teacher only leaves its distribution in the buffers.
  template <class Group>
  GCDM_INLINE float divergence(Group& group, int exit, int slot, float peak,
                               RateStats& softmax) const {
    const auto evidence = group.buffer(0);
    const auto mass = group.buffer(1);
    const auto teacher = group.buffer(2 + 2 * (slot - options.first_js_rate));
    const auto log_teacher = group.buffer(3 + 2 * (slot - options.first_js_rate));
    const float rate = options.rates[slot];
    const auto log_probability = [&](auto at) {
      return (at.load(evidence) - peak) * rate - softmax.log_partition;
    };
    if (exit == logits.exits - 1) {
      group.each([&](auto at) {
        at.store(teacher, at.load(mass) * softmax.scale);
        at.store(log_teacher, log_probability(at));
      });
      return 0.0f;
    }
    const auto [own, of_teacher] = group.reduce([&](auto at) {
      const auto p = at.load(mass) * softmax.scale;
      const auto q = at.load(teacher);
      const auto ratios = log_ratios(p, q, log_probability(at) - at.load(log_teacher));
      return terms(sum(p * ratios[0]), sum(q * ratios[1]));
    });
    softmax.own_divergence = own;
    softmax.teacher_divergence = of_teacher;
    return (own + of_teacher) * options.js_share();
  }

  GCDM_INLINE float cross_entropy(const ExitSums& sums, EvidentialSlope& slope) const {
    const float classes = logits.classes;
    const float on_label = 1.0f - options.label_smoothing;
    const float spread = options.label_smoothing / classes;
    const float value = sums.log_partition + on_label * (sums.peak - sums.at_label) +
                        options.label_smoothing * (sums.peak - sums.total / classes);
    slope = {1.0f, 0.0f, 0.0f, -spread, -on_label};
    if (options.kind == LossKind::kCrossEntropy) return value;

    const float damping = 1.0f / (sums.total + classes + 1.0f);
    const float variance = (1.0f - sums.q_squared) * damping / classes;
    slope.by_q_squared = -2.0f * damping / classes;
    slope.by_q -= slope.by_q_squared * sums.q_squared;
    slope.constant -= variance * damping;
    return value + variance;
  }

  template <class Group>
  GCDM_INLINE float squared_error(Group& group, const ExitSums& sums, float label,
                                  EvidentialSlope& slope) const {
    using V = typename Group::Values;
    const auto evidence = group.buffer(0);
    const float classes = logits.classes;
    const float on_label = 1.0f - options.label_smoothing;
    const float spread = options.label_smoothing / classes;
    const float unit = 1.0f / (sums.total + classes);
    const auto [squares, along_belief, p_squared] = group.reduce([&](auto at) {
      const V belief = at.load(evidence) * unit;
      const V error = belief - (select(at.classes() == V{} + label, V{} + on_label, V{}) + spread);
      const V p = belief + unit;
      return terms(sum(error * error), sum(error * belief), sum(p * p));
    });
    const float damping = 1.0f / (sums.total + classes + 1.0f);
    const float variance = (1.0f - p_squared) * damping;
    const float constant = -2.0f * unit * (spread + along_belief + (unit - p_squared) * damping);
    slope = {0.0f, 0.0f, 2.0f * unit * damping, constant - variance * damping,
             -2.0f * unit * on_label};
    return squares + variance;
  }
};

// Adds up the samples' losses in a fixed order, taking the batch as one row.
struct LossTotal : Job {
  LossStats stats;
  Reduction reduction;
  float* loss;

  GCDM_INLINE Shape shape() const { return {1, 1, stats.samples, 0}; }
  void visit_tensors(auto visit) const {
    visit(Tensor{reinterpret_cast<char*>(stats.sample_losses())});
    visit(Tensor{reinterpret_cast<char*>(stats.counted())});
  }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t) const {
    const Row losses = dense_row(stats.sample_losses());
    const Row counted = dense_row(stats.counted());
    const auto [total, count] =
        group.reduce([&](auto at) { return terms(sum(at.load(losses)), sum(at.load(counted))); });
    if (group.leads()) {
      const float factor = reduction == Reduction::kMean ? 1.0f / count : 1.0f;
      *stats.factor() = factor;
      *loss = total * factor;
    }
  }
};

// Runs through the exits within each chunk of classes, so that the teacher's distributions and its
// gradient stay in registers. kRates bounds the rate count, since registers cannot be indexed.
template <int kRates>
struct LossBackward : Job {
  Logits logits;
  const int64_t* target;  // optional
  LossOptions options;
  LossStats stats;
  const float* grad_loss;
  Tensor grad_logits;

  static constexpr int kMaxLanes = 256;
  static constexpr bool kFlushSubnormals = true;

  GCDM_INLINE Shape shape() const { return {logits.exits, logits.samples, logits.classes, 0}; }
  void visit_tensors(auto visit) const { visit(logits), visit(grad_logits); }

  template <class Group>
  GCDM_INLINE void run(Group& group, int64_t sample) const {
    using V = typename Group::Values;
    const int last = logits.exits - 1;
    const int64_t label = target ? target[sample] : 0;
    if (label == kIgnoredLabel) {
      for (int exit = 0; exit <= last; ++exit) {
        group.each([&](auto at) { at.store(grad_logits.row(exit, sample), V{}); });
      }
      return;
    }
    const bool reduced = options.reduction != Reduction::kNone;
    const float shared_upstream = reduced ? *grad_loss * *stats.factor() : 0.0f;
    const auto upstream = [&](int exit) {
      return reduced ? shared_upstream : grad_loss[logits.index(exit, sample)];
    };
    const int rate_count = options.rate_count;
    const int first_js_rate = options.first_js_rate;
    const bool has_evidential = options.kind != LossKind::kNone;
    const float js_factor = first_js_rate < rate_count ? options.js_weight * options.js_share() : 0;
    ExitStats* const teacher_stats = stats.of(last, sample);

    group.each([&](auto at) {
      const auto is_label = at.classes() == V{} + static_cast<float>(label);
      const auto softmax = [&](V shifted, ExitStats* saved, int slot) {
        return exp_nonpositive(shifted * options.rates[slot]) * LossStats::rates(saved)[slot].scale;
      };
      const auto log_softmax = [&](V shifted, ExitStats* saved, int slot) {
        return shifted * options.rates[slot] - LossStats::rates(saved)[slot].log_partition;
      };
      const auto evidential = [&](int exit, const EvidentialSlope& slope, V e, V q) {
        const V grad = (q * slope.by_q_squared + slope.by_q) * q +
                       (e * slope.by_evidence + select(is_label, V{} + slope.at_label, V{}));
        return (grad + slope.constant) * (upstream(exit) * options.exit_weights[exit]);
      };

      const Evidence<V> teacher = evidence_of(at.load(logits.row(last, sample)));
      const V teacher_shifted = teacher.value - teacher_stats->peak;
      V q[kRates] = {};
      GCDM_UNROLL
      for (int slot = 0; slot < kRates; ++slot) {
        if (slot < rate_count) q[slot] = softmax(teacher_shifted, teacher_stats, slot);
      }
      V grad_teacher{};
      for (int exit = 0; exit < last; ++exit) {
        ExitStats* const saved = stats.of(exit, sample);
        const Evidence<V> own = evidence_of(at.load(logits.row(exit, sample)));
        const V shifted = own.value - saved->peak;
        V grad{};
        GCDM_UNROLL
        for (int slot = 0; slot < kRates; ++slot) {
          if (slot >= rate_count) continue;
          const V p = softmax(shifted, saved, slot);
          if (slot == 0 && has_evidential) grad = evidential(exit, saved->slope, own.value, p);
          if (slot < first_js_rate) continue;
          const V log_q = log_softmax(teacher_shifted, teacher_stats, slot);
          const auto ratios = log_ratios(p, q[slot], log_softmax(shifted, saved, slot) - log_q);
          const RateStats& divergences = LossStats::rates(saved)[slot];
          const float factor = upstream(exit) * js_factor * options.rates[slot];
          grad = grad + (p * factor) * (ratios[0] - divergences.own_divergence);
          grad_teacher =
              grad_teacher + (q[slot] * factor) * (ratios[1] - divergences.teacher_divergence);
        }
        at.store(grad_logits.row(exit, sample), grad * own.slope);
      }
      if (options.detach_teacher) grad_teacher = V{};
      if (has_evidential) {
        grad_teacher = grad_teacher + evidential(last, teacher_stats->slope, teacher.value, q[0]);
      }
      at.store(grad_logits.row(last, sample), grad_teacher * teacher.slope);
    });
  }
};

}  // namespace gcdm
