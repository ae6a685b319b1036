// Before and after fusing, over all ranks. Times are microseconds per step, without a profiler.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analysis/result.h"
#include "run/status.h"

namespace mfuse::run {

struct Side {
  std::optional<double> step_us;  // The mean over the ranks.
  std::optional<double> mfu;
  std::string peak_dtype;  // Whose peak the MFU is a share of. Empty if that was given.
  std::optional<double> sm_active;
  std::optional<double> tensor_active;
  std::optional<double> peak_bytes;  // Of the fullest rank.
};

struct Gain {
  Side before;
  Side after;
  Side predicted;  // From the steps before, for fusing the model but keeping the script's optimizer.
  std::optional<std::string> verdict_after;
  std::optional<analysis::KernelShares> shares_after;
  std::optional<double> adamw_saving_us;
  std::optional<double> freed_bytes;
  std::optional<double> batch;  // The first size of the model's first input, on the rank with the least room.
  std::optional<double> batch_that_fits;
};

// The results are those of one rank's traces, and may be null.
Gain measure_gain(const std::vector<Status>& ranks, const analysis::Result* before, const analysis::Result* after);

}  // namespace mfuse::run
