// Plain loops in place of the Hopper GEMMs. They share the kernels' argument checks, activations, roundings and
// use of the workspace, so that everything around the kernels is tested.
#include "kernels/sm90/gemm/lm_head_epilogue.h"
#include "kernels/sm90/gemm/mlp_arguments.h"
#include "kernels/sm90/gemm/mlp_workspace.cpp"  // NOLINT(bugprone-suspicious-include): it is plain C++
#include "kernels/support/pack.cuh"

namespace mfuse::kernels::sm90::gemm {
namespace {

float read(const Operand& operand, std::uint32_t row, int column) {
  return operand ? load_any<1>(operand.dtype, operand.flat_row(row), column)[0] : 0;
}

void write(const Operand& operand, std::uint32_t row, int column, float value) {
  if (operand) with_dtype(operand.dtype, [&](auto type) { store<type(), 1>(operand.flat_row(row), column, {value}); });
}

float rounded_dot(const Problem& problem, const Operand& weight, std::uint32_t row, int output) {
  Floats<1> sum{};
  const auto add = [&](const Operand& a, int start, const Operand& b, int k) {
    for (int i = 0; i < k; ++i) {
      sum[0] += read(a, row, start + i) * (problem.transposed ? read(b, i, output) : read(b, output, i));
    }
  };
  add(problem.a, 0, weight, problem.k);
  const Lora& lora = problem.lora;
  const bool is_up = &weight == &problem.up_weight;
  add(lora.low_rank, is_up ? lora.up_start : 0, is_up ? lora.up_adapter : lora.adapter, lora.rank);
  with_dtype(weight.dtype, [&](auto type) { sum = decode(encode<type()>(sum)); });
  return sum[0];
}

void forward(const MlpForward& args) {
  with_activation<Dtype::kBfloat16>(args.activation, [&](auto activate) {
    for (std::uint32_t row = 0; row < args.shape.rows; ++row) {
      for (int column = 0; column < args.shape.width; ++column) {
        const auto biased = [&](const Operand& weight, const Operand& bias) {
          return rounded_dot(args, weight, row, column) + read(bias, 0, column);
        };
        const ValueAndDerivative point = activate(biased(args.weight, args.bias));
        const float factor = args.up_weight ? biased(args.up_weight, args.up_bias) : 1;
        write(args.hidden, row, column, point.value * factor);
        write(args.derivative, row, column, point.derivative * factor);
        write(args.up_derivative, row, column, point.value);
      }
    }
  });
}

void backward(const MlpBackward& args, void* stream) {
  for (std::uint32_t row = 0; row < args.shape.rows; ++row) {
    for (int column = 0; column < args.shape.width; ++column) {
      const float hidden_grad = rounded_dot(args, args.weight, row, column);
      for (int branch = 0; branch < 2; ++branch) {
        const float grad = hidden_grad * read(args.derivatives[branch], row, column);
        write(args.grads[branch], row, column, grad);
        if (args.partials[branch] == nullptr) continue;
        float& sum = args.partials[branch][(std::int64_t{row / kWarpgroupM} * args.shape.width) + column];
        sum = (row % kWarpgroupM == 0 ? 0 : sum) + read(args.grads[branch], row, column);
      }
    }
  }
  args.bias_sums().add_up(stream);
}

}  // namespace

void lm_head_gemm(const LmHeadProblem& lm_head, bool is_retry, void* /*stream*/) {
  if (is_retry && *lm_head.needs_retry == 0) return;
  for (std::uint32_t row = 0; row < lm_head.shape.rows; ++row) {
    LmHeadRow& own = lm_head.rows[row];
    for (int column = 0; column < lm_head.shape.width; ++column) {
      const float logit = rounded_dot(lm_head, lm_head.weight, row, column);
      const bool counts = column != own.label && column < lm_head.classes;
      const float exps = counts ? fast_exp2(exponent_of(logit, own.reference, lm_head.scale)) : 0;
      write(lm_head.exps, row, column, exps);
      float& sum = lm_head.partials[(std::int64_t{column / kBlockN} * lm_head.shape.rows) + row];
      sum = (column % kBlockN == 0 ? 0 : sum) + exps;
      if (exps > kLargeExp) own.row_max = std::max(own.row_max, ordered(std::bit_cast<int>(logit)));
    }
  }
}

}  // namespace mfuse::kernels::sm90::gemm

mfuse_status mfuse_mlp_forward(const mfuse_mlp_forward_args* args, void* /*stream*/) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { sm90::gemm::forward(sm90::gemm::MlpForward(checked)); });
}

mfuse_status mfuse_mlp_backward(const mfuse_mlp_backward_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { sm90::gemm::backward(sm90::gemm::MlpBackward(checked), stream); });
}
