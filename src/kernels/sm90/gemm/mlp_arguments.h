// The arguments of the MLP's two calls, checked.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/sm90/gemm/problem.h"
#include "kernels/support/activations.cuh"
#include "kernels/support/column_sums.cuh"
#include "mfuse/products.h"

namespace mfuse::kernels::sm90::gemm {

inline int partial_rows_of(const Shape& shape) {
  return static_cast<int>(ceil_div<std::uint32_t>(shape.rows, kWarpgroupM));
}

// After the tile counter, the workspace has a row of partial sums for each bias and each warpgroup's 64 rows.
inline std::int64_t workspace_bytes(std::int64_t rows, std::int64_t width, bool sums_biases) {
  const Shape shape({1, 1, rows, width});
  return kCounterBytes +
         (std::int64_t{sums_biases ? 2 : 0} * partial_rows_of(shape) * width * std::int64_t{sizeof(float)});
}

struct MlpForward : Problem {
  explicit MlpForward(const mfuse_mlp_forward_args& args)
      : Problem(args, args.x, "x", args.transposed != 0), activation(args.activation) {
    weight = weight_of(args.weight, "weight", true);
    up_weight = weight_of(args.up_weight, "up_weight", args.up_bias.data != nullptr || args.up_slope.data != nullptr);
    adapt(args.low_rank, args.adapter, args.up_adapter, args.rank, args.up_start);
    bias = vector_of(args.bias, shape, "bias");
    up_bias = vector_of(args.up_bias, shape, "up_bias");
    hidden = result_of(args.hidden, "hidden", true);
    derivative = result_of(args.slope, "slope", args.up_slope.data != nullptr);
    up_derivative = result_of(args.up_slope, "up_slope", up_weight && derivative);
  }

  Operand bias, up_bias, hidden, derivative, up_derivative;
  Activation activation;
};

struct MlpBackward : Problem {
  explicit MlpBackward(const mfuse_mlp_backward_args& args)
      : Problem(args, args.out_grad, "out_grad", args.transposed != 0) {
    const bool gated =
        args.up_slope.data != nullptr || args.up_grad.data != nullptr || args.up_bias_grad.data != nullptr;
    weight = weight_of(args.down_weight, "down_weight", true);
    adapt(args.low_rank, args.adapter, {}, args.rank, 0);
    derivatives[0] = result_of(args.slope, "slope", true);
    derivatives[1] = result_of(args.up_slope, "up_slope", gated);
    grads[0] = result_of(args.grad, "grad", true);
    grads[1] = result_of(args.up_grad, "up_grad", gated);
    bias_grads[0] = vector_of(args.bias_grad, shape, "bias_grad");
    bias_grads[1] = vector_of(args.up_bias_grad, shape, "up_bias_grad");
    std::copy_n(bias_sums().partials, 2, partials);
  }

  [[nodiscard]] PartialSums bias_sums() const {
    auto* room = workspace == nullptr ? nullptr : reinterpret_cast<float*>(workspace + kCounterBytes);
    return {{bias_grads[0], bias_grads[1]}, room, partial_rows_of(shape), shape.width};
  }

  Operand derivatives[2], grads[2], bias_grads[2];  // the second of each is absent unless the MLP is gated
  float* partials[2]{};
};

}  // namespace mfuse::kernels::sm90::gemm
