// The group of lanes on a GPU: 8, 16 or 32 threads of a warp, or a block. Here a cluster of the
// hardware's blocks counts as one large block.
//
// All that touches the hardware goes through a Thread, with index(), block(), slice(),
// shared_memory(), shuffle_xor(value, distance), sync_block(), prefetch(address), fail_on_label()
// and publish(place, value), by which a warp writes to shared memory. The simulator thus runs this
// very code.
#pragma once

#include "cuda/chunk.h"
#include "cuda/plan.h"
#include "cuda/reduction.h"

namespace gcdm::cuda {

// Where a thread is in its group, and what that group has of a sample.
struct Seat {
  int group;  // in the block
  int lane;
  int first_class;
  Share share;
};

// Each lane has kQuads chunks of each buffer in registers. With none, the buffers are in memory.
template <class Thread, bool kPacked, int kQuads, int kBuffers>
class LaneGroup {
 public:
  using Values = Floats;
  using Scalar = float;

  GCDM_INLINE LaneGroup(Thread thread, const Plan& plan, int classes, Seat seat)
      : thread_(thread),
        reducer_(thread, plan.lanes),
        plan_(plan),
        classes_(classes),
        seat_(seat) {}

  template <class T>
  GCDM_INLINE float read(const T* source) const {
    return static_cast<float>(*source);
  }

  template <class T>
  GCDM_INLINE void write(T* destination, float value) const {
    if (seat_.lane == 0) *destination = static_cast<T>(value);
  }

  GCDM_INLINE void assert_label(const int64_t* label, int classes) const {
    if (seat_.lane == 0 && !is_label(*label, classes)) thread_.fail_on_label();
  }

  // Other groups have the next samples.
  GCDM_INLINE Rows following(Rows) const { return {}; }

  GCDM_INLINE Share share() const { return seat_.share; }

  // The shares are adjacent threads.
  GCDM_INLINE void add_shares(Registers buffer) const {
    GCDM_ROLLED
    for (int distance = plan_.shares / 2; distance > 0; distance /= 2) {
      each([&](Chunk<kPacked> at) {
        const Floats own = at.load(buffer);
        at.store(buffer,
                 own + quad_of([&](int i) { return thread_.shuffle_xor(own.lanes[i], distance); }));
      });
    }
  }

  GCDM_INLINE auto buffer(int index) {
    if constexpr (kQuads > 0) {
      return Registers{registers_[index]};
    } else {
      return buffer_in_memory(index);
    }
  }

  GCDM_INLINE auto request(Rows rows) const {
    if constexpr (kQuads > 0) {
      Request request{{}, rows.dtype};
      if (!rows.data) return request;
      // The layouts are told apart once, and not at each load.
      const auto read = [&](Dtype dtype, int64_t class_stride) {
        each([&](Chunk<kPacked> at) {
          request.words[at.slot] = at.read_words({rows.data, 0, class_stride, dtype});
        });
      };
      const auto read_as = [&](Dtype dtype) {
        rows.class_stride == 1 ? read(dtype, 1) : read(dtype, kPacked ? 0 : rows.class_stride);
      };
      rows.dtype == Dtype::kFloat32 ? read_as(Dtype::kFloat32) : read_as(Dtype::kBfloat16);
      return request;
    } else {
      return rows;
    }
  }

  GCDM_INLINE Rows receive(Rows rows) const { return rows; }

  template <class SomeRequest>
  GCDM_INLINE Received<kQuads> receive(const SomeRequest& request) const {
    Received<kQuads> row;
    const auto widen = [&](Dtype dtype) {
      each(
          [&](Chunk<kPacked> at) { row.quads[at.slot] = at.widen(request.words[at.slot], dtype); });
    };
    if (request.dtype == Dtype::kFloat32) {
      widen(Dtype::kFloat32);
    } else {
      request.dtype == Dtype::kBfloat16 ? widen(Dtype::kBfloat16) : widen(Dtype::kFloat16);
    }
    return row;
  }

  template <class Body, class... Hints>
  GCDM_INLINE void each(Body body, Hints... hints) const {
    const int first = seat_.first_class + (kPacked ? seat_.lane * kQuad : seat_.lane);
    Chunk<kPacked> chunk{0, seat_.lane, first, plan_.lanes, classes_};
    if constexpr (kQuads > 0) {
      GCDM_UNROLL
      for (int slot = 0; slot < kQuads; ++slot, chunk.first += kQuad * plan_.lanes) {
        chunk.slot = slot;
        body(chunk);
      }
    } else {
      (prefetch(hints), ...);
      GCDM_ROLLED
      for (; chunk.first < classes_; chunk.first += kQuad * plan_.lanes) {
        body(chunk);
        chunk.position += plan_.lanes;
      }
    }
  }

  template <class Body, class... Hints>
  GCDM_INLINE auto reduce(Body body, Hints... hints) {
    using Result = decltype(body(Chunk<kPacked>{}));
    std::array<float, Result::kCount> totals;
    Result::for_each([&](auto reduction, int term) { totals[term] = reduction.kIdentity; });
    each(
        [&](Chunk<kPacked> chunk) {
          const Result result = body(chunk);
          Result::for_each([&](auto reduction, int term) {
            const auto lane = [&](int i) {
              return kPacked || chunk.has(i) ? result.values[term].lanes[i] : reduction.kIdentity;
            };
            const float all = combine(reduction, combine(reduction, lane(0), lane(1)),
                                      combine(reduction, lane(2), lane(3)));
            if (!kPacked || chunk.has(0)) totals[term] = combine(reduction, totals[term], all);
          });
        },
        hints...);
    reducer_.template across_lanes<Result>(totals);
    return totals;
  }

 private:
  struct Request {
    Words words[kQuads ? kQuads : 1];
    Dtype dtype;
  };

  GCDM_INLINE Buffer buffer_in_memory(int index) const {
    if (index < plan_.shared_buffers) {
      Floats* shared = reinterpret_cast<Floats*>(thread_.shared_memory() + kExchangeFloats);
      return {shared + (index * plan_.groups + seat_.group) * plan_.buffer_quads};
    }
    const int64_t slot =
        int64_t{thread_.block()} * plan_.workspace_buffers + (index - plan_.shared_buffers);
    return {reinterpret_cast<Floats*>(plan_.workspace) +
            (slot * plan_.groups + seat_.group) * plan_.buffer_quads};
  }

  // Brings the row into L2, so that the loads go on while a reduction waits.
  GCDM_INLINE void prefetch(Rows rows) const {
    constexpr int kLineBytes = 128;
    if (!rows.data || rows.class_stride != 1) return;
    const int bytes = classes_ * item_size(rows.dtype), stride = plan_.lanes * kLineBytes;
    GCDM_ROLLED
    for (int offset = seat_.lane * kLineBytes; offset < bytes; offset += stride) {
      thread_.prefetch(rows.data + offset);
    }
  }

  // L2 takes a whole line's stores without reading it first.
  GCDM_INLINE void prefetch(Written) const {}

  Thread thread_;
  Reducer<Thread> reducer_;
  const Plan& plan_;
  int classes_;
  Seat seat_;
  Floats registers_[kQuads ? kBuffers : 1][kQuads ? kQuads : 1]{};
};

// What every thread of a kernel does.
template <bool kPacked, int kQuads, class Thread, class SomeJob>
GCDM_INLINE void run_thread(Thread thread, const SomeJob& job, const Plan& plan) {
  const Shape shape = job.shape();
  int index = thread.index();
  Seat seat{0, 0, 0, {thread.slice(), plan.shares}};
  if constexpr (!SomeJob::kReduces) {
    seat.first_class = thread.slice() * plan.lanes * kQuads * kQuad;
    seat.share.first = index & (plan.shares - 1);
    index >>= plan.share_bits;
  }
  seat.group = index >> plan.lane_bits;
  seat.lane = index - (seat.group << plan.lane_bits);
  LaneGroup<Thread, kPacked, kQuads, SomeJob::kRegisterBuffers> group(thread, plan, shape.classes,
                                                                      seat);
  int first = thread.block() * plan.groups;
  do {
    // Groups past the end repeat the last sample, so that warps stay whole.
    job.run(group, first + seat.group < shape.samples ? first + seat.group : shape.samples - 1);
    first += plan.blocks * plan.groups;
  } while (kQuads == 0 && first < shape.samples);
}

// Calls visit.operator()<kPacked, kQuads>() for the form of the job's kernel that the plan names.
template <class SomeJob, int kQuads = most_quads<SomeJob>()>
void with_form(const Plan& plan, auto visit) {
  if constexpr (kQuads > (SomeJob::kReduces ? 0 : 1)) {
    if (plan.quads != kQuads) return with_form<SomeJob, kQuads / 2>(plan, visit);
  }
  plan.packed ? visit.template operator()<true, kQuads>()
              : visit.template operator()<false, kQuads>();
}

}  // namespace gcdm::cuda
