/* What a Gated DeltaNet layer computes around its recurrence. The conventions of kernels.h hold. */
#ifndef MFUSE_LINEAR_ATTENTION_H_
#define MFUSE_LINEAR_ATTENTION_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The calls that sum over a head take one of at most MFUSE_MOST_HEAD_BYTES. */
enum { MFUSE_MOST_CONV_TAPS = 4, MFUSE_MOST_CONV_PARTS = 3, MFUSE_MOST_HEAD_BYTES = 512 };

/* A depthwise causal convolution: y[t] = bias + the sum over i of weight[:, i] * x[t - (taps - 1) + i], then SiLU if
 * `silu` is set. `shape` is that of x: sequences x length x channels. x is zero before a sequence's first row, and with
 * `positions`, before a document's.
 *
 * y is cut into parts of `widths` columns. Where a part's `head_widths` is not 0, each of its heads is divided by
 * sqrt(sum of its squares + eps). A head's width is a power of two, and at least 16 bytes.
 *
 * x, the parts and their gradients have one type, and evenly spaced rows that start and end on 16-byte boundaries.
 * `workspace` is for a width of channels * taps. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, weight, bias; /* the weight is a vector of channels * taps */
  mfuse_tensor outs[MFUSE_MOST_CONV_PARTS], out_grads[MFUSE_MOST_CONV_PARTS];
  mfuse_tensor x_grad, weight_grad, bias_grad;
  const int32_t* positions; /* each row's in its document */
  float* workspace;
  int64_t widths[MFUSE_MOST_CONV_PARTS], head_widths[MFUSE_MOST_CONV_PARTS];
  int64_t taps, silu;
  double eps;
} mfuse_causal_conv_args;
mfuse_status mfuse_causal_conv_forward(const mfuse_causal_conv_args* args, void* stream)
    MFUSE_READS(x, weight, bias, positions) MFUSE_WRITES(outs);
mfuse_status mfuse_causal_conv_backward(const mfuse_causal_conv_args* args, void* stream)
    MFUSE_READS(x, weight, bias, positions, out_grads) MFUSE_WRITES(x_grad, weight_grad, bias_grad, workspace);

/* out = x / sqrt(mean(x^2) + eps) * (weight_offset + weight) * silu(gate), where a row is a head.
 * All but the weight and its gradient have one type, and rows that start and end on 16-byte boundaries. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, gate, weight, out;
  mfuse_tensor out_grad, x_grad, gate_grad, weight_grad;
  float* workspace;
  double eps, weight_offset;
} mfuse_gated_norm_args;
mfuse_status mfuse_gated_norm_forward(const mfuse_gated_norm_args* args, void* stream) MFUSE_READS(x, gate, weight)
    MFUSE_WRITES(out);
mfuse_status mfuse_gated_norm_backward(const mfuse_gated_norm_args* args, void* stream)
    MFUSE_READS(x, gate, weight, out_grad) MFUSE_WRITES(x_grad, gate_grad, weight_grad, workspace);

/* g = -exp(log_rate) * softplus(a + a_bias), and with `b`, beta = sigmoid(b). A column is a head. `log_rate` and
 * the optional `a_bias` are vectors. Each tensor may have a type of its own. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor a, a_bias, log_rate, b, g, beta;
  mfuse_tensor g_grad, beta_grad, a_grad, a_bias_grad, log_rate_grad, b_grad;
  float* workspace;
} mfuse_decay_gates_args;
mfuse_status mfuse_decay_gates_forward(const mfuse_decay_gates_args* args, void* stream)
    MFUSE_READS(a, a_bias, log_rate, b) MFUSE_WRITES(g, beta);
mfuse_status mfuse_decay_gates_backward(const mfuse_decay_gates_args* args, void* stream)
    MFUSE_READS(a, a_bias, log_rate, b, g_grad, beta_grad)
        MFUSE_WRITES(a_grad, a_bias_grad, log_rate_grad, b_grad, workspace);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif /* MFUSE_LINEAR_ATTENTION_H_ */
