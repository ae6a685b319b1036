#include "run/summary.h"

#include <algorithm>
#include <map>

#include "analysis/wording.h"
#include "common/format.h"
#include "report/json.h"
#include "report/ranks.h"
#include "run/comparison.h"
#include "run/coverage.h"
#include "run/memory_wording.h"
#include "run/whole_run_report.h"

namespace mfuse::run {
namespace {

using analysis::as_percent;
using analysis::as_time;

constexpr int kJsonVersion = 1;

// One that has a model, and if there is a failure, one that names it.
const Status& speaker(const std::vector<Status>& ranks) {
  return *std::ranges::max_element(
      ranks, {}, [](const Status& rank) { return std::pair(rank.model.has_value(), !rank.reason.empty()); });
}

std::string speed(const Gain& gain) {
  if (!gain.before.step_us || !gain.after.step_us) return "";
  const double ratio = *gain.before.step_us / *gain.after.step_us;
  std::string text = ratio >= 1 ? formatted("Fused, a step is {:.2f}x as fast", ratio)
                                : formatted("Fused, a step is {:.2f}x as slow", 1 / ratio);
  if (gain.predicted.step_us) {
    text += formatted(" (predicted: {:.2f}x as fast)", *gain.before.step_us / *gain.predicted.step_us);
  }
  return text + ". ";
}

std::string headline(const Status& status, const Gain& gain) {
  const std::string undone = status.world_size > 1 ? formatted("All {} ranks have undone the fusion", status.world_size)
                                                   : "The fusion was undone";
  if (status.outcome == "kept") return speed(gain) + "Training goes on fused.";
  if (status.outcome == "slower") return formatted("{}{} because it is slower.", speed(gain), undone);
  if (status.outcome == "failed") return formatted("{}: {}.", undone, status.reason);
  if (status.outcome == "refused") return formatted("The model was not fused: {}.", status.reason);
  if (status.outcome != "unfinished") return "";
  return gain.after.step_us ? speed(gain) + "The script ended fused."
                            : "The script ended before a fused step was timed.";
}

std::vector<std::vector<std::string>> table(const Gain& gain) {
  const Side& before = gain.before;
  const Side& after = gain.after;
  return {{"", "before", "after", "predicted"},
          {"Step", as_time(before.step_us), as_time(after.step_us), as_time(gain.predicted.step_us)},
          {"MFU", as_percent(before.mfu, 1), as_percent(after.mfu, 1), as_percent(gain.predicted.mfu, 1)},
          {"SMs active", as_percent(before.sm_active), as_percent(after.sm_active), ""},
          {"Tensor cores active", as_percent(before.tensor_active), as_percent(after.tensor_active), ""},
          {"Peak memory", as_memory(before.peak_bytes), as_memory(after.peak_bytes), ""}};
}

std::string memory(const Gain& gain, double freed_bytes) {
  std::string text = freed_bytes >= 0 ? formatted("Fusing frees {}.", as_memory(freed_bytes))
                                      : formatted("Fusing takes {} more.", as_memory(-freed_bytes));
  if (gain.batch && gain.batch_that_fits > gain.batch) {
    text += formatted(" A batch of about {:.0f} would now fit on a GPU, where it is {:.0f} (an estimate).",
                      gain.batch_that_fits.value_or(0), *gain.batch);
  }
  return text;
}

std::string adamw(const Status& status, const Gain& gain) {
  const std::string untouched = "The script's optimizer was left alone. ";
  if (!status.adamw)
    return untouched + "mfuse.AdamW would add nothing, as it replaces only a single torch.optim.AdamW.";
  if (!gain.adamw_saving_us) return untouched + "The recording shows nothing for mfuse.AdamW to save.";
  const double saving_us = *gain.adamw_saving_us;
  const double share = saving_us / gain.after.step_us.value_or(gain.before.step_us.value_or(saving_us));
  return untouched + formatted(
                         "mfuse.AdamW would save another {} a step, or {} (an estimate), if any "
                         "clipping moves into its max_grad_norm.",
                         as_time(saving_us), as_percent(share));
}

std::string fp8(const Status& status, const Gain& gain) {
  const bool has_layers = std::ranges::any_of(status.fused, [](const auto& each) { return each.first == "fp8"; });
  if (!has_layers) return "No linear layer runs in FP8; explain.txt says why.";
  std::string text = "The large linear layers run in FP8. That changes the results, so they were compared without it.";
  if (!gain.before.peak_dtype.empty() && !gain.after.peak_dtype.empty()) {
    text += formatted(" MFU is a share of the {} peak before, and of the {} peak after.", gain.before.peak_dtype,
                      gain.after.peak_dtype);
  }
  return text;
}

std::vector<std::string> permanent_lines(const Status& status) {
  const std::string options = status.precision ? formatted(", precision=\"{}\"", *status.precision) : "";
  std::vector<std::string> lines = {formatted("{0} = mfuse.fuse({0}{1})", status.variable.value_or("model"), options)};
  if (status.adamw) lines.push_back(formatted("{} = mfuse.AdamW(...)  # as torch.optim.AdamW(...)", *status.adamw));
  return lines;
}

void write_side(std::string_view key, const Side& side, json::Writer& out) {
  out.key(key).object([&] {
    out.field("step_us", side.step_us);
    out.field("mfu", side.mfu);
    out.field("sm_active", side.sm_active);
    out.field("tensor_active", side.tensor_active);
    out.field("peak_bytes", side.peak_bytes);
  });
}

}  // namespace

std::vector<std::string> remarks(const std::vector<Status>& ranks) {
  const Status& status = speaker(ranks);
  std::vector<std::string> said;
  if (status.model && status.before.step_us) {
    said.push_back(formatted("A step of {} takes {} without the profiler.", *status.model,
                             as_time(measure_gain(ranks, nullptr, nullptr).before.step_us)));
  }
  if (status.model && status.has_exited) {
    said.push_back(formatted(
        "The script ended after {} of the {} steps that the measurements take; --warmup and --steps set those.",
        status.steps, status.steps_needed));
  }
  if (status.before.is_stand_in)
    said.emplace_back("The trace is of the second step, which may still have been warming up.");
  if (std::ssize(ranks) < status.world_size) {
    said.push_back(formatted("{} of {} ranks have written here. For one report on all, pass --out a shared folder.",
                             ranks.size(), status.world_size));
  }
  std::map<std::string, std::size_t> sayers;
  for (const Status& rank : ranks) {
    for (const std::string& note : rank.notes) ++sayers[note];
  }
  for (const Status& rank : ranks) {
    for (const std::string& note : rank.notes) {
      const std::size_t count = std::exchange(sayers[note], 0);
      const std::string others = count > 1 ? formatted(" and {} more", count - 1) : "";
      if (count > 0) said.push_back(count == ranks.size() ? note : formatted("Rank {}{}: {}", rank.rank, others, note));
    }
  }
  return said;
}

report::RunSummary summarise(const std::vector<Status>& ranks, const Gain& gain) {
  const Status& status = speaker(ranks);
  report::RunSummary summary{.headline = headline(status, gain),
                             .coverage = describe_coverage(status, gain.shares_after)};
  if (auto sentence = describe_comparison(ranks)) summary.sentences.push_back(std::move(*sentence));
  const bool is_measured = gain.after.step_us && status.outcome != "failed";
  if (!is_measured) return summary;
  summary.table = table(gain);
  if (status.precision) summary.sentences.push_back(fp8(status, gain));
  if (status.before.sizes_vary || status.after.sizes_vary) {
    summary.sentences.emplace_back("The inputs vary in size, so the times are scaled to the same size.");
  }
  if (gain.verdict_after && *gain.verdict_after != "no-gpu-work") {
    summary.sentences.push_back(
        formatted("The verdict on the fused steps is {}; see after.html.", *gain.verdict_after));
  }
  if (status.outcome == "slower" || gain.after.step_us > gain.before.step_us) return summary;
  if (gain.freed_bytes) summary.sentences.push_back(memory(gain, *gain.freed_bytes));
  summary.sentences.push_back(adamw(status, gain));
  summary.code = permanent_lines(status);
  return summary;
}

std::string as_json(const std::vector<Status>& ranks, const Gain& gain, const analysis::Outcome* before,
                    const std::optional<WholeRun>& whole_run) {
  const Status& status = speaker(ranks);
  json::Writer out;
  out.object([&] {
    out.field("version", kJsonVersion);
    write_coverage(status, gain.shares_after, out);
    out.field("model", status.model);
    out.field("ranks", ranks.size());
    out.field("world_size", status.world_size);
    out.field("complete", std::ranges::none_of(ranks, &Status::has_exited));
    out.field("outcome", status.outcome);
    out.field("reason", status.reason.empty() ? std::nullopt : std::optional(status.reason));
    out.field("precision", status.precision);
    out.field("fused_after_step", status.fused_after);
    write_comparison(ranks, out);
    write_side("before", gain.before, out);
    write_side("after", gain.after, out);
    write_side("predicted", gain.predicted, out);
    out.field("verdict_after", gain.verdict_after);
    out.field("adamw_saving_us", gain.adamw_saving_us);
    out.field("freed_bytes", gain.freed_bytes);
    out.field("batch", gain.batch);
    out.field("batch_that_fits", gain.batch_that_fits);
    out.key("notes").array(remarks(ranks), [&](const std::string& text) { out.value(text); });
    write_whole_run(whole_run, out);
    if (before == nullptr) return;
    out.key("job").object([&] { report::write_members(before->job, out); });
    out.key("detail").object([&] { report::write_members(before->result, out); });
  });
  return std::string(out.text()) + '\n';
}

}  // namespace mfuse::run
