// Conversions between float32 and the bits of the 16-bit formats, rounding to nearest even.
#pragma once

#include <cstdint>
#include <cstring>

#include "rows/views.h"

namespace gcdm {

template <class To, class From>
GCDM_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Takes the bits of one float32, or a vector of them.
template <class Bits>
GCDM_INLINE Bits round_to_bfloat16(Bits bits) {
  const Bits rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  const Bits quiet_nan = (bits >> 16) | 0x40u;
  return (bits & 0x7fffffffu) > 0x7f800000u ? quiet_nan : rounded;
}

GCDM_INLINE float from_float16(uint16_t half) {
#if defined(__CUDA_ARCH__)
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
#elif defined(__aarch64__)
  return bit_cast<__fp16>(half);
#else
  const uint32_t magnitude = half & 0x7fffu;
  const uint32_t bias = magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t bits = magnitude < 0x400u ? subnormal : (magnitude << 13) + bias;
  return bit_cast<float>(bits | (uint32_t{half} & 0x8000u) << 16);
#endif
}

GCDM_INLINE uint16_t to_float16(float value) {
#if defined(__CUDA_ARCH__)
  uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
#elif defined(__aarch64__)
  return bit_cast<uint16_t>(static_cast<__fp16>(value));
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffu;
  uint32_t half = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13) & 1u)) >> 13;
  // Next to 0.5, a float32 has the spacing of a subnormal float16, so the addition rounds.
  if (magnitude < 0x38800000u) half = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f);
  if (magnitude >= 0x47800000u) half = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  return static_cast<uint16_t>(half | ((bits >> 16) & 0x8000u));
#endif
}

GCDM_INLINE float from_half(uint16_t half, Dtype dtype) {
  return dtype == Dtype::kBfloat16 ? bit_cast<float>(uint32_t{half} << 16) : from_float16(half);
}

GCDM_INLINE uint16_t to_half(float value, Dtype dtype) {
  if (dtype == Dtype::kFloat16) return to_float16(value);
#if __CUDA_ARCH__ >= 800
  uint16_t half;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
#else
  return static_cast<uint16_t>(round_to_bfloat16(bit_cast<uint32_t>(value)));
#endif
}

GCDM_INLINE float load_element(const char* data, Dtype dtype, int64_t offset) {
  if (dtype == Dtype::kFloat32) return reinterpret_cast<const float*>(data)[offset];
  return from_half(reinterpret_cast<const uint16_t*>(data)[offset], dtype);
}

}  // namespace gcdm
