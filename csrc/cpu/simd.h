// A vector of floats as wide as the instruction set that this file is compiled for.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <type_traits>
#include <utility>

#include "rows/halves.h"

namespace gcdm {
namespace {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

// Three quarters of the vector registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kAccumulators = 24;
#else
constexpr int kAccumulators = 12;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Mask = int32_t __attribute__((vector_size(4 * kWidth)));
using Bits = uint32_t __attribute__((vector_size(4 * kWidth)));
using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));

template <class Vector>
struct Unaligned {
  typedef Vector Type __attribute__((aligned(2)));
};
using LooseFloats = Unaligned<Floats>::Type;

GCDM_INLINE Floats select(Mask condition, Floats a, Floats b) { return condition ? a : b; }

GCDM_INLINE Floats magnitude(Floats x) { return Floats(Bits(x) & 0x7fffffffu); }

// Gives b if either is NaN.
GCDM_INLINE Floats maximum(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

GCDM_INLINE Floats minimum(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#elif defined(__x86_64__)
  return _mm_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

GCDM_INLINE Floats lane_indices() {
  constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Floats indices;
  memcpy(&indices, kIndices, sizeof indices);
  return indices;
}

// 2^f for f in [0, 1], by a minimax polynomial that is exact at 0. Its terms are paired, since the
// loops around it wait on latency.
GCDM_INLINE Floats exp2_fraction(Floats f) {
  const Floats f2 = f * f;
  const Floats high =
      (f * 0.00186714172f + 0.00901700564f) * f2 + (f * 0.0557999308f + 0.240164445f);
  return high * f2 + (f * 0.693151312f + 1.0f);
}

// Keeps NaN, passes through the subnormals, and ends at exactly zero.
GCDM_INLINE Floats exp2_nonpositive(Floats x) {
#if defined(__AVX512F__)
  const Floats fraction =
      _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xffff, exp2_fraction(fraction), x);
#else
  // Adding this rounds to an integer, which lands in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  x = maximum(Floats{} - 160.0f, x);
  const Floats shifted = (x - 0.5f) + kRounder;
  const Floats power = Floats((Bits(shifted) + (127 + 64)) << 23);
  return exp2_fraction(x - (shifted - kRounder)) * power * 0x1p-64f;
#endif
}

GCDM_INLINE Floats widen(Halves halves, Dtype dtype) {
#if defined(__AVX512F__)
  if (dtype == Dtype::kFloat16) return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
  return Floats(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))) << 16);
#elif defined(__AVX2__)
  if (dtype == Dtype::kFloat16) return _mm256_cvtph_ps(__m128i(halves));
  return Floats(Bits(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#else
  if (dtype == Dtype::kBfloat16) return Floats(__builtin_convertvector(halves, Bits) << 16);
  Floats values;
  for (int lane = 0; lane < kWidth; ++lane) values[lane] = from_float16(halves[lane]);
  return values;
#endif
}

GCDM_INLINE Halves narrow(Floats values, Dtype dtype) {
  if (dtype == Dtype::kBfloat16) {
    return __builtin_convertvector(round_to_bfloat16(Bits(values)), Halves);
  }
#if defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
  Halves halves;
  for (int lane = 0; lane < kWidth; ++lane) halves[lane] = to_float16(values[lane]);
  return halves;
#endif
}

// The first `count` lanes of a Floats or Halves, without touching the memory behind them.
template <class Vector>
GCDM_INLINE Vector load_first(const char* address, int count) {
  constexpr bool kIsFloats = sizeof(Vector) == sizeof(Floats);
#if defined(__AVX512F__)
  if constexpr (kIsFloats)
    return _mm512_maskz_loadu_ps((1u << count) - 1, address);
  else
    return Halves(_mm256_maskz_loadu_epi16((1u << count) - 1, address));
#else
#if defined(__AVX2__)
  if constexpr (kIsFloats) {
    return _mm256_maskload_ps(reinterpret_cast<const float*>(address),
                              __m256i(lane_indices() < static_cast<float>(count)));
  }
#endif
  using Element = std::conditional_t<kIsFloats, float, uint16_t>;
  Vector vector{};
  GCDM_UNROLL
  for (int lane = 0; lane < kWidth; ++lane) {
    if (lane < count) vector[lane] = reinterpret_cast<const Element*>(address)[lane];
  }
  return vector;
#endif
}

// A whole vector, or the `count` floats that are left.
GCDM_INLINE Floats load_up_to(const float* source, int count) {
  if (count >= kWidth) return *reinterpret_cast<const LooseFloats*>(source);
  return load_first<Floats>(reinterpret_cast<const char*>(source), count);
}

template <class Vector>
GCDM_INLINE void store_first(char* address, int count, Vector vector) {
  constexpr bool kIsFloats = sizeof(Vector) == sizeof(Floats);
#if defined(__AVX512F__)
  if constexpr (kIsFloats)
    _mm512_mask_storeu_ps(address, (1u << count) - 1, vector);
  else
    _mm256_mask_storeu_epi16(address, (1u << count) - 1, __m256i(vector));
#else
  using Element = std::conditional_t<kIsFloats, float, uint16_t>;
  GCDM_UNROLL
  for (int lane = 0; lane < kWidth; ++lane) {
    if (lane < count) reinterpret_cast<Element*>(address)[lane] = vector[lane];
  }
#endif
}

template <class Reduction, class Vector>
GCDM_INLINE float across_lanes(Vector vector) {
  if constexpr (sizeof vector == 2 * sizeof(float)) {
    return Reduction::combine(vector[0], vector[1]);
  } else {
    typedef float Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half low, high;
    memcpy(&low, &vector, sizeof low);
    memcpy(&high, reinterpret_cast<char*>(&vector) + sizeof low, sizeof high);
    return across_lanes<Reduction>(Reduction::combine(low, high));
  }
}

template <int kPart, int kHalf, int... kLanes>
GCDM_INLINE Floats halves_of(Floats a, Floats b, std::integer_sequence<int, kLanes...>) {
  constexpr int kSources[] = {(kLanes % kPart + kLanes / (2 * kPart) * 2 * kPart + kHalf * kPart +
                               kLanes / kPart % 2 * kWidth)...};
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSources[kLanes]...);
#else
  return __builtin_shuffle(a, b, Mask{kSources[kLanes]...});
#endif
}

// Lane i of the result is across_lanes(vectors[i]), bit for bit, at a third of the cost.
template <class Reduction, int kPart = 1>
GCDM_INLINE Floats across_lanes_of_each(const Floats* vectors) {
  if constexpr (kPart == kWidth) {
    return vectors[0];
  } else {
    constexpr auto kLanes = std::make_integer_sequence<int, kWidth>();
    const Floats a = across_lanes_of_each<Reduction, 2 * kPart>(vectors);
    const Floats b = across_lanes_of_each<Reduction, 2 * kPart>(vectors + kPart);
    return Reduction::combine(halves_of<kPart, 0>(a, b, kLanes), halves_of<kPart, 1>(a, b, kLanes));
  }
}

// Takes subnormal numbers as zero while in scope. Only x86 is slowed by them.
class SubnormalsFlushed {
#ifdef __x86_64__
 public:
  SubnormalsFlushed() : saved_(_mm_getcsr()) {
    _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  }
  ~SubnormalsFlushed() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#endif
};

}  // namespace
}  // namespace gcdm
