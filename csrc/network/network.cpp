#include "network/network.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#ifdef _OPENMP
#include <omp.h>
#else
inline int omp_get_thread_num() { return 0; }
inline int omp_get_num_threads() { return 1; }
#endif

namespace gcdm::network {
namespace {

// What a thread must have of each step, for sharing the step to be worth the wait at its end.
constexpr int64_t kMacsPerSharedStep = 100'000;

}  // namespace

// Takes groups of samples through the stages, on one thread or with a team that shares each step.
// Nothing here allocates after construction, since an exception cannot leave a parallel region.
class Network::Worker {
 public:
  Worker(const Network& network, const Request& request, int group_size, float* memory)
      : program_(network.program_),
        kernels_(network.kernels_),
        request_(request),
        group_size_(group_size),
        scratch_(memory),
        waiting_(request.end_stage),
        samples_(group_size) {
    profile.samples_by_stage.resize(program_.stages.size());
    for (auto& queue : waiting_) queue.reserve(2 * group_size);
    running_.reserve(group_size);
    float* const kept = memory + group_size * program_.scratch_size + decision_size(program_);
    for (int64_t slot = slots(request, group_size) - 1; slot >= 0; --slot) {
      free_.push_back(kept + slot * program_.kept_size);
    }
  }

  static int64_t memory_size(const Program& program, const Request& request, int group_size) {
    return group_size * program.scratch_size + decision_size(program) +
           slots(request, group_size) * program.kept_size;
  }

  // Picks the next group: the deepest full one, or else new samples, or else whatever is left.
  bool choose(std::atomic<int64_t>& next_sample) {
    running_.clear();
    for (stage_ = request_.end_stage - 1; stage_ > request_.first_stage; --stage_) {
      if (std::ssize(waiting_[stage_]) >= group_size_) return take_waiting();
    }
    while (running_.empty() && next_sample < request_.samples) admit(next_sample);
    if (!running_.empty()) return true;
    for (; stage_ < request_.end_stage; ++stage_) {
      if (!waiting_[stage_].empty()) return take_waiting();
    }
    return false;
  }

  void compute(int part, int parts) const {
    const Share share{samples_.data(), static_cast<int>(running_.size()), part, parts,
                      request_.image_strides + 1};
    const auto wait_for_team = [&] {
      if (parts > 1) {
#pragma omp barrier
      }
    };
    const std::vector<Step>& steps = program_.stages[stage_].steps;
    // Even in a stage with no steps, all must have read this worker before one moves it on.
    wait_for_team();
    for (const Step& step : steps) {
      runner_of(step)(step, share);
      wait_for_team();
    }
  }

  void decide() {
    const auto start = std::chrono::steady_clock::now();
    const Place place = program_.stages[stage_].logits;
    for (size_t i = 0; i < running_.size(); ++i) {
      const Running one = running_[i];
      auto* const logits =
          reinterpret_cast<float*>(samples_[i].memory[place.memory] + place.offset);
      if (*samples_[i].is_spoiled) std::fill_n(logits, program_.classes, NAN);
      if (request_.logits) {
        const int64_t row = int64_t{stage_} * request_.samples + one.index;
        std::copy_n(logits, program_.classes, request_.logits + row * program_.classes);
      } else {
        fuse(one, logits);
      }
      if (stage_ + 1 < request_.end_stage && goes_on(one.index, stage_)) {
        waiting_[stage_ + 1].push_back(one);
      } else if (!request_.kept) {
        free_.push_back(one.kept);
      }
    }
    profile.samples_by_stage[stage_] += running_.size();
    profile.decision_seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  Profile profile;

 private:
  struct Running {
    int64_t index;
    float* kept;
  };

  // Each later stage has less than a group waiting when a new group comes in.
  static int64_t slots(const Request& request, int group_size) {
    return request.kept ? 0 : std::min(request.samples, request.end_stage * group_size);
  }

  static int64_t decision_size(const Program& program) {
    return cpu::scratch_size({1, 1, program.classes, Fusion::kRegisterBuffers});
  }

  bool goes_on(int64_t index, int stage) const {
    return request_.logits || (request_.exit[index] == stage &&
                               !(request_.confidence[index] >= request_.thresholds[stage]));
  }

  StepRunner runner_of(const Step& step) const {
    if (step.kind != Kind::kConvolution || step.input.element == Element::kFloat32) {
      return kernels_.steps->run;
    }
    return step.input.element == Element::kByte ? kernels_.bytes->convolve : kernels_.bfloat16;
  }

  void start(Running one) {
    const auto bytes = [](const float* at) {
      return reinterpret_cast<char*>(const_cast<float*>(at));
    };
    auto* const is_spoiled = reinterpret_cast<int32_t*>(one.kept + program_.classes);
    if (stage_ == 0) *is_spoiled = 0;
    samples_[running_.size()] = {
        {bytes(scratch_ + running_.size() * program_.scratch_size), bytes(one.kept),
         bytes(request_.images + one.index * request_.image_strides[0]),
         bytes(request_.outgoing + one.index * program_.outgoing_size), bytes(program_.constants)},
        is_spoiled};
    running_.push_back(one);
  }

  void admit(std::atomic<int64_t>& next_sample) {
    const int64_t first = next_sample.fetch_add(group_size_);
    const int64_t end = std::min<int64_t>(first + group_size_, request_.samples);
    for (int64_t index = first; index < end; ++index) {
      if (stage_ > 0 && !goes_on(index, stage_ - 1)) continue;
      if (request_.kept) {
        start({index, request_.kept + index * program_.kept_size});
      } else {
        start({index, free_.back()});
        free_.pop_back();
      }
    }
  }

  // The newest first, as their features are the likeliest to be in the cache.
  bool take_waiting() {
    auto& queue = waiting_[stage_];
    for (; !queue.empty() && std::ssize(running_) < group_size_; queue.pop_back()) {
      start(queue.back());
    }
    return true;
  }

  void fuse(Running one, float* logits) const {
    Fusion job;
    job.logits.exits = job.logits.samples = job.logits.class_stride = 1;
    job.logits.classes = job.logits.sample_stride = program_.classes;
    job.logits.dtype = Dtype::kFloat32;
    job.logits.exit_data[0] = reinterpret_cast<char*>(logits);
    const float before = request_.mixtures[2 * stage_], own = request_.mixtures[2 * stage_ + 1];
    if (std::isnan(own)) {
      job.evidence = {reinterpret_cast<char*>(one.kept)};
      if (stage_ > 0) job.initial = job.evidence;
    } else {
      for (int k = 0; k < program_.classes; ++k) {
        one.kept[k] = own * logits[k] + (before != 0 ? before * one.kept[k] : 0);
      }
      job.logits.exit_data[0] = reinterpret_cast<char*>(one.kept);
    }
    job.label = request_.label + one.index;
    job.confidence = request_.confidence + one.index;
    job.uncertainty = request_.uncertainty + one.index;
    job.softmax_score = request_.softmax_score;
    kernels_.fusion(&job, {0, 1, scratch_ + group_size_ * program_.scratch_size});
    request_.exit[one.index] = stage_;
  }

  const Program& program_;
  const Kernels& kernels_;
  const Request& request_;
  int group_size_;
  float* scratch_;
  std::vector<float*> free_;
  std::vector<std::vector<Running>> waiting_;
  int stage_ = 0;
  std::vector<Running> running_;
  std::vector<Sample> samples_;
};

Network::Network(Program program, Kernels kernels)
    : program_(std::move(program)), kernels_(std::move(kernels)) {
  int64_t macs = 0, steps = 0;
  for (const Stage& stage : program_.stages) {
    for (const Step& step : stage.steps) {
      const int64_t bytes = int64_t{step.in_channels} * size_of(step.input.element);
      const int64_t depth = step.kind == Kind::kConvolution ? (bytes + 3) / 4 : 1;
      macs += int64_t{step.pixels} * step.taps * depth * step.out_channels * step.groups;
      ++steps;
    }
  }
  macs_per_step_ = macs / std::max<int64_t>(steps, 1);
}

Profile Network::run(const Request& request, int max_threads) {
  max_threads = cpu::usable_threads(max_threads);
  // With enough samples each thread takes its own, and none ever waits for another.
  const bool shares_steps = request.samples < 2 * max_threads;
  const int worker_count = shares_steps ? 1 : max_threads;
  const int group_size = std::min(
      program_.group_size, shares_steps ? request.samples : request.samples / (2 * max_threads));
  const int team_size =
      shares_steps
          ? std::clamp<int64_t>(group_size * macs_per_step_ / kMacsPerSharedStep, 1, max_threads)
          : max_threads;

  const int64_t worker_size = Worker::memory_size(program_, request, group_size);
  Workspace workspace = borrow_workspace(worker_count * worker_size);
  std::vector<Worker> workers;
  workers.reserve(worker_count);
  for (int i = 0; i < worker_count; ++i) {
    workers.emplace_back(*this, request, group_size, workspace.data.get() + i * worker_size);
  }

  std::atomic<int64_t> next_sample = 0;
  bool team_has_work = shares_steps && workers[0].choose(next_sample);
#pragma omp parallel num_threads(team_size)
  {
    const int thread = omp_get_thread_num();
    if (!shares_steps) {
      for (Worker& own = workers[thread]; own.choose(next_sample); own.decide()) own.compute(0, 1);
    }
    while (team_has_work) {
      workers[0].compute(thread, omp_get_num_threads());
#pragma omp single
      {
        workers[0].decide();
        team_has_work = workers[0].choose(next_sample);
      }
    }
  }
  return_workspace(std::move(workspace));

  Profile total = std::move(workers[0].profile);
  for (int i = 1; i < worker_count; ++i) {
    const Profile& own = workers[i].profile;
    std::ranges::transform(total.samples_by_stage, own.samples_by_stage,
                           total.samples_by_stage.begin(), std::plus());
    total.decision_seconds = std::max(total.decision_seconds, own.decision_seconds);
  }
  return total;
}

Network::Workspace Network::borrow_workspace(int64_t floats) {
  Workspace workspace;
  if (const std::lock_guard lock(mutex_); !idle_workspaces_.empty()) {
    workspace = std::move(idle_workspaces_.back());
    idle_workspaces_.pop_back();
  }
  if (workspace.size < floats) {
    workspace.data.reset(cpu::allocate_huge(floats));
    workspace.size = floats;
  }
  return workspace;
}

void Network::return_workspace(Workspace workspace) {
  const std::lock_guard lock(mutex_);
  idle_workspaces_.push_back(std::move(workspace));
}

}  // namespace gcdm::network
