// TMA on rows that end where an expert's do, and the stores that the epilogues share.
#pragma once

#include "kernels/sm90/experts/tiles.cuh"

namespace mfuse::kernels::sm90::experts {

// TMA stops only at the end of an axis, and an expert's rows end anywhere. So a RaggedMap has the rows twice, with one
// stride. A box with n rows left starts n before the end of the first such axis, and the second moves it to its place.
// Beyond those rows, loads give zeros and stores are dropped. A last axis takes the first one's length off the address,
// by wrapping around at 2^64. Shifting the base would be simpler, but a load that is cut short needs it to be mapped.
struct RaggedCoord {
  static constexpr int kLength = 1 << 30;
  int column, row, shift;
  int wrap = kLength;
};

template <int kRows>
struct RaggedMap {
  RaggedMap() = default;
  RaggedMap(const Operand& matrix, int rows, int columns) {
    if (!matrix) return;
    constexpr int kLength = RaggedCoord::kLength;
    const std::int64_t stride = matrix.stride[2];
    map = tensor_map(matrix.data, matrix.dtype,
                     {{columns, 0, kPanelColumns},
                      {kLength, stride, kRows},
                      {rows + 1, stride, 1},
                      {kLength + 1, (std::int64_t{1} << 35) - stride, 1}});
  }

  static __device__ __forceinline__ RaggedCoord box_at(int row, int row_end, int column) {
    const int left = max(min(row_end - row, kRows), 0);
    return {column, RaggedCoord::kLength - left, row + left};
  }

  CUtensorMap map{};
};

struct StackCoord {
  int column, row, expert;
};

// A descriptor whose box is 64 x 64 of one expert's matrix.
inline CUtensorMap stack_map(const Problem& problem, const Operand& stack, int outputs) {
  if (!stack) return {};
  const int rows = problem.transposed ? problem.depth : outputs;
  const int columns = problem.transposed ? outputs : problem.depth;
  return tensor_map(stack.data, stack.dtype,
                    {{columns, 0, kPanelColumns},
                     {rows, stack.stride[2], kPanelColumns},
                     {problem.groups.count(), stack.stride[1], 1}});
}

// Both are called by one thread.
__device__ __forceinline__ void store_box(const CUtensorMap& map, const void* box, RaggedCoord at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4, %5}], [%1], %6;" ::"l"(
          &map),
      "r"(cute::cast_smem_ptr_to_uint(box)), "r"(at.column), "r"(at.row), "r"(at.shift), "r"(at.wrap),
      "l"(gemm::kEvictFirst)
      : "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, const void* box, StackCoord at) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3, %4}], [%1], %5;" ::"l"(&map),
      "r"(cute::cast_smem_ptr_to_uint(box)), "r"(at.column), "r"(at.row), "r"(at.expert), "l"(gemm::kEvictFirst)
      : "memory");
}

using Box = SmemTile<kWarpgroupM, kPanelColumns>;
constexpr int kStepsInPanel = kPanelColumns / 16;  // a step is a warp's 16 x 16 values, four pairs in each thread

// A warpgroup fills a box while TMA stores its other one.
class BoxWriter {
 public:
  using Staging = Box[kConsumers][2];

  __device__ BoxWriter(Staging& boxes, int warp)
      : boxes_(boxes[warp / kWarpsPerWarpgroup]),
        warpgroup_(warp / kWarpsPerWarpgroup),
        warp_(warp % kWarpsPerWarpgroup) {}

  __device__ __forceinline__ void write(int step, const std::uint32_t* pairs) {
    cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                  chunk((warp_ * kWarpRows) + (lane() % 16), (2 * step) + (lane() / 16)));
  }

  __device__ __forceinline__ void write_transposed(int step, const std::uint32_t* pairs) {
    cute::SM90_U16x8_STSM_T::copy(
        pairs[0], pairs[1], pairs[2], pairs[3],
        chunk((16 * step) + (lane() / 16 * 8) + (lane() % 8), (2 * warp_) + (lane() / 8 % 2)));
  }

  template <bool kTransposed = false>
  __device__ __forceinline__ void write_panel(const Fragment<kBlockN>& values, int panel) {
    gemm::with_constant<kPanels>(panel, [&](auto known) {
#pragma unroll
      for (int step = 0; step < kStepsInPanel; ++step) {
        const std::uint32_t* pairs = values.pairs + (known() * gemm::kPairsInPanel) + (4 * step);
        kTransposed ? write_transposed(step, pairs) : write(step, pairs);
      }
    });
  }

  template <class Coord>
  __device__ __forceinline__ void store(const CUtensorMap& map, Coord at) {
    fence_async_shared();
    cute::tma_store_wait<0>();  // so that after the barrier, the other box is free
    cutlass::arch::NamedBarrier::sync(kWarpgroup, warpgroup_);
    if (warp_ == 0) {
      gemm::elect_one([&] {
        store_box(map, &boxes_[current_], at);
        cute::tma_store_arrive();
      });
    }
    current_ ^= 1;
  }

  [[nodiscard]] __device__ __forceinline__ int warpgroup() const { return static_cast<int>(warpgroup_); }

 private:
  __device__ __forceinline__ cute::uint128_t& chunk(int row, int index) {
    return *reinterpret_cast<cute::uint128_t*>(boxes_[current_].rows[0][0] + swizzled_offset(row, index));
  }

  Box* boxes_;
  std::uint32_t warpgroup_;
  int warp_;
  int current_ = 0;
};

struct NoStorage {
  __device__ void init() {}
};

}  // namespace mfuse::kernels::sm90::experts
