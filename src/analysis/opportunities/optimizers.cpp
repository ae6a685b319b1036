#include "analysis/opportunities/optimizers.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace mfuse::analysis {
namespace {

using trace::kNone;

constexpr double kAdamPasses = 7;  // It reads the gradient, and reads and writes the weight and two moments.
constexpr double kAdamKernels = 16;
// Muon moves three tensors for the momentum, two for Nesterov's step and two for the weight.
constexpr double kMuonPasses = 7;
constexpr double kMuonStackBytes = 10;  // For each element: it is stacked in bf16, normalised, and read back.
constexpr double kMuonKernelsPerMatrix = 4;

class UpdateFinder {
 public:
  explicit UpdateFinder(const Study& study) : study_(study) {
    std::vector<Interval> steps;
    for (const auto* events : {&study.timeline.annotations, &study.timeline.ops}) {
      for (const trace::Op& event : *events) {
        if (study.vocabulary.host(event.name).is_muon) steps.push_back(event);
      }
    }
    muon_steps_ = IntervalSet(std::move(steps));
  }

  std::vector<Update> find() && {
    std::vector<Update> updates;
    if (std::optional<Update> update = muon()) updates.push_back(std::move(*update));
    if (std::optional<Update> update = adamw()) updates.push_back(std::move(*update));
    return updates;
  }

 private:
  double duration(std::uint32_t work) const { return static_cast<double>(study_.timeline.gpu_work[work].duration()); }
  bool is_ours(std::uint32_t work) const {
    return study_.origin(work).fused != kNone || study_.vocabulary.gpu(study_.timeline.gpu_work[work].name).is_ours;
  }
  std::string_view call_name(std::uint32_t work) const {
    return bare_op_name(study_.op_name(study_.origin(work).call));
  }

  bool is_muons(std::uint32_t work) const {
    const Nanoseconds launched = study_.attribution.launched[work];
    return study_.origin(work).phase == Phase::kOptimizer && muon_steps_.length_within({launched, launched + 1}) > 0;
  }

  void take(std::uint32_t work, Update& update) const {
    update.replacement.time_before += duration(work);
    update.replacement.taken.emplace_back(work, duration(work));
    ++update.replacement.kernels_before;
    update.hidden_time += duration(work) - study_.shares[work].time;
    if (study_.origin(work).phase == Phase::kOptimizer) update.work = work;
    const std::string_view name = call_name(work);
    if (update.chain.size() < kLongestChain && std::ranges::find(update.chain, name) == update.chain.end()) {
      update.chain.emplace_back(name);
    }
  }

  // The bytes of all parameters that get a gradient. 0 where unknown.
  double parameter_bytes() const {
    const double passes = study_.practices.backward_passes;  // Under gradient accumulation a step has several.
    double bytes = 0;
    for (const trace::Op& op : study_.timeline.ops) {
      const HostMeaning& meaning = study_.vocabulary.host(op.name);
      if (meaning.accumulates_gradient && !meaning.is_engine && op.start < study_.steps.range.end) {
        bytes += study_.costs.of(op).elements * study_.costs.of(op).width;
      }
    }
    return passes > 0 ? bytes / passes : 0;
  }

  // mfuse.Muon stacks the matrices of one shape, so that small GEMMs become large ones.
  std::optional<Update> muon() {
    Update update{.kind = Fusion::kMuon};
    double matrices = 0;
    double bytes = 0;
    double gemm_time = 0;
    std::uint32_t previous = kNone;
    for (const std::uint32_t work : study_.steps.work) {
      if (!is_muons(work) || study_.load(work).kind == WorkKind::kCommunication) continue;
      const Origin& origin = study_.origin(work);
      const OpCost& cost = study_.cost(origin.call);
      const std::string_view name = call_name(work);
      if (is_ours(work) || is_any(name, {"bmm", "baddbmm"})) return std::nullopt;  // They are stacked already.
      take(work, update);
      if (const Workload& load = study_.load(work); load.is_arithmetic()) {
        const double stacked = time_to_multiply(load.flops, study_.hardware).value_or(0);
        gemm_time += stacked > 0 ? std::min(stacked, duration(work)) : duration(work);
      }
      if (std::exchange(previous, origin.call) == origin.call) continue;
      if (name == "addmm") bytes += 2 * cost.m * cost.n * cost.width;  // It first copies what it adds to.
      if (study_.op_name(origin.call) != "aten::lerp_") continue;      // The momentum: once for each matrix.
      ++matrices;
      muon_parameter_bytes_ += cost.elements * cost.width;
      bytes += cost.elements * (kMuonPasses * cost.width + kMuonStackBytes);
    }
    const std::optional<double> moving = time_to_move(bytes, study_.hardware);
    if (muon_parameter_bytes_ == 0 || !moving) return std::nullopt;
    Replacement& replacement = update.replacement;
    replacement.time_after = std::min(replacement.time_before, gemm_time + *moving);
    replacement.kernels_after = std::min(replacement.kernels_before, kMuonKernelsPerMatrix * matrices);
    return update;
  }

  std::optional<Update> adamw() const {
    if (!study_.attribution.optimizer_is_adam) return std::nullopt;
    Update update;
    double fused_update_time = 0;
    double updates = 0;
    bool clips = false;
    Phase previous = Phase::kNone;
    for (const std::uint32_t work : study_.steps.work) {
      if (is_muons(work)) continue;
      const Phase phase = study_.origin(work).phase;
      updates += std::exchange(previous, phase) != phase && phase == Phase::kOptimizer ? 1 : 0;
      const bool belongs = phase == Phase::kOptimizer || phase == Phase::kClipping;
      if (!belongs || study_.load(work).kind != WorkKind::kStreaming) continue;
      if (study_.vocabulary.gpu(study_.timeline.gpu_work[work].name).is_ours) return std::nullopt;
      take(work, update);
      clips |= phase == Phase::kClipping;
      if (call_name(work).starts_with("_fused_adam")) fused_update_time += duration(work);
    }
    if (update.work == kNone) return std::nullopt;
    // Clipping reads the gradients once more. A sharded optimizer has fewer weights than get a gradient, but PyTorch's
    // fused update then shows how long they take.
    const double passes = kAdamPasses + (clips ? 1 : 0);
    const double bytes = parameter_bytes() * updates - muon_parameter_bytes_;
    const double by_bytes = time_to_move(bytes * passes, study_.hardware).value_or(0);
    Replacement& replacement = update.replacement;
    replacement.time_after = replacement.time_before;
    for (const double estimate : {by_bytes, fused_update_time * passes / kAdamPasses}) {
      if (estimate > 0) replacement.time_after = std::min(replacement.time_after, estimate);
    }
    replacement.kernels_after = std::min(replacement.kernels_before, kAdamKernels * updates);
    return update;
  }

  const Study& study_;
  IntervalSet muon_steps_;
  double muon_parameter_bytes_ = 0;  // Summed over the steps.
};

}  // namespace

std::vector<Update> find_updates(const Study& study) { return UpdateFinder(study).find(); }

}  // namespace mfuse::analysis
