// What the backward pass keeps in its workspace, for each tile of queries.
#pragma once

#include "kernels/sm90/attention/tiling.cuh"

namespace mfuse::kernels::attention {

constexpr int kBackwardConsumers = 2;

// A value for each query, laid out so that a thread reads its four of 16 queries with one load.
template <class T, int kBlockM>
struct PerQuery {
  struct alignas(16) Vector {
    T values[4];
    __device__ __forceinline__ T operator[](int i) const { return values[i]; }
  };
  __device__ __forceinline__ T& of(int query) {
    return vectors[query / 16][query % 8 / 2].values[(query % 16 / 8 * 2) + (query % 2)];
  }
  __device__ __forceinline__ T of(int query) const { return const_cast<PerQuery*>(this)->of(query); }
  __device__ __forceinline__ Vector mine(int chunk) const { return vectors[chunk][lane() % 4]; }

  Vector vectors[kBlockM / 16][4];
};

// What a step needs to know of its queries, in one piece, so that one bulk copy loads it.
template <int kBlockM>
struct RowStats {
  PerQuery<float, kBlockM> lse;
  PerQuery<float, kBlockM> delta;  // rowsum(O * dO), without dropout's scale
  PerQuery<std::uint32_t, kBlockM> dropout_word;
  PerQuery<int, kBlockM> first_key, end_key;
};

// The KV tiles that contribute to a tile of queries, both ends included, and the keys that all its queries see.
struct alignas(16) KeyRange {
  int first_tile, last_tile;
  Span common;
};

// One consumer's half of a query tile's dQ, in fp32 and in the order of its registers.
struct alignas(16) DqAccum {
  static constexpr int kVectors = Accumulator<kPanelColumns>::kCount / 4;
  float4 vectors[kWarpsPerWarpgroup][kVectors][kWarp];
};

struct BackwardWorkspace {
  // `workspace` is null if only the size is wanted.
  BackwardWorkspace(const Sizes& sizes, void* workspace);

  int query_tiles;  // of one head
  // A block sums dK and dV over `part_heads` query heads. A KV head's group may be several such parts.
  int kv_parts, part_heads;
  int* tile_counter;
  KeyRange* key_ranges;  // batch x query_tiles; the next three are batch x heads x query_tiles
  int* semaphores;       // how many contributions each DqAccum holds
  void* row_stats;
  DqAccum* dq_accum;              // wide heads need none
  HeadTensor dk_parts, dv_parts;  // with more than one part
  std::int64_t bytes = 0;
};

// The kernels of the backward pass, in their order. The first fills in all of the workspace that comes before
// `dq_accum`. Then either of the next two writes the gradients.
void preprocess_backward(const Problem& problem, const BackwardWorkspace& workspace, void* stream);
void launch_backward(const Problem& problem, const BackwardWorkspace& workspace, void* stream);
void launch_wide_backward(const Problem& problem, const BackwardWorkspace& workspace, void* stream);
void sum_kv_parts(const Problem& problem, const BackwardWorkspace& workspace, void* stream);

}  // namespace mfuse::kernels::attention
