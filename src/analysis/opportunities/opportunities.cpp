#include "analysis/opportunities/opportunities.h"

#include <algorithm>
#include <map>
#include <utility>

#include "analysis/opportunities/fp8.h"
#include "analysis/opportunities/fused_costs.h"
#include "analysis/opportunities/optimizers.h"
#include "analysis/opportunities/patterns.h"
#include "kernels/limits_and_rates.h"

namespace mfuse::analysis {
namespace {

using trace::kNone;
using Role = Call::Role;

constexpr double kLeastFp8Share = 0.03;      // Of the fused step. Less is not worth other maths.
constexpr double kLeastShare = 0.002;        // Of the step. A smaller saving is lost in the estimate's error.
constexpr double kHostTimePerLayer = 1.3e6;  // Of a fused transformer layer, forward and backward.
constexpr double kForwardShare = 1.0 / 3;    // Of that.
constexpr double kUsualGap = 1'500;          // Between two kernels that are both in the queue.
constexpr double kLongestUsualGap = 4'000;
constexpr double kLongestHostGap = 10e6;  // A longer pause is not the cost of launching ops, and stays.
constexpr std::size_t kReach = 64;        // In launches, from a kernel that is fused: about a transformer layer's.
constexpr double kMostPowerShare = 0.5;   // Of the kernels' saving. A small one does not make the GEMMs any denser.

// Sums over all whole steps, in nanoseconds.
class Planner {
 public:
  Planner(const Study& study, const Recording& recording, double least_saving)
      : study_(study), recording_(recording), calls_(list_calls(study, recording)) {
    for (const Region& region : find_regions(calls_, study.hardware)) {
      // In a fused model, Inductor has been offered what is left.
      if (region.kind != Fusion::kCompiled || !study.practices.is_fused) add(region);
    }
    for (const Call& call : calls_.forward) {
      if (call.role == Role::kAttention && !call.is_recomputed) attention_.push_back(call.work);
    }
    for (Update& update : find_updates(study)) {
      add(update.kind, update.work, update.replacement, update.hidden_time).opportunity.chain = std::move(update.chain);
    }
    std::erase_if(groups_, [&](const auto& entry) { return entry.second.saving < least_saving; });
    for (const auto& [key, group] : groups_) {
      kernel_saving_ += group.saving;
      kernels_removed_ += group.kernels_removed;
    }
  }

  // With `step_saving`, the savings add up to that. Those who remove the most launches get the gaps that go.
  std::vector<Opportunity> opportunities(std::optional<double> step_saving) const {
    const double total = step_saving.value_or(kernel_saving_);
    const double gaps = kernels_removed_ > 0 ? std::max(total - kernel_saving_, 0.0) : 0;
    std::vector<Opportunity> found;
    for (const auto& [key, group] : groups_) {
      Opportunity& opportunity = found.emplace_back(group.opportunity);
      opportunity.kernels = group.kernels / study_.steps.count();
      opportunity.kernel_saving_us = study_.steps.per_step_us(group.saving);
      opportunity.time_us = study_.steps.per_step_us(group.time);
      opportunity.saving_us = study_.steps.per_step_us((total - gaps) * group.saving / kernel_saving_ +
                                                       gaps * group.kernels_removed / std::max(kernels_removed_, 1.0));
    }
    std::ranges::stable_sort(found, std::greater{}, &Opportunity::saving_us);
    return found;
  }

  // How much shorter the steps get with every opportunity, apart from the profiler's overhead.
  std::optional<double> step_saving(const Waterfall& waterfall) const {
    if (groups_.empty()) return 0;
    const auto is_rough = [](const auto& entry) { return entry.second.is_rough; };
    if (!study_.hardware.runs_our_kernels || std::ranges::any_of(groups_, is_rough)) return std::nullopt;
    const Stretch before = within_reach(waterfall);
    const double kernels = std::max(before.kernels - kernels_removed_, 1.0);
    const double gap = waterfall.queued_gaps < 10
                           ? kUsualGap
                           : std::min(waterfall.queued_gap_time / waterfall.queued_gaps, kLongestUsualGap);
    const double slower_gemms = std::min(power_limit_time(), kMostPowerShare * kernel_saving_);
    double on_gpu = before.busy - kernel_saving_ + slower_gemms + std::min(gap * kernels, before.gaps);

    // Fused blocks are replayed at a known cost. Elsewhere the host's time falls with the number of launches.
    const double host_before = before.busy + before.gaps;
    const bool host_is_late = std::min(waterfall.late_launch_time, before.gaps) > 0.1 * host_before;
    double on_host = host_is_late ? host_before * kernels / before.kernels : 0;
    if (before.attention_layers > 0 && kernels < 0.75 * before.kernels) {
      const double per_layer = kHostTimePerLayer * (trains() ? 1 : kForwardShare);
      on_host = before.attention_layers * per_layer;
      if (host_is_late) on_host += delta_rule_launches() * limits::kDeltaLaunchCost * host_before / before.kernels;
      // The fused loss waits for the GPU to check the labels, which then idles until the next layer is launched.
      const auto is_loss = [](const auto& entry) { return entry.first.first == Fusion::kLoss; };
      if (trains() && std::ranges::any_of(groups_, is_loss)) on_gpu += per_layer * study_.steps.count();
    }
    // Communication that compute hid takes as long as before.
    const double beyond_communication =
        static_cast<double>(study_.steps.range.duration()) - waterfall.times[Cause::kProfiler] - communication_time();
    return std::max(std::min(host_before - std::max(on_gpu, on_host), beyond_communication), 0.0);
  }

  double saving_in_fp8() const { return fp8_saving(calls_, study_.hardware); }

 private:
  struct Group {
    Opportunity opportunity;
    double time = 0;
    double saving = 0;  // In its kernels, as far as no other stream hides them.
    double kernels = 0;
    double kernels_removed = 0;
    bool is_rough = false;
    std::vector<std::uint32_t> work;  // A piece of each call.
  };

  struct Stretch {
    double kernels = 0;
    double busy = 0;
    double gaps = 0;
    double attention_layers = 0;
  };

  bool trains() const { return std::ranges::any_of(calls_.forward, &Call::has_backward); }

  // Without our kernels these are many, and go through PyTorch one by one as they did before.
  double delta_rule_launches() const {
    double launches = 0;
    for (const auto& [key, group] : groups_) {
      if (key.first == Fusion::kLinearAttention) launches += group.kernels - group.kernels_removed;
    }
    return launches;
  }

  // Collectives on the host are left out, because their time includes the wait for this GPU's kernels.
  double communication_time() const {
    IntervalSet running;
    for (const std::uint32_t work : study_.steps.work) {
      if (study_.load(work).kind == WorkKind::kCommunication) running.append(study_.timeline.gpu_work[work]);
    }
    return static_cast<double>(running.length());
  }

  // For each of Timeline::gpu_work: whether it is launched near a kernel that is fused, in either pass.
  std::vector<bool> find_reach() const {
    const std::vector<std::uint32_t>& order = study_.steps.work;
    std::vector<bool> is_fused_call(study_.timeline.ops.size());
    bool fuses_optimizer = false;
    for (const auto& [key, group] : groups_) {
      fuses_optimizer |= is_optimizer(key.first);
      for (const std::uint32_t work : group.work) {
        if (study_.origin(work).call != kNone) is_fused_call[study_.origin(work).call] = true;
      }
    }
    std::vector<bool> is_near(study_.timeline.gpu_work.size());
    std::size_t marked = 0;
    for (std::size_t place = 0; place < order.size(); ++place) {
      const Origin& origin = study_.origin(order[place]);
      const bool is_fused =
          (origin.call != kNone && is_fused_call[origin.call]) ||
          (fuses_optimizer && (origin.phase == Phase::kOptimizer || origin.phase == Phase::kClipping));
      if (!is_fused) continue;
      is_near[order[place]] = true;
      marked = std::max(marked, place - std::min(place, kReach));
      for (; marked < std::min(place + kReach, order.size()); ++marked) {
        const bool is_compiled = study_.vocabulary.gpu(study_.timeline.gpu_work[order[marked]].name).is_inductors;
        if (!is_compiled && !study_.is_replayed(order[marked])) is_near[order[marked]] = true;
      }
    }
    return is_near;
  }

  // The part of the steps that fusing changes. The rest, such as a second model that is compiled already, keeps its
  // launch gaps, and so do long pauses.
  Stretch within_reach(const Waterfall& waterfall) const {
    const std::vector<bool> is_near = find_reach();
    Stretch stretch;
    double all_gaps = 0;
    for (const std::uint32_t work : study_.steps.work) {
      const double gap = waterfall.launch_gap_before[work] < kLongestHostGap ? waterfall.launch_gap_before[work] : 0;
      all_gaps += gap;
      if (!is_near[work]) continue;
      ++stretch.kernels;
      stretch.busy += study_.shares[work].time;
      stretch.gaps += gap;
    }
    // The profiler's overhead is in the pauses first.
    if (all_gaps > 0) stretch.gaps *= std::min(waterfall.times[Cause::kLaunch] / all_gaps, 1.0);
    for (const std::uint32_t work : attention_) stretch.attention_layers += is_near[work] ? 1 : 0;
    return stretch;
  }

  Group& add(Fusion kind, std::uint32_t work, const Replacement& replacement, double hidden_time) {
    const std::uint32_t row = study_.layers.row_of(work);
    const auto [entry, is_new] = groups_.try_emplace({kind, row});
    Group& group = entry->second;
    if (is_new) {
      group.opportunity = {.kind = kind, .layer = study_.layers.rows()[row].name};
      group.opportunity.source = study_.source(study_.origin(work).source);
    }
    for (const auto& [piece, time] : replacement.taken) {
      const std::string& layer = study_.layers.rows()[study_.layers.row_of(piece)].name;
      group.work.push_back(piece);
      if (time > 0) group.opportunity.taken_us[layer] += study_.steps.per_step_us(time);
    }
    group.time += replacement.time_before;
    group.saving += std::max(replacement.time_before - replacement.time_after - hidden_time, 0.0);
    group.kernels += replacement.kernels_before;
    group.kernels_removed += std::max(replacement.kernels_before - replacement.kernels_after, 0.0);
    group.is_rough |= replacement.is_rough;
    return group;
  }

  void add(const Region& region) {
    const bool is_unfused_attention = region.kind == Fusion::kAttention && region.main->role != Role::kAttention;
    if ((is_unfused_attention || region.kind == Fusion::kLinearAttention) && !region.main->is_recomputed) {
      attention_.push_back(region.main->work);
    }
    std::vector<std::string> chain;
    double hidden_time = 0;
    for (const Call* call : region.calls) {
      hidden_time += call->hidden_time;
      if (call->has_forward && chain.size() < kLongestChain) chain.emplace_back(call->name);
    }
    Opportunity& opportunity =
        add(region.kind, region.main->work, replace(region, study_.hardware, recording_.labelled_share), hidden_time)
            .opportunity;
    if (chain.size() > opportunity.chain.size()) opportunity.chain = std::move(chain);
  }

  // Between memory-bound kernels, GEMMs run at a clock that Hopper and its successors cannot hold once they are
  // dense.
  double power_limit_time() const {
    if (study_.timeline.is_rocm || study_.hardware.device.compute_major < 9) return 0;
    double added = 0;
    for (const std::uint32_t work : study_.steps.work) {
      const Workload& load = study_.load(work);
      if (load.kind != Workload::Kind::kGemm || load.dtype == Dtype::kFp8 || load.dtype == Dtype::kFp4) continue;
      const auto time = static_cast<double>(study_.timeline.gpu_work[work].duration());
      added += std::max(time_to_multiply(load.flops, study_.hardware).value_or(0) - time, 0.0);
    }
    return added;
  }

  const Study& study_;
  const Recording& recording_;
  Calls calls_;
  std::map<std::pair<Fusion, std::uint32_t>, Group> groups_;
  double kernels_removed_ = 0;
  double kernel_saving_ = 0;
  std::vector<std::uint32_t> attention_;  // A piece of each layer's.
};

}  // namespace

void find_opportunities(const Study& study, const Recording& recording, const Waterfall& waterfall, Result& result) {
  const auto length = static_cast<double>(study.steps.range.duration());
  const double least_saving = kLeastShare * (length - waterfall.times[Cause::kProfiler]);
  const Planner planner(study, recording, least_saving);
  std::optional<double> saving = planner.step_saving(waterfall);
  if (saving && *saving < least_saving) {
    saving = 0;
  } else {
    result.opportunities = planner.opportunities(saving);
  }
  const double time = length - waterfall.times[Cause::kProfiler] - saving.value_or(0);
  if (!saving || time <= 0) return;
  result.predicted_step_us = study.steps.per_step_us(time);
  if (result.mfu) result.predicted_mfu = *result.mfu * length / time;
  if (const double in_fp8 = planner.saving_in_fp8(); in_fp8 >= kLeastFp8Share * time && in_fp8 < time) {
    result.fp8_saving_us = study.steps.per_step_us(in_fp8);
  }
}

}  // namespace mfuse::analysis
