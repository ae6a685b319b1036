/* A layer of experts. The conventions of kernels.h hold.
 *
 * A row is one token's visit to one expert. Rows are sorted by expert, and `ends` holds where each expert's end. Rows
 * after the last end belong to no expert: unless a call says otherwise, it neither reads nor writes them. Matrices have
 * evenly spaced rows. In a tensor with a matrix or a vector for each expert, the experts are the next axis out. */
#ifndef MFUSE_EXPERTS_H_
#define MFUSE_EXPERTS_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { MFUSE_MOST_EXPERTS = 8191, MFUSE_MOST_EXPERT_ROWS = 2147482624 };

/* A stable sort of the rows by expert. `shape` is that of `ids` and `weights`: tokens x top_k. An id outside
 * 0 .. experts - 1 is another rank's: its row goes after the last end, with a weight of 0. */
typedef struct {
  int64_t size, shape[4];
  const int64_t* ids;
  mfuse_tensor weights;
  int32_t* ends;
  int32_t* slots;     /* tokens x top_k: the row of each choice */
  int32_t* tokens;    /* each row's */
  float* row_weights; /* each row's */
  int32_t* workspace;
  int64_t experts;
} mfuse_route_args;
mfuse_status mfuse_route(const mfuse_route_args* args, void* stream) MFUSE_READS(ids, weights)
    MFUSE_WRITES(ends, slots, tokens, row_weights, workspace);
/* `rows` is tokens x top_k. Negative on failure. */
int64_t mfuse_route_workspace_bytes(int64_t rows, int64_t experts);

/* out[token] = the sum of the token's `rows` in the order of its `slots`, each times its weight if `row_weights` is
 * given. `shape` is that of `out`. Both matrices have one type, and rows that start and end on 16-byte boundaries. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor rows, out;
  const int32_t *ends, *slots;
  const float* row_weights;
  int64_t experts, top_k;
} mfuse_combine_args;
mfuse_status mfuse_combine(const mfuse_combine_args* args, void* stream) MFUSE_READS(rows, ends, slots, row_weights)
    MFUSE_WRITES(out);

/* sums[expert] = the sum of its rows, each times its weight if `row_weights` is given. Row r is source[tokens[r]], or
 * source[r] without `tokens`. `shape` is rows x a multiple of 8 columns. Both matrices are as above. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor source, sums;
  const int32_t *ends, *tokens;
  const float* row_weights;
  int64_t experts;
} mfuse_expert_sums_args;
mfuse_status mfuse_expert_sums(const mfuse_expert_sums_args* args, void* stream)
    MFUSE_READS(source, ends, tokens, row_weights) MFUSE_WRITES(sums);

/* In all calls below, matrices have one 16-bit type, and rows that start and end on 16-byte boundaries. */

/* A routing weight's gradient: the sum of its row's `partials` (see mfuse_experts_hidden_grad), plus
 * <out_grad[token], down_bias[expert]> if there is a bias. It is 0 for another rank's expert. `shape` is that of
 * `weights_grad`, which may have any floating type: tokens x top_k. `width` is that of `out_grad`. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor out_grad, down_bias, weights_grad;
  const int32_t *ends, *slots;
  const float* partials;
  int64_t experts, partial_count, width;
} mfuse_routing_grad_args;
mfuse_status mfuse_routing_grad(const mfuse_routing_grad_args* args, void* stream)
    MFUSE_READS(out_grad, down_bias, ends, slots, partials) MFUSE_WRITES(weights_grad);

/* hidden = f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset), or the first factor alone without `up`.
 * f is `activation`, and for MFUSE_SILU x * sigmoid(alpha * x). `limit` may be infinity. A value that equals it has a
 * gradient if `limit_has_gradient`. If `interleaved`, one matrix has gate and up in alternate columns. */
typedef struct {
  int64_t activation, interleaved, limit_has_gradient;
  double alpha, limit, up_offset;
} mfuse_gating;

/* The grouped GEMMs below need Hopper. Each takes a `workspace` of MFUSE_EXPERTS_WORKSPACE bytes, 16-byte aligned.
 * `depth` is the width of the rows that meet a weight. An expert's weight is stored as outputs x depth, or if
 * `transposed` as depth x outputs. With `tokens`, row r of `x` or `out_grad` is the one at tokens[r]. */
enum { MFUSE_EXPERTS_WORKSPACE = 16, MFUSE_EXPERTS_PARTIAL_COLUMNS = 256 };

/* gate = x @ weight^T + bias and up = x @ up_weight^T + up_bias, rounded to 16 bits; then `hidden`, whose shape is
 * `shape`. `gate` and `up` are stored only if they are given. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, weight, bias, up_weight, up_bias;
  mfuse_tensor gate, up, hidden;
  const int32_t *ends, *tokens;
  void* workspace;
  mfuse_gating gating;
  int64_t experts, depth, transposed;
} mfuse_experts_up_args;
mfuse_status mfuse_experts_up(const mfuse_experts_up_args* args, void* stream)
    MFUSE_READS(x, weight, bias, up_weight, up_bias, ends, tokens) MFUSE_WRITES(gate, up, hidden, workspace);

/* out = x @ weight^T + second_x @ second_weight^T + bias. `shape` is that of `out`. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, weight, second_x, second_weight, bias, out;
  const int32_t* ends;
  void* workspace;
  int64_t experts, depth, transposed;
} mfuse_experts_linear_args;
mfuse_status mfuse_experts_linear(const mfuse_experts_linear_args* args, void* stream)
    MFUSE_READS(x, weight, second_x, second_weight, bias, ends) MFUSE_WRITES(out, workspace);

/* With d = out_grad @ down_weight^T, whose shape is `shape`, and w each row's weight (1 without `row_weights`):
 * `gate_grad` and `up_grad` are the gradients for hidden's gradient w * d, and weighted_hidden = w * hidden.
 * `partials` has `rows` floats for every started MFUSE_EXPERTS_PARTIAL_COLUMNS columns: their share of <d, hidden>.
 * Each result may be absent. The down projection's weight is `transposed` here if it is stored as nn.Linear's is. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor out_grad, down_weight, gate, up;
  mfuse_tensor gate_grad, up_grad, weighted_hidden;
  const int32_t *ends, *tokens;
  const float* row_weights;
  float* partials;
  void* workspace;
  mfuse_gating gating;
  int64_t experts, depth, transposed;
} mfuse_experts_hidden_grad_args;
mfuse_status mfuse_experts_hidden_grad(const mfuse_experts_hidden_grad_args* args, void* stream)
    MFUSE_READS(out_grad, down_weight, gate, up, ends, tokens, row_weights)
        MFUSE_WRITES(gate_grad, up_grad, weighted_hidden, partials, workspace);

/* grad[expert] = rows^T @ x over the expert's rows, which is zeros if it has none. `shape` is that of `rows`, and
 * `grad` is stored as a weight with shape[3] outputs. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor rows, x, grad;
  const int32_t *ends, *tokens;
  void* workspace;
  int64_t experts, depth, transposed;
} mfuse_experts_weight_grad_args;
mfuse_status mfuse_experts_weight_grad(const mfuse_experts_weight_grad_args* args, void* stream)
    MFUSE_READS(rows, x, ends, tokens) MFUSE_WRITES(grad, workspace);

/* Writes zeros to the rows that belong to no expert, on any GPU. `shape` is that of `rows`. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor rows;
  const int32_t* ends;
  int64_t experts;
} mfuse_clear_padding_args;
mfuse_status mfuse_clear_padding(const mfuse_clear_padding_args* args, void* stream) MFUSE_READS(rows, ends)
    MFUSE_WRITES(rows);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */
#endif /* MFUSE_EXPERTS_H_ */
