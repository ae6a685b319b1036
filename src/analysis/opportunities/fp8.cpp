#include "analysis/opportunities/fp8.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "analysis/opportunities/fused_costs.h"
#include "kernels/limits_and_rates.h"
#include "mfuse/fp8.h"

namespace mfuse::analysis {
namespace {

using namespace limits;

bool has_fp8(const Hardware& hardware) {
  const std::pair capability(hardware.device.compute_major.value_or(0), hardware.device.compute_minor.value_or(0));
  return hardware.runs_our_kernels && capability >= std::pair(8, 9);
}

bool is_large_linear_layer(const Call& call) {
  if (call.role != Call::Role::kGemm || !call.is_in_block) return false;
  const auto fits = [](double side) { return side >= kFp8MinSide && std::fmod(side, double{MFUSE_FP8_MULTIPLE}) == 0; };
  const OpCost& gemm = *call.gemm;
  return (gemm.dtype == Dtype::kBf16 || gemm.dtype == Dtype::kFp16) && fits(gemm.n) && fits(gemm.k);
}

double saving_of(const Call& call, const Hardware& hardware) {
  const OpCost& gemm = *call.gemm;
  const double rows = gemm.batch * gemm.m;
  // The input and the weight are cast, and in the backward pass the result's gradient.
  const double elements = ((rows + gemm.n) * gemm.k) + (call.has_backward ? rows * gemm.n : 0);
  const auto in_16_bits = time_to_multiply(call.flops, hardware);
  const auto casts = time_to_move(elements * kFp8CastBytes, hardware);
  return in_16_bits && casts ? (*in_16_bits * (1 - (1 / kFp8SpeedUp))) - *casts : 0;
}

}  // namespace

double fp8_saving(const Calls& calls, const Hardware& hardware) {
  if (!has_fp8(hardware)) return 0;
  double saving = 0;
  for (const Call& call : calls.forward) {
    if (is_large_linear_layer(call)) saving += saving_of(call, hardware);
  }
  return std::max(saving, 0.0);
}

}  // namespace mfuse::analysis
