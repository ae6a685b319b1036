// How much of the model and of the fused step mfuse has taken, in words and as JSON.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analysis/result.h"
#include "common/json.h"
#include "run/status.h"

namespace mfuse::run {

// Empty if no fusion was tried.
std::vector<std::string> describe_coverage(const Status& status, const std::optional<analysis::KernelShares>& shares);

void write_coverage(const Status& status, const std::optional<analysis::KernelShares>& shares, json::Writer& out);

}  // namespace mfuse::run
