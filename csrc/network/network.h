// Runs a compiled multi-exit network on the CPU, and lets samples leave between its stages.
//
// A sample's features stay where they are from stage to stage, and steps take a list of samples.
// So leaving copies nothing, and the survivors of several groups can go on together.
#pragma once

#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "cpu/cpu.h"
#include "network/step.h"

namespace gcdm::network {

// The kernels of one processor.
struct Kernels {
  std::string name;
  cpu::SliceRunner fusion;
  const StepKernels* steps;
  const ByteKernel* bytes;
  StepRunner bfloat16 = nullptr;
};

// Those that this processor can run, the fastest first.
std::vector<Kernels> available_kernels();

struct Stage {
  std::vector<Step> steps;
  Place logits;
};

struct Program {
  std::vector<Stage> stages;
  int channels, height, width;
  int classes;
  // Per sample, in floats. Kept memory starts with the fused evidence and the sample's flag.
  int64_t scratch_size, kept_size, outgoing_size;
  // Features that do not depend on the image.
  const float* constants;
  // How many samples a thread takes through a stage together.
  int group_size;
};

struct Request {
  const float* images;
  int64_t image_strides[4];
  int samples;
  int first_stage, end_stage;
  // [samples, kept_size], to go on in a later request; else null.
  float* kept;
  // [samples, outgoing_size], for another runtime to go on from.
  float* outgoing;
  // One for each stage; NaN where none may leave.
  const float* thresholds;
  bool softmax_score;
  // Two for each stage: the weights of the last stage's sum and of its logits, or NaN to fuse.
  const float* mixtures;
  // Either [stages, samples, classes], with no sample leaving, or the four results [samples].
  float* logits;
  int64_t* label;
  float* confidence;
  float* uncertainty;
  int64_t* exit;
};

struct Profile {
  std::vector<int64_t> samples_by_stage;
  double decision_seconds = 0;  // Of the thread that spent the most.
};

class Network {
 public:
  Network(Program program, Kernels kernels);

  const Program& program() const { return program_; }

  // Safe to call from several threads at once.
  Profile run(const Request& request, int max_threads);

 private:
  class Worker;

  struct Workspace {
    std::unique_ptr<float, decltype(&free)> data{nullptr, free};
    int64_t size = 0;
  };

  Workspace borrow_workspace(int64_t floats);
  void return_workspace(Workspace workspace);

  Program program_;
  Kernels kernels_;
  int64_t macs_per_step_;
  // Kept for the next request, since faulting in fresh pages takes as long as a small network.
  std::mutex mutex_;
  std::vector<Workspace> idle_workspaces_;
};

}  // namespace gcdm::network
