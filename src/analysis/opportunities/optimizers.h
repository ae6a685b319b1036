// What mfuse's optimizers would make of the updates in a trace.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "analysis/opportunities/fused_costs.h"

namespace mfuse::analysis {

struct Update {
  Fusion kind = Fusion::kAdamW;
  std::uint32_t work = trace::kNone;  // One of its kernels, for the layer and the source line.
  Replacement replacement;
  double hidden_time = 0;
  std::vector<std::string> chain;  // Each op's name once.
};

std::vector<Update> find_updates(const Study& study);

}  // namespace mfuse::analysis
