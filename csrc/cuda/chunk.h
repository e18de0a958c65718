// One GPU thread's four classes, and how it loads and stores them.
#pragma once

#include "cuda/quad.h"
#include "rows/halves.h"

namespace gcdm::cuda {

struct Buffer {
  Floats* quads;
};

struct Register {
  Floats& values;
};

// Packed classes are adjacent and aligned. Others are `lanes` apart, so that a warp's single loads
// still coalesce.
template <bool kPacked>
struct Chunk {
  using Values = Floats;
  int position;  // in a buffer
  int first;     // class
  int lanes;
  int class_count;

  GCDM_INLINE float operator()(float scalar) const { return scalar; }

  GCDM_INLINE int class_at(int i) const { return first + i * (kPacked ? 1 : lanes); }
  GCDM_INLINE bool has(int i) const { return kPacked || class_at(i) < class_count; }

  GCDM_INLINE Floats classes() const {
    return quad_of([&](int i) { return static_cast<float>(class_at(i)); });
  }

  GCDM_INLINE Floats load(Buffer buffer) const { return buffer.quads[position]; }
  GCDM_INLINE void store(Buffer buffer, Floats values) const { buffer.quads[position] = values; }
  GCDM_INLINE Floats load(Register buffer) const { return buffer.values; }
  GCDM_INLINE void store(Register buffer, Floats values) const { buffer.values = values; }

  GCDM_INLINE Floats load(Rows rows) const {
    if (kPacked && rows.class_stride == 0) return Floats{} + load_element(rows.data, rows.dtype, 0);
    if (rows.dtype == Dtype::kFloat32) return read<float>(rows);
    const Quad<uint16_t> halves = read<uint16_t>(rows);
    return quad_of([&](int i) { return from_half(halves.lanes[i], rows.dtype); });
  }

  // Outputs always have adjacent classes.
  GCDM_INLINE void store(Rows rows, Floats values) const {
    if (rows.dtype == Dtype::kFloat32) return write(rows, values);
    write(rows, quad_of([&](int i) { return to_half(values.lanes[i], rows.dtype); }));
  }

 private:
  template <class T>
  GCDM_INLINE Quad<T> read(Rows rows) const {
    if constexpr (kPacked) return reinterpret_cast<const Quad<T>*>(rows.data)[position];
    // Past the end, the last class is read again: four loads with no branch go out together.
    const auto index = [&](int i) { return has(i) ? class_at(i) : class_count - 1; };
    const T* const data = reinterpret_cast<const T*>(rows.data);
    if (rows.class_stride == 1) return quad_of([&](int i) { return data[index(i)]; });
    return quad_of([&](int i) { return data[index(i) * rows.class_stride]; });
  }

  template <class T>
  GCDM_INLINE void write(Rows rows, Quad<T> values) const {
    if constexpr (kPacked) {
      reinterpret_cast<Quad<T>*>(rows.data)[position] = values;
    } else {
      GCDM_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        if (has(i)) reinterpret_cast<T*>(rows.data)[class_at(i)] = values.lanes[i];
      }
    }
  }
};

}  // namespace gcdm::cuda
