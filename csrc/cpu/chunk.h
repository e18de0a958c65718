// One vector of one sample's classes, and how a CPU loads and stores it.
#pragma once

#include "cpu/simd.h"

namespace gcdm {
namespace {

struct Buffer {
  float* data;
};

// Rows to prefetch, with all that can be worked out before the loop.
struct Upcoming {
  uintptr_t start;
  int64_t sample_bytes, class_bytes;
};

// Without kGathers, every class stride is 0 or 1. The mere presence of the gather slows a loop.
template <bool kFull, bool kGathers>
struct Chunk {
  using Values = Floats;
  int64_t sample;  // within the group
  int64_t buffer_row;
  int64_t first;
  int count;
  Floats indices;

  GCDM_INLINE float operator()(const Floats& scalar) const {
    return reinterpret_cast<const float*>(&scalar)[sample];
  }

  GCDM_INLINE Floats classes() const { return indices; }

  GCDM_INLINE Floats load(Buffer buffer) const { return *address(buffer); }
  GCDM_INLINE void store(Buffer buffer, Floats values) const { *address(buffer) = values; }

  GCDM_INLINE Floats load(Rows rows) const {
    if (kGathers && rows.class_stride != 1) return gather(rows);
    if (rows.class_stride == 0) [[unlikely]] {
      return Floats{} + load_element(rows.data, rows.dtype, sample * rows.sample_stride);
    }
    if (rows.dtype == Dtype::kFloat32) return read<Floats>(address(rows, 4));
    return widen(read<Halves>(address(rows, 2)), rows.dtype);
  }

  // Outputs always have adjacent classes.
  GCDM_INLINE void store(Rows rows, Floats values) const {
    if (rows.dtype == Dtype::kFloat32) return write(address(rows, 4), values);
    write(address(rows, 2), narrow(values, rows.dtype));
  }

  GCDM_INLINE void prefetch(Upcoming rows) const {
    const uintptr_t line = rows.start + sample * rows.sample_bytes + first * rows.class_bytes;
    __builtin_prefetch(reinterpret_cast<const char*>(line), 0, 2);
  }

 private:
  GCDM_INLINE Floats* address(Buffer buffer) const {
    return reinterpret_cast<Floats*>(buffer.data + buffer_row + first);
  }

  GCDM_INLINE char* address(Rows rows, int item_bytes) const {
    return rows.data + (sample * rows.sample_stride + first) * item_bytes;
  }

  template <class Vector>
  GCDM_INLINE Vector read(const char* source) const {
    if (!kFull) return load_first<Vector>(source, count);
    return *reinterpret_cast<const typename Unaligned<Vector>::Type*>(source);
  }

  template <class Vector>
  GCDM_INLINE void write(char* destination, Vector vector) const {
    if (!kFull) return store_first(destination, count, vector);
    *reinterpret_cast<typename Unaligned<Vector>::Type*>(destination) = vector;
  }

  GCDM_INLINE Floats gather(Rows rows) const {
    const int64_t start = sample * rows.sample_stride + first * rows.class_stride;
    Floats values{};
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) {
      values[lane] = load_element(rows.data, rows.dtype, start + lane * rows.class_stride);
    }
    return values;
  }
};

}  // namespace
}  // namespace gcdm
