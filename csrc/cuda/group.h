// The group of lanes on a GPU: 8, 16 or 32 threads of a warp, or a block.
//
// All that touches the hardware goes through a Thread, with index(), block(), shared_memory(),
// shuffle_xor(mask, value, distance), sync_block(), prefetch(address) and fail_on_label(), so that
// the simulator runs this very code.
#pragma once

#include "cuda/chunk.h"
#include "cuda/plan.h"

#ifdef __CUDA_ARCH__
#define GCDM_ROLLED _Pragma("unroll 1")
#else
#define GCDM_ROLLED
#endif

namespace gcdm::cuda {

template <class Thread, bool kPacked>
class LaneGroup {
 public:
  using Values = Floats;
  using Scalar = float;

  GCDM_INLINE LaneGroup(Thread thread, const Plan& plan, int classes)
      : thread_(thread), plan_(plan), classes_(classes), lane_(thread.index() & (plan.lanes - 1)) {}

  template <class T>
  GCDM_INLINE float read(const T* source) const {
    return static_cast<float>(*source);
  }

  template <class T>
  GCDM_INLINE void write(T* destination, float value) const {
    if (lane_ == 0) *destination = static_cast<T>(value);
  }

  GCDM_INLINE void assert_label(const int64_t* label, int classes) const {
    if (lane_ == 0 && !is_label(*label, classes)) thread_.fail_on_label();
  }

  // Other groups have the next samples.
  GCDM_INLINE Rows following(Rows) const { return {}; }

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

  template <class Body, class... Hints>
  GCDM_INLINE void each(Body body, Hints... hints) const {
    (prefetch(hints), ...);
    Chunk<kPacked> chunk{lane_, kPacked ? lane_ * kQuad : lane_, plan_.lanes, classes_};
    GCDM_ROLLED
    for (; chunk.first < classes_; chunk.first += kQuad * plan_.lanes) {
      body(chunk);
      chunk.position += plan_.lanes;
    }
  }

  template <class Body, class... Hints>
  GCDM_INLINE auto reduce(Body body, Hints... hints) {
    (prefetch(hints), ...);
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
    if (plan_.lanes < kWarp) {
      // The mask names this group alone, since others in the warp may have no sample.
      const unsigned own_lanes = ((1u << plan_.lanes) - 1) << (thread_.index() % kWarp - lane_);
      across_lanes<Result>(totals, plan_.lanes, own_lanes);
      return totals;
    }
    across_lanes<Result>(totals, kWarp, kWholeWarp);
    if (plan_.lanes == kWarp) return totals;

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
    across_lanes<Result>(totals, warps, kWholeWarp);
    return totals;
  }

 private:
  static constexpr unsigned kWholeWarp = ~0u;

  // Brings the row into L2, so that the loads go on while a reduction waits.
  GCDM_INLINE void prefetch(Rows rows) const {
    constexpr int kLineBytes = 128;
    if (!rows.data || rows.class_stride != 1) return;
    const int bytes = classes_ * item_size(rows.dtype);
    GCDM_ROLLED
    for (int offset = lane_ * kLineBytes; offset < bytes; offset += plan_.lanes * kLineBytes) {
      thread_.prefetch(rows.data + offset);
    }
  }

  // L2 takes a whole line's stores without reading it first.
  GCDM_INLINE void prefetch(Written) const {}

  // Leaves the result on each of `width` adjacent lanes.
  template <class Result, class Totals>
  GCDM_INLINE void across_lanes(Totals& totals, int width, unsigned mask) const {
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

// One thread's one chunk, for a job whose buffers are registers.
template <bool kPacked, int kBuffers>
struct ChunkGroup {
  using Values = Floats;
  using Scalar = float;
  Chunk<kPacked> chunk;
  Floats registers[kBuffers];

  GCDM_INLINE Register buffer(int index) { return {registers[index]}; }

  template <class T>
  GCDM_INLINE float read(const T* source) const {
    return static_cast<float>(*source);
  }

  template <class Body, class... Hints>
  GCDM_INLINE void each(Body body, Hints...) const {
    body(chunk);
  }
};

// What every thread of a kernel does.
template <bool kPacked, class Thread, class SomeJob>
GCDM_INLINE void run_thread(Thread thread, const SomeJob& job, const Plan& plan) {
  const Shape shape = job.shape();
  const int groups = plan.threads / plan.lanes;
  LaneGroup<Thread, kPacked> group(thread, plan, shape.classes);
  for (int64_t sample = int64_t{thread.block()} * groups + thread.index() / plan.lanes;
       sample < shape.samples; sample += int64_t{plan.blocks} * groups) {
    if constexpr (SomeJob::kRegisterBuffers > 0) {
      group.each([&](Chunk<kPacked> chunk) {
        ChunkGroup<kPacked, SomeJob::kRegisterBuffers> one{chunk, {}};
        job.run(one, sample);
      });
    } else {
      job.run(group, sample);
    }
  }
}

}  // namespace gcdm::cuda
