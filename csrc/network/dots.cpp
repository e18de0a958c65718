// The convolution of bytes or of bfloat16. Compiled once for each instruction that multiplies
// them, with GCDM_DOTS naming the result.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "network/convolution.h"

namespace gcdm::network {
namespace {

#ifdef __AVX512BF16__

struct Bfloat16Dot {
  using Sum = Floats;
  static constexpr Element kElement = Element::kBfloat16;
  static constexpr int kSums = kAccumulators;

  static GCDM_INLINE Sum add(Sum sum, Mask inputs, Sum weights) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
  }
};

#else

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kAddsPairsFirst = true;
#else
constexpr bool kAddsPairsFirst = false;
#endif
#ifdef __ARM_FEATURE_DOTPROD
constexpr int kInputOffset = 128;
#else
constexpr int kInputOffset = 0;
#endif

// Unsigned inputs times signed weights, four to a lane. The sums are exact on every processor.
struct ByteDot {
  using Sum = Mask;
  static constexpr Element kElement = Element::kByte;
  // Adding pairs first takes two more registers, which AVX2 must spare.
  static constexpr int kSums = kAddsPairsFirst && kWidth == 8 ? 8 : kAccumulators;

  // GCC 12 copies the sum around the VNNI intrinsics, and so spills it.
  static GCDM_INLINE Sum add(Sum sum, Mask inputs, Sum weights) {
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
#elif defined(__AVX2__)
    Mask products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(products)
        : "v"(inputs), "v"(weights), "v"(Mask{} + 0x10001));
#elif defined(__ARM_FEATURE_DOTPROD)
    sum = Sum(vdotq_s32(int32x4_t(sum), int8x16_t(Bits(inputs) ^ 0x80808080u), int8x16_t(weights)));
#else
    GCDM_UNROLL
    for (int shift = 0; shift < 32; shift += 8) {
      sum += (inputs >> shift & 255) * (Mask(Bits(weights) << (24 - shift)) >> 24);
    }
#endif
    return sum;
  }
};

#endif

}  // namespace

#ifdef __AVX512BF16__
void GCDM_DOTS(const Step& step, Share share) { convolve<Bfloat16Dot>(step, share); }
#else
const ByteKernel GCDM_DOTS{convolve<ByteDot>, kAddsPairsFirst ? 7 : 8, kInputOffset};
#endif

}  // namespace gcdm::network
