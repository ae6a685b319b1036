/* GEMMs in the copy of cuBLASLt that PyTorch has loaded, for python/mfuse/ops/linear/cublaslt.py. It is not part of the
 * C API: the two sides ship together. */
#pragma once

/* NOLINTBEGIN(modernize-*): this header is C, so that Python's bindings can be generated from it. */
#include "mfuse/fp8.h"
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* A plan assumes that every operand starts on such a boundary, in bytes, and asks for no larger workspace. */
enum { MFUSE_CUBLASLT_ALIGNMENT = 16, MFUSE_CUBLASLT_WORKSPACE_BYTES = 32 << 20 };

/* Row-major or column-major. Strides count elements. */
typedef struct {
  int64_t rows, columns, row_stride, column_stride, dtype;
} mfuse_matrix_layout;

/* out = a @ b + bias, summed in fp32. `out` is row-major, and the bias has its dtype. In FP8, `a` must be
 * row-major and `b` column-major. */
typedef struct {
  const char* library; /* the path of libcublasLt.so */
  int64_t device;
  mfuse_matrix_layout a, b, out;
  int64_t has_bias;
  int64_t suggestions;       /* how many algorithms to ask cuBLASLt for */
  int64_t fast_accumulation; /* in FP8: the tensor cores' short sums are not added into fp32 along the way */
} mfuse_cublaslt_problem;

/* A problem's descriptors and algorithms: cuBLASLt's first suggestion, then those that sum in the same order. */
typedef struct mfuse_cublaslt_plan mfuse_cublaslt_plan;

/* Null if cuBLASLt cannot take the problem. mfuse_last_error says why. */
mfuse_cublaslt_plan* mfuse_cublaslt_plan_create(const mfuse_cublaslt_problem* problem);
void mfuse_cublaslt_plan_destroy(mfuse_cublaslt_plan* plan);

int64_t mfuse_cublaslt_algorithm_count(const mfuse_cublaslt_plan* plan);

/* Negative if the plan has no such algorithm. */
int64_t mfuse_cublaslt_workspace_bytes(const mfuse_cublaslt_plan* plan, int64_t algorithm);

/* One cublasLtMatmul. With `accumulate`, it adds to `out`. Threads may share a plan. */
typedef struct {
  int64_t size;
  const mfuse_cublaslt_plan* plan;
  const void *a, *b, *bias;
  void *out, *workspace;
  int64_t algorithm, accumulate;
  double alpha;                   /* the factor of the product */
  const float *a_scale, *b_scale; /* FP8 operands are multiplied by them */
} mfuse_cublaslt_gemm_args;
mfuse_status mfuse_cublaslt_gemm(const mfuse_cublaslt_gemm_args* args, void* stream)
    MFUSE_READS(plan, a, b, bias, out, a_scale, b_scale) MFUSE_WRITES(out, workspace);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */
