#include "analysis/verdict/advice.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "analysis/wording.h"
#include "common/format.h"

namespace mfuse::analysis {
namespace {

constexpr double kMost = 0.5;
constexpr double kWorthNaming = 0.05;  // Of the memory-bound time.

// "a, b, or c", of those that apply.
std::string choices(std::initializer_list<std::pair<bool, std::string_view>> all) {
  std::vector<std::string_view> kept;
  for (const auto& [applies, text] : all) {
    if (applies) kept.push_back(text);
  }
  std::string text;
  for (std::size_t index = 0; index < kept.size(); ++index) {
    if (index > 0) text += index + 1 < kept.size() ? ", " : ", or ";
    text += kept[index];
  }
  return text;
}

class Adviser {
 public:
  Adviser(const Study& study, const Waterfall& waterfall, const Result& result)
      : study_(study), practices_(study.practices), waterfall_(waterfall), result_(result) {}

  std::string input() const {
    const std::string_view load = practices_.loads_in_workers
                                      ? "The loader's workers fall behind: give them more CPU cores, or prepare the "
                                        "data ahead of the run"
                                      : "Load ahead in workers (num_workers, prefetch_factor)";
    const bool copies_take_most = waterfall_.copy_time > kMost * waterfall_.times[Cause::kInput];
    if (!practices_.pins_memory) {
      return copies_take_most ? "Copy from pinned memory with non_blocking=True, on a second stream."
                              : formatted("{}, and copy from pinned memory with non_blocking=True.", load);
    }
    return copies_take_most ? "Copy the next batch while this one computes, or send fewer bytes."
                            : formatted("{}.", load);
  }

  std::string launch() const {
    if (waterfall_.pauses_dominate()) {
      return "Find what the host does in those pauses, such as Python code, logging or garbage collection, and move "
             "it out of the step.";
    }
    if (practices_.graph_share > kMost) {
      return formatted(
          "Graphs already launch {} of the kernels. Give each replay more work, with a larger batch, and "
          "shorten the host's work between replays.",
          as_percent(practices_.graph_share));
    }
    const bool fuses = std::ranges::any_of(
        result_.opportunities, [&](const Opportunity& each) { return !is_optimizer(each.kind) && is_on_offer(each); });
    return formatted("Launch fewer and larger kernels: use {}.",
                     choices({{fuses, "mfuse.fuse(model)"},
                              {true, "a larger batch"},
                              {practices_.graph_share == 0, "CUDA graphs"},
                              {practices_.graph_share > 0, "a capture that takes in more of the step"}}));
  }

  std::string_view driver() const {
    const trace::ApiCall* call = waterfall_.worst_stall;
    if (call != nullptr && study_.vocabulary.host(call->name).only_waits) {
      return "The GPU may be busy with work that the trace lacks: another process's, or work from before the "
             "recording. Record more steps, after a warm-up.";
    }
    return "If this is start-up, record later steps. If it recurs, keep memory and handles from step to step: avoid "
           "empty_cache(), and shapes that keep changing.";
  }

  std::string_view sync() const {
    const Sync* worst = waterfall_.worst_sync;
    if (worst != nullptr && worst->origin.call == trace::kNone) {
      return "Drop the calls to synchronize() from the loop, or make them less often.";
    }
    return "Keep values on the GPU: drop .item(), .cpu() and tests of tensors from the loop, or batch them.";
  }

  std::string communication() const {
    const bool may_accumulate = practices_.backward_passes > 0 && !practices_.accumulates_gradients;
    return formatted("Analyse the folder of all ranks to tell a slow rank from a slow link.{}",
                     may_accumulate ? " Accumulating gradients helps with both." : "");
  }

  std::string memory(const Finding& finding) const {
    std::map<std::string_view, double> offered_us;
    std::set<std::string_view, std::greater<>> names;  // The order puts fuse before the optimizers.
    for (const Opportunity& each : result_.opportunities) {
      if (!is_on_offer(each)) continue;
      names.insert(is_optimizer(each.kind) ? info(each.kind).fused_op : "mfuse.fuse(model)");
      for (const auto& [layer, time_us] : each.taken_us) offered_us[layer] += time_us;
    }
    double taken_us = 0;
    bool takes_worst_layer = false;
    for (const auto& [row, loss] : waterfall_.evidence_for(Cause::kMemory).by_row) {
      const std::string& layer = study_.layers.rows()[row].name;
      const double lost_us = study_.steps.per_step_us(loss.time);
      taken_us += std::min(offered_us[layer], lost_us);
      if (layer == finding.layer) takes_worst_layer = offered_us[layer] > kMost * lost_us;
    }
    std::string tools;
    for (const std::string_view name : names) {
      if (!tools.empty()) tools += name == *names.rbegin() ? " and " : ", ";
      tools += name;
    }
    if (takes_worst_layer && taken_us > kMost * finding.time_us) return formatted("Fuse those kernels with {}.", tools);

    const bool may_narrow = practices_.uses_32_bits && !practices_.uses_16_bits;
    const bool may_compile = !practices_.is_compiled && !practices_.is_fused;
    const std::string fewer_bytes =
        formatted("Move fewer bytes for each FLOP: use {}.",
                  choices({{true, "a larger batch"}, {may_narrow, "16-bit types"}, {may_compile, "torch.compile"}}));
    if (taken_us > kWorthNaming * finding.time_us) {
      return formatted("{} {} would take on {} of that time.", fewer_bytes, tools,
                       as_percent(taken_us / finding.time_us));
    }
    if (practices_.is_fused) {
      return formatted("{} mfuse.explain(model) tells what is left unfused, and why.", fewer_bytes);
    }
    return formatted("Little here is for mfuse to fuse. {}", fewer_bytes);
  }

  std::string no_tensor_cores() const {
    const bool is_volta = study_.hardware.device.compute_major == 7;
    const bool may_use_tf32 = !is_volta && !practices_.uses_tf32;
    if (practices_.uses_16_bits) {
      return formatted("Other GEMMs already run in 16 bits. Cast these ones' operands too{}.",
                       may_use_tf32 ? ", or use torch.set_float32_matmul_precision(\"high\") for TF32" : "");
    }
    if (!study_.hardware.device.compute_major) return "Use torch.autocast with a 16-bit type.";
    if (is_volta) return "Use torch.autocast with float16, and a GradScaler.";
    return formatted("Use {}.", choices({{true, "torch.autocast with bfloat16"},
                                         {may_use_tf32, "torch.set_float32_matmul_precision(\"high\") for TF32"}}));
  }

  std::string misaligned() const {
    const bool pads = std::ranges::any_of(result_.opportunities, [&](const Opportunity& each) {
      return each.kind == Fusion::kLoss && is_on_offer(each);
    });
    return formatted("Pad that side to a multiple of 64.{}",
                     pads ? " For a vocabulary, mfuse.fuse(model) does so." : "");
  }

 private:
  // What is left in a fused model, fuse has declined.
  bool is_on_offer(const Opportunity& opportunity) const {
    return study_.hardware.runs_our_kernels && (is_optimizer(opportunity.kind) || !practices_.is_fused);
  }

  const Study& study_;
  const Practices& practices_;
  const Waterfall& waterfall_;
  const Result& result_;
};

}  // namespace

std::string advise(Cause cause, const Finding& finding, const Study& study, const Waterfall& waterfall,
                   const Result& result) {
  const Adviser adviser(study, waterfall, result);
  switch (cause) {
    case Cause::kInput:
      return adviser.input();
    case Cause::kLaunch:
      return adviser.launch();
    case Cause::kDriver:
      return std::string(adviser.driver());
    case Cause::kSync:
      return std::string(adviser.sync());
    case Cause::kCommunication:
      return adviser.communication();
    case Cause::kMemory:
      return adviser.memory(finding);
    case Cause::kFewSms:
      return "Give each kernel more independent rows: use a larger batch, or split long rows and reductions.";
    case Cause::kNoTensorCores:
      return adviser.no_tensor_cores();
    case Cause::kMisaligned:
      return adviser.misaligned();
    case Cause::kSlowGemms:
      return formatted("Check {}that the GPU is neither throttled nor shared. Small GEMMs gain from a larger batch.",
                       study.timeline.is_rocm ? "" : "with mfuse top ");
    case Cause::kUnknownKernels:
      return study.counters == nullptr
                 ? "Record with mfuse.profile, whose counters show whether they multiply or wait on memory."
                 : "Look at them in Nsight Compute.";
    default:
      return "";
  }
}

}  // namespace mfuse::analysis
