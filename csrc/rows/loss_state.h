// What the loss's two passes share. The forward pass saves a few scalars for each sample and exit,
// which leave the backward pass nothing to reduce.
#pragma once

#include "rows/evidence.h"

namespace gcdm {

// Eight temperatures, and one more where the evidential term cannot share a temperature of 1.
inline constexpr int kMaxRates = 9;
inline constexpr int kUsualRates = 2;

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

  GCDM_INLINE int js_rates() const { return rate_count - first_js_rate; }

  // Whether this rate's exponentials are the squares of the last one's, as with the default
  // temperatures. Never twice in a row, since each squaring doubles the error.
  GCDM_INLINE bool squares_previous(int slot) const {
    return slot % 2 == 1 && rates[slot] == 2.0f * rates[slot - 1];
  }
};

// With q = softmax(e), the evidential term's gradient with respect to the evidence e is
// kByQ * q + kByQSquared * q^2 + kByEvidence * e + kConstant, plus kAtLabel at the label.
enum ExitStat { kPeak, kByQ, kByQSquared, kByEvidence, kConstant, kAtLabel, kExitStats };

// A softmax is exp(rate * (e - peak)) * kScale. The divergences are from the mixture.
enum RateStat { kScale, kLogPartition, kOwnDivergence, kTeacherDivergence, kRateStats };

// One float32 tensor: [exits, stats, samples], with the ExitStats and then each rate's RateStats;
// [exits, samples] of losses; the same of ones for the samples that count; and the reduction's
// factor, if there is one.
struct LossStats {
  float* data;
  int exits, samples, rate_count;
  bool reduced;

  GCDM_INLINE int64_t rows() const { return int64_t{exits} * samples; }
  GCDM_INLINE int64_t width() const { return kExitStats + rate_count * kRateStats; }
  GCDM_INLINE int64_t factor_offset() const { return rows() * (width() + 2); }
  GCDM_INLINE int64_t size() const { return factor_offset() + reduced; }
  GCDM_INLINE float* of(int exit, int64_t sample, ExitStat stat) const {
    return data + (exit * width() + stat) * samples + sample;
  }
  GCDM_INLINE float* of(int exit, int64_t sample, int slot, RateStat stat) const {
    return of(exit, sample, kExitStats) + (int64_t{slot} * kRateStats + stat) * samples;
  }
  GCDM_INLINE float* losses() const { return counted() - rows(); }
  GCDM_INLINE float* counted() const { return factor() - rows(); }
  GCDM_INLINE float* factor() const { return data + factor_offset(); }
};

struct LossJob : Job {
  Logits logits;
  const int64_t* target;  // optional
  LossOptions options;
  LossStats stats;

  static constexpr bool kFlushSubnormals = true;

  template <class Group>
  GCDM_INLINE typename Group::Scalar labels(Group& group, int64_t sample) const {
    return target ? group.read(target + sample) : typename Group::Scalar{};
  }
};

// Added to the teacher's probabilities, so that a mixture is never zero.
inline constexpr float kTiny = 1e-37f;

// log(p / m) and log(q / m) for the mixture m = (p + q) / 2, exact even where p or q underflows.
template <class V>
GCDM_INLINE std::array<V, 2> log_ratios(V p, V q, V log_p_over_q) {
  const V larger_ratio = log1p_ratio(magnitude(p - q), p + q);
  return {larger_ratio + minimum(log_p_over_q, V{}), larger_ratio - maximum(log_p_over_q, V{})};
}

}  // namespace gcdm
