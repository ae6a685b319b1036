// The forward pass's online softmax.
#pragma once

#include "kernels/sm90/attention/row_spans.cuh"
#include "kernels/support/math.cuh"

namespace mfuse::kernels::attention {

// What each of the thread's two rows of O must be multiplied by.
struct RowScales {
  bool needed;
  float factors[2];
};

template <int kBlockN>
class OnlineSoftmax {
 public:
  using Scores = Accumulator<kBlockN>;

  // The thread's rows are `query` and 8 more.
  template <bool kDropout>
  __device__ __forceinline__ void start(const Problem& problem, int batch, int head, int query) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      spans_.rows[row] = problem.span(batch, query + (8 * row));
      row_max_[row] = kNoMax;
      row_sum_[row] = 0;
      if constexpr (kDropout) {
        words_[row] = Dropout::query_word(*problem.dropout.seed, (batch * problem.heads) + head, query + (8 * row));
      }
    }
  }

  // Turns a tile of S into unnormalised P, in place. Returns the correction that O needs for the new row maxima.
  template <bool kDropout>
  __device__ __forceinline__ RowScales step(const Problem& problem, Scores& scores, int first_key,
                                            const KeyWords<kBlockN>& keys) {
    if (problem.softcap_scale != 0) apply_softcap(scores, problem.softcap_scale);
    spans_.mask(scores, first_key);
    const RowScales scales = update_max(scores, problem.scale_log2);

    // Exponentiate. The row sums are taken before dropout.
#pragma unroll
    for (int chunk = 0; chunk < kBlockN / 32; ++chunk) {
      float* p = scores.values + (16 * chunk);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        p[i] = fast_exp2((p[i] * problem.scale_log2) - row_max_[i / 2 % 2]);
        row_sum_[i / 2 % 2] += p[i];
      }
      if constexpr (kDropout) {
        const uint4 loaded = keys.words[chunk][lane() % 4];
        const std::uint32_t words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int low = (i / 4 * 8) + (i % 4);
          problem.dropout.apply(words_[i / 2 % 2], words[(i / 4 * 2) + (i % 2)], p[low], p[low + 4]);
        }
      }
    }
    return scales;
  }

  // Stores the rows' LSE, in base 2, and returns the scales that normalise O.
  __device__ __forceinline__ RowScales finish(const Problem& problem, int batch, int head, int query) const {
    RowScales final_scales{true, {}};
#pragma unroll
    for (int row = 0; row < 2; ++row, query += 8) {
      float row_sum = row_sum_[row];
      row_sum += __shfl_xor_sync(kFullMask, row_sum, 1);
      row_sum += __shfl_xor_sync(kFullMask, row_sum, 2);
      const bool exists = query >= 0 && query < problem.queries;
      float row_max = row_max_[row];
      float factor = problem.dropout.scale;
      // A sink is one more score, whose value is zero.
      if (problem.sinks.data != nullptr && exists) {
        const float sink = problem.sink_log2(batch, head, query);
        const float correction = fast_exp2(fminf(row_max - sink, 0));
        row_max = fmaxf(row_max, sink);
        row_sum = (row_sum * correction) + fast_exp2(sink - row_max);
        factor *= correction;
      }
      final_scales.factors[row] = row_sum == 0 ? 0 : factor * fast_reciprocal(row_sum);
      if (lane() % 4 == 0 && exists) {
        problem.lse[problem.row_index(batch, head, query)] = row_sum == 0 ? INFINITY : row_max + __log2f(row_sum);
      }
    }
    return final_scales;
  }

 private:
  static constexpr float kNoMax = -1e30F;  // finite, so that a masked score minus this is not NaN
  // A row's maximum is updated only when P would exceed 2^8, which both 16-bit types hold. So most tiles skip the
  // rescaling of O.
  static constexpr float kRescaleThreshold = 8;

  __device__ __forceinline__ RowScales update_max(const Scores& scores, float scale_log2) {
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < Scores::kCount; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
    float tile_max[2] = {fmaxf(largest[0], largest[1]) * scale_log2, fmaxf(largest[2], largest[3]) * scale_log2};
    const bool rises = fmaxf(tile_max[0] - row_max_[0], tile_max[1] - row_max_[1]) > kRescaleThreshold;
    RowScales scales{__any_sync(kFullMask, rises) != 0, {1, 1}};
    if (!scales.needed) return scales;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float row_max = fmaxf(tile_max[row], row_max_[row]);
      row_max = fmaxf(row_max, __shfl_xor_sync(kFullMask, row_max, 1));
      row_max = fmaxf(row_max, __shfl_xor_sync(kFullMask, row_max, 2));
      scales.factors[row] = fast_exp2(row_max_[row] - row_max);
      row_sum_[row] *= scales.factors[row];
      row_max_[row] = row_max;
    }
    return scales;
  }

  RowSpans spans_;
  float row_max_[2], row_sum_[2];  // the maxima are in log2 units; the sums cover this thread's columns
  std::uint32_t words_[2];
};

template <int kColumns>
__device__ __forceinline__ void rescale(Accumulator<kColumns>& acc, const RowScales& scales) {
  if (!scales.needed) return;
#pragma unroll
  for (int i = 0; i < Accumulator<kColumns>::kCount; ++i) acc[i] *= scales.factors[i / 2 % 2];
}

}  // namespace mfuse::kernels::attention
