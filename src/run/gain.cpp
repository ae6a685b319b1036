#include "run/gain.h"

#include <algorithm>
#include <cmath>

namespace mfuse::run {
namespace {

using analysis::Result;

constexpr double kUsableMemory = 0.9;  // The allocator's fragmentation takes the rest.

Side measure_side(const std::vector<Status>& ranks, Phase Status::* which, const Result* result) {
  Side side;
  double sum_us = 0;
  int timed = 0;
  for (const Status& rank : ranks) {
    const Phase& phase = rank.*which;
    sum_us += phase.step_us.value_or(0);
    timed += phase.step_us ? 1 : 0;
    side.peak_bytes = std::max(side.peak_bytes, phase.peak_bytes);
  }
  if (sum_us > 0) side.step_us = sum_us / timed;
  if (result == nullptr || !result->step_us) return side;
  // The profiler slows the host, and the GPU idles for the time that this adds.
  const double stretch = *result->step_us / result->unprofiled_step_us.value_or(*result->step_us);
  const auto unstretched = [&](std::optional<double> share) {
    return share ? std::optional(std::min(*share * stretch, 1.0)) : std::nullopt;
  };
  side.mfu = unstretched(result->mfu);
  side.peak_dtype = result->peak_dtype;
  side.sm_active = unstretched(result->measured[analysis::Activity::kSm]);
  side.tensor_active = unstretched(result->measured[analysis::Activity::kTensor]);
  return side;
}

std::optional<double> adamw_saving_us(const Result* result) {
  if (result == nullptr) return std::nullopt;
  const auto found = std::ranges::find(result->opportunities, analysis::Fusion::kAdamW, &analysis::Opportunity::kind);
  return found == result->opportunities.end() ? std::nullopt : std::optional(found->saving_us);
}

Side predict(const Side& before, const Result& result) {
  const std::optional<double> step_us = result.unprofiled_step_us ? result.unprofiled_step_us : result.step_us;
  if (!result.predicted_step_us || !step_us || !before.step_us) return {};
  double fused_us = *result.predicted_step_us;
  for (const analysis::Opportunity& each : result.opportunities) {
    if (analysis::is_optimizer(each.kind)) fused_us += each.saving_us;  // The script keeps its optimizers.
  }
  // A share, since the recorded steps' inputs may have been of another size than the timed ones'.
  const double share = std::min(fused_us / *step_us, 1.0);
  return {.step_us = *before.step_us * share, .mfu = before.mfu ? std::optional(*before.mfu / share) : std::nullopt};
}

// Errs on the low side: the gradients count as always there, and yet as absent from the peak that was measured.
std::optional<double> largest_batch(const Phase& phase) {
  if (!phase.batch || !phase.peak_bytes || !phase.resident_bytes || !phase.capacity_bytes) return std::nullopt;
  const double activations = *phase.peak_bytes - *phase.resident_bytes + phase.gradient_bytes.value_or(0);
  if (activations <= 0) return std::nullopt;
  const double room = kUsableMemory * *phase.capacity_bytes - *phase.resident_bytes;
  return std::max(std::floor(*phase.batch * room / activations), *phase.batch);
}

}  // namespace

Gain measure_gain(const std::vector<Status>& ranks, const Result* before, const Result* after) {
  Gain gain{.before = measure_side(ranks, &Status::before, before),
            .after = measure_side(ranks, &Status::after, after)};
  if (before != nullptr) gain.predicted = predict(gain.before, *before);
  if (after != nullptr && after->step_us) gain.verdict_after = after->verdict().verdict;
  if (after != nullptr) gain.shares_after = after->kernel_shares;
  gain.adamw_saving_us = adamw_saving_us(after != nullptr ? after : before);
  if (gain.before.peak_bytes && gain.after.peak_bytes) {
    gain.freed_bytes = *gain.before.peak_bytes - *gain.after.peak_bytes;
  }
  for (const Status& rank : ranks) {
    const std::optional<double> fits = largest_batch(rank.after);
    if (!fits || (gain.batch_that_fits && *gain.batch_that_fits <= *fits)) continue;
    gain.batch_that_fits = fits;
    gain.batch = rank.after.batch;
  }
  return gain;
}

}  // namespace mfuse::run
