// Runs the GPU's threads as fibers on the host, to test their indexing and synchronisation.
//
// Each warp runs as far as it can before the next starts, first to last in even blocks and last to
// first in odd ones, and scratch memory starts as NaN. A missing barrier thus gives a wrong result.
#include <ucontext.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "cuda/cuda.h"
#include "cuda/group.h"

namespace gcdm::cuda {
namespace {

// Poisoned scratch memory, which can tell whether its end was overrun.
class Scratch {
 public:
  explicit Scratch(int64_t floats = 0)
      : size_(floats / kQuad), quads_(size_ + kGuard, Floats{} + NAN) {}

  float* data() { return quads_.data()->lanes; }

  bool overrun() const {
    return std::any_of(quads_.begin() + size_, quads_.end(),
                       [](Floats quad) { return !std::isnan(quad.lanes[0]); });
  }

 private:
  static constexpr int kGuard = 1024;
  int64_t size_;
  std::vector<Floats> quads_;
};

class Block;

struct SimulatedThread {
  Block* owner;
  int thread;

  int index() const { return thread; }
  int block() const;
  int slice() const;
  float* shared_memory() const;
  float shuffle_xor(float value, int distance) const;
  void publish(int place, float value) const {
    if (thread % kWarp == 0) shared_memory()[place] = value;
  }
  void sync_block() const;
  void fail_on_label() const;
  void prefetch(const char* address) const { *static_cast<const volatile char*>(address); }
};

class Block {
 public:
  enum class State { kRunnable, kAtShuffle, kAtBarrier, kDone };

  struct Fiber {
    ucontext_t context;
    std::unique_ptr<char[]> stack{new char[kStackBytes]};
    State state;
    int distance;
    float offered, received;
  };

  int index = 0, slice = 0;
  bool has_failed = false;
  Scratch shared;
  std::vector<Fiber> fibers;

  Block(const Plan& plan, std::function<void(SimulatedThread)> body)
      : fibers(plan.threads), shared_floats_(plan.shared_bytes / sizeof(float)), body_(body) {}

  void run(int block_index, int slice_index) {
    index = block_index, slice = slice_index;
    shared = Scratch(shared_floats_);
    for (Fiber& fiber : fibers) start(fiber);
    const int warps = fibers.size() / kWarp;
    while (true) {
      for (int turn = 0; turn < warps; ++turn) run_warp(index % 2 ? warps - 1 - turn : turn);
      if (all_are(State::kDone)) break;
      if (!all_are(State::kAtBarrier)) throw std::logic_error("a simulated block would hang");
      for (Fiber& fiber : fibers) fiber.state = State::kRunnable;
    }
    if (has_failed) throw std::runtime_error("device-side assertion: target is out of bounds");
    if (shared.overrun()) throw std::logic_error("a simulated block overran its shared memory");
  }

  void wait(int thread, State state) {
    fibers[thread].state = state;
    swapcontext(&fibers[thread].context, &scheduler_);
  }

 private:
  static constexpr size_t kStackBytes = 64 * 1024;
  // makecontext cannot portably pass a pointer.
  static inline thread_local SimulatedThread starting_;

  void start(Fiber& fiber) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
    fiber.context.uc_link = &scheduler_;
    fiber.state = State::kRunnable;
    void (*entry)() = [] {
      const SimulatedThread self = starting_;
      self.owner->body_(self);
      self.owner->fibers[self.thread].state = State::kDone;
    };
    makecontext(&fiber.context, entry, 0);
  }

  bool all_are(State state) const {
    return std::all_of(fibers.begin(), fibers.end(),
                       [&](const Fiber& fiber) { return fiber.state == state; });
  }

  void run_warp(int warp) {
    Fiber* const lanes = &fibers[warp * kWarp];
    do {
      for (int lane = 0; lane < kWarp; ++lane) {
        if (lanes[lane].state != State::kRunnable) continue;
        starting_ = {this, warp * kWarp + lane};
        swapcontext(&scheduler_, &lanes[lane].context);
      }
    } while (complete_shuffle(lanes));
  }

  // A shuffle completes once the whole warp waits in it.
  static bool complete_shuffle(Fiber* lanes) {
    const auto waits = [](const Fiber& lane) { return lane.state == State::kAtShuffle; };
    if (!std::all_of(lanes, lanes + kWarp, waits)) return false;
    for (int lane = 0; lane < kWarp; ++lane) {
      lanes[lane].received = lanes[lane ^ lanes[lane].distance].offered;
      lanes[lane].state = State::kRunnable;
    }
    return true;
  }

  int64_t shared_floats_;
  std::function<void(SimulatedThread)> body_;
  ucontext_t scheduler_;
};

int SimulatedThread::block() const { return owner->index; }

int SimulatedThread::slice() const { return owner->slice; }

float* SimulatedThread::shared_memory() const { return owner->shared.data(); }

float SimulatedThread::shuffle_xor(float value, int distance) const {
  Block::Fiber& fiber = owner->fibers[thread];
  fiber.distance = distance;
  fiber.offered = value;
  owner->wait(thread, Block::State::kAtShuffle);
  return fiber.received;
}

void SimulatedThread::fail_on_label() const { owner->has_failed = true; }

void SimulatedThread::sync_block() const { owner->wait(thread, Block::State::kAtBarrier); }

template <class SomeJob>
void simulate_job(const SomeJob& job, DeviceLimits device) {
  Scratch workspace;
  const Plan plan = make_plan(job, device, [&](int64_t floats) {
    workspace = Scratch(floats);
    return workspace.data();
  });
  if (plan.blocks < 1 || plan.slices > 65535 || plan.shared_bytes > device.shared_bytes ||
      plan.threads > plan.cluster * most_threads<SomeJob>(plan.quads) ||
      (plan.cluster > 1 && plan.quads != most_quads<SomeJob>())) {
    throw std::logic_error("a GPU would refuse this launch");
  }
  Block block(plan, [&](SimulatedThread thread) {
    with_form<SomeJob>(
        plan, [&]<bool kPacked, int kQuads>() { run_thread<kPacked, kQuads>(thread, job, plan); });
  });
  for (int index = 0; index < plan.blocks; ++index) {
    for (int slice = 0; slice < plan.slices; ++slice) block.run(index, slice);
  }
  if (workspace.overrun()) throw std::logic_error("a simulated kernel overran its workspace");
}

}  // namespace

void simulate(AnyJob any_job, DeviceLimits device) {
  std::visit([&](const auto* job) { simulate_job(*job, device); }, any_job);
}

}  // namespace gcdm::cuda
