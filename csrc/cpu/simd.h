// A vector of floats as wide as the instruction set that this file is compiled for.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <type_traits>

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

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Mask = int32_t __attribute__((vector_size(4 * kWidth)));
using Bits = uint32_t __attribute__((vector_size(4 * kWidth)));
using Halves = uint16_t __attribute__((vector_size(2 * kWidth)));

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

GCDM_INLINE Floats lane_indices() {
  constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Floats indices;
  memcpy(&indices, kIndices, sizeof indices);
  return indices;
}

// Keeps NaN, passes through the subnormals, and ends at exactly zero.
GCDM_INLINE Floats exp_nonpositive(Floats x) {
  constexpr float kLog2E = 1.44269504f;
  // Adding this rounds to an integer, which lands in the low bits.
  constexpr float kRounder = 0x1.8p23f;
  x = maximum(Floats{} - 110.0f, x);
  const Floats shifted = x * kLog2E + kRounder;
  const Floats exponent = shifted - kRounder;
  const Floats f = x * kLog2E - exponent;
  const Floats mantissa =
      ((((f * 0.00132647387f + 0.00967151667f) * f + 0.0555073375f) * f + 0.24022242f) * f +
       0.693146978f) *
          f +
      1.0f;
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, mantissa, exponent);
#else
  return mantissa * Floats((Bits(shifted) + (127 + 64)) << 23) * 0x1p-64f;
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
  for (int lane = 0; lane < kWidth - 1; ++lane) {
    if (lane < count) vector[lane] = reinterpret_cast<const Element*>(address)[lane];
  }
  return vector;
#endif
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
  for (int lane = 0; lane < kWidth - 1; ++lane) {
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

}  // namespace
}  // namespace gcdm
