// Softplus and its derivative, accurate to a few units in the last place even where tiny.
#pragma once

#include "rows/skeleton.h"

namespace gcdm {

inline constexpr float kLog2E = 1.44269504f;

// log(1 + numerator / denominator) for a ratio in [0, 1], as 2 atanh(s) by a minimax polynomial.
template <class V>
GCDM_INLINE V log1p_ratio(V numerator, V denominator) {
  const V s = numerator / (denominator * 2.0f + numerator);
  const V s2 = s * s;
  return s * ((s2 * 0.339977017f + 0.396337851f) * (s2 * s2) + (s2 * 0.666735584f + 2.0f));
}

template <class V>
struct Evidence {
  V value;
  V slope;
};

template <class V>
GCDM_INLINE Evidence<V> evidence_of(V logits) {
  const V one = V{} + 1.0f;
  const V decay = exp2_nonpositive(magnitude(logits) * -kLog2E);
  return {maximum(logits, V{}) + log1p_ratio(decay, one),
          select(logits < V{}, decay, one) / (decay + 1.0f)};
}

}  // namespace gcdm
