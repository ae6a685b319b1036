// What fusing would save, and the step that would be left.
#pragma once

#include "analysis/attribution/recorder.h"
#include "analysis/study.h"
#include "analysis/verdict/waterfall.h"

namespace mfuse::analysis {

// Fills in `result.opportunities` and the predictions. The step and the MFU must be there already.
void find_opportunities(const Study& study, const Recording& recording, const Waterfall& waterfall, Result& result);

}  // namespace mfuse::analysis
