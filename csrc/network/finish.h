// The end of every step: scaling, the residual, the activation and the store.
#pragma once

#include "network/elements.h"
#include "rows/skeleton.h"

#define GCDM_INLINE_LAMBDA __attribute__((always_inline))

namespace gcdm::network {
namespace {

constexpr float kLog2E = 1.44269504f;

// For x from 1 up, to within a few units in the last place.
GCDM_INLINE Floats reciprocal(Floats x) {
#ifdef __AVX512F__
  const Floats guess = _mm512_maskz_rcp14_ps(0xffff, x);
  return guess + guess * (1.0f - x * guess);
#else
  return 1.0f / x;
#endif
}

GCDM_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp2_nonpositive(magnitude(x) * -kLog2E);
  const Floats share = reciprocal(1.0f + small);
  return select(x < 0.0f, small * share, share);
}

// With Abramowitz and Stegun's 7.1.26, whose error is below 1.5e-7.
GCDM_INLINE Floats gelu(Floats x) {
  const Floats t = reciprocal(1.0f + magnitude(x) * 0.231641888f);
  const Floats series =
      (((0.530702715f * t - 0.726576014f) * t + 0.710706871f) * t - 0.142248368f) * t +
      0.127414796f;
  const Floats tail = series * t * exp2_nonpositive(x * x * (-0.5f * kLog2E));
  return maximum(Floats{}, x) - magnitude(x) * tail;
}

// Out of line, since unrolled into every tile these would be most of its code.
__attribute__((noinline)) void apply_curve(Activation activation, Floats* values, int count) {
  const auto apply = [&](auto curve) {
    for (int i = 0; i < count; ++i) values[i] = curve(values[i]);
  };
  switch (activation) {
    case Activation::kHardsigmoid:
      return apply([](Floats x) { return clamp(x * (1.0f / 6) + 0.5f, 0, 1); });
    case Activation::kSigmoid:
      return apply([](Floats x) { return sigmoid(x); });
    case Activation::kSilu:
      return apply([](Floats x) { return x * sigmoid(x); });
    case Activation::kGelu:
      return apply([](Floats x) { return gelu(x); });
    default:
      return apply([](Floats x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); });
  }
}

// Some output channels of some pixels, and where those pixels start.
struct Target {
  int channel, count;
  char* const* outputs;
  const char* const* others;
};

enum class Ending { kPlain, kScaled, kGated };

template <Ending kEnding, int kPixels, int kVectors>
GCDM_INLINE void finish(const Step& step, Target target, Floats (&values)[kPixels][kVectors]) {
  const auto constant = [&](Constant row, int v) GCDM_INLINE_LAMBDA {
    return *reinterpret_cast<const LooseFloats*>(step.constants + row * step.constants_stride +
                                                 target.channel + v * kWidth);
  };
  const auto each = [&](auto change) GCDM_INLINE_LAMBDA {
    GCDM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      GCDM_UNROLL
      for (int row = 0; row < kPixels; ++row) values[row][v] = change(values[row][v], row, v);
    }
  };
#define GCDM_EACH(result)                                                               \
  each([&]([[maybe_unused]] Floats x, [[maybe_unused]] int row, [[maybe_unused]] int v) \
           GCDM_INLINE_LAMBDA { return result; })

  if constexpr (kEnding != Ending::kPlain) {
    GCDM_EACH(x * constant(kMultiplier, v) + constant(kBias, v));
  }
  if (step.other.memory != kNowhere) {
    with_element(step.other.element, [&]<Element kElement>() GCDM_INLINE_LAMBDA {
      const auto other = [&](int row, int v) GCDM_INLINE_LAMBDA {
        const int64_t channel = target.channel + v * kWidth;
        return load<kElement>(target.others[row] + channel * size_of(kElement));
      };
      GCDM_EACH(kEnding == Ending::kGated ? x * other(row, v)
                                          : x + other(row, v) * constant(kOtherScale, v));
    });
  }
  if (step.activation == Activation::kRelu) {
    GCDM_EACH(maximum(Floats{}, x));
  } else if (step.activation == Activation::kRelu6) {
    GCDM_EACH(clamp(x, 0, 6));
  } else if (step.activation == Activation::kHardswish) {
    GCDM_EACH(x * clamp(x * (1.0f / 6) + 0.5f, 0, 1));
  } else if (step.activation != Activation::kIdentity) {
    Floats spilled[kPixels * kVectors];
    GCDM_EACH(spilled[row * kVectors + v] = x);
    apply_curve(step.activation, spilled, kPixels * kVectors);
    GCDM_EACH(spilled[row * kVectors + v]);
  }
  with_element(step.output.element, [&]<Element kElement>() GCDM_INLINE_LAMBDA {
    if (kElement == Element::kByte && step.rescales) {
      GCDM_EACH(x * constant(kOutputScale, v) + constant(kOutputZero, v));
    }
    GCDM_UNROLL
    for (int row = 0; row < kPixels; ++row) {
      char* const output = target.outputs[row] + int64_t{target.channel} * size_of(kElement);
      store<kElement>(output, target.count, values[row]);
    }
  });
#undef GCDM_EACH
}

}  // namespace
}  // namespace gcdm::network
