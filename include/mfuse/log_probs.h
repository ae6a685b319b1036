/* Each row's log-probability, entropy and top class, from a chunk of logits. The conventions of kernels.h hold.
 *
 * The scores are z = scale * logits, or z = cap * tanh(scale * logits) if `cap` is not 0, over the first `classes`
 * columns, and p = softmax(z). Rows are 16-byte aligned, evenly spaced and padded to whole 16 bytes. */
#ifndef MFUSE_LOG_PROBS_H_
#define MFUSE_LOG_PROBS_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* The floats in a row's summary: max(z), log(sum(exp(z - max(z)))), log(p[label]), the entropy, mean(z), and
 * log(sum(p^2)). */
enum { MFUSE_LOG_PROBS_SUMMARY = 6 };

/* Of equal scores, the first is the top class. A label out of range gives a summary of NaNs. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor logits;
  const int64_t* labels;
  float* summary; /* MFUSE_LOG_PROBS_SUMMARY for each row */
  int64_t* top1;
  int64_t classes;
  double scale, cap;
} mfuse_log_probs_forward_args;
mfuse_status mfuse_log_probs_forward(const mfuse_log_probs_forward_args* args, void* stream) MFUSE_READS(logits, labels)
    MFUSE_WRITES(summary, top1);

/* OVERWRITES `logits` with its gradient, and its padding with zeros. `entropy_grad` may be absent. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor logits;
  const int64_t* labels;
  const float* summary;
  const float *log_prob_grad, *entropy_grad; /* one per row */
  int64_t classes;
  double scale, cap;
} mfuse_log_probs_backward_args;
mfuse_status mfuse_log_probs_backward(const mfuse_log_probs_backward_args* args, void* stream)
    MFUSE_READS(logits, labels, summary, log_prob_grad, entropy_grad) MFUSE_WRITES(logits);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */
#endif /* MFUSE_LOG_PROBS_H_ */
