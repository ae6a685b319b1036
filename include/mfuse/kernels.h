/* The fused training kernels, as a plain C API: pointers, strides and a stream.
 *
 * Every call enqueues its work on `stream` (a cudaStream_t of the current device) and returns at once. None allocates,
 * synchronises or writes to an input, unless its comment says so. Arithmetic is fp32 whatever the storage type, and
 * every result is deterministic.
 *
 * Each argument struct starts with `size`, to be set to its sizeof, so that fields can be appended later. A zeroed
 * field means "absent". All fields are eight bytes wide: there is no padding for a binding to guess.
 *
 * A `workspace` need not be cleared. For a call marked "Hopper", its second 32-bit word must not be 0xFFA5FFA7, which
 * marks a counter in use. That is a NaN in every floating type, and no finished call leaves it there.
 */
#ifndef MFUSE_KERNELS_H_
#define MFUSE_KERNELS_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Follow each call's declaration, and name the fields through which it may read and write memory. A field in both is
 * updated in place, and one in neither should be zero. The generator of the Python bindings defines them otherwise. */
#ifndef MFUSE_READS
#define MFUSE_READS(...)
#define MFUSE_WRITES(...)
#endif

typedef enum { MFUSE_OK = 0, MFUSE_BAD_ARGUMENT = 1, MFUSE_CUDA_ERROR = 2 } mfuse_status;
enum { MFUSE_FLOAT32 = 0, MFUSE_FLOAT16 = 1, MFUSE_BFLOAT16 = 2, MFUSE_BOOL = 3 };

/* Why this thread's last failed call failed. */
const char* mfuse_last_error(void);

/* MFUSE_OK if the driver and the current device can run these kernels. */
mfuse_status mfuse_check_device(void);

/* MFUSE_OK if the current device is a Hopper (compute capability 9.0), which the calls marked "Hopper" need. */
mfuse_status mfuse_check_hopper(void);

/* Bytes of `workspace`, 16-byte aligned, for a call that sums gradients over rows of `width` columns; negative on
 * failure. */
int64_t mfuse_workspace_bytes(int64_t width);

/* An op works on shape[0] x shape[1] x shape[2] rows (fewer than 2^31) of shape[3] columns (fewer than 2^30). Columns
 * are adjacent in memory. `stride` counts elements and may be 0 to broadcast. A per-column vector ignores it. Any
 * alignment works; rows on 16-byte boundaries are faster. */
typedef struct {
  void* data;
  int64_t dtype;
  int64_t stride[3];
} mfuse_tensor;

/* The mask is a function of the seed (device memory, so that a CUDA graph can renew it) and of the position, so the
 * backward call regenerates it. The chance of a drop is `p` rounded to a multiple of 2^-16. */
typedef struct {
  const uint64_t* seed;
  double p;
} mfuse_dropout;

enum { MFUSE_NO_NORM = 0, MFUSE_LAYER_NORM = 1, MFUSE_RMS_NORM = 2 };

/* A row is divided by max(sqrt(variance_scale * variance + eps) + outer_eps, least_deviation), and multiplied by
 * weight_offset + weight. A variance_scale of 0 stands for 1. */
typedef struct {
  int64_t kind;
  double eps, outer_eps, variance_scale, weight_offset, least_deviation;
} mfuse_norm_formula;

/* sum = residual + dropout(x + x_bias);  out = norm(sum) * weight + bias */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, x_bias, residual, weight, bias;
  mfuse_tensor sum, out;
  float* statistics; /* two per row, for the backward call */
  mfuse_dropout dropout;
  mfuse_norm_formula formula;
} mfuse_norm_forward_args;
mfuse_status mfuse_norm_forward(const mfuse_norm_forward_args* args, void* stream)
    MFUSE_READS(x, x_bias, residual, weight, bias, dropout) MFUSE_WRITES(sum, out, statistics);

/* `sum` is x itself where the forward call added nothing to it. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor out_grad, sum_grad, sum, weight;
  mfuse_tensor x_grad, x_bias_grad, residual_grad, weight_grad, bias_grad;
  const float* statistics;
  float* workspace;
  mfuse_dropout dropout;
  mfuse_norm_formula formula;
} mfuse_norm_backward_args;
mfuse_status mfuse_norm_backward(const mfuse_norm_backward_args* args, void* stream)
    MFUSE_READS(out_grad, sum_grad, sum, weight, statistics, dropout)
        MFUSE_WRITES(x_grad, x_bias_grad, residual_grad, weight_grad, bias_grad, workspace);

/* probabilities = dropout(softmax((mask ? fill : scale * scores) + bias))
 * The forward call writes `out` and `statistics`; the backward call reads `out_grad` and `statistics`. `logits_grad`
 * is the gradient of softmax's argument, which sums to the bias's. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor scores, mask, bias, out;
  mfuse_tensor out_grad, scores_grad, logits_grad;
  float* statistics; /* two per row */
  mfuse_dropout dropout;
  double scale, fill;
} mfuse_softmax_args;
mfuse_status mfuse_softmax_forward(const mfuse_softmax_args* args, void* stream)
    MFUSE_READS(scores, mask, bias, dropout) MFUSE_WRITES(out, statistics);
mfuse_status mfuse_softmax_backward(const mfuse_softmax_args* args, void* stream)
    MFUSE_READS(scores, mask, bias, out_grad, statistics, dropout) MFUSE_WRITES(scores_grad, logits_grad);

/* Hopper. out = dropout(softmax(z)) @ value, where z = scale * query @ key^T, or cap * tanh(z / cap) if `cap` is not 0.
 *
 * `shape` is the query's: batch, heads, queries and head size. Keys are batch x key_heads x keys x head size, and each
 * of their heads serves a run of adjacent query heads. Values and `out` have `value_size` columns, or the head size if
 * that is 0. Both sizes are multiples of 8, up to 512. These tensors have one 16-bit type, and any strides that are
 * positive multiples of 16 bytes, so they can be parts of one joint projection. `scale` is positive.
 *
 * `sinks`, in fp32, has one more z for each query, which takes part in the softmax and has a value of zero.
 *
 * Query i sees key j unless one of these hides it: `causal`, if j > i; `window`, if |i - j| >= window; `spans`, unless
 * first <= j < end. A query that sees no key gives zeros. The chance of a drop is `p` rounded to a multiple of 2^-14.
 *
 * The forward call writes `out` and `log_sum`. The backward call reads them and `out_grad`, and writes all three
 * gradients. Unless `deterministic` is set, `query_grad` is summed in an order that varies from call to call. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor query, key, value, out;
  mfuse_tensor out_grad, query_grad, key_grad, value_grad;
  float* log_sum;       /* batch x heads x queries: log2(sum(exp(z))), or +infinity where no key is seen */
  const int32_t* spans; /* batch x queries x {first, end}, 8-byte aligned */
  void* workspace;      /* 16-byte aligned; faster at 128 */
  mfuse_dropout dropout;
  int64_t key_heads, keys, causal, window;
  int64_t spans_stride; /* in spans, from one row of the batch to the next: `queries`, or 0 to broadcast */
  int64_t deterministic;
  double scale, cap;
  int64_t value_size;
  mfuse_tensor sinks;
  float* sinks_grad; /* batch x heads x queries */
} mfuse_attention_args;
/* Bytes of `workspace` for either call on the current device. Only the sizes are read. Negative on failure. */
int64_t mfuse_attention_workspace_bytes(const mfuse_attention_args* args, int64_t backward);
mfuse_status mfuse_attention_forward(const mfuse_attention_args* args, void* stream)
    MFUSE_READS(query, key, value, spans, dropout, sinks) MFUSE_WRITES(out, log_sum, workspace);
mfuse_status mfuse_attention_backward(const mfuse_attention_args* args, void* stream)
    MFUSE_READS(query, key, value, out, out_grad, log_sum, spans, dropout, sinks)
        MFUSE_WRITES(query_grad, key_grad, value_grad, workspace, sinks_grad);

/* What an attention call has assumed of a mask: that each query sees the keys of the band that `causal` and `window`
 * give; or one interval within that band, the same in all heads; or any keys; or any keys, with any bias. */
enum { MFUSE_MASK_BAND = 0, MFUSE_MASK_SPANS, MFUSE_MASK_BOOLEAN, MFUSE_MASK_BIAS };
enum { MFUSE_MASK_FINDINGS = 1024 };

/* Makes attention that has assumed a `form` of its mask compute dropout(softmax((hidden ? fill : z) + bias)) @ value
 * whatever the mask holds, with no wait for the host. z is as in mfuse_attention_args, and so is the dropout mask.
 *
 * `shape` is the query's. `mask` (bool) and `bias` have mask_batch x mask_heads x queries x keys entries, each count
 * being 1 or the query's. Either may be absent. A key is hidden where `mask` differs from `mask_shows`.
 *
 * The check writes `findings`, and `spans` if they are given. The form holds if every query sees a key, and the keys
 * that are lowered by 9000 or more can have no weight: they are lowered by 1e30, or with `bounds_scores`, by more than
 * the norms of the queries and keys can make up for. With `blind_is_zero`, a query whose every key is hidden by
 * -infinity is allowed, and gives zeros. With `zeroes_hidden`, hidden keys get a weight of 0 after the softmax.
 * With `sinks`, a query may see no key if its sink lies as far above the hidden ones.
 *
 * The repair calls follow the attention's own. They return at once if the form holds. Otherwise they set `*alarm`,
 * which may be pinned host memory, and overwrite `out`, or the three gradients, many times more slowly. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor query, key, value, mask, bias;
  mfuse_tensor out, out_grad, query_grad, key_grad, value_grad;
  float* findings;  /* MFUSE_MASK_FINDINGS, 16-byte aligned */
  int32_t* spans;   /* mask_batch x queries x {first, end} */
  float* workspace; /* for the backward call: batch x heads x queries x 3 */
  int32_t* alarm;
  mfuse_dropout dropout;
  int64_t key_heads, value_heads, keys, value_size, mask_batch, mask_heads, mask_shows;
  int64_t form, causal, window, bounds_scores, blind_is_zero, zeroes_hidden;
  double scale, cap, fill;
  mfuse_tensor sinks; /* these two as in mfuse_attention_args */
  float* sinks_grad;
} mfuse_mask_guard_args;
mfuse_status mfuse_mask_check(const mfuse_mask_guard_args* args, void* stream)
    MFUSE_READS(query, key, mask, bias, sinks) MFUSE_WRITES(findings, spans);
mfuse_status mfuse_attention_repair_forward(const mfuse_mask_guard_args* args, void* stream)
    MFUSE_READS(query, key, value, mask, bias, out, findings, dropout, sinks) MFUSE_WRITES(out, alarm);
mfuse_status mfuse_attention_repair_backward(const mfuse_mask_guard_args* args, void* stream)
    MFUSE_READS(query, key, value, mask, bias, out_grad, query_grad, key_grad, value_grad, findings, dropout, sinks,
                sinks_grad) MFUSE_WRITES(query_grad, key_grad, value_grad, workspace, alarm, sinks_grad);

enum { MFUSE_GELU = 0, MFUSE_GELU_TANH, MFUSE_QUICK_GELU, MFUSE_SILU, MFUSE_RELU, MFUSE_RELU_SQUARED };

/* out = activation(x + x_bias) * (up + up_bias), or the first factor alone without `up`.
 * All but the biases and their gradients have one type, and evenly spaced rows. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, x_bias, up, up_bias, out;
  mfuse_tensor out_grad, x_grad, x_bias_grad, up_grad, up_bias_grad;
  float* workspace;
  int64_t activation;
} mfuse_activation_args;
mfuse_status mfuse_activation_forward(const mfuse_activation_args* args, void* stream)
    MFUSE_READS(x, x_bias, up, up_bias) MFUSE_WRITES(out);
mfuse_status mfuse_activation_backward(const mfuse_activation_args* args, void* stream)
    MFUSE_READS(x, x_bias, up, up_bias, out_grad) MFUSE_WRITES(x_grad, x_bias_grad, up_grad, up_bias_grad, workspace);

/* Lays up to four matrices side by side in `out`, and sums the columns into `sums`. Either output may be absent.
 * The matrices have one type, and evenly spaced rows; `widths` add up to shape[3]. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor parts[4], out, sums;
  float* workspace;
  int64_t widths[4];
} mfuse_join_args;
mfuse_status mfuse_join_columns(const mfuse_join_args* args, void* stream) MFUSE_READS(parts)
    MFUSE_WRITES(out, sums, workspace);

/* Rotates the first `rotary_width` columns in pairs (a, b) -> (a cos - b sin, b cos + a sin) and copies the rest.
 * Pairs are neighbours if `interleaved`, else half of `rotary_width` apart. `table_width` is `rotary_width` (an entry
 * per column) or half of it (an entry per pair). `clockwise` negates sin; `transpose` gives the backward pass. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, cos, sin, out;
  int64_t rotary_width, table_width, interleaved, clockwise, transpose;
} mfuse_rope_args;
mfuse_status mfuse_rope(const mfuse_rope_args* args, void* stream) MFUSE_READS(x, cos, sin) MFUSE_WRITES(out);

/* out = rope(x / sqrt(mean(x^2) + eps) * (weight_offset + weight)), with half-split pairs and an entry of cos and sin
 * for each column. `shape` is batch, heads, positions and a head size of 64, 128 or 256, and the tables are the same
 * for all heads. All but the tables, the weight and its gradient have one 16-bit type. Rows are 16-byte aligned. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, weight, cos, sin, out;
  mfuse_tensor out_grad, x_grad, weight_grad;
  float* workspace;
  double eps, weight_offset;
} mfuse_normed_rope_args;
mfuse_status mfuse_normed_rope_forward(const mfuse_normed_rope_args* args, void* stream)
    MFUSE_READS(x, weight, cos, sin) MFUSE_WRITES(out);
mfuse_status mfuse_normed_rope_backward(const mfuse_normed_rope_args* args, void* stream)
    MFUSE_READS(x, weight, cos, sin, out_grad) MFUSE_WRITES(x_grad, weight_grad, workspace);

/* Cross-entropy of z = scale * logits, or of z = cap * tanh(scale * logits) if `cap` is not 0, over the first `classes`
 * columns. Rows are 16-byte aligned, evenly spaced and padded to whole 16 bytes. A label out of range gives a NaN loss.
 * With `loss_grad` or `log_sum_grad`, `logits` is OVERWRITTEN by its gradient, and its padding by zeros. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor logits;
  const int64_t* labels;
  float *loss, *log_sum;                 /* one per row; log_sum is log(sum(exp(z))) */
  const float *loss_grad, *log_sum_grad; /* one per row */
  int64_t classes, ignore_index;
  double label_smoothing, scale, cap;
} mfuse_cross_entropy_args;
mfuse_status mfuse_cross_entropy(const mfuse_cross_entropy_args* args, void* stream)
    MFUSE_READS(logits, labels, loss_grad, log_sum_grad) MFUSE_WRITES(logits, loss, log_sum);

/* values *= *factor, in place. Touches no memory when the factor is 1, as a loss's upstream gradient mostly is. */
typedef struct {
  int64_t size;
  float* values;
  const float* factor;
  int64_t count;
} mfuse_rescale_args;
mfuse_status mfuse_rescale(const mfuse_rescale_args* args, void* stream) MFUSE_READS(values, factor)
    MFUSE_WRITES(values);

/* targets[i][0 .. counts[i]) = sources[i][0 .. counts[i]), rounded to `dtype`. */
enum { MFUSE_MOST_CASTS = 12 };
typedef struct {
  int64_t size;
  const float* sources[MFUSE_MOST_CASTS];
  void* targets[MFUSE_MOST_CASTS];
  int64_t counts[MFUSE_MOST_CASTS], dtype;
} mfuse_cast_args;
mfuse_status mfuse_cast(const mfuse_cast_args* args, void* stream) MFUSE_READS(sources) MFUSE_WRITES(targets);

/* One parameter and its state: dense arrays of `count` elements of one type. Lists of these are in host memory. */
typedef struct {
  void* parameter;
  const void* grad;
  void *exp_avg, *exp_avg_sq, *max_exp_avg_sq; /* the last for AMSGrad only */
  float* step;
  int64_t count, dtype;
} mfuse_parameter;

/* *norm = the 2-norm of all gradients, each divided by *grad_scale.
 * `workspace` holds a float for every started MFUSE_NORM_CHUNK elements of each gradient. */
enum { MFUSE_NORM_CHUNK = 16384 };
typedef struct {
  int64_t size;
  const mfuse_parameter* parameters;
  const float* grad_scale;
  float *norm, *workspace;
  int64_t parameter_count;
} mfuse_gradient_norm_args;
mfuse_status mfuse_gradient_norm(const mfuse_gradient_norm_args* args, void* stream) MFUSE_READS(parameters, grad_scale)
    MFUSE_WRITES(norm, workspace);

/* One AdamW step, in place, on gradients divided by *grad_scale and clipped so that *norm becomes at most `max_norm`.
 * Nothing changes if *found_inf is not 0. `device_lr` overrides `lr`. */
typedef struct {
  int64_t size;
  const mfuse_parameter* parameters;
  const float *grad_scale, *found_inf, *norm, *device_lr;
  int64_t parameter_count, maximize;
  double lr, beta1, beta2, eps, weight_decay, max_norm;
} mfuse_adamw_args;
mfuse_status mfuse_adamw(const mfuse_adamw_args* args, void* stream)
    MFUSE_READS(parameters, grad_scale, found_inf, norm, device_lr) MFUSE_WRITES(parameters);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif /* MFUSE_KERNELS_H_ */
