// The four classes that a GPU thread handles at a time: one 16-byte load of float32.
#pragma once

#include <cmath>

#include "rows/views.h"

#ifdef __CUDA_ARCH__
#define GCDM_ROLLED _Pragma("unroll 1")
#else
#define GCDM_ROLLED
#endif

namespace gcdm::cuda {

inline constexpr int kQuad = 4;

template <class T>
struct alignas(kQuad * sizeof(T)) Quad {
  T lanes[kQuad];
};

using Floats = Quad<float>;

// Calls make(lane) for each of the four.
template <class Make>
GCDM_INLINE auto quad_of(Make make) {
  return Quad<decltype(make(0))>{{make(0), make(1), make(2), make(3)}};
}

#define GCDM_QUAD_OPERATOR(op)                                       \
  GCDM_INLINE auto operator op(Floats a, Floats b) {                 \
    return quad_of([&](int i) { return a.lanes[i] op b.lanes[i]; }); \
  }                                                                  \
  GCDM_INLINE auto operator op(Floats a, float b) {                  \
    return quad_of([&](int i) { return a.lanes[i] op b; });          \
  }

GCDM_QUAD_OPERATOR(+)
GCDM_QUAD_OPERATOR(-)
GCDM_QUAD_OPERATOR(*)
GCDM_QUAD_OPERATOR(<)
#undef GCDM_QUAD_OPERATOR

GCDM_INLINE Quad<bool> operator==(Floats a, Floats b) {
  return quad_of([&](int i) { return a.lanes[i] == b.lanes[i]; });
}

GCDM_INLINE Floats operator-(Floats a) {
  return quad_of([&](int i) { return -a.lanes[i]; });
}

// The jobs divide only by normal numbers below 8, where this is within two units.
GCDM_INLINE Floats operator/(Floats a, Floats b) {
#ifdef __CUDA_ARCH__
  return quad_of([&](int i) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b.lanes[i]));
    return a.lanes[i] * reciprocal;
  });
#else
  return quad_of([&](int i) { return a.lanes[i] / b.lanes[i]; });
#endif
}

GCDM_INLINE Floats select(Quad<bool> condition, Floats a, Floats b) {
  return quad_of([&](int i) { return condition.lanes[i] ? a.lanes[i] : b.lanes[i]; });
}

GCDM_INLINE Floats magnitude(Floats a) {
  return quad_of([&](int i) { return fabsf(a.lanes[i]); });
}

GCDM_INLINE Floats maximum(Floats a, Floats b) {
  return quad_of([&](int i) { return fmaxf(a.lanes[i], b.lanes[i]); });
}

GCDM_INLINE Floats minimum(Floats a, Floats b) {
  return quad_of([&](int i) { return fminf(a.lanes[i], b.lanes[i]); });
}

GCDM_INLINE Floats exp2_nonpositive(Floats a) {
  return quad_of([&](int i) { return exp2f(a.lanes[i]); });
}

}  // namespace gcdm::cuda
