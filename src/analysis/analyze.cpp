#include "analysis/analyze.h"

#include <algorithm>
#include <limits>
#include <queue>
#include <utility>

#include "analysis/attribution/recorder.h"
#include "analysis/kernel_shares.h"
#include "analysis/opportunities/opportunities.h"
#include "analysis/ranks/communication.h"
#include "analysis/step_view.h"
#include "analysis/usage.h"
#include "analysis/verdict/findings.h"
#include "analysis/verdict/lost_kernels.h"
#include "analysis/verdict/warnings.h"
#include "analysis/verdict/waterfall.h"
#include "common/errors.h"
#include "common/format.h"
#include "common/text.h"

namespace mfuse::analysis {
namespace {

using trace::GpuWork;

constexpr double kGridShare = 0.9;  // Of the kernels' time. With fewer grids there is no estimate.

void measure_file(const trace::Timeline& timeline, Result& result) {
  IntervalSet busy;
  Nanoseconds end = 0;
  for (const GpuWork& work : timeline.gpu_work) {
    result.kernel_count += work.kind == GpuWork::Kind::kKernel ? 1 : 0;
    busy.append(work);
    end = std::max(end, work.end);
  }
  result.gpu_busy_us = microseconds(static_cast<double>(busy.length()));
  result.gpu_span_us = microseconds(static_cast<double>(end - timeline.gpu_work.front().start));
}

// The integral of min(1, blocks per SM), summed over the kernels that run at once. It leaves out the time in which a
// kernel without a grid may fill more.
class SmIntegral {
 public:
  void add(Interval kernel, std::optional<double> blocks_per_sm) {
    advance_to(kernel.start);
    const double filled = std::min(blocks_per_sm.value_or(0), 1.0);
    ends_.emplace(kernel.end, filled);
    level_ += filled;
    if (!blocks_per_sm) lacks_grid_until_ = std::max(lacks_grid_until_, kernel.end);
  }

  double until(Nanoseconds end) {
    advance_to(end);
    return integral_;
  }

  double time_left_out() const { return left_out_; }

 private:
  void advance_to(Nanoseconds time) {
    const auto pass = [&](Nanoseconds next) {
      const auto length = static_cast<double>(next - now_);
      if (now_ < lacks_grid_until_ && level_ < 1) {
        left_out_ += length;
      } else {
        integral_ += std::min(level_, 1.0) * length;
      }
      now_ = next;
    };
    for (; !ends_.empty() && ends_.top().first <= time; ends_.pop()) {
      pass(ends_.top().first);
      level_ -= ends_.top().second;
    }
    if (ends_.empty()) level_ = 0;
    pass(time);
  }

  using End = std::pair<Nanoseconds, double>;
  std::priority_queue<End, std::vector<End>, std::greater<>> ends_;
  Nanoseconds now_ = 0;
  Nanoseconds lacks_grid_until_ = std::numeric_limits<Nanoseconds>::min();
  double left_out_ = 0;
  double level_ = 0;
  double integral_ = 0;
};

void measure_window(const Study& study, Result& result) {
  const Interval window = study.steps.window;
  if (window.duration() <= 0) return;
  IntervalSet running;
  SmIntegral sms;
  for (const GpuWork& work : study.timeline.gpu_work) {
    const Interval inside = clipped(work, window);
    if (work.kind != GpuWork::Kind::kKernel || work.device != study.steps.device || inside.duration() == 0) continue;
    running.append(inside);
    sms.add(inside, study.hardware.blocks_per_sm(study.timeline.details(work)));
  }
  const auto length = static_cast<double>(window.duration());
  result.gpu_utilization = static_cast<double>(running.length()) / length;
  // A few kernels without a grid are taken to be like the rest.
  const double integral = sms.until(window.end);
  const double known = static_cast<double>(running.length()) - sms.time_left_out();
  if (known > kGridShare * static_cast<double>(running.length())) {
    result.sm_efficiency_estimated = integral / known * result.gpu_utilization.value_or(0);
  }
  result.measured = study.sample(window).means();
}

void measure_step(const Study& study, const Waterfall& waterfall, Result& result) {
  const Steps& steps = study.steps;
  const auto length = static_cast<double>(steps.range.duration());
  result.step_count = steps.whole.size();
  result.step_us = steps.per_step_us(length);
  if (length <= 0) return;
  for (std::size_t index = 0; index < kCauses; ++index) {
    const auto cause = static_cast<Cause>(index);
    const double time = waterfall.times[cause];
    if (time != 0) result.waterfall.push_back({cause, steps.per_step_us(time), time / length});
  }
  if (!study.workloads.knows_flops()) return;
  double executed = 0;
  double model = 0;
  for (const std::uint32_t work : steps.work) {
    executed += study.load(work).flops;
    model += study.load(work).model_flops;
  }
  result.executed_flops = executed / steps.count();
  result.model_flops = model / steps.count();
  if (result.peak_flops) result.mfu = model / (length / 1e9) / *result.peak_flops;
}

void describe_gpu(const Study& study, Result& result) {
  result.gpu = study.hardware.device.name;
  result.peak_flops = study.hardware.peak_flops;
  result.peak_dtype = study.hardware.peak_dtype;
  result.peak_bytes_per_second = study.hardware.bytes_per_second;
  if (study.counter_period > 0) result.counter_period_us = microseconds(static_cast<double>(study.counter_period));
}

std::optional<double> gemm_flops(const Study& study) {
  const Workloads& workloads = study.workloads;
  const std::optional<double> in_ops = study.costs.gemm_flops();
  if (!in_ops || workloads.gemms_without_op > Workloads::kUnknownShare * workloads.arithmetic_time) return std::nullopt;
  return *in_ops + workloads.other_gemm_flops;
}

}  // namespace

Result analyze(const trace::Timeline& timeline, const trace::Counters* counters, const Options& options) {
  const Recording recording = parse_recording(timeline.mfuse_metadata);
  Result result{.was_cut_off = timeline.was_cut_off,
                .unprofiled_step_us = recording.unprofiled_step_us,
                .warnings = timeline.repairs};
  result.rank = {timeline.distributed.rank, timeline.distributed.world_size, timeline.distributed.backend};
  if (counters != nullptr) {
    result.warnings.insert(result.warnings.end(), counters->repairs.begin(), counters->repairs.end());
    if (counters->samples().empty()) {
      result.warnings.emplace_back("SM figures are estimates, because the counters beside this trace hold no sample.");
      counters = nullptr;
    }
  }
  if (timeline.gpu_work.empty()) {
    const Vocabulary vocabulary(timeline.names);
    result.gemm_flops = OpCosts(timeline, vocabulary).gemm_flops();
    result.findings = {no_gpu_work()};
    allow_for_lost_kernels(timeline, result);
    return result;
  }

  const Study study(timeline, counters, options.peak_flops);
  const Waterfall waterfall = account_for_time(study, recording.unprofiled_step_us);
  describe_gpu(study, result);
  measure_file(timeline, result);
  result.gemm_flops = gemm_flops(study);
  measure_window(study, result);
  measure_step(study, waterfall, result);
  result.kernel_shares = share_kernel_time(study);
  result.step_view = view_step(study, sum_usage(study, result));
  summarise_communication(study, result.rank);
  find_opportunities(study, recording, waterfall, result);
  result.findings = make_findings(study, waterfall, result);
  add_warnings(study, recording, result);
  allow_for_lost_kernels(timeline, result);
  return result;
}

Result analyze_file(const std::filesystem::path& path, const Options& options, const trace::Progress& progress) {
  trace::Timeline timeline = trace::read_trace(path, progress);
  std::optional<trace::Counters> counters;
  const auto beside = trace::counters_beside(path);
  if (beside && options.reads_counters) counters = trace::read_counters(*beside);
  try {
    Result result = analyze(timeline, counters ? &*counters : nullptr, options);
    if (options.keeps_all_steps && !timeline.all_steps.empty()) {
      timeline.steps = timeline.all_steps;
      const Result whole_steps = std::exchange(result, analyze(timeline, nullptr, options));
      result.findings = whole_steps.findings;
      result.mfu = whole_steps.mfu;
      result.counts_incomplete_steps = true;
    }
    result.trace = path.string();
    return result;
  } catch (const InputError& error) {
    throw InputError(formatted("{}: {}", printable(path.string()), error.what()));
  }
}

}  // namespace mfuse::analysis
