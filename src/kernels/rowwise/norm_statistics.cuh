// What every norm kernel computes of a whole row.
#pragma once

#include "kernels/rowwise/norm_formula.h"
#include "kernels/rowwise/rows.cuh"

namespace mfuse::kernels {

// The row's mean, and the factor that normalises it. row(pack) gives its values.
template <class AnyRows, class Row>
__device__ __forceinline__ float2 row_statistics(AnyRows& rows, const NormFormula& formula, const Row& row) {
  float rough_mean = 0;
  if (formula.centers) {
    rows.each_pack([&](Pack pack) { rough_mean += row(pack).total(); });
    rough_mean = rows.sum(rough_mean) * formula.per_column;
  }
  // Summing the centred values again recovers what rounding took from a large mean.
  float2 moments{0, 0};
  rows.each_pack([&](Pack pack) {
    const auto values = row(pack);
    rows.each_element([&](int i) {
      const float centered = values[i] - rough_mean;
      moments.x += centered;
      moments.y += centered * centered;
    });
  });
  moments = rows.sum(moments);
  const float correction = formula.centers ? moments.x * formula.per_column : 0;
  const float variance = fabsf((moments.y * formula.per_column) - (correction * correction));
  float scale = 1.0F / (sqrtf((variance * formula.variance_scale) + formula.eps) + formula.outer_eps);
  if (scale > formula.largest_scale) scale = formula.largest_scale;
  return {rough_mean + correction, scale};
}

// How much of the gradient's component along the normalised row is removed: 1 for the textbook formulas.
__device__ inline float projection_weight(const NormFormula& formula, float scale) {
  if (scale >= formula.largest_scale) return 0;
  if (formula.outer_eps == 0) return formula.variance_scale;
  const float deviation_share = 1 - (formula.outer_eps * scale);
  return deviation_share > 1e-6F ? formula.variance_scale / deviation_share : 0;
}

}  // namespace mfuse::kernels
