/* The adaptive norm and gated residual of diffusion Transformers. The conventions of kernels.h hold.
 *
 * `shape` is 1 x samples x tokens x width. `gate`, `scale`, `shift` and their gradients have a row for each sample, and
 * only their stride[1] is read. Where that is 0, all samples share one row, whose gradient is the sum over them. */
#ifndef MFUSE_MODULATION_H_
#define MFUSE_MODULATION_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { MFUSE_MOST_SAMPLES = 65535 };

/* Any call works, but the fast kernels need `x` and `out` to have one type, and `residual` and `sum` that type or
 * float32. They take rows up to the first width, or up to the second in a call that has both a gate and a norm. */
enum { MFUSE_WIDEST_MODULATION = 8192, MFUSE_WIDEST_GATED_NORM = 4096 };

/* sum = residual + gate * (x + x_bias);  out = norm(sum) * (formula.weight_offset + scale) + shift
 *
 * The factor in brackets is rounded to the type of `scale`, as `1 + scale` is in a model. `residual` is required, and
 * so is `scale` with a norm. Without `x`, the residual itself is normalised, and there is no `sum`. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, x_bias, gate, residual, scale, shift;
  mfuse_tensor sum, out;
  float* statistics; /* two per row, for the backward call */
  mfuse_norm_formula formula;
} mfuse_modulation_forward_args;
mfuse_status mfuse_modulation_forward(const mfuse_modulation_forward_args* args, void* stream)
    MFUSE_READS(x, x_bias, gate, residual, scale, shift) MFUSE_WRITES(sum, out, statistics);

/* With a gate, `x` is required, and the sum is computed again so that nobody has to keep it. Without one, `residual` is
 * the forward call's sum, and `x` and `x_bias` are not read. Without a norm, neither is `residual`. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor out_grad, sum_grad, x, x_bias, gate, residual, scale;
  mfuse_tensor x_grad, x_bias_grad, gate_grad, residual_grad, scale_grad, shift_grad;
  const float* statistics;
  float* workspace;
  mfuse_norm_formula formula;
} mfuse_modulation_backward_args;
mfuse_status mfuse_modulation_backward(const mfuse_modulation_backward_args* args, void* stream)
    MFUSE_READS(out_grad, sum_grad, x, x_bias, gate, residual, scale, statistics)
        MFUSE_WRITES(x_grad, x_bias_grad, gate_grad, residual_grad, scale_grad, shift_grad, workspace);
/* For the current device. Negative on failure. */
int64_t mfuse_modulation_workspace_bytes(int64_t samples, int64_t tokens, int64_t width);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */
#endif /* MFUSE_MODULATION_H_ */
