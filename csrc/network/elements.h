// Reading and writing vectors of a feature's elements, as floats.
#pragma once

#include "cpu/simd.h"
#include "network/step.h"

namespace gcdm::network {
namespace {

using Bytes = uint8_t __attribute__((vector_size(kWidth)));

template <class Vector>
GCDM_INLINE Vector read(const void* address) {
  Vector vector;
  memcpy(&vector, address, sizeof vector);
  return vector;
}

template <Element kElement>
GCDM_INLINE Floats load(const char* address) {
  if constexpr (kElement == Element::kFloat32) {
    return *reinterpret_cast<const LooseFloats*>(address);
  } else if constexpr (kElement == Element::kBfloat16) {
    return widen(read<Halves>(address), Dtype::kBfloat16);
  } else {
#if defined(__AVX512F__)
    const Mask integers = Mask(_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(address)));
#elif defined(__AVX2__)
    const Mask integers = Mask(_mm256_cvtepu8_epi32(_mm_loadu_si64(address)));
#else
    const Mask integers = __builtin_convertvector(read<Bytes>(address), Mask);
#endif
    return __builtin_convertvector(integers, Floats);
  }
}

// To the nearest, for values that a byte or a word can hold.
GCDM_INLINE Mask rounded(Floats values) {
#if defined(__AVX512F__)
  return Mask(_mm512_maskz_cvtps_epi32(0xffff, values));
#elif defined(__AVX2__)
  return Mask(_mm256_cvtps_epi32(values));
#else
  constexpr float kRounder = 0x1.8p23f;
  return Mask(values + kRounder) - bit_cast<int32_t>(kRounder);
#endif
}

GCDM_INLINE Floats clamp(Floats values, float low, float high) {
  return minimum(Floats{} + high, maximum(Floats{} + low, values));
}

// Up to 32 bytes, as two moves that may overlap.
template <int kSize = 16>
GCDM_INLINE void copy_few(char* target, const char* source, int count) {
  if constexpr (kSize > 1) {
    if (count < kSize) return copy_few<kSize / 2>(target, source, count);
  }
  memcpy(target, source, kSize);
  memcpy(target + count - kSize, source + count - kSize, kSize);
}

// Rounds and saturates.
template <int kVectors>
GCDM_INLINE void store_bytes(char* address, int count, const Floats (&values)[kVectors]) {
  [[maybe_unused]] const auto part = [&](int v) { return rounded(values[v < kVectors ? v : 0]); };
#if defined(__AVX512F__)
  const __m512i low = _mm512_packs_epi32(__m512i(part(0)), __m512i(part(1)));
  const __m512i high = kVectors > 2 ? _mm512_packs_epi32(__m512i(part(2)), __m512i(part(3))) : low;
  const Mask order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i bytes =
      _mm512_maskz_permutexvar_epi32(0xffff, __m512i(order), _mm512_packus_epi16(low, high));
  const uint64_t mask = ~uint64_t{0} >> (64 - count);
  if constexpr (kVectors == 1) {
    _mm_mask_storeu_epi8(address, mask, read<__m128i>(&bytes));
  } else if constexpr (kVectors == 2) {
    _mm256_mask_storeu_epi8(address, mask, read<__m256i>(&bytes));
  } else {
    _mm512_mask_storeu_epi8(address, mask, bytes);
  }
#else
#if defined(__AVX2__)
  const __m256i words = _mm256_packs_epi32(__m256i(part(0)), __m256i(part(1)));
  const __m256i bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(words, words),
                                                    __m256i(Mask{0, 4, 1, 5, 0, 0, 0, 0}));
#else
  Bytes bytes[4]{};
  GCDM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    bytes[v] = __builtin_convertvector(rounded(clamp(values[v], 0, 255)), Bytes);
  }
#endif
  if (count == kVectors * kWidth) {
    memcpy(address, &bytes, kVectors * kWidth);
  } else {
    copy_few<8>(address, reinterpret_cast<const char*>(&bytes), count);
  }
#endif
}

// The first `count` values, which reach into the last vector.
template <Element kElement, int kVectors>
GCDM_INLINE void store(char* address, int count, const Floats (&values)[kVectors]) {
  if constexpr (kElement == Element::kByte) {
    store_bytes(address, count, values);
  } else {
    GCDM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto vector = [&] {
        if constexpr (kElement == Element::kFloat32) {
          return values[v];
        } else {
#ifdef __AVX512BF16__
          return Halves(_mm512_cvtneps_pbh(values[v]));
#else
          return narrow(values[v], Dtype::kBfloat16);
#endif
        }
      }();
      char* const target = address + v * sizeof vector;
      if (v + 1 < kVectors || count == kVectors * kWidth) {
        memcpy(target, &vector, sizeof vector);
      } else {
        store_first(target, count - v * kWidth, vector);
      }
    }
  }
}

// Calls `body` with the element as a template argument.
template <class Body>
GCDM_INLINE void with_element(Element element, const Body& body) {
  if (element == Element::kByte) return body.template operator()<Element::kByte>();
#ifdef __AVX512F__
  // Only these processors have a bfloat16 convolution.
  if (element == Element::kBfloat16) return body.template operator()<Element::kBfloat16>();
#endif
  body.template operator()<Element::kFloat32>();
}

}  // namespace
}  // namespace gcdm::network
