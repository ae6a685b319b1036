// Finds the regions of a trace.
#pragma once

#include <vector>

#include "analysis/opportunities/region.h"

namespace mfuse::analysis {

// The regions point into `calls`.
std::vector<Region> find_regions(const Calls& calls, const Hardware& hardware);

// Its parts that have files of their own. The first two hold smaller patterns, and so come before those.
void claim_experts(Claims& claims, const Hardware& hardware);
void claim_delta_rules(Claims& claims);
void claim_leftovers(Claims& claims);

}  // namespace mfuse::analysis
