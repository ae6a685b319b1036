#include "run/training_report.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "common/format.h"
#include "common/text.h"
#include "report/html/html.h"
#include "report/output_file.h"
#include "report/ranks.h"
#include "report/table.h"
#include "run/folder.h"
#include "run/summary.h"
#include "run/whole_run_report.h"

namespace mfuse::run {
namespace {

constexpr std::size_t kWidth = 80;

void to_stderr(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

// A job's own text leaves out the layers, but what to fuse is the point here.
std::string analysis_text(const analysis::Outcome& outcome) {
  const analysis::Job& job = outcome.job;
  std::string text = report::as_text(job, outcome.result, {.width = kWidth});
  if (job.has_one_trace() || !outcome.result.step_us) return text;
  text.erase(text.rfind("--full shows"));
  return text + formatted("\nIn detail: {}\n", job.ranks[job.focus].name()) +
         report::as_text(outcome.result, {.width = kWidth});
}

}  // namespace

void say(std::string_view sentence) { to_stderr(formatted("mfuse run: {}\n", printable(sentence))); }

TrainingReport::TrainingReport(std::filesystem::path folder, analysis::Options options)
    : folder_(std::move(folder)), options_(options) {}

void TrainingReport::update(bool has_ended) {
  if (is_done_) return;
  is_done_ = true;  // A failure is not to be repeated.
  ranks_ = read_statuses(folder_);
  if (ranks_.empty()) {
    is_done_ = has_ended;
    return;
  }
  // Each rank has written by the time that any has ended its second step.
  const bool are_all_here = std::ssize(ranks_) == ranks_.front().world_size || ranks_.front().steps > 1;
  const Stage stage = are_all_here ? std::ranges::min(ranks_, {}, &Status::stage).stage : Stage::kBefore;
  if (has_ended || stage == Stage::kDone) {
    for (Status& rank : ranks_) rank.has_exited |= rank.stage != Stage::kDone;
    finish();
    return;
  }
  if (stage == Stage::kAfter && !has_verdict_) {
    std::string text = verdict();
    if (before_) write("report.html", report::as_html(before_->result, before_->job));
    print(text + formatted("\nmfuse run: fusing after step {}, and measuring again.\n",
                           ranks_.front().fused_after.value_or(0)));
  }
  is_done_ = false;
}

std::optional<analysis::Outcome> TrainingReport::analyse(Phase Status::* which) {
  // After fusing, the rank that was shown in detail before.
  const int only = before_ && ranks_.size() > 1 ? before_->result.rank.rank.value_or(-1) : -1;
  std::vector<std::filesystem::path> traces;
  for (const Status& rank : ranks_) {
    const std::optional<std::string>& trace = (rank.*which).trace;
    if (trace && (only < 0 || only == rank.rank)) traces.emplace_back(*trace);
  }
  if (traces.empty()) return std::nullopt;
  try {
    return analysis::analyze_paths(traces, options_);
  } catch (const std::exception& error) {
    faults_.push_back(formatted("The analysis failed: {}", error.what()));
    return std::nullopt;
  }
}

std::string TrainingReport::new_remarks() {
  std::vector<std::string> all = remarks(ranks_);
  all.insert(all.end(), faults_.begin(), faults_.end());
  if (before_) {
    for (const auto* warnings : {&before_->job.warnings, &before_->result.warnings}) {
      all.insert(all.end(), warnings->begin(), warnings->end());
    }
  }
  std::string text;
  for (const std::string& remark : all) {
    if (said_.insert(remark).second) text += report::wrapped("mfuse run: ", remark, kWidth);
  }
  return text;
}

std::string TrainingReport::verdict() {
  if (std::exchange(has_verdict_, true)) return "";
  before_ = analyse(&Status::before);
  return new_remarks() + (before_ ? '\n' + analysis_text(*before_) : "");
}

void TrainingReport::finish() {
  std::string text = verdict();
  const std::optional<analysis::Outcome> after = analyse(&Status::after);
  const Gain& gain =
      gain_.emplace(measure_gain(ranks_, before_ ? &before_->result : nullptr, after ? &after->result : nullptr));
  const report::RunSummary summary = summarise(ranks_, gain);
  text += new_remarks();
  if (!summary.headline.empty()) text.append(text.empty() ? "" : "\n").append(report::as_text(summary, kWidth));
  const bool has_something_to_try = before_ && std::ranges::any_of(before_->result.opportunities, [](const auto& each) {
                                      return !analysis::is_optimizer(each.kind);
                                    });
  if (has_something_to_try && summary.headline.empty() && !ranks_.front().has_exited) {
    text += "\nmfuse run: to fuse this model and measure the gain, run again with --fuse.\n";
  }

  // The files come first, so that whoever reads of them finds them.
  if (before_) write("report.html", report::as_html(before_->result, before_->job, &summary));
  if (after) write("after.html", report::as_html(after->result, after->job, &summary));
  write("report.json", as_json(ranks_, gain, before_ ? &*before_ : nullptr, std::nullopt));
  write("report.txt", printed_ + '\n' + text);
  print(text + (page_ ? formatted("\nmfuse run: the report is {}\n", shown(*page_)) : ""));
}

void TrainingReport::sum_up() {
  if (!gain_) return;
  const std::optional<WholeRun> whole_run = measure_whole_run(read_watch_logs(folder_, ranks_), *gain_);
  if (!whole_run) return;
  const std::string text = as_text(*whole_run, kWidth);
  write("report.json", as_json(ranks_, *gain_, before_ ? &*before_ : nullptr, whole_run));
  write("report.txt", printed_ + '\n' + text);
  print(text);
}

void TrainingReport::print(const std::string& text) {
  printed_ += text;
  to_stderr('\n' + text);  // A progress bar may have left its line open.
}

void TrainingReport::write(std::string_view name, std::string_view content) {
  try {
    report::write_file(folder_ / name, content);
    if (name == "report.html") page_ = folder_ / name;
  } catch (const std::exception& error) {
    say(error.what());
  }
}

}  // namespace mfuse::run
