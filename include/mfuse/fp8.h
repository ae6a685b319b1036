/* Casts to FP8 with one scale for a whole matrix. The conventions of kernels.h hold.
 *
 * A cast is three calls: mfuse_fp8_maxima, mfuse_fp8_scale and mfuse_fp8_cast. Matrices that are to share a scale put
 * their maxima side by side. Only finite elements count towards it, and the others become NaN. */
#ifndef MFUSE_FP8_H_
#define MFUSE_FP8_H_

/* NOLINTBEGIN(modernize-*,performance-enum-size): this header is C. */
#include "mfuse/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

enum { MFUSE_E4M3 = 8, MFUSE_E5M2 = 9 };

/* The side of a square tile; and the multiple of elements that widths, strides and addresses in FP8 must be. */
enum { MFUSE_FP8_TILE = 128, MFUSE_FP8_MULTIPLE = 16 };

/* The calls work on up to three matrices, which index the arrays below:
 *   0     x; or with `is_activated`, activation(x) * up, where `up` may be absent;
 *   1, 2  with `out_grad` too, that product's gradients by x and by up, which are cast to E5M2.
 * An activation takes 16-bit tensors of one type, rounds its results to that type, and is cast to E4M3. All rows must
 * be on 16-byte boundaries.
 *
 * `maxima` gets one number for each tile: of the gradients if there are any, else of matrix 0. `sums`, where present,
 * get the column sums of the same matrices, a row for each row of tiles.
 *
 * `rows` get a matrix divided by its scale, and `columns` the transpose of that, with zeros up to a multiple of
 * MFUSE_FP8_MULTIPLE columns. Any may be absent. */
typedef struct {
  int64_t size, shape[4];
  mfuse_tensor x, up, out_grad;
  int64_t is_activated, activation;
  float *maxima, *sums[3];
  int64_t sums_stride;
  const float* scales[3];
  void *rows[3], *columns[3];
  int64_t rows_stride, columns_stride, format;
} mfuse_fp8_cast_args;
mfuse_status mfuse_fp8_maxima(const mfuse_fp8_cast_args* args, void* stream) MFUSE_READS(x, up, out_grad)
    MFUSE_WRITES(maxima, sums);
mfuse_status mfuse_fp8_cast(const mfuse_fp8_cast_args* args, void* stream) MFUSE_READS(x, up, out_grad, scales)
    MFUSE_WRITES(rows, columns);

/* scale = max(maxima, 2^-100) / the format's largest number. */
typedef struct {
  int64_t size;
  const float* maxima;
  float* scale;
  int64_t count, format;
} mfuse_fp8_scale_args;
mfuse_status mfuse_fp8_scale(const mfuse_fp8_scale_args* args, void* stream) MFUSE_READS(maxima) MFUSE_WRITES(scale);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */
#endif /* MFUSE_FP8_H_ */
