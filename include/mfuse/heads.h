/* The work on queries and keys between their projections and attention. The conventions of kernels.h hold. */
#ifndef MFUSE_HEADS_H_
#define MFUSE_HEADS_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { MFUSE_WIDEST_NORMED_HEAD = 512, MFUSE_WIDEST_REGROUPING_IN_PLACE = 512 };

/* mfuse_rope on the `rotary_width` columns from `rotary_start` on. With `regroups`, which excludes `interleaved`, the
 * pairs are neighbours in the forward pass's input, and half-split in its output and in the tables.
 *
 * `out` may be `x`, whose other columns are then neither read nor written. With `regroups`, that takes a `rotary_width`
 * that is a power of two, up to MFUSE_WIDEST_REGROUPING_IN_PLACE. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, cos, sin, out;
  int64_t rotary_start, rotary_width, table_width, interleaved, regroups, clockwise, transpose;
} mfuse_partial_rope_args;
mfuse_status mfuse_partial_rope(const mfuse_partial_rope_args* args, void* stream) MFUSE_READS(x, cos, sin)
    MFUSE_WRITES(out);

/* out = rope(norm(x)), or norm(rope(x)) if `rotates_first`. The rotation is mfuse_rope's, and
 * norm(x) = x / sqrt(mean(x^2) + eps) * (weight_offset + weight), without the last factor if there is no weight.
 *
 * `shape` is batch, heads, positions and a head size up to MFUSE_WIDEST_NORMED_HEAD. The tables are the same for all
 * heads. All but the tables, the weight and its gradient have one 16-bit type. Rows start and end on 16-byte
 * boundaries, and `table_width` is a multiple of 8. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, weight, cos, sin, out;
  mfuse_tensor out_grad, x_grad, weight_grad;
  float* workspace;
  double eps, weight_offset;
  int64_t rotary_width, table_width, interleaved, clockwise, rotates_first;
} mfuse_qk_norm_args;
mfuse_status mfuse_qk_norm_forward(const mfuse_qk_norm_args* args, void* stream) MFUSE_READS(x, weight, cos, sin)
    MFUSE_WRITES(out);
mfuse_status mfuse_qk_norm_backward(const mfuse_qk_norm_args* args, void* stream)
    MFUSE_READS(x, weight, cos, sin, out_grad) MFUSE_WRITES(x_grad, weight_grad, workspace);

/* The keys of latent attention: each head of `joined` is that head of `own`, and `shared_width` columns of `shared`,
 * which has one head. Those come last, unless `shared_first`. `shape` is that of `joined`: batch, heads, positions and
 * columns. All three have one type, and rows that start and end on 16-byte boundaries.
 *
 * In the backward pass the three are gradients, and that of `shared` is a sum over the heads. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor own, shared, joined;
  int64_t shared_width, shared_first;
} mfuse_join_heads_args;
mfuse_status mfuse_join_heads_forward(const mfuse_join_heads_args* args, void* stream) MFUSE_READS(own, shared)
    MFUSE_WRITES(joined);
mfuse_status mfuse_join_heads_backward(const mfuse_join_heads_args* args, void* stream) MFUSE_READS(joined)
    MFUSE_WRITES(own, shared);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */
#endif /* MFUSE_HEADS_H_ */
