// How long mfuse's fused ops take, from their bytes and FLOPs. The rates of kernels/limits_and_rates.h are carried over
// to other GPUs as shares of their peaks.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "analysis/costs/hardware.h"
#include "analysis/opportunities/region.h"

namespace mfuse::analysis {

// Where they do not run, fuse leaves a layer's grouped GEMMs as they are.
bool runs_our_experts(const OpCost& gemm, const Hardware& hardware);

// Nanoseconds, as are the rest. Nothing where the GPU's rates are unknown.
std::optional<double> time_to_move(double bytes, const Hardware& hardware);
std::optional<double> time_to_multiply(double flops, const Hardware& hardware);

struct Replacement {
  double time_before = 0;
  double time_after = 0;
  double kernels_before = 0;
  double kernels_after = 0;
  std::vector<std::pair<std::uint32_t, double>> taken;  // `time_before` in parts, each with a piece of its GPU work.
  bool is_rough = false;  // Shapes or rates are unknown, so that the longest kernel stands in for the fused one.
};

Replacement replace(const Region& region, const Hardware& hardware, double labelled_share);

}  // namespace mfuse::analysis
