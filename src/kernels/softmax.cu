// dropout(softmax((mask ? fill : scale * scores) + bias)) and its gradient, each in one pass over memory. The backward
// pass recomputes the probabilities from each row's maximum and sum, so neither they nor the dropout mask are stored.
// As in PyTorch, a row that is -inf throughout gives NaN, and one filled with a finite value is uniform.
#include <limits>

#include "kernels/support/dropout.cuh"
#include "kernels/support/math.cuh"
#include "kernels/support/rows.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kScores = 0;
constexpr int kMask = 1;
constexpr int kBias = 2;
constexpr int kOutGrad = 3;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

template <int kInputs>
struct Params {
  RowPlan<kInputs> plan;
  Operand out;  // the probabilities, or the scores' gradient
  Operand logits_grad;
  float2* statistics;
  Dropout dropout;
  float scale, fill;
};

template <class Walker, class Cols>
__device__ __forceinline__ void fill_masked(const Walker& rows, const Cols& columns, Fragment& values, float fill) {
  if (!rows.has(kMask)) return;
  const Fragment mask = rows.read_mask(kMask, columns);
  each_element([&](int i) { values[i] = is_set(mask[i]) ? fill : values[i]; });
}

template <class Walker, class Cols>
__device__ __forceinline__ Fragment logits_of(const Walker& rows, const Cols& columns, float scale, float fill) {
  Fragment values = rows.read(kScores, columns);
  // Rounded on its own: fused into a later subtraction, the product could differ between the passes.
  each_element([&](int i) { values[i] = __fmul_rn(values[i], scale); });
  fill_masked(rows, columns, values, fill);
  if (rows.has(kBias)) {
    const Fragment bias = rows.read(kBias, columns);
    each_element([&](int i) { values[i] += bias[i]; });
  }
  columns.pad(values, kMinusInfinity);
  return values;
}

template <int kPack, bool kStaged>
__global__ void __launch_bounds__(kRowBlock, 1) softmax_forward(const __grid_constant__ Params<3> p) {
  Rows<kPack, kStaged, 3> rows(p.plan);
  const DropoutMask dropout(p.dropout);
  rows.each_row(nullptr, [&](float2 /*saved*/) {
    const auto logits = rows.keep([&](auto columns) { return logits_of(rows, columns, p.scale, p.fill); });
    float largest = kMinusInfinity;
    rows.each_segment([&](auto columns) {
      const Fragment values = logits(columns);
      each_element([&](int i) { largest = fmaxf(largest, values[i]); });
    });
    largest = rows.max(largest);

    const auto weights = rows.keep([&](auto columns) {
      Fragment values = logits(columns);
      each_element([&](int i) { values[i] = fast_exp(values[i] - largest); });
      return values;
    });
    float total = 0;
    rows.each_segment([&](auto columns) {
      const Fragment values = weights(columns);
      each_element([&](int i) { total += values[i]; });
    });
    const float share = 1.0F / rows.sum(total);
    rows.save(p.statistics, {largest, share});

    rows.each_segment([&](auto columns) {
      Fragment values = weights(columns);
      each_element([&](int i) { values[i] *= share; });
      dropout.apply(values, rows.row(), columns);
      rows.write(p.out, columns, values);
    });
  });
}

struct BackwardTerms {
  Fragment probability;
  Fragment grad;
};

template <int kPack, bool kStaged>
__global__ void __launch_bounds__(kRowBlock, 1) softmax_backward(const __grid_constant__ Params<4> p) {
  Rows<kPack, kStaged, 4> rows(p.plan);
  const DropoutMask dropout(p.dropout);
  rows.each_row(p.statistics, [&](float2 saved) {
    const auto terms = rows.keep([&](auto columns) {
      BackwardTerms both{logits_of(rows, columns, p.scale, p.fill), rows.read(kOutGrad, columns)};
      each_element([&](int i) { both.probability[i] = fast_exp(both.probability[i] - saved.x) * saved.y; });
      dropout.apply(both.grad, rows.row(), columns);
      return both;
    });
    float expected = 0;
    rows.each_segment([&](auto columns) {
      const BackwardTerms both = terms(columns);
      each_element([&](int i) { expected += both.probability[i] * both.grad[i]; });
    });
    expected = rows.sum(expected);

    rows.each_segment([&](auto columns) {
      const BackwardTerms both = terms(columns);
      Fragment grad;
      each_element([&](int i) { grad[i] = both.probability[i] * (both.grad[i] - expected); });
      if (p.logits_grad) rows.write(p.logits_grad, columns, grad);
      each_element([&](int i) { grad[i] *= p.scale; });
      fill_masked(rows, columns, grad, 0);
      rows.write(p.out, columns, grad);
    });
  });
}

template <int kInputs>
Params<kInputs> params_of(const mfuse_softmax_args& args, const Shape& shape, Operand out, Operand logits_grad) {
  std::array<Operand, kInputs> inputs{rows_of(args.scores, shape, "scores"), mask_rows_of(args.mask, shape, "mask"),
                                      rows_of(args.bias, shape, "bias")};
  if constexpr (kInputs > kOutGrad) inputs[kOutGrad] = rows_of(args.out_grad, shape, "out_grad");
  require(static_cast<bool>(inputs[kScores]), "scores is required");
  return {.plan = RowPlan<kInputs>(shape, inputs, {out, logits_grad}),
          .out = out,
          .logits_grad = logits_grad,
          .statistics = reinterpret_cast<float2*>(args.statistics),
          .dropout = Dropout(args.dropout),
          .scale = static_cast<float>(args.scale),
          .fill = static_cast<float>(args.fill)};
}

void forward(const mfuse_softmax_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.empty()) return;
  require(args.out.data != nullptr, "out is required");
  const auto params = params_of<3>(args, shape, flat_rows_of(args.out, shape, "out"), {});
  params.plan.dispatch(
      [&](auto pack, auto staged) { launch(softmax_forward<pack(), staged()>, params.plan.on(stream), params); });
}

void backward(const mfuse_softmax_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.empty()) return;
  require(args.out_grad.data != nullptr && args.scores_grad.data != nullptr && args.statistics != nullptr,
          "out_grad, scores_grad and statistics are required");
  const auto params = params_of<4>(args, shape, flat_rows_of(args.scores_grad, shape, "scores_grad"),
                                   flat_rows_of(args.logits_grad, shape, "logits_grad"));
  params.plan.dispatch(
      [&](auto pack, auto staged) { launch(softmax_backward<pack(), staged()>, params.plan.on(stream), params); });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_softmax_forward(const mfuse_softmax_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::forward(checked, stream); });
}

mfuse_status mfuse_softmax_backward(const mfuse_softmax_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::backward(checked, stream); });
}
