// Issues a recorded run of launches in one call from Python.
#include <mutex>
#include <span>
#include <vector>

#include "kernels/replay/api.h"
#include "kernels/replay/graph_cache.h"
#include "kernels/support/early_launch.cuh"
#include "kernels/support/status.h"
#include "kernels/support/waiting_sums.h"

namespace mfuse::kernels {

class Run {
 public:
  using Announce = void (*)(std::int64_t);

  Run(std::span<const Step> steps, std::size_t address_count, bool wants_graphs)
      : address_count_(address_count), wants_graphs_(wants_graphs && steps.size() >= kFewestStepsInAGraph) {
    for (const Step& step : steps) {
      const auto words = static_cast<std::size_t>(step.args[0]) / sizeof(std::int64_t);
      steps_.push_back({.call = step.call,
                        .args = {step.args, step.args + words},
                        .patches = {step.patches, step.patches + step.patch_count},
                        .sums_can_wait = step.sums_can_wait != 0});
    }
  }

  void launch(const std::int64_t* addresses, cudaStream_t stream, Announce announce) {
    const auto enqueue = [&](cudaStream_t on) { enqueue_steps(addresses, on, announce); };
    if (announce == nullptr && wants_graphs_) {
      const std::scoped_lock lock(mutex_);
      if (graphs_.launch({addresses, address_count_}, stream, enqueue)) return;
    }
    enqueue(stream);
  }

  [[nodiscard]] std::int64_t graph_replays() {
    const std::scoped_lock lock(mutex_);
    return graphs_.replays();
  }

 private:
  static constexpr std::size_t kFewestStepsInAGraph = 3;

  struct OwnStep {
    decltype(Step::call) call;
    std::vector<std::int64_t> args;
    std::vector<Patch> patches;
    bool sums_can_wait;
  };

  void enqueue_steps(const std::int64_t* addresses, cudaStream_t stream, Announce announce) const {
    const EarlyLaunches early(announce == nullptr);
    WaitingSums sums;
    std::vector<std::int64_t> args;
    for (const OwnStep& step : steps_) {
      if (announce != nullptr) announce(&step - steps_.data());
      args = step.args;
      for (const Patch& patch : step.patches) args[patch.word] += addresses[patch.address];
      // In a profile, each op's sums must show under that op.
      sums.collect(step.sums_can_wait && announce == nullptr);
      const mfuse_status status = step.call(args.data(), stream);
      require(status != MFUSE_BAD_ARGUMENT, mfuse_last_error());
      if (status != MFUSE_OK) throw std::runtime_error(mfuse_last_error());
    }
    sums.add_up(stream);
  }

  std::vector<OwnStep> steps_;
  std::size_t address_count_;
  bool wants_graphs_;
  std::mutex mutex_;
  GraphCache graphs_;
};

}  // namespace mfuse::kernels

using mfuse::kernels::Run;

Run* mfuse_replay_create(const mfuse::kernels::Step* steps, std::int64_t step_count, std::int64_t address_count,
                         std::int64_t wants_graphs) {
  try {
    return std::make_unique<Run>(std::span(steps, step_count), address_count, wants_graphs != 0).release();
  } catch (...) {
    mfuse::kernels::status_of_current_exception();
    return nullptr;
  }
}

void mfuse_replay_destroy(Run* run) { const std::unique_ptr<Run> owned(run); }

mfuse_status mfuse_replay(Run* run, const std::int64_t* addresses, void* stream, Run::Announce announce) {
  try {
    run->launch(addresses, static_cast<cudaStream_t>(stream), announce);
    return MFUSE_OK;
  } catch (...) {
    return mfuse::kernels::status_of_current_exception();
  }
}

std::int64_t mfuse_replay_graph_replays(Run* run) { return run->graph_replays(); }
