// The backward pass of norm_forward.cu. One pass over memory gives the gradients of x and the residual, adds the
// gradient that reached the sum directly, and sums those of the weight and both biases.
#include "kernels/rowwise/norm_statistics.cuh"
#include "kernels/rowwise/rows.cuh"
#include "kernels/support/column_sums.cuh"
#include "kernels/support/dropout.cuh"
#include "kernels/support/pdl.cuh"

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

template <class V>
using WalkerOf = Rows<V, V::kThird, V::kSecond, V::kSecond>;

template <class V>
__global__ void __launch_bounds__(V::kThreads, 1) norm_backward(const __grid_constant__ Params p) {
  pdl_wait();
  constexpr Dtype kBranch = V::kFirst;
  constexpr Dtype kStream = V::kSecond;
  using Walker = WalkerOf<V>;
  using Values = typename Walker::Values;
  Walker rows(p.plan);
  const DropoutMask dropout(p.dropout);
  typename Walker::ColumnSums weight_grad(rows, p.weight_partials);
  typename Walker::ColumnSums bias_grad(rows, p.bias_partials);
  typename Walker::ColumnSums x_bias_grad(rows, p.x_bias_partials);
  const auto weight = rows.keep([&](Pack pack) {
    Values values = p.weight ? rows.vector(p.weight, pack) : Values{};
    rows.each_element([&](int i) { values[i] += p.weight ? p.formula.weight_offset : 1; });
    return values;
  });

  rows.each_row(p.statistics, [&](float2 saved) {
    const float mean = saved.x;
    const float scale = saved.y;
    // Read twice rather than kept: the three column sums leave no registers to spare.
    const auto centered = [&](Pack pack) {
      Values values = read<kSum>(rows, pack);
      rows.each_element([&](int i) { values[i] -= mean; });
      return values;
    };

    float2 sums{0, 0};
    if (p.formula.normalizes) {
      rows.each_pack([&](Pack pack) {
        const Values grad = read<kOutGrad>(rows, pack);
        const Values times = weight(pack);
        Values product = centered(pack);
        rows.each_element([&](int i) {
          product[i] = product[i] * scale * grad[i];
          sums.x += grad[i] * times[i];
          sums.y += product[i] * times[i];
        });
        bias_grad.add(pack, [&](int i) { return grad[i]; });
        weight_grad.add(pack, [&](int i) { return product[i]; });
      });
      sums = rows.sum(sums);
    }
    const float along_ones = p.formula.centers ? sums.x * p.formula.per_column : 0;
    const float along_row = sums.y * p.formula.per_column * projection_weight(p.formula, scale) * scale;

    // The rows of a QK-norm's gradient lie inside the gradient of a joint QKV projection, and are not evenly spaced.
    const auto find_x_row = [&] { return p.x_grad.row(p.plan.shape, rows.row()); };
    constexpr bool kKeepsRow = V::kWalk != Walk::kStreamed;  // which has no register for it
    char* const kept_x_row = kKeepsRow ? find_x_row() : nullptr;
    rows.each_pack([&](Pack pack) {
      Values grad = rows.has(kSumGrad) ? read<kSumGrad>(rows, pack) : Values{};
      if (p.formula.normalizes) {
        const Values out_grad = read<kOutGrad>(rows, pack);
        const Values row = centered(pack);
        const Values times = weight(pack);
        rows.each_element(
            [&](int i) { grad[i] += ((out_grad[i] * times[i]) - along_ones - (row[i] * along_row)) * scale; });
      }
      if (p.residual_grad) write<kStream>(rows, p.residual_grad, pack, grad);
      dropout.apply(grad, rows.row(), pack.column);
      x_bias_grad.add(pack, [&](int i) { return grad[i]; });
      if (!p.x_grad) return;
      char* const x_row = kKeepsRow ? kept_x_row : find_x_row();
      with_known<kBranch>(p.x_grad.dtype, [&](auto type) { store<type()>(x_row, pack.column, grad); });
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
  const auto vectors = {vector_of(args.weight_grad, shape, "weight_grad"),
                        vector_of(args.bias_grad, shape, "bias_grad"),
                        vector_of(args.x_bias_grad, shape, "x_bias_grad")};
  if (shape.empty()) {
    PartialSums(vectors, args.workspace, 0, shape.width).add_up(stream);
    return;
  }
  const Operand out_grad = rows_of(args.out_grad, shape, "out_grad");
  const Operand sum = rows_of(args.sum, shape, "sum");
  const Operand sum_grad = rows_of(args.sum_grad, shape, "sum_grad");
  Operand x_grad = rows_of(args.x_grad, shape, "x_grad");
  Operand residual_grad = flat_rows_of(args.residual_grad, shape, "residual_grad");
  if (formula.normalizes) {
    require(out_grad && sum && args.statistics != nullptr, "out_grad, sum and statistics are required with a norm");
  } else {
    require(static_cast<bool>(sum_grad), "sum_grad is required without a norm");
  }

  const Operand weight = vector_of(args.weight, shape, "weight");
  // Without dropout the two gradients are equal, and a lone one can take the role whose type it has.
  if (!residual_grad && dropout.seed == nullptr && x_grad.flat && x_grad.dtype == (sum ? sum : sum_grad).dtype) {
    std::swap(x_grad, residual_grad);
  }

  const auto run_variant = [&](auto variant) {
    const RowPlan<3> plan(variant, shape, {out_grad, sum, sum_grad}, SumsColumns::kYes,
                          WalkerOf<decltype(variant)>::kStagedEnds);
    const PartialSums sums(vectors, args.workspace, static_cast<int>(plan.blocks), shape.width);
    launch_with_pdl(norm_backward<decltype(variant)>, plan.on(stream),
                    Params{.plan = plan,
                           .weight = weight,
                           .x_grad = x_grad,
                           .residual_grad = residual_grad,
                           .weight_partials = sums.partials[0],
                           .bias_partials = sums.partials[1],
                           .x_bias_partials = sums.partials[2],
                           .statistics = reinterpret_cast<const float2*>(args.statistics),
                           .dropout = dropout,
                           .formula = formula});
    sums.add_up(stream);
  };
  with_types(shape.width, {x_grad}, {sum, sum_grad, residual_grad}, {out_grad}, {weight}, [&]<class T>(T /*types*/) {
    if constexpr (T::kIsFast) {
      using Staged = Variant<Walk::kStaged, T, 16 / T::kPack>;
      if (shape.width <= Staged::kWidest) return run_variant(Staged{});
    }
    run_variant(Variant<Walk::kStreamed, T, 4>{});
  });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_norm_backward(const mfuse_norm_backward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}
