// What `precision="fp8"` could save. It changes the maths, so it is no part of the prediction.
#pragma once

#include "analysis/costs/hardware.h"
#include "analysis/opportunities/calls.h"

namespace mfuse::analysis {

// In nanoseconds, against the same GEMMs in a fused 16-bit step. 0 on a GPU without FP8.
double fp8_saving(const Calls& calls, const Hardware& hardware);

}  // namespace mfuse::analysis
