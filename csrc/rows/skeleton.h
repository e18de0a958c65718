// The contract between a job, which holds the maths, and the group of lanes that runs it. On the
// GPU a group is part of a warp, or a block, and has one sample. On the CPU it is a SIMD vector,
// and has up to one sample for each lane. A Scalar holds one float for each of the group's samples,
// and Values hold a chunk of one sample's classes.
//
// A job derives from Job and has
//   shape()              its size, and how many row-sized float buffers it needs for a sample;
//   visit_tensors(f)     calls f on each view that it loads or stores by chunk;
//   run(group, sample)   the maths, from that sample on. It never branches on the data.
//
// A group has
//   each(body)           calls body(at) on every chunk of classes;
//   reduce(body)         likewise; body returns terms(sum(x), largest(y), ...), and the result is a
//                        Scalar for each. Lanes past the last class never enter them.
//                        Both take further Rows, which are read soon, or Written ones, as hints;
//   following(rows)      the same of the samples that this group takes next, or absent: a hint;
//   request(rows)        starts to read rows, which may be absent, and does not wait for them;
//   receive(request)     what a chunk can load those rows from;
//   share()              which exits are this group's, where several groups have one sample;
//   add_shares(buffer)   sums a buffer over those groups, in a job that reduces nothing else;
//   buffer(i)            scratch, in which each lane reads only what it wrote;
//   read(p), write(p, s) a Scalar in memory, as floats or int64, with the samples adjacent;
//   assert_label(p, classes)  stops a GPU on a label out of range. The CPU checks before a job.
//
// A chunk `at` has load(rows or buffer), store(rows or buffer, values), classes(),
// and at(scalar), which gives the float of its own sample.
//
// Values and Scalars have arithmetic, comparisons, and the functions select, magnitude, maximum,
// minimum and exp2_nonpositive; Scalars have logarithm too. Both are zero when value-initialised.
#pragma once

#include <array>
#include <cmath>

#include "rows/views.h"

namespace gcdm {

inline constexpr int kIgnoredLabel = -100;

GCDM_INLINE bool is_label(int64_t label, int classes) {
  return label == kIgnoredLabel || (label >= 0 && label < classes);
}

struct Shape {
  int exits;
  int samples;
  int classes;
  int buffers;
  // How many groups could share one sample's exits, on a device that would otherwise be idle.
  int shares = 1;
};

// Every `stride`th exit, from `first` on. What all shares compute, all write, with equal values.
struct Share {
  int first = 0;
  int stride = 1;
};

struct Job {
  // Threads to a block. Fewer leave each more registers.
  static constexpr int kMaxLanes = 1024;
  // Whether subnormal numbers, which are slow on some processors, may be taken as zero.
  static constexpr bool kFlushSubnormals = false;
  // A job that indexes its buffers by constants states how many, and a GPU keeps them in registers.
  static constexpr int kRegisterBuffers = 0;
  // Without reductions, a GPU may give parts of a row to groups that never meet.
  static constexpr bool kReduces = true;
};

GCDM_INLINE float select(bool condition, float a, float b) { return condition ? a : b; }
GCDM_INLINE float logarithm(float x) { return logf(x); }

struct Written {
  Rows rows;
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

// Absent rows read as zeros.
template <class Chunk>
GCDM_INLINE typename Chunk::Values load_optional(const Chunk& at, Rows rows) {
  return rows.data ? at.load(rows) : typename Chunk::Values{};
}

template <class Chunk, class Received>
GCDM_INLINE typename Chunk::Values load_optional(const Chunk& at, const Received& zeros_if_absent) {
  return at.load(zeros_if_absent);
}

}  // namespace gcdm
