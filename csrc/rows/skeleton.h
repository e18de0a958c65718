// The contract between a job, which holds the maths for one sample, and the group of lanes that
// runs it: a SIMD vector on the CPU, part of a warp or a block on the GPU.
//
// A job derives from Job and has
//   shape()              its size, and how many row-sized float buffers it needs;
//   visit_tensors(f)     calls f on each view that it loads or stores by chunk;
//   run(group, sample)   the maths. Every lane of the group takes the same branches.
//
// A group has
//   each(body)           calls body(at) on every chunk of classes;
//   reduce(body)         likewise; body returns terms(sum(x), largest(y), ...), and every lane gets
//                        the totals. Lanes past the last class never enter them;
//   buffer(i)            scratch, in which each lane reads only what it wrote;
//   prefetch(row)        a hint that the row is read next;
//   leads()              true on the one lane that writes the sample's scalars.
//
// A chunk `at` has load(row or buffer), store(row or buffer, values) and classes(). Its Values have
// arithmetic, comparisons, and the functions select, magnitude, maximum and exp_nonpositive, which
// must be declared before the jobs are included. Values{} is all zeros.
#pragma once

#include <array>
#include <cmath>

#include "rows/views.h"

namespace gcdm {

struct Shape {
  int exits;
  int samples;
  int classes;
  int buffers;
};

struct Job {
  // Threads to a block. Fewer leave each more registers.
  static constexpr int kMaxLanes = 1024;
  // Whether subnormal numbers, which are slow on some processors, may be taken as zero.
  static constexpr bool kFlushSubnormals = false;
};

struct Sum {
  static constexpr float kIdentity = 0.0f;
  template <class V>
  static GCDM_INLINE V combine(V a, V b) {
    return a + b;
  }
};

struct Largest {
  static constexpr float kIdentity = -INFINITY;
  template <class V>
  static GCDM_INLINE V combine(V a, V b) {
    return a > b ? a : b;
  }
};

template <class V, class Reduction>
struct Term {
  V values;
};

template <class V, class... Reductions>
struct Terms {
  static constexpr int kCount = sizeof...(Reductions);
  V values[kCount];

  // Calls visit(reduction, position) on each term.
  template <class Visitor>
  static GCDM_INLINE void for_each(Visitor visit) {
    int position = 0;
    (visit(Reductions{}, position++), ...);
  }
};

template <class V>
GCDM_INLINE Term<V, Sum> sum(V values) {
  return {values};
}

template <class V>
GCDM_INLINE Term<V, Largest> largest(V values) {
  return {values};
}

template <class V, class... Reductions>
GCDM_INLINE Terms<V, Reductions...> terms(Term<V, Reductions>... each) {
  return {{each.values...}};
}

// An absent row reads as zeros.
template <class Chunk>
GCDM_INLINE typename Chunk::Values load_optional(const Chunk& at, Row row) {
  return row.data ? at.load(row) : typename Chunk::Values{};
}

}  // namespace gcdm
