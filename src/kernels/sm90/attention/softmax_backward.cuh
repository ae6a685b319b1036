// The backward pass's arithmetic between its GEMMs: P and dS from S and dP. Most tiles are transposed, so a thread
// holds two keys and many queries. A "chunk" is 16 columns.
#pragma once

#include <cfloat>

#include "kernels/sm90/attention/backward_workspace.cuh"
#include "kernels/sm90/attention/row_spans.cuh"
#include "kernels/support/math.cuh"

namespace mfuse::kernels::attention {

// The thread's keys are `key` and 8 more.
template <int kBlockM>
__device__ __forceinline__ void apply_mask(Accumulator<kBlockM>& scores, const RowStats<kBlockM>& row_stats, int key) {
#pragma unroll
  for (int chunk = 0; chunk < kBlockM / 16; ++chunk) {
    const auto first = row_stats.first_key.mine(chunk);
    const auto end = row_stats.end_key.mine(chunk);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = (i / 4 * 2) + (i % 2);
      const int this_key = key + (i / 2 % 2 * 8);
      if (this_key < first[column] || this_key >= end[column]) scores[(8 * chunk) + i] = -INFINITY;
    }
  }
}

// Both lack their constant factors, which are applied when the gradients are stored: dropout's scale, and for dS the
// softmax scale too.
template <int kBlockM>
struct PAndDs {
  Fragment<kBlockM> p, ds;
};

// An exit that is never taken, since the two differ. Without it ptxas starts on every score at once, and spills.
__device__ __forceinline__ void stop_hoisting(int one, int other) {
  asm volatile("{.reg .pred same; setp.eq.s32 same, %0, %1; @same exit;}" ::"r"(one), "r"(other) : "memory");
}

// Soft caps are rare, so their kernel also serves calls without dropout: its threshold is then 0.
enum class Extras : std::uint8_t { kNone, kDropout, kSoftcapAndDropout };

// The statistics of a transposed tile. `i` counts a thread's eight elements of a chunk.
template <int kBlockM>
struct QueryColumns {
  struct Chunk {
    static __device__ __forceinline__ int column(int i) { return (i / 4 * 2) + (i % 2); }
    __device__ __forceinline__ float lse(int i) const { return lses[column(i)]; }
    __device__ __forceinline__ float delta(int i) const { return deltas[column(i)]; }
    typename PerQuery<float, kBlockM>::Vector lses, deltas;
  };

  __device__ __forceinline__ Chunk of(int chunk) const { return {stats.lse.mine(chunk), stats.delta.mine(chunk)}; }
  __device__ __forceinline__ void drop(const Dropout& dropout, int chunk, float (&p)[8]) const {
    const auto words = stats.dropout_word.mine(chunk);
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const int low = (column / 2 * 4) + (column % 2);
      dropout.apply(words[column], key_word, p[low], p[low + 2]);
    }
  }

  const RowStats<kBlockM>& stats;
  std::uint32_t key_word;
};

// The same for a tile that is not transposed, of which a thread holds two queries.
template <int kBlockN>
struct QueryRows {
  __device__ __forceinline__ void set(int row, const RowStats<kBlockN>& stats, int query) {
    lses[row] = stats.lse.of(query);
    deltas[row] = stats.delta.of(query);
    words[row] = stats.dropout_word.of(query);
  }

  __device__ __forceinline__ const QueryRows& of(int /*chunk*/) const { return *this; }
  __device__ __forceinline__ float lse(int i) const { return lses[i / 2 % 2]; }
  __device__ __forceinline__ float delta(int i) const { return deltas[i / 2 % 2]; }
  __device__ __forceinline__ void drop(const Dropout& dropout, int chunk, float (&p)[8]) const {
    const uint2 keys = reinterpret_cast<const uint2*>(&key_words->words[chunk / 2][lane() % 4])[chunk % 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) dropout.apply(words[i / 2], i % 2 == 0 ? keys.x : keys.y, p[i], p[i + 4]);
  }

  float lses[2], deltas[2];
  std::uint32_t words[2];
  const KeyWords<kBlockN>* key_words;
};

template <Dtype kType, Extras kExtras, int kBlockM, class Stats>
__device__ __forceinline__ void softmax_backward(PAndDs<kBlockM>& result, const Problem& problem,
                                                 const Accumulator<kBlockM>& scores, const Accumulator<kBlockM>& dp,
                                                 const Stats& stats) {
  constexpr bool kDropout = kExtras != Extras::kNone;
  constexpr bool kSoftcap = kExtras == Extras::kSoftcapAndDropout;
#pragma unroll
  for (int chunk = 0; chunk < kBlockM / 16; ++chunk) {
    if (kDropout && chunk % 2 == 0 && chunk > 0) stop_hoisting(problem.heads, -chunk);
    const auto& queries = stats.of(chunk);
    const float* s_chunk = scores.values + (8 * chunk);
    const float* dp_chunk = dp.values + (8 * chunk);

    // Recompute P, and start on dS = P * (dP - delta).
    float p[8];
    float ds[8];
    float capped[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kSoftcap) capped[i] = fast_tanh(s_chunk[i] * problem.softcap_scale);
      float exponent = ((kSoftcap ? capped[i] : s_chunk[i]) * problem.scale_log2) - queries.lse(i);
      if constexpr (kSoftcap) exponent += s_chunk[i] * FLT_MIN;  // 0, unless the score is masked
      p[i] = fast_exp2(exponent);
      ds[i] = p[i] * (kDropout ? queries.delta(i) : dp_chunk[i] - queries.delta(i));
    }
    // With dropout, dS = dropped(P) * dP - P * delta, and dV needs dropped(P).
    if constexpr (kDropout) stats.drop(problem.dropout, chunk, p);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kDropout) ds[i] = (p[i] * dp_chunk[i]) - ds[i];
      if constexpr (kSoftcap) ds[i] *= 1 - (capped[i] * capped[i]);
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      result.p.pairs[(4 * chunk) + pair] = pack_pair<kType>(p[2 * pair], p[(2 * pair) + 1]);
      result.ds.pairs[(4 * chunk) + pair] = pack_pair<kType>(ds[2 * pair], ds[(2 * pair) + 1]);
    }
  }
}

// dS from a P that is already in 16 bits, as unfused attention has it too. Without dropout or a soft cap.
template <Dtype kType, int kBlockM>
__device__ __forceinline__ Fragment<kBlockM> ds_from(const Fragment<kBlockM>& p, const Accumulator<kBlockM>& dp,
                                                     const RowStats<kBlockM>& stats) {
  Fragment<kBlockM> ds;
#pragma unroll
  for (int chunk = 0; chunk < kBlockM / 16; ++chunk) {
    const auto delta = stats.delta.mine(chunk);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int at = (4 * chunk) + pair;
      const int column = pair / 2 * 2;
      const Floats<2> both = decode(Stored<kType, 2>{p.pairs[at]});
      ds.pairs[at] =
          pack_pair<kType>(both[0] * (dp[2 * at] - delta[column]), both[1] * (dp[(2 * at) + 1] - delta[column + 1]));
    }
  }
  return ds;
}

}  // namespace mfuse::kernels::attention
