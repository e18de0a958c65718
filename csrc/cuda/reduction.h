// Reductions over the lanes of a group: part of a warp, or several warps.
#pragma once

#include "cuda/plan.h"

namespace gcdm::cuda {

GCDM_INLINE float combine(Sum, float a, float b) { return a + b; }
// One instruction, and the same on both lanes of a pair even for a NaN.
GCDM_INLINE float combine(Largest, float a, float b) { return fmaxf(a, b); }

// Every thread of a warp must take part, since shuffles of part of one are slow.
template <class Thread>
class Reducer {
 public:
  GCDM_INLINE Reducer(Thread thread, int lanes) : thread_(thread), lanes_(lanes) {}

  // Leaves the result on every lane.
  template <class Result, class Totals>
  GCDM_INLINE void across_lanes(Totals& totals) {
    static_assert(Result::kCount <= kMaxTerms);
    if (lanes_ > 16) exchange<Result>(totals, 16);
    if (lanes_ > 8) exchange<Result>(totals, 8);
    across_fewest_lanes<Result>(totals);
    if (lanes_ > kWarp) across_warps<Result>(totals);
  }

 private:
  template <class Result, class Totals>
  GCDM_INLINE void exchange(Totals& totals, int distance) const {
    Result::for_each([&](auto reduction, int term) {
      totals[term] = combine(reduction, totals[term], thread_.shuffle_xor(totals[term], distance));
    });
  }

  template <class Result, class Totals>
  GCDM_INLINE void across_fewest_lanes(Totals& totals) const {
    GCDM_UNROLL
    for (int distance = kFewestLanes / 2; distance > 0; distance /= 2) {
      exchange<Result>(totals, distance);
    }
  }

  template <class Result, class Totals>
  GCDM_INLINE void across_warps(Totals& totals) {
    // Rounds alternate between two areas, so one barrier is enough: a warp that writes an area
    // again has passed the next round's barrier, which every warp reaches only after reading it.
    area_ ^= kExchangeFloats / 2;
    const int lane = thread_.index() % kWarp, warps = lanes_ / kWarp;
    Result::for_each([&](auto, int term) {
      thread_.publish(area_ + term * kMostWarps + thread_.index() / kWarp, totals[term]);
    });
    thread_.sync_block();
    const float* const published = thread_.shared_memory() + area_;
    if (warps <= kQuad) {
      Result::for_each([&](auto reduction, int term) {
        const Floats all = *reinterpret_cast<const Floats*>(published + term * kMostWarps);
        totals[term] = combine(reduction, all.lanes[0], all.lanes[1]);
        if (warps > 2) totals[term] = combine(reduction, totals[term], all.lanes[2]);
        if (warps > 3) totals[term] = combine(reduction, totals[term], all.lanes[3]);
      });
      return;
    }
    Result::for_each([&](auto reduction, int term) { totals[term] = reduction.kIdentity; });
    GCDM_ROLLED
    for (int warp = lane % kFewestLanes; warp < warps; warp += kFewestLanes) {
      Result::for_each([&](auto reduction, int term) {
        totals[term] = combine(reduction, totals[term], published[term * kMostWarps + warp]);
      });
    }
    across_fewest_lanes<Result>(totals);
  }

  Thread thread_;
  int lanes_;
  int area_ = 0;
};

}  // namespace gcdm::cuda
