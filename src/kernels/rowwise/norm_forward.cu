// sum = residual + dropout(x + x_bias), then LayerNorm or RMSNorm of the sum, in one pass over memory. Every part is
// optional. Saves each row's mean and rstd for the backward pass.
#include "kernels/rowwise/norm_statistics.cuh"
#include "kernels/rowwise/rows.cuh"
#include "kernels/support/dropout.cuh"
#include "kernels/support/pdl.cuh"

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

template <class V>
__global__ void __launch_bounds__(V::kThreads) norm_forward(const __grid_constant__ Params p) {
  pdl_wait();
  constexpr Dtype kBranch = V::kFirst;
  constexpr Dtype kStream = V::kSecond;
  Rows<V, kBranch, kStream> rows(p.plan);
  const DropoutMask dropout(p.dropout);

  rows.each_row(nullptr, [&](float2 /*saved*/) {
    const auto sum = rows.keep([&](Pack pack) {
      if (!rows.has(kX)) return read<kResidual>(rows, pack);
      auto values = read<kX>(rows, pack);
      if (p.x_bias) values += rows.vector(p.x_bias, pack);
      dropout.apply(values, rows.row(), pack.column);
      if (rows.has(kResidual)) values += read<kResidual>(rows, pack);
      // The backward pass sees only the stored sum, so that is the one to normalise.
      if (p.sum) with_known<kStream>(p.sum.dtype, [&](auto type) { values = decode(encode<type()>(values)); });
      return values;
    });
    if (p.sum) rows.each_pack([&](Pack pack) { write<kStream>(rows, p.sum, pack, sum(pack)); });
    if (!p.formula.normalizes) return;

    const float2 statistics = row_statistics(rows, p.formula, sum);
    rows.save(p.statistics, statistics);

    rows.each_pack([&](Pack pack) {
      auto values = sum(pack);
      rows.each_element([&](int i) { values[i] = (values[i] - statistics.x) * statistics.y; });
      if (p.weight) {
        const auto weight = rows.vector(p.weight, pack);
        rows.each_element([&](int i) { values[i] *= weight[i] + p.formula.weight_offset; });
      }
      if (p.bias) values += rows.vector(p.bias, pack);
      write<V::kThird>(rows, p.out, pack, values);
    });
  });
}

void run(const mfuse_norm_forward_args& args, void* stream) {
  const Shape shape(args.shape);
  const NormFormula formula(args.formula, shape.width);
  const Dropout dropout(args.dropout);
  if (shape.empty()) return;
  Operand x = rows_of(args.x, shape, "x");
  Operand residual = rows_of(args.residual, shape, "residual");
  const Operand sum = flat_rows_of(args.sum, shape, "sum");
  const Operand out = flat_rows_of(args.out, shape, "out");
  require(static_cast<bool>(x), "x is required");
  require(static_cast<bool>(formula.normalizes ? out : sum), "out is required with a norm, and sum without one");

  const Operand x_bias = vector_of(args.x_bias, shape, "x_bias");
  const Operand weight = vector_of(args.weight, shape, "weight");
  const Operand bias = vector_of(args.bias, shape, "bias");
  // A norm alone reads the residual stream, and so shares that role's types.
  if (!residual && !x_bias && !sum && dropout.seed == nullptr) std::swap(x, residual);

  with_types(shape.width, {x}, {residual, sum}, {out}, {x_bias, weight, bias}, [&](auto types) {
    held_or_streamed<4>(types, shape.width, [&](auto variant) {
      const Params params{.plan = RowPlan<2>(variant, shape, {x, residual}),
                          .x_bias = x_bias,
                          .weight = weight,
                          .bias = bias,
                          .sum = sum,
                          .out = out,
                          .statistics = reinterpret_cast<float2*>(args.statistics),
                          .dropout = dropout,
                          .formula = formula};
      launch_with_pdl(norm_forward<decltype(variant)>, params.plan.on(stream), params);
    });
  });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_norm_forward(const mfuse_norm_forward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}
