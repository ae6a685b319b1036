// Lists the tiles of queries that see a tile of keys, for the producer warp of a pass that loops over them.
#pragma once

#include "kernels/sm90/attention/backward_workspace.cuh"

namespace mfuse::kernels::attention {

// One KV tile with one tile of queries.
struct alignas(16) BackwardStep {
  static constexpr int kNoMore = -1;
  [[nodiscard]] __device__ bool is_last_contribution() const { return rank == contributions - 1; }
  [[nodiscard]] __device__ bool has_later_contribution() const { return rank < contributions - 1; }

  int index;          // of the query tile in the workspace
  int rank;           // this KV tile's position among the contributions
  int contributions;  // to this query tile's dQ; 0 if this step makes none
  int needs_mask;
};

// Each lane looks at one query tile, so a whole warp uses this.
template <int kBlockN>
struct QuerySteps {
  // Calls begin(steps), and then body(head, query_tile, step) for each of the heads that share the keys, from the last
  // query tile down. Under a causal mask, the blocks of a head then work on the same query tile at the same time. Keys
  // that no query sees get one fully masked tile, which gives them their gradients of zero.
  template <class Begin, class Body>
  __device__ __forceinline__ void run(Begin begin, Body body) const {
    int seen = 0;
#pragma unroll 1
    for (int top = workspace.query_tiles - 1; top >= 0; top -= kWarp) seen += __popc(seen_below(top));
    begin(max(seen, 1) * workspace.part_heads);

    unsigned stand_in = seen == 0 ? 1 : 0;
#pragma unroll 1
    for (int top = workspace.query_tiles - 1; top >= 0; top -= kWarp, stand_in = 0) {
      for (unsigned remaining = seen_below(top) | stand_in; remaining != 0; remaining &= remaining - 1) {
        const int query_tile = top + 1 - __ffs(remaining);
        const BackwardStep step = step_for(query_tile);
#pragma unroll 1
        for (int member = 0; member < workspace.part_heads; ++member)
          body((keys.head * workspace.part_heads) + member, query_tile, step);
      }
    }
  }

  // Bit i says whether query tile `top - i` sees the keys.
  [[nodiscard]] __device__ __forceinline__ unsigned seen_below(int top) const {
    return __ballot_sync(kFullMask, top >= lane() && step_for(top - lane()).contributions > 0);
  }

  [[nodiscard]] __device__ __forceinline__ BackwardStep step_for(int query_tile) const {
    const KeyRange range = workspace.key_ranges[(keys.batch * workspace.query_tiles) + query_tile];
    if (keys.tile < range.first_tile || keys.tile > range.last_tile) return {0, 0, 0, 1};
    const bool needs_mask = range.common.first > keys.tile * kBlockN || range.common.end < (keys.tile + 1) * kBlockN;
    return {0, keys.tile - range.first_tile, range.last_tile - range.first_tile + 1, needs_mask};
  }

  const BackwardWorkspace& workspace;
  TileOrder::TileIndex keys;  // its head counts the parts of KV heads
};

}  // namespace mfuse::kernels::attention
