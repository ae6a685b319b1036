// What the forward and backward kernels share: TMA descriptors, the order of tiles, and the soft cap.
#pragma once

#include "kernels/sm90/arch/launch.cuh"
#include "kernels/sm90/arch/tma.cuh"
#include "kernels/sm90/attention/problem.h"

namespace mfuse::kernels::attention {

using namespace sm90;

// Their coordinates are column, position, head and batch.
inline CUtensorMap map_of(const Problem& problem, const HeadTensor& tensor, int heads, int positions, int columns,
                          int tile_rows) {
  return tensor_map(tensor.data, problem.dtype,
                    {{columns, 0, kPanelColumns},
                     {positions, tensor.row_stride, tile_rows},
                     {heads, tensor.head_stride, 1},
                     {problem.batch, tensor.batch_stride, 1}});
}

inline CUtensorMap query_map(const Problem& problem, const HeadTensor& tensor, int columns, int tile_rows) {
  return map_of(problem, tensor, problem.heads, problem.queries, columns, tile_rows);
}

inline CUtensorMap key_map(const Problem& problem, const HeadTensor& tensor, int columns, int tile_rows) {
  return map_of(problem, tensor, problem.kv_heads, problem.keys, columns, tile_rows);
}

// Maps the scheduler's tile ids to tiles. Heads are taken a section at a time, so that their data stays in L2. Within a
// section, every head's tile 0 comes before any tile 1. Under a causal mask that is longest first, so the blocks finish
// together.
class TileOrder {
 public:
  struct TileIndex {
    int batch, head, tile;
  };

  // A section has at least `rounds` tiles for each SM.
  TileOrder(int batch, int heads, int tiles, int rounds) : heads_(heads), tiles_(tiles), all_heads_(batch * heads) {
    const int least = std::max(1, rounds * sm_count() / tiles);
    section_heads_ = ceil_div(all_heads_, std::max(1, all_heads_ / least));
  }

  [[nodiscard]] __host__ __device__ int count() const { return all_heads_ * tiles_; }
  [[nodiscard]] int blocks() const { return std::min(count(), sm_count()); }

  __device__ __forceinline__ TileIndex operator[](std::uint32_t tile_id) const {
    const std::uint32_t first_head = tile_id / (section_heads_ * tiles_) * section_heads_;
    const std::uint32_t within = tile_id - (first_head * tiles_);
    const std::uint32_t heads_here = min(section_heads_, all_heads_ - first_head);
    const std::uint32_t head = first_head + (within % heads_here);
    return {static_cast<int>(head / heads_), static_cast<int>(head % heads_), static_cast<int>(within / heads_here)};
  }

 private:
  int heads_, tiles_, all_heads_, section_heads_;
};

__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int kColumns>
__device__ __forceinline__ void apply_softcap(Accumulator<kColumns>& scores, float softcap_scale) {
#pragma unroll
  for (int i = 0; i < Accumulator<kColumns>::kCount; ++i) scores[i] = fast_tanh(scores[i] * softcap_scale);
}

// Calls body(DtypeTag, head_dim) with both as constants. The head size is the variant's, and identifies it.
template <class Body>
void with_variant(const Problem& problem, Body body) {
  const auto with_head_dim = [&](auto type) {
    const auto try_one = [&](auto head_dim) {
      if (problem.variant().head_dim == head_dim()) body(type, head_dim);
    };
    [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
      (try_one(std::integral_constant<int, kVariants[kIndex].head_dim>{}), ...);
    }(std::make_index_sequence<kVariants.size()>());
  };
  if (problem.dtype == Dtype::kFloat16) return with_head_dim(DtypeTag<Dtype::kFloat16>{});
  return with_head_dim(DtypeTag<Dtype::kBfloat16>{});
}

}  // namespace mfuse::kernels::attention
