// The group of lanes on a CPU. Each pass goes over several samples, one SIMD vector at a time, and
// their scalars then share one vector: a short row would otherwise wait on its own reductions.
#pragma once

#include "cpu/chunk.h"
#include "rows/evidence.h"

namespace gcdm {
namespace {

// For zero, and for positive normal numbers; keeps NaN.
GCDM_INLINE Floats logarithm(Floats x) {
  const Floats exponent = __builtin_convertvector(Mask(Bits(x) >> 23) - 127, Floats);
  const Floats mantissa = Floats((Bits(x) & 0x7fffffu) | 0x3f800000u);
  const Floats value = exponent * 0.693147181f + log1p_ratio(mantissa - 1.0f, Floats{} + 1.0f);
  return select(x > 0.0f, value, x - INFINITY);
}

template <bool kGathers>
class SimdGroup {
  using Whole = Chunk<true, kGathers>;
  using Partial = Chunk<false, kGathers>;

 public:
  using Values = Floats;
  using Scalar = Floats;

  GCDM_INLINE SimdGroup(Shape shape, float* scratch)
      : whole_(shape.classes / kWidth * kWidth),
        rest_(shape.classes % kWidth),
        row_size_(whole_ + (rest_ ? kWidth : 0)),
        buffers_(shape.buffers),
        scratch_(scratch) {}

  // How many samples' buffers fit in this much scratch; at least one.
  GCDM_INLINE int capacity(int64_t floats) const {
    const int64_t fitting = floats / (row_size_ * (buffers_ ? buffers_ : 1));
    return fitting > kWidth ? kWidth : fitting > 1 ? fitting : 1;
  }

  GCDM_INLINE void hold(int samples) { samples_ = samples; }

  GCDM_INLINE Buffer buffer(int index) const { return {scratch_ + index * samples_ * row_size_}; }

  // Past the last sample, this is only an address to prefetch.
  GCDM_INLINE Rows following(Rows rows) const {
    if (rows.data) rows.data += samples_ * rows.sample_stride * item_size(rows.dtype);
    return rows;
  }

  GCDM_INLINE Rows request(Rows rows) const { return rows; }
  GCDM_INLINE Rows receive(Rows rows) const { return rows; }
  GCDM_INLINE Share share() const { return {}; }
  GCDM_INLINE void add_shares(Buffer) const {}

  GCDM_INLINE Floats read(const float* source) const {
    return load_first<Floats>(reinterpret_cast<const char*>(source), samples_);
  }

  GCDM_INLINE void write(float* destination, Floats scalar) const {
    store_first(reinterpret_cast<char*>(destination), samples_, scalar);
  }

  GCDM_INLINE Floats read(const int64_t* source) const {
    Floats scalar{};
    for (int sample = 0; sample < samples_; ++sample) scalar[sample] = source[sample];
    return scalar;
  }

  GCDM_INLINE void assert_label(const int64_t*, int) const {}

  GCDM_INLINE void write(int64_t* destination, Floats scalar) const {
    for (int sample = 0; sample < samples_; ++sample) destination[sample] = scalar[sample];
  }

  template <class Body, class... Hints>
  GCDM_INLINE void each(Body plain_body, Hints... hints) const {
    const auto body = with_prefetch(plain_body, upcoming(hints)...);
    for (int sample = 0; sample < samples_; ++sample) {
      Whole chunk = first_chunk(sample);
      for (; chunk.first < whole_; advance(chunk)) body(chunk);
      if (rest_) body(last_chunk(chunk));
    }
  }

  template <class Body, class... Hints>
  GCDM_INLINE auto reduce(Body plain_body, Hints... hints) const {
    const auto body = with_prefetch(plain_body, upcoming(hints)...);
    using Result = decltype(body(Whole{}));
    Floats totals[Result::kCount][kWidth];
    for (int sample = 0; sample < samples_; ++sample) {
      const Result total = reduce_row<Result>(body, first_chunk(sample));
      Result::for_each([&](auto, int term) { totals[term][sample] = total.values[term]; });
    }
    std::array<Floats, Result::kCount> scalars{};
    if (samples_ <= kWidth / 4) {
      for (int sample = 0; sample < samples_; ++sample) {
        const Mask is_own = lane_indices() >= static_cast<float>(sample);
        Result::for_each([&]<class Reduction>(Reduction, int term) {
          const float total = across_lanes<Reduction>(totals[term][sample]);
          scalars[term] = select(is_own, Floats{} + total, scalars[term]);
        });
      }
      return scalars;
    }
    for (int sample = samples_; sample < kWidth; ++sample) {
      Result::for_each([&](auto, int term) { totals[term][sample] = totals[term][0]; });
    }
    Result::for_each([&]<class Reduction>(Reduction, int term) {
      scalars[term] = across_lanes_of_each<Reduction>(totals[term]);
    });
    return scalars;
  }

 private:
  static constexpr int kBlock = 64 * kWidth;

  // Absent rows stand for one line that is in the cache anyway, so that the loop has no branch.
  GCDM_INLINE Upcoming upcoming(Rows rows) const {
    const int64_t bytes = rows.data ? item_size(rows.dtype) : 0;
    const void* start = rows.data ? rows.data : static_cast<void*>(scratch_);
    return {reinterpret_cast<uintptr_t>(start), rows.sample_stride * bytes, bytes};
  }

  GCDM_INLINE Upcoming upcoming(Written output) const { return upcoming(output.rows); }

  // A line at a time, among the arithmetic: all at once, the requests would queue up.
  template <class Body, class... Hints>
  static GCDM_INLINE auto with_prefetch(Body body, Hints... hints) {
    return [=](auto at) {
      (at.prefetch(hints), ...);
      return body(at);
    };
  }

  GCDM_INLINE Whole first_chunk(int sample) const {
    return {sample, sample * row_size_, 0, kWidth, lane_indices()};
  }

  static GCDM_INLINE void advance(Whole& chunk) {
    chunk.first += kWidth;
    chunk.indices += static_cast<float>(kWidth);
  }

  GCDM_INLINE Partial last_chunk(const Whole& past_whole) const {
    return {past_whole.sample, past_whole.buffer_row, whole_, rest_, past_whole.indices};
  }

  template <class Result, class Body>
  GCDM_INLINE Result reduce_row(Body& body, Whole chunk) const {
    Result total = identity<Result>();
    // Summing block by block keeps the rounding error of a long row small.
    while (chunk.first < whole_) {
      const int64_t end = chunk.first + kBlock < whole_ ? chunk.first + kBlock : whole_;
      Result partial = identity<Result>();
      for (; chunk.first < end; advance(chunk)) accumulate(partial, body(chunk));
      accumulate(total, partial);
    }
    if (rest_) {
      Result with_rest = total;
      accumulate(with_rest, body(last_chunk(chunk)));
      const Mask present = lane_indices() < static_cast<float>(rest_);
      Result::for_each([&](auto, int term) {
        total.values[term] = select(present, with_rest.values[term], total.values[term]);
      });
    }
    return total;
  }

  template <class Result>
  static GCDM_INLINE Result identity() {
    Result result;
    Result::for_each(
        [&](auto reduction, int term) { result.values[term] = Floats{} + reduction.kIdentity; });
    return result;
  }

  template <class Result>
  static GCDM_INLINE void accumulate(Result& total, const Result& more) {
    Result::for_each([&](auto reduction, int term) {
      total.values[term] = reduction.combine(total.values[term], more.values[term]);
    });
  }

  int64_t whole_;
  int rest_;
  int64_t row_size_;
  int buffers_;
  float* scratch_;
  int samples_ = 0;
};

}  // namespace
}  // namespace gcdm
