// One vector of one sample's classes, and how a CPU loads and stores it.
#pragma once

#include "cpu/simd.h"
#include "rows/skeleton.h"

namespace gcdm {
namespace {

struct Buffer {
  float* data;
};

template <bool kFull>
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
    if (rows.class_stride != 1) [[unlikely]]
      return gather(rows);
    if (rows.dtype == Dtype::kFloat32) return read<Floats>(address(rows, 4));
    return widen(read<Halves>(address(rows, 2)), rows.dtype);
  }

  // Outputs always have adjacent classes.
  GCDM_INLINE void store(Rows rows, Floats values) const {
    if (rows.dtype == Dtype::kFloat32) return write(address(rows, 4), values);
    write(address(rows, 2), narrow(values, rows.dtype));
  }

  GCDM_INLINE void prefetch(Rows rows) const {
    if (rows.data) __builtin_prefetch(address(rows, item_size(rows.dtype)), 0, 2);
  }

  GCDM_INLINE void prefetch(Written output) const { prefetch(output.rows); }

 private:
  GCDM_INLINE Floats* address(Buffer buffer) const {
    return reinterpret_cast<Floats*>(buffer.data + buffer_row + first);
  }

  GCDM_INLINE char* address(Rows rows, int item_bytes) const {
    const int64_t offset = (sample * rows.sample_stride + first) * item_bytes;
    return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(rows.data) + offset);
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
    if (rows.class_stride == 0) return Floats{} + load_element(rows.data, rows.dtype, start);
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
