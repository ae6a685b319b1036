#include "analysis/verdict/lost_kernels.h"

#include "common/format.h"

namespace mfuse::analysis {

void allow_for_lost_kernels(const trace::Timeline& timeline, Result& result) {
  if (!timeline.lost_kernels) return;
  result.findings = {{
      .verdict = std::string(kIncompleteTrace),
      .summary = "The trace has lost kernel records, so the GPU seems idle where it was at work.",
      .evidence = formatted("{} of {} launches have no kernel, or none with a possible time.",
                            timeline.lost_kernels->count, timeline.lost_kernels->launches),
      .fix = timeline.was_cut_off
                 ? "The file is cut off. Copy it again, or let the profiler finish writing."
                 : "Record again, early in a new process. With KINETO_LOG_LEVEL=1, the profiler says why it drops "
                   "records.",
  }};
  result.mfu = result.model_flops = result.executed_flops = std::nullopt;
  result.predicted_step_us = result.predicted_mfu = result.fp8_saving_us = std::nullopt;
  result.opportunities.clear();
}

}  // namespace mfuse::analysis
