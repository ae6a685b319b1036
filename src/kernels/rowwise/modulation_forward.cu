// sum = residual + gate * (x + x_bias), then its norm, scaled and shifted, in one pass over memory. Each sample has a
// gate, a scale and a shift of its own. Either the sum or the norm may be left out.
#include "kernels/rowwise/modulation.cuh"
#include "kernels/support/pdl.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kX = 0;
constexpr int kResidual = 1;

struct Params {
  RowPlan<2> plan;
  Operand x_bias, gate, scale, shift, sum, out;
  float2* statistics;
  NormFormula formula;
};

template <class V>
__global__ void __launch_bounds__(V::kThreads) modulated_norm_forward(const __grid_constant__ Params p) {
  pdl_wait();
  constexpr Dtype kBranch = V::kFirst;
  constexpr Dtype kStream = V::kSecond;
  constexpr int kPack = V::kPack;
  Rows<V, kBranch, kStream> rows(p.plan);

  rows.each_row(nullptr, [&](float2 /*saved*/) {
    const auto sum = rows.keep([&](Pack pack) {
      auto values = read<kResidual>(rows, pack);
      if (!rows.has(kX)) return values;
      auto branch = read<kX>(rows, pack);
      if (p.x_bias) branch += rows.vector(p.x_bias, pack);
      if (p.gate) {
        values = gated_sum(values, load_vector<kPack>(p.gate, pack), branch);
      } else {
        values += branch;
      }
      return rounded_like<kStream>(p.sum, values);
    });
    if (p.sum) {
      char* const sum_row = rows.start_of(p.sum, rows.row());
      rows.each_pack([&](Pack pack) { store_pack<kStream>(p.sum, sum_row, pack, sum(pack)); });
    }
    if (!p.formula.normalizes) return;

    const float2 statistics = row_statistics(rows, p.formula, sum);
    if (p.statistics != nullptr) rows.save(p.statistics + (std::size_t{blockIdx.y} * p.plan.shape.rows), statistics);

    char* const out_row = rows.start_of(p.out, rows.row());
    rows.each_pack([&](Pack pack) {
      auto values = sum(pack);
      const auto factor = load_factor<kPack>(p.scale, p.formula.weight_offset, pack);
      rows.each_element([&](int i) { values[i] = (values[i] - statistics.x) * statistics.y * factor[i]; });
      if (p.shift) values += load_vector<kPack>(p.shift, pack);
      store_pack<kBranch>(p.out, out_row, pack, values);
    });
  });
}

void run(const mfuse_modulation_forward_args& args, void* stream) {
  const Samples samples(args.shape);
  const Shape& shape = samples.all;
  const NormFormula formula(args.formula, shape.width);
  if (shape.empty()) return;
  const Operand x = rows_of(args.x, shape, "x");
  const Operand x_bias = vector_of(args.x_bias, shape, "x_bias");
  const Operand gate = samples.vectors_of(args.gate, "gate");
  const Operand residual = rows_of(args.residual, shape, "residual");
  const Operand scale = samples.vectors_of(args.scale, "scale");
  const Operand shift = samples.vectors_of(args.shift, "shift");
  const Operand sum = rows_of(args.sum, shape, "sum");
  const Operand out = rows_of(args.out, shape, "out");
  require(static_cast<bool>(residual), "residual is required");
  require(x ? static_cast<bool>(sum) : !sum && !x_bias && !gate, "x needs sum, and sum, x_bias and gate need x");
  require(!x || sum.dtype == residual.dtype, "sum and residual must have one type");
  require(formula.normalizes ? out && scale : static_cast<bool>(x),
          "out and scale are required with a norm, and x without one");

  with_branch_and_stream(shape.width, {x, out}, {residual, sum}, {x_bias, gate, scale, shift}, [&](auto types) {
    held_or_streamed<4>(types, shape.width, [&]<class V>(V variant) {
      const Params params{.plan = RowPlan<2>(variant, samples.one, {x, residual}),
                          .x_bias = x_bias,
                          .gate = gate,
                          .scale = scale,
                          .shift = shift,
                          .sum = sum,
                          .out = out,
                          .statistics = reinterpret_cast<float2*>(args.statistics),
                          .formula = formula};
      launch_with_pdl(modulated_norm_forward<BySample<V>>, samples.launch_of(params.plan, stream), params);
    });
  });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_modulation_forward(const mfuse_modulation_forward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}
