// What a pass needs that holds a tile of queries and loops over the keys: their range, their mask and their dropout.
// A thread holds a quarter of each of two rows of S; its quad holds the rest.
#pragma once

#include "kernels/sm90/attention/tiling.cuh"

namespace mfuse::kernels::attention {

// They are visited downwards from the one that starts at `last_key`.
struct KeyTiles {
  int last_key, count;
};

// The tiles that cover the spans of these queries, and at least one. Called by a whole warp.
template <int kBlockM, int kBlockN>
__device__ __forceinline__ KeyTiles key_tiles_of(const Problem& problem, int batch, int first_query) {
  Span all{problem.keys, 0};
#pragma unroll 2
  for (int row = 0; row < kBlockM; row += kWarp) {
    const Span span = problem.span(batch, first_query + row + lane());
    if (!span.empty()) all = {min(all.first, span.first), max(all.end, span.end)};
  }
  const int end = __reduce_max_sync(kFullMask, all.end);
  const int first = end == 0 ? 0 : __reduce_min_sync(kFullMask, all.first) & ~15;  // dropout pairs keys within 16
  const int count = max(1, ceil_div(end - first, kBlockN));
  return {first + ((count - 1) * kBlockN), count};
}

// Dropout's words for a tile of keys, laid out so that each thread of a quad reads its own without bank conflicts.
template <int kBlockN>
struct KeyWords {
  // Called by a whole warp.
  __device__ __forceinline__ void fill(std::uint64_t seed, std::uint32_t kv_head, int first_key) {
    if (lane() >= kBlockN / 4) return;
    const int chunk = (lane() / 8 * 2) + (lane() % 2);
    reinterpret_cast<uint2*>(words)[lane()] =
        Dropout::key_words(seed, kv_head, first_key + (16 * chunk) + (lane() & 6));
  }

  uint4 words[kBlockN / 32][4];  // x and y for the thread's columns of 16 keys, z and w for the next 16
};

struct RowSpans {
  // Only a tile at the edge of some row's span needs masking.
  template <int kBlockN>
  __device__ __forceinline__ void mask(Accumulator<kBlockN>& scores, int first_key) const {
    const bool needs_mask =
        max(rows[0].first, rows[1].first) > first_key || min(rows[0].end, rows[1].end) < first_key + kBlockN;
    if (!__any_sync(kFullMask, needs_mask)) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const std::uint32_t seen =
          columns_before<kBlockN>(rows[row].end - first_key) & ~columns_before<kBlockN>(rows[row].first - first_key);
#pragma unroll
      for (int i = 0; i < kBlockN / 4; ++i) {
        if ((seen & (1U << i)) == 0) scores[(i / 2 * 4) + (2 * row) + (i % 2)] = -INFINITY;
      }
    }
  }

  // A bit for each of the thread's columns that lies before this one.
  template <int kBlockN>
  static __device__ __forceinline__ std::uint32_t columns_before(int column) {
    column = min(max(column, 0), kBlockN);
    const int count = (column / 8 * 2) + min(max((column % 8) - (2 * (lane() % 4)), 0), 2);
    return __funnelshift_lc(~0U, 0, count);
  }

  Span rows[2];
};

}  // namespace mfuse::kernels::attention
