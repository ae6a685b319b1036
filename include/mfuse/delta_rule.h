/* The gated delta rule. The conventions of kernels.h hold. */
#ifndef MFUSE_DELTA_RULE_H_
#define MFUSE_DELTA_RULE_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { MFUSE_DELTA_MOST_KEY_COLUMNS = 128 };

/* Hopper. For each token and value head, with a state S of key_size x value size in fp32:
 *
 *     S = exp(g) * S;  S += outer(k, beta * (v - k @ S));  out = scale * q @ S
 *
 * `shape` is that of `v` and `out`: batch, positions, heads and value size. `q` and `k` are batch x positions x
 * key_heads x key_size, and each of their heads serves a run of adjacent value heads. Both sizes are multiples of 8.
 * These four and their gradients are bf16, as are the operands of every GEMM, with strides that are positive multiples
 * of 16 bytes. `g`, which is at most 0, and `beta` have one column of any floating type.
 *
 * A sequence is a row of the batch. With `boundaries`, it is one of the `documents` in a batch of one row. States are
 * sequences x heads x key_size x value size, and each may be absent. The backward call writes the first five gradients
 * whether they are wanted or not. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor q, k, v, g, beta, out;
  mfuse_tensor out_grad, q_grad, k_grad, v_grad, g_grad, beta_grad;
  const float *initial_state, *final_state_grad;
  float *final_state, *initial_state_grad;
  const int32_t* boundaries; /* documents + 1, from 0 to the number of positions */
  void *chunks, *workspace;  /* 16-byte aligned. The backward call reads the `chunks` of the forward call */
  int64_t key_heads, key_size, documents;
  double scale;
  int64_t
      unit_keys; /* the keys were normalised, and then rounded. The rule makes up for what that did to their length */
} mfuse_delta_rule_args;
mfuse_status mfuse_delta_rule_forward(const mfuse_delta_rule_args* args, void* stream)
    MFUSE_READS(q, k, v, g, beta, initial_state, boundaries) MFUSE_WRITES(out, final_state, chunks);
mfuse_status mfuse_delta_rule_backward(const mfuse_delta_rule_args* args, void* stream)
    MFUSE_READS(q, k, v, g, beta, out_grad, initial_state, final_state_grad, boundaries, chunks)
        MFUSE_WRITES(q_grad, k_grad, v_grad, g_grad, beta_grad, initial_state_grad, workspace);
/* Bytes of `chunks`, or with `backward` of `workspace`. `documents` is 0 without boundaries. Negative on failure. */
int64_t mfuse_delta_rule_workspace_bytes(int64_t batch, int64_t positions, int64_t heads, int64_t value_size,
                                         int64_t documents, int64_t backward);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */
#endif /* MFUSE_DELTA_RULE_H_ */
