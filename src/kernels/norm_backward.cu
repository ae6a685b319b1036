// The backward pass of norm_forward.cu. One pass over memory gives the gradients of x and the residual, adds the
// gradient that reached the sum directly, and sums those of the weight and both biases.
#include "kernels/support/column_sums.cuh"
#include "kernels/support/dropout.cuh"
#include "kernels/support/norm_formula.h"
#include "kernels/support/rows.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kOutGrad = 0;
constexpr int kSum = 1;
constexpr int kSumGrad = 2;

struct Params {
  RowPlan<3> plan;
  Operand weight, x_grad, residual_grad;
  float *weight_partials, *bias_partials, *x_bias_partials;
  const float2* statistics;
  Dropout dropout;
  NormFormula formula;
};

// How much of the gradient's component along the normalised row is removed: 1 for the textbook formulas.
__device__ float projection_weight(const NormFormula& formula, float scale) {
  if (scale >= formula.largest_scale) return 0;
  if (formula.outer_eps == 0) return formula.variance_scale;
  const float deviation_share = 1 - (formula.outer_eps * scale);
  return deviation_share > 1e-6F ? formula.variance_scale / deviation_share : 0;
}

template <int kPack, bool kStaged>
__global__ void __launch_bounds__(kRowBlock, 1) norm_backward(const __grid_constant__ Params p) {
  using Walker = Rows<kPack, kStaged, 3>;
  Walker rows(p.plan);
  const DropoutMask dropout(p.dropout);
  typename Walker::ColumnSums weight_grad(rows, p.weight_partials);
  typename Walker::ColumnSums bias_grad(rows, p.bias_partials);
  typename Walker::ColumnSums x_bias_grad(rows, p.x_bias_partials);
  const auto weight = rows.keep([&](auto columns) {
    Fragment values = columns.read_vector(p.weight, 1);
    if (p.weight) each_element([&](int i) { values[i] += p.formula.weight_offset; });
    return values;
  });

  const auto finish_row = [&](auto columns, Fragment grad) {
    if (p.residual_grad) rows.write(p.residual_grad, columns, grad);
    dropout.apply(grad, rows.row(), columns);
    x_bias_grad.add(columns, [&](int i) { return grad[i]; });
    if (p.x_grad) rows.write(p.x_grad, columns, grad);
  };

  rows.each_row(p.statistics, [&](float2 saved) {
    if (!p.formula.normalizes) {
      rows.each_segment([&](auto columns) { finish_row(columns, rows.read(kSumGrad, columns)); });
      return;
    }
    const float mean = saved.x;
    const float scale = saved.y;
    // Read twice rather than kept: the three column sums leave no registers to spare.
    const auto normalized = [&](auto columns) {
      Fragment values = rows.read(kSum, columns);
      each_element([&](int i) { values[i] = (values[i] - mean) * scale; });
      return values;
    };

    float2 sums{0, 0};
    rows.each_segment([&](auto columns) {
      const Fragment grad = rows.read(kOutGrad, columns);
      const Fragment unit = normalized(columns);
      const Fragment times = weight(columns);
      bias_grad.add(columns, [&](int i) { return grad[i]; });
      weight_grad.add(columns, [&](int i) { return grad[i] * unit[i]; });
      each_element([&](int i) {
        const float weighted = grad[i] * times[i];
        sums.x += weighted;
        sums.y += weighted * unit[i];
      });
    });
    sums = rows.sum(sums);
    const float along_ones = p.formula.centers ? sums.x * p.formula.per_column : 0;
    const float along_row = sums.y * p.formula.per_column * projection_weight(p.formula, scale);

    rows.each_segment([&](auto columns) {
      Fragment grad = rows.read(kOutGrad, columns);
      const Fragment unit = normalized(columns);
      const Fragment times = weight(columns);
      each_element([&](int i) { grad[i] = ((grad[i] * times[i]) - along_ones - (unit[i] * along_row)) * scale; });
      if (rows.has(kSumGrad)) {
        const Fragment direct = rows.read(kSumGrad, columns);
        each_element([&](int i) { grad[i] += direct[i]; });
      }
      finish_row(columns, grad);
    });
  });
  weight_grad.finish();
  bias_grad.finish();
  x_bias_grad.finish();
}

void run(const mfuse_norm_backward_args& args, void* stream) {
  const Shape shape(args.shape);
  const NormFormula formula(args.formula, shape.width);
  const Dropout dropout(args.dropout);
  const auto vectors = {vector_of(args.weight_grad, shape, "weight_grad"), vector_of(args.bias_grad, shape, "bias_grad"),
                        vector_of(args.x_bias_grad, shape, "x_bias_grad")};
  if (shape.empty()) {
    PartialSums(vectors, args.workspace, 0, shape.width).add_up(stream);
    return;
  }
  const Operand out_grad = rows_of(args.out_grad, shape, "out_grad");
  const Operand sum = rows_of(args.sum, shape, "sum");
  const Operand sum_grad = rows_of(args.sum_grad, shape, "sum_grad");
  const Operand x_grad = flat_rows_of(args.x_grad, shape, "x_grad");
  const Operand residual_grad = flat_rows_of(args.residual_grad, shape, "residual_grad");
  if (formula.normalizes) {
    require(out_grad && sum && args.statistics != nullptr, "out_grad, sum and statistics are required with a norm");
  } else {
    require(static_cast<bool>(sum_grad), "sum_grad is required without a norm");
  }

  const RowPlan<3> plan(shape, {out_grad, sum, sum_grad}, {x_grad, residual_grad});
  const PartialSums sums(vectors, args.workspace, static_cast<int>(plan.blocks), shape.width);
  const Params params{.plan = plan,
                      .weight = vector_of(args.weight, shape, "weight"),
                      .x_grad = x_grad,
                      .residual_grad = residual_grad,
                      .weight_partials = sums.partials[0],
                      .bias_partials = sums.partials[1],
                      .x_bias_partials = sums.partials[2],
                      .statistics = reinterpret_cast<const float2*>(args.statistics),
                      .dropout = dropout,
                      .formula = formula};
  plan.dispatch([&](auto pack, auto staged) { launch(norm_backward<pack(), staged()>, plan.on(stream), params); });
  sums.add_up(stream);
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_norm_backward(const mfuse_norm_backward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}
