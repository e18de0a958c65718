// The group of lanes on a GPU: 8, 16 or 32 threads of a warp, or a block.
//
// All that touches the hardware goes through a Thread, with index(), block(), shared_memory(),
// shuffle_xor(mask, value, distance), sync_block() and prefetch(address), so that the simulator
// runs this very code.
#pragma once

#include "cuda/plan.h"
#include "rows/halves.h"

namespace gcdm::cuda {

struct Buffer {
  Floats* quads;
};

template <bool kPacked>
struct Chunk {
  using Values = Floats;
  int position;  // in a buffer
  int first;     // class
  int lanes;
  int class_count;

  GCDM_INLINE int class_at(int i) const { return first + i * (kPacked ? 1 : lanes); }
  GCDM_INLINE bool has(int i) const { return kPacked || class_at(i) < class_count; }

  GCDM_INLINE Floats classes() const {
    return quad_of([&](int i) { return static_cast<float>(class_at(i)); });
  }

  GCDM_INLINE Floats load(Buffer buffer) const { return buffer.quads[position]; }
  GCDM_INLINE void store(Buffer buffer, Floats values) const { buffer.quads[position] = values; }

  GCDM_INLINE Floats load(Row row) const {
    if constexpr (kPacked) {
      if (row.stride == 0) return Floats{} + load_element(row, 0);
      if (row.dtype == Dtype::kFloat32) return *packed<float>(row);
      const Quad<uint16_t> halves = *packed<uint16_t>(row);
      return quad_of([&](int i) { return from_half(halves.lanes[i], row.dtype); });
    } else {
      // Past the end, the last class is read again: four loads with no branch go out together.
      const auto offset = [&](int i) {
        return (has(i) ? class_at(i) : class_count - 1) * row.stride;
      };
      if (row.dtype == Dtype::kFloat32) {
        return quad_of([&](int i) { return reinterpret_cast<float*>(row.data)[offset(i)]; });
      }
      const auto halves =
          quad_of([&](int i) { return reinterpret_cast<uint16_t*>(row.data)[offset(i)]; });
      return quad_of([&](int i) { return from_half(halves.lanes[i], row.dtype); });
    }
  }

  GCDM_INLINE void store(Row row, Floats values) const {
    if constexpr (!kPacked) {
      GCDM_UNROLL
      for (int i = 0; i < kQuad; ++i) {
        if (has(i)) store_element(row, class_at(i), values.lanes[i]);
      }
    } else if (row.dtype == Dtype::kFloat32) {
      *packed<float>(row) = values;
    } else {
      *packed<uint16_t>(row) = quad_of([&](int i) { return to_half(values.lanes[i], row.dtype); });
    }
  }

 private:
  template <class T>
  GCDM_INLINE Quad<T>* packed(Row row) const {
    return reinterpret_cast<Quad<T>*>(row.data) + position;
  }
};

template <class Thread, bool kPacked>
class LaneGroup {
 public:
  using Values = Floats;

  GCDM_INLINE LaneGroup(Thread thread, const Plan& plan, int classes)
      : thread_(thread), plan_(plan), classes_(classes), lane_(thread.index() & (plan.lanes - 1)) {}

  GCDM_INLINE bool leads() const { return lane_ == 0; }

  GCDM_INLINE Buffer buffer(int index) const {
    const int groups = plan_.threads / plan_.lanes;
    const int group = thread_.index() / plan_.lanes;
    if (index < plan_.shared_buffers) {
      Floats* shared = reinterpret_cast<Floats*>(thread_.shared_memory() + kExchangeFloats);
      return {shared + (index * groups + group) * plan_.buffer_quads};
    }
    const int64_t slot =
        int64_t{thread_.block()} * plan_.workspace_buffers + (index - plan_.shared_buffers);
    return {reinterpret_cast<Floats*>(plan_.workspace) +
            (slot * groups + group) * plan_.buffer_quads};
  }

  // Brings the row into L2 while this exit's reductions hold up the loads.
  GCDM_INLINE void prefetch(Row row) const {
    constexpr int kLineBytes = 128;
    if (row.stride != 1) return;
    const int bytes = classes_ * item_size(row.dtype);
    for (int offset = lane_ * kLineBytes; offset < bytes; offset += plan_.lanes * kLineBytes) {
      thread_.prefetch(row.data + offset);
    }
  }

  template <class Body>
  GCDM_INLINE void each(Body body) const {
    Chunk<kPacked> chunk{lane_, kPacked ? lane_ * kQuad : lane_, plan_.lanes, classes_};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (; chunk.first < classes_; chunk.first += kQuad * plan_.lanes) {
      body(chunk);
      chunk.position += plan_.lanes;
    }
  }

  template <class Body>
  GCDM_INLINE auto reduce(Body body) {
    using Result = decltype(body(Chunk<kPacked>{}));
    static_assert(Result::kCount <= kMaxTerms);
    std::array<float, Result::kCount> totals;
    Result::for_each([&](auto reduction, int term) { totals[term] = reduction.kIdentity; });
    each([&](Chunk<kPacked> chunk) {
      const Result result = body(chunk);
      Result::for_each([&](auto reduction, int term) {
        GCDM_UNROLL
        for (int i = 0; i < kQuad; ++i) {
          if (chunk.has(i))
            totals[term] = reduction.combine(totals[term], result.values[term].lanes[i]);
        }
      });
    });
    if (plan_.lanes <= kWarp) {
      across_lanes<Result>(totals, plan_.lanes);
      return totals;
    }

    across_lanes<Result>(totals, kWarp);
    // Rounds alternate between two areas, so one barrier is enough: a warp that writes an area
    // again has passed the next round's barrier, which every warp reaches only after reading it.
    float* exchange = thread_.shared_memory() + (odd_round_ ? kExchangeFloats / 2 : 0);
    odd_round_ = !odd_round_;
    if (lane_ % kWarp == 0) {
      Result::for_each(
          [&](auto, int term) { exchange[term * kWarp + lane_ / kWarp] = totals[term]; });
    }
    thread_.sync_block();
    const int warps = plan_.lanes / kWarp;
    Result::for_each(
        [&](auto, int term) { totals[term] = exchange[term * kWarp + (lane_ & (warps - 1))]; });
    across_lanes<Result>(totals, warps);
    return totals;
  }

 private:
  // Leaves the result on each of `width` adjacent lanes. The mask names this group alone, since
  // others in the warp may have taken another branch or have no sample.
  template <class Result, class Totals>
  GCDM_INLINE void across_lanes(Totals& totals, int width) const {
    const unsigned mask =
        plan_.lanes >= kWarp ? ~0u : ((1u << plan_.lanes) - 1) << (thread_.index() % kWarp - lane_);
    for (int distance = width / 2; distance > 0; distance /= 2) {
      Result::for_each([&](auto reduction, int term) {
        totals[term] =
            reduction.combine(totals[term], thread_.shuffle_xor(mask, totals[term], distance));
      });
    }
  }

  Thread thread_;
  const Plan& plan_;
  int classes_;
  int lane_;
  bool odd_round_ = false;
};

// What every thread of a kernel does.
template <bool kPacked, class Thread, class SomeJob>
GCDM_INLINE void run_thread(Thread thread, const SomeJob& job, const Plan& plan) {
  const Shape shape = job.shape();
  const int groups = plan.threads / plan.lanes;
  LaneGroup<Thread, kPacked> group(thread, plan, shape.classes);
  for (int64_t sample = int64_t{thread.block()} * groups + thread.index() / plan.lanes;
       sample < shape.samples; sample += int64_t{plan.blocks} * groups) {
    job.run(group, sample);
  }
}

}  // namespace gcdm::cuda
