// The group of lanes on a CPU: one SIMD vector, moved along the row.
#pragma once

#include "cpu/simd.h"
#include "rows/skeleton.h"

namespace gcdm {
namespace {

struct Buffer {
  Floats* vectors;
};

template <bool kFull>
struct Chunk {
  using Values = Floats;
  int64_t first;
  int count;

  GCDM_INLINE Floats classes() const { return lane_indices() + static_cast<float>(int(first)); }

  GCDM_INLINE Floats load(Buffer buffer) const { return *address(buffer); }
  GCDM_INLINE void store(Buffer buffer, Floats values) const { *address(buffer) = values; }

  GCDM_INLINE Floats load(Row row) const {
    if (row.stride != 1) [[unlikely]]
      return gather(row);
    if (row.dtype == Dtype::kFloat32) return read<Floats>(row.data + 4 * first);
    return widen(read<Halves>(row.data + 2 * first), row.dtype);
  }

  // Outputs always have adjacent classes.
  GCDM_INLINE void store(Row row, Floats values) const {
    if (row.dtype == Dtype::kFloat32) {
      write(row.data + 4 * first, values);
    } else {
      write(row.data + 2 * first, narrow(values, row.dtype));
    }
  }

 private:
  GCDM_INLINE Floats* address(Buffer buffer) const {
    return reinterpret_cast<Floats*>(reinterpret_cast<float*>(buffer.vectors) + first);
  }

  template <class Vector>
  GCDM_INLINE Vector read(const char* source) const {
    if (!kFull) return load_first<Vector>(source, count);
    Vector vector;
    memcpy(&vector, source, sizeof vector);
    return vector;
  }

  template <class Vector>
  GCDM_INLINE void write(char* destination, Vector vector) const {
    if (!kFull) return store_first(destination, count, vector);
    memcpy(destination, &vector, sizeof vector);
  }

  GCDM_INLINE Floats gather(Row row) const {
    if (row.stride == 0) return load_element(row, 0) - Floats{};
    Floats values{};
#pragma GCC unroll 1
    for (int lane = 0; lane < count; ++lane) values[lane] = load_element(row, first + lane);
    return values;
  }
};

class SimdGroup {
 public:
  using Values = Floats;

  GCDM_INLINE SimdGroup(int classes, float* scratch, int64_t buffer_size)
      : whole_(classes / kWidth * kWidth),
        rest_(classes % kWidth),
        scratch_(scratch),
        buffer_size_(buffer_size) {}

  GCDM_INLINE Buffer buffer(int index) const {
    return {reinterpret_cast<Floats*>(scratch_ + index * buffer_size_)};
  }

  GCDM_INLINE bool leads() const { return true; }

  GCDM_INLINE void prefetch(Row) const {}

  template <class Body>
  GCDM_INLINE void each(Body body) const {
    for (int64_t first = 0; first < whole_; first += kWidth) body(Chunk<true>{first, kWidth});
    if (rest_) body(Chunk<false>{whole_, rest_});
  }

  template <class Body>
  GCDM_INLINE auto reduce(Body body) const {
    using Result = decltype(body(Chunk<true>{}));
    Result total = identity<Result>();
    if (rest_) {
      const Result last = body(Chunk<false>{whole_, rest_});
      const Mask present = lane_indices() < static_cast<float>(rest_);
      Result::for_each(
          [&](auto, int i) { total.values[i] = select(present, last.values[i], total.values[i]); });
    }
    // Summing block by block keeps the rounding error of a long row small.
    for (int64_t block = 0; block < whole_; block += kBlock) {
      const int64_t end = block + kBlock < whole_ ? block + kBlock : whole_;
      Result partial = identity<Result>();
      for (int64_t first = block; first < end; first += kWidth) {
        accumulate(partial, body(Chunk<true>{first, kWidth}));
      }
      accumulate(total, partial);
    }
    std::array<float, Result::kCount> results;
    Result::for_each([&](auto reduction, int i) {
      results[i] = across_lanes<decltype(reduction)>(total.values[i]);
    });
    return results;
  }

 private:
  static constexpr int kBlock = 64 * kWidth;

  template <class Result>
  static GCDM_INLINE Result identity() {
    Result result;
    Result::for_each(
        [&](auto reduction, int i) { result.values[i] = Floats{} + reduction.kIdentity; });
    return result;
  }

  template <class Result>
  static GCDM_INLINE void accumulate(Result& total, const Result& more) {
    Result::for_each([&](auto reduction, int i) {
      total.values[i] = reduction.combine(total.values[i], more.values[i]);
    });
  }

  int64_t whole_;
  int rest_;
  float* scratch_;
  int64_t buffer_size_;
};

}  // namespace
}  // namespace gcdm
