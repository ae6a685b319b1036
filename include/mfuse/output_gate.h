/* The sigmoid gate on attention's output. The conventions of kernels.h hold. */
#ifndef MFUSE_OUTPUT_GATE_H_
#define MFUSE_OUTPUT_GATE_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* out = x * sigmoid(gate). With `per_row`, the gate and its gradient have one element for each row, which is usually a
 * head. The fast kernels need all other tensors to have one type. Either gradient may be absent. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, gate, out;
  mfuse_tensor out_grad, x_grad, gate_grad;
  int64_t per_row;
} mfuse_output_gate_args;
mfuse_status mfuse_output_gate_forward(const mfuse_output_gate_args* args, void* stream) MFUSE_READS(x, gate)
    MFUSE_WRITES(out);
mfuse_status mfuse_output_gate_backward(const mfuse_output_gate_args* args, void* stream) MFUSE_READS(x, gate, out_grad)
    MFUSE_WRITES(x_grad, gate_grad);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */
#endif /* MFUSE_OUTPUT_GATE_H_ */
