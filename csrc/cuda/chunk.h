// One GPU thread's four classes, and how it loads and stores them.
#pragma once

#include "cuda/quad.h"
#include "rows/halves.h"

namespace gcdm::cuda {

struct Buffer {
  Floats* quads;
};

struct Registers {
  Floats* quads;
};

// A lane's part of a row, which it has read.
template <int kQuads>
struct Received {
  Floats quads[kQuads];
};

// As loaded. Nothing waits for a load until its words are widened.
using Words = Quad<uint32_t>;

// Packed classes are adjacent and aligned. Others are `lanes` apart, so that a warp's single loads
// still coalesce. A chunk may lie past the end: it then loads other classes, and stores nothing.
template <bool kPacked>
struct Chunk {
  using Values = Floats;
  int slot;      // among the lane's registers
  int position;  // in a buffer
  int first;     // class
  int lanes;
  int class_count;

  GCDM_INLINE float operator()(float scalar) const { return scalar; }

  GCDM_INLINE int class_at(int i) const { return first + i * (kPacked ? 1 : lanes); }
  GCDM_INLINE bool has(int i) const { return class_at(kPacked ? 0 : i) < class_count; }

  GCDM_INLINE Floats classes() const {
    return quad_of([&](int i) { return static_cast<float>(class_at(i)); });
  }

  GCDM_INLINE Floats load(Buffer buffer) const { return buffer.quads[position]; }
  GCDM_INLINE void store(Buffer buffer, Floats values) const { buffer.quads[position] = values; }
  GCDM_INLINE Floats load(Registers buffer) const { return buffer.quads[slot]; }
  GCDM_INLINE void store(Registers buffer, Floats values) const { buffer.quads[slot] = values; }

  template <int kQuads>
  GCDM_INLINE Floats load(const Received<kQuads>& row) const {
    return row.quads[slot];
  }

  GCDM_INLINE Floats load(Rows rows) const { return widen(read_words(rows), rows.dtype); }

  GCDM_INLINE Words read_words(Rows rows) const {
    if (rows.dtype == Dtype::kFloat32) return read<uint32_t>(rows);
    if constexpr (kPacked) {
      const uint64_t pairs = rows.class_stride
                                 ? reinterpret_cast<const uint64_t*>(rows.data)[clamped_quad()]
                                 : *reinterpret_cast<const uint16_t*>(rows.data) * kFourTimes;
      return {{static_cast<uint32_t>(pairs), static_cast<uint32_t>(pairs >> 32), 0, 0}};
    } else {
      return read<uint16_t>(rows);
    }
  }

  static GCDM_INLINE Floats widen(Words words, Dtype dtype) {
    return quad_of([&](int i) {
      if (dtype == Dtype::kFloat32) return bit_cast<float>(words.lanes[i]);
      return from_half(kPacked ? words.lanes[i / 2] >> (i % 2 * 16) : words.lanes[i], dtype);
    });
  }

  // Outputs always have adjacent classes.
  GCDM_INLINE void store(Rows rows, Floats values) const {
    if (rows.dtype == Dtype::kFloat32) return write(rows, values);
    const auto narrowed = [&](Dtype dtype) {
      return quad_of([&](int i) { return to_half(values.lanes[i], dtype); });
    };
    write(rows,
          rows.dtype == Dtype::kFloat16 ? narrowed(Dtype::kFloat16) : narrowed(Dtype::kBfloat16));
  }

 private:
  static constexpr uint64_t kFourTimes = 0x0001000100010001;

  GCDM_INLINE unsigned clamped_quad() const { return has(0) ? unsigned(first) / kQuad : 0; }

  template <class T>
  GCDM_INLINE Words read(Rows rows) const {
    const T* const data = reinterpret_cast<const T*>(rows.data);
    if constexpr (kPacked) {
      if (rows.class_stride) return reinterpret_cast<const Words*>(data)[clamped_quad()];
      return quad_of([&](int) { return *data; });
    } else {
      // With no branch, the four loads go out together.
      const auto index = [&](int i) -> unsigned { return has(i) ? class_at(i) : 0; };
      if (rows.class_stride == 1) return quad_of([&](int i) -> uint32_t { return data[index(i)]; });
      return quad_of([&](int i) -> uint32_t { return data[index(i) * rows.class_stride]; });
    }
  }

  template <class T>
  GCDM_INLINE void write(Rows rows, Quad<T> values) const {
    if constexpr (kPacked) {
      if (has(0)) reinterpret_cast<Quad<T>*>(rows.data)[unsigned(first) / kQuad] = values;
    } else {
      GCDM_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        if (has(i)) reinterpret_cast<T*>(rows.data)[class_at(i)] = values.lanes[i];
      }
    }
  }
};

}  // namespace gcdm::cuda
