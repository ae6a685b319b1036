// The arguments of the grouped GEMMs, checked. The emulator shares this file.
#pragma once

#include <cstdint>

#include "kernels/experts/groups.h"
#include "kernels/sm90/experts/gating.cuh"

namespace mfuse::kernels::sm90::experts {

using kernels::experts::Groups;
using kernels::experts::RowRange;

// What all have in common. `x` holds the rows of `depth` columns, or the tokens from which they are gathered.
struct Problem {
  template <class Args>
  Problem(const Args& args, const mfuse_tensor& source, const char* name, const std::int32_t* row_tokens)
      : shape(args.shape),
        groups(args.ends, args.experts, shape.rows),
        depth(Shape({1, 1, 1, args.depth}).width),
        dtype(source.dtype),
        transposed(args.transposed != 0),
        tokens(row_tokens),
        workspace(args.workspace),
        x(matrix(source, depth, name)) {
    require(!shape.empty() && depth > 0, "shape and depth must be positive");
    require(workspace != nullptr && reinterpret_cast<std::uintptr_t>(workspace) % 16 == 0,
            "workspace is required, on a 16-byte boundary");
  }

  [[nodiscard]] Operand matrix(const mfuse_tensor& tensor, int width, const char* name, bool required = true) const {
    return kernels::experts::half_matrix(tensor, dtype, width, name, required);
  }

  [[nodiscard]] Operand weights(const mfuse_tensor& tensor, int outputs, const char* name, bool required = true) const {
    const Operand stack = matrix(tensor, transposed ? outputs : depth, name, required);
    kernels::experts::require_of(name,
                                 !stack || groups.count() == 1 || (stack.stride[1] > 0 && stack.stride[1] % 16 == 0),
                                 " must have ascending matrices that start on 16-byte boundaries");
    return stack;
  }

  Shape shape;
  Groups groups;
  int depth;
  std::int64_t dtype;
  bool transposed;
  const std::int32_t* tokens;
  void* workspace;
  Operand x;
};

// Each row times its expert's `weight`, which has `outputs` outputs. A second weight either gives a second result
// (Form::kDual), or multiplies `second_x`, and then the two products are added.
struct RowProblem : Problem {
  using Problem::Problem;

  int outputs = shape.width;
  Operand weight, second_weight, second_x, bias, second_bias;
};

inline Form form_of(const mfuse_gating& gating, const mfuse_tensor& second) {
  require(gating.interleaved == 0 || second.data == nullptr, "an interleaved matrix holds `up` too");
  if (gating.interleaved != 0) return Form::kInterleaved;
  return second.data != nullptr ? Form::kDual : Form::kPlain;
}

struct Up : RowProblem {
  explicit Up(const mfuse_experts_up_args& args)
      : RowProblem(args, args.x, "x", args.tokens), form(form_of(args.gating, args.up_weight)), gating(args.gating) {
    if (form == Form::kInterleaved) outputs *= 2;
    weight = weights(args.weight, outputs, "weight");
    second_weight =
        weights(args.up_weight, outputs, "up_weight", args.up_bias.data != nullptr || args.up.data != nullptr);
    bias = matrix(args.bias, outputs, "bias", false);
    second_bias = matrix(args.up_bias, outputs, "up_bias", false);
    gate = matrix(args.gate, outputs, "gate", args.up.data != nullptr);
    up = matrix(args.up, outputs, "up", gate && second_weight);
    hidden = matrix(args.hidden, shape.width, "hidden");
  }

  Form form;
  Gating gating;
  Operand gate, up, hidden;
};

struct Linear : RowProblem {
  explicit Linear(const mfuse_experts_linear_args& args) : RowProblem(args, args.x, "x", nullptr) {
    weight = weights(args.weight, outputs, "weight");
    second_weight = weights(args.second_weight, outputs, "second_weight", args.second_x.data != nullptr);
    second_x = matrix(args.second_x, depth, "second_x", static_cast<bool>(second_weight));
    bias = matrix(args.bias, outputs, "bias", false);
    out = matrix(args.out, outputs, "out");
  }

  Operand out;
};

struct HiddenGrad : RowProblem {
  explicit HiddenGrad(const mfuse_experts_hidden_grad_args& args)
      : RowProblem(args, args.out_grad, "out_grad", args.tokens),
        form(form_of(args.gating, args.up)),
        gating(args.gating),
        gate_width(form == Form::kInterleaved ? 2 * outputs : outputs),
        row_weights(args.row_weights),
        partials(args.partials) {
    weight = weights(args.down_weight, outputs, "down_weight");
    gate = matrix(args.gate, gate_width, "gate");
    up = matrix(args.up, outputs, "up", args.up_grad.data != nullptr);
    gate_grad = matrix(args.gate_grad, gate_width, "gate_grad", args.up_grad.data != nullptr);
    up_grad = matrix(args.up_grad, outputs, "up_grad", gate_grad && up);
    weighted_hidden = matrix(args.weighted_hidden, outputs, "weighted_hidden", false);
  }

  Form form;
  Gating gating;
  int gate_width;
  const float* row_weights;
  float* partials;
  Operand gate, up, gate_grad, up_grad, weighted_hidden;
};

struct WeightGrad : Problem {
  explicit WeightGrad(const mfuse_experts_weight_grad_args& args)
      : Problem(args, args.x, "x", args.tokens),
        rows(matrix(args.rows, shape.width, "rows")),
        grad(weights(args.grad, shape.width, "grad")) {}

  Operand rows, grad;
};

}  // namespace mfuse::kernels::sm90::experts
