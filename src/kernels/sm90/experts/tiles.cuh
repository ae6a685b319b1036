// Turns the scheduler's tile ids into tiles. Only the device knows how many each expert has.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "kernels/sm90/experts/problem.h"
#include "kernels/sm90/gemm/epilogue.cuh"

namespace mfuse::kernels::sm90::experts {

using gemm::kBlockN;
using gemm::kConsumers;
using gemm::kPanels;
using gemm::kWarpgroupM;

constexpr int kClusterBlocks = 2;
constexpr int kClusterM = kClusterBlocks * kConsumers * kWarpgroupM;
constexpr int kBlockK = kPanelColumns;

__device__ __forceinline__ int cluster_rank() { return static_cast<int>(blockIdx.x % kClusterBlocks); }

// Which axis of the GEMM runs over an expert's rows.
enum class Ragged : std::uint8_t { kM, kK };

// A cluster's part of one expert's result. Without k-blocks, it says that no tile is left.
struct Tile {
  // The blocks take turns, so that in a tile with at most 128 rows each has only one warpgroup to run.
  [[nodiscard]] __device__ __forceinline__ int row_of(int warpgroup) const {
    return row + (((warpgroup * kClusterBlocks) + cluster_rank()) * kWarpgroupM);
  }

  int k_blocks, expert, row, row_end, column, k_first, k_end;
};

struct Tiling {
  Groups groups;
  int depth;    // K, or for Ragged::kK, M
  int columns;  // of a tile
  int tiles_n;
  int k_blocks;  // for Ragged::kM
};

// A whole warp looks for ascending ids, in 32 experts at a time.
template <Ragged kRagged>
class TileFinder {
 public:
  __device__ explicit TileFinder(const Tiling& tiling) : tiling_(tiling) {}

  [[nodiscard]] __device__ __forceinline__ int count() const {
    int tiles_m = 0;
#pragma unroll 1
    for (int expert = lane(); expert < tiling_.groups.count(); expert += kWarp) tiles_m += tiles_m_of(expert);
    return __reduce_add_sync(kFullMask, tiles_m) * tiling_.tiles_n;
  }

  __device__ __forceinline__ Tile find(int id) {
#pragma unroll 1
    for (; first_expert_ < tiling_.groups.count(); first_expert_ += kWarp) {
      const int expert = first_expert_ + lane();
      const int own = expert < tiling_.groups.count() ? tiles_m_of(expert) * tiling_.tiles_n : 0;
      int through = own;
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int earlier = __shfl_up_sync(kFullMask, through, distance);
        if (lane() >= distance) through += earlier;
      }
      const int owner = __popc(__ballot_sync(kFullMask, first_id_ + through <= id));
      if (owner < kWarp) {
        return tile_of(first_expert_ + owner, id - first_id_ - __shfl_sync(kFullMask, through - own, owner));
      }
      first_id_ += __shfl_sync(kFullMask, through, kWarp - 1);
    }
    return {};
  }

 private:
  // Ids run down a group of so many tile rows, then across, so that the tiles in flight share their operands in L2.
  static constexpr int kGroupRows = 8;

  [[nodiscard]] __device__ __forceinline__ int tiles_m_of(int expert) const {
    if constexpr (kRagged == Ragged::kK) return ceil_div(tiling_.depth, kClusterM);
    const RowRange range = tiling_.groups.rows_of(expert);
    return ceil_div(range.end - range.first, kClusterM);
  }

  [[nodiscard]] __device__ __forceinline__ Tile tile_of(int expert, std::uint32_t id) const {
    const std::uint32_t first_m = id / (kGroupRows * tiling_.tiles_n) * kGroupRows;
    const std::uint32_t within = id - (first_m * tiling_.tiles_n);
    const std::uint32_t height = min(tiles_m_of(expert) - first_m, kGroupRows);
    const auto row = static_cast<int>((first_m + (within % height)) * kClusterM);
    const auto column = static_cast<int>(within / height) * tiling_.columns;
    const RowRange range = tiling_.groups.rows_of(expert);
    if constexpr (kRagged == Ragged::kM) {
      return {tiling_.k_blocks, expert, range.first + row, range.end, column, 0, tiling_.depth};
    }
    // An expert without rows gets one k-block of zeros, and so a gradient of zeros.
    const int k_blocks = max(ceil_div(range.end - range.first, kBlockK), 1);
    return {k_blocks, expert, row, tiling_.depth, column, range.first, range.end};
  }

  const Tiling& tiling_;
  int first_expert_ = 0;
  int first_id_ = 0;
};

// Holds the cluster's latest tiles in both its blocks. `tile_index` counts the tiles that the cluster has worked on.
class TileQueue {
 public:
  __device__ void init() { pipeline_.init(1); }

  // Called by a warp, in which a lane serves each block.
  __device__ __forceinline__ void send(std::uint32_t tile_index, const Tile& tile) {
    if (lane() < kClusterBlocks) {
      Barrier& barrier = pipeline_.full_barrier(tile_index);
      Tile& target = tiles_[pipeline_.stage_of(tile_index)];
      barrier.arrive_and_expect_tx(sizeof(tile), lane());
      const auto put = [&](int Tile::* field) {
        cute::store_shared_remote(tile.*field, cute::cast_smem_ptr_to_uint(&(target.*field)),
                                  cute::cast_smem_ptr_to_uint(&barrier), lane());
      };
      put(&Tile::k_blocks), put(&Tile::expert), put(&Tile::row), put(&Tile::row_end), put(&Tile::column);
      put(&Tile::k_first), put(&Tile::k_end);
    }
    __syncwarp();
  }

  __device__ __forceinline__ const Tile& receive(std::uint32_t tile_index) {
    pipeline_.consumer_wait(tile_index);
    return received(tile_index);
  }

  [[nodiscard]] __device__ __forceinline__ const Tile& received(std::uint32_t tile_index) const {
    return tiles_[pipeline_.stage_of(tile_index)];
  }

 private:
  // A tile needs no release. It is sent when the loads of the one before it begin, and the mainloop's four stages keep
  // those within six tiles of the oldest epilogue.
  static constexpr int kLength = 16;
  Pipeline<kLength> pipeline_;
  Tile tiles_[kLength];
};

}  // namespace mfuse::kernels::sm90::experts
