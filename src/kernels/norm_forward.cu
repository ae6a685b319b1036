// sum = residual + dropout(x + x_bias), then LayerNorm or RMSNorm of the sum, in one pass over memory. Every part is
// optional. Saves each row's mean and reciprocal deviation for the backward pass.
#include "kernels/support/dropout.cuh"
#include "kernels/support/norm_formula.h"
#include "kernels/support/rows.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kX = 0;
constexpr int kResidual = 1;

struct Params {
  RowPlan<2> plan;
  Operand x_bias, weight, bias, sum, out;
  float2* statistics;
  Dropout dropout;
  NormFormula formula;
};

template <int kPack, bool kStaged>
__global__ void __launch_bounds__(kRowBlock, 1) norm_forward(const __grid_constant__ Params p) {
  Rows<kPack, kStaged, 2> rows(p.plan);
  const DropoutMask dropout(p.dropout);
  const auto x_bias = rows.keep([&](auto columns) { return columns.read_vector(p.x_bias, 0); });
  const auto bias = rows.keep([&](auto columns) { return columns.read_vector(p.bias, 0); });
  const auto weight = rows.keep([&](auto columns) {
    Fragment values = columns.read_vector(p.weight, 1);
    if (p.weight) each_element([&](int i) { values[i] += p.formula.weight_offset; });
    return values;
  });

  rows.each_row(nullptr, [&](float2 /*saved*/) {
    const auto sum = rows.keep([&](auto columns) {
      Fragment values = rows.read(kX, columns);
      if (p.x_bias) {
        const Fragment added = x_bias(columns);
        each_element([&](int i) { values[i] += added[i]; });
      }
      dropout.apply(values, rows.row(), columns);
      if (rows.has(kResidual)) {
        const Fragment residual = rows.read(kResidual, columns);
        each_element([&](int i) { values[i] += residual[i]; });
      }
      // The backward pass sees only the stored sum, so that is the one to normalise.
      if (p.sum) round_to(p.sum.dtype, values);
      return values;
    });
    if (p.sum) rows.each_segment([&](auto columns) { rows.write(p.sum, columns, sum(columns)); });
    if (!p.formula.normalizes) return;

    float rough_mean = 0;
    if (p.formula.centers) {
      rows.each_segment([&](auto columns) {
        const Fragment values = sum(columns);
        each_element([&](int i) { rough_mean += values[i]; });
      });
      rough_mean = rows.sum(rough_mean) * p.formula.per_column;
    }
    const auto centered = rows.keep([&](auto columns) {
      Fragment values = sum(columns);
      if (p.formula.centers) {
        each_element([&](int i) { values[i] -= rough_mean; });
        columns.pad(values, 0);
      }
      return values;
    });

    // Summing the centred values again recovers what rounding took from a large mean.
    float2 moments{0, 0};
    rows.each_segment([&](auto columns) {
      const Fragment values = centered(columns);
      each_element([&](int i) {
        moments.x += values[i];
        moments.y += values[i] * values[i];
      });
    });
    moments = rows.sum(moments);
    const float correction = p.formula.centers ? moments.x * p.formula.per_column : 0;
    const float variance = fabsf((moments.y * p.formula.per_column) - (correction * correction));
    float scale = 1.0F / (sqrtf((variance * p.formula.variance_scale) + p.formula.eps) + p.formula.outer_eps);
    if (scale > p.formula.largest_scale) scale = p.formula.largest_scale;
    rows.save(p.statistics, {rough_mean + correction, scale});

    rows.each_segment([&](auto columns) {
      Fragment values = centered(columns);
      const Fragment times = weight(columns);
      const Fragment plus = bias(columns);
      const float shift = -correction * scale;
      each_element([&](int i) { values[i] = (((values[i] * scale) + shift) * times[i]) + plus[i]; });
      rows.write(p.out, columns, values);
    });
  });
}

void run(const mfuse_norm_forward_args& args, void* stream) {
  const Shape shape(args.shape);
  const NormFormula formula(args.formula, shape.width);
  const Dropout dropout(args.dropout);
  if (shape.empty()) return;
  const Operand x = rows_of(args.x, shape, "x");
  const Operand residual = rows_of(args.residual, shape, "residual");
  const Operand sum = flat_rows_of(args.sum, shape, "sum");
  const Operand out = flat_rows_of(args.out, shape, "out");
  require(static_cast<bool>(x), "x is required");
  require(static_cast<bool>(formula.normalizes ? out : sum), "out is required with a norm, and sum without one");

  const Params params{.plan = RowPlan<2>(shape, {x, residual}, {sum, out}),
                      .x_bias = vector_of(args.x_bias, shape, "x_bias"),
                      .weight = vector_of(args.weight, shape, "weight"),
                      .bias = vector_of(args.bias, shape, "bias"),
                      .sum = sum,
                      .out = out,
                      .statistics = reinterpret_cast<float2*>(args.statistics),
                      .dropout = dropout,
                      .formula = formula};
  params.plan.dispatch(
      [&](auto pack, auto staged) { launch(norm_forward<pack(), staged()>, params.plan.on(stream), params); });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_norm_forward(const mfuse_norm_forward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}
