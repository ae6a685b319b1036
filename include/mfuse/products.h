/* GEMMs with epilogues, for Hopper alone (see mfuse_check_hopper). The conventions of kernels.h hold. */
#ifndef MFUSE_PRODUCTS_H_
#define MFUSE_PRODUCTS_H_

/* NOLINTBEGIN(modernize-*): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The two GEMMs of an MLP that make tensors of its hidden width, each with the activation's share of the
 * work done on the way out. `shape` is that of the hidden values, and `depth` the width of x or of out_grad.
 *
 * All but the biases and their gradients have one 16-bit type, and evenly spaced rows that start and end on 16-byte
 * boundaries. A weight is stored as shape[3] rows of `depth`, or if `transposed` as `depth`
 * rows of shape[3]. A GEMM's result is rounded to 16 bits before anything else is done to it.
 *
 * hidden = activation(x @ weight^T + bias) * (x @ up_weight^T + up_bias), or the first factor alone without
 * `up_weight`. `slope` and `up_slope`, which only the backward call needs, are the activation's gradient: hidden's
 * derivatives by the results of those two GEMMs.
 *
 * With `low_rank`, each GEMM also adds a LoRA adapter's product before it rounds: `rank` columns of `low_rank` times
 * adapter^T. An adapter is stored as its weight is, with `rank` in place of `depth`. The columns for `up_adapter` start
 * at `up_start`, a multiple of 8, and are the last ones. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, weight, bias, up_weight, up_bias;
  mfuse_tensor hidden, slope, up_slope;
  void* workspace; /* 16-byte aligned */
  int64_t depth, transposed, activation;
  mfuse_tensor low_rank, adapter, up_adapter;
  int64_t rank, up_start;
} mfuse_mlp_forward_args;
mfuse_status mfuse_mlp_forward(const mfuse_mlp_forward_args* args, void* stream)
    MFUSE_READS(x, weight, bias, up_weight, up_bias, low_rank, adapter, up_adapter)
        MFUSE_WRITES(hidden, slope, up_slope, workspace);

/* grad = (out_grad @ down_weight^T) * slope, and bias_grad sums its columns; the same for the `up_` tensors.
 * The down projection's weight is `transposed` here if it is stored as torch.nn.Linear stores it. `low_rank` and
 * `adapter` are as above. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor out_grad, down_weight, slope, up_slope;
  mfuse_tensor grad, bias_grad, up_grad, up_bias_grad;
  void* workspace; /* 16-byte aligned */
  int64_t depth, transposed;
  mfuse_tensor low_rank, adapter;
  int64_t rank;
} mfuse_mlp_backward_args;
mfuse_status mfuse_mlp_backward(const mfuse_mlp_backward_args* args, void* stream)
    MFUSE_READS(out_grad, down_weight, slope, up_slope, low_rank, adapter)
        MFUSE_WRITES(grad, bias_grad, up_grad, up_bias_grad, workspace);

/* Bytes of `workspace` for either call, with room to sum biases' gradients or without. Negative on failure. */
int64_t mfuse_mlp_workspace_bytes(int64_t rows, int64_t width, int64_t sums_biases);

/* Cross-entropy of z = scale * hidden @ weight^T over the first `classes` of the shape[3] columns, with no pass over
 * the logits: the GEMM's epilogue exponentiates and sums them. `hidden` has rows of `depth`, and `weight` shape[3]
 * such rows. All matrices are bfloat16, laid out as above. A label out of range gives a NaN loss.
 *
 * With `loss_grad`, `odds` gets the exponentials, not yet divided by their row's sum. The logits' gradient is then odds
 * * factors, by rows, and zero in the padding. So hidden's gradient is (odds @ weight) * factors, and the weight's is
 * odds^T @ scaled_hidden, where scaled_hidden = hidden * factors.
 *
 * The exponentials are relative to the label's. If some row's loss is above about 87, the GEMM is computed twice. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor hidden, weight, odds, scaled_hidden;
  const int64_t* labels;
  const float* loss_grad;          /* one per row; needs odds and factors */
  float *loss, *log_sum, *factors; /* one per row; log_sum is log(sum(exp(z))) */
  void* workspace;                 /* 16-byte aligned */
  int64_t depth, classes, ignore_index;
  double scale; /* positive */
} mfuse_head_loss_args;
mfuse_status mfuse_head_loss(const mfuse_head_loss_args* args, void* stream)
    MFUSE_READS(hidden, weight, labels, loss_grad) MFUSE_WRITES(odds, scaled_hidden, loss, log_sum, factors, workspace);

/* Negative on failure. */
int64_t mfuse_head_loss_workspace_bytes(int64_t rows, int64_t width);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
#endif /* MFUSE_PRODUCTS_H_ */
