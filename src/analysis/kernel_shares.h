// Whose kernels a step's GPU time is spent in.
#pragma once

#include <optional>

#include "analysis/result.h"
#include "analysis/study.h"

namespace mfuse::analysis {

// Nothing if the steps have no kernel but communication.
std::optional<KernelShares> share_kernel_time(const Study& study);

}  // namespace mfuse::analysis
