// How features are stored and multiplied: as bfloat16 in the build for its dot product, or else as
// float32. Sums are always float32.
#pragma once

#include "cpu/simd.h"
#include "training/kernels.h"

namespace gcdm::training {
namespace {

#ifdef GCDM_BFLOAT16

using Element = uint16_t;
constexpr int kDepth = 2;

GCDM_INLINE Floats load(const Element* channel) {
  return widen(*reinterpret_cast<const Unaligned<Halves>::Type*>(channel), Dtype::kBfloat16);
}

GCDM_INLINE void store(Element* channel, Floats values) {
  *reinterpret_cast<Unaligned<Halves>::Type*>(channel) = Halves(_mm512_cvtneps_pbh(values));
}

// Both vectors, in order, as the elements of one.
GCDM_INLINE Bits joined(const Floats (&vectors)[kDepth]) {
  return Bits(_mm512_cvtne2ps_pbh(vectors[1], vectors[0]));
}

// Two adjacent channels as they are stored; the second reads as zeros if only one is left.
GCDM_INLINE Bits load_operand(const Element* channels, int left = kDepth) {
  return Bits(_mm512_maskz_loadu_epi32(left < kDepth ? 0xff : 0xffff, channels));
}

// One channel in the place of both.
GCDM_INLINE Bits load_repeated(const Element* channel) {
  const __m256i half = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(channel));
  return Bits(_mm512_maskz_broadcast_i64x4(0xff, half));
}

// Gives each lane both channels of its own sample.
GCDM_INLINE Bits by_sample(Bits operand) {
  const Bits lanes = __builtin_convertvector(lane_indices(), Bits);
  const Bits places = lanes | (lanes + kWidth) << 16;
  return Bits(_mm512_permutexvar_epi16(__m512i(places), __m512i(operand)));
}

// Puts the first channel's sums in the even lanes, and the second's in the odd ones.
GCDM_INLINE Floats by_channel(Floats sums) {
  const Bits lanes = __builtin_convertvector(lane_indices(), Bits);
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(lanes / 2 + lanes % 2 * (kWidth / 2)), sums);
}

GCDM_INLINE Floats add_products(Floats sums, Bits a, Bits b) {
  // Clang 16 crashes on the intrinsic.
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

#else

using Element = float;
constexpr int kDepth = 1;

GCDM_INLINE Floats load(const Element* channel) {
  return *reinterpret_cast<const LooseFloats*>(channel);
}

GCDM_INLINE void store(Element* channel, Floats values) {
  *reinterpret_cast<LooseFloats*>(channel) = values;
}

GCDM_INLINE Bits joined(const Floats (&vectors)[kDepth]) { return Bits(vectors[0]); }
GCDM_INLINE Bits load_operand(const Element* channel, int = kDepth) { return Bits(load(channel)); }
GCDM_INLINE Bits load_repeated(const Element* channel) { return Bits(load(channel)); }
GCDM_INLINE Bits by_sample(Bits operand) { return operand; }
GCDM_INLINE Floats by_channel(Floats sums) { return sums; }
GCDM_INLINE Floats add_products(Floats sums, Bits a, Bits b) {
  return sums + Floats(a) * Floats(b);
}

#endif

GCDM_INLINE Element* row_of(const Map& map, int64_t row) {
  return static_cast<Element*>(map.data) + row * map.row_stride;
}

}  // namespace
}  // namespace gcdm::training
