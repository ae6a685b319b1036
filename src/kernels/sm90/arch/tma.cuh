// Moves tiles: from global to shared memory with TMA, and from registers to shared or global memory with stmatrix.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "kernels/sm90/arch/wgmma.cuh"

namespace mfuse::kernels::sm90 {

__device__ __forceinline__ std::uint64_t* mbarrier_of(Barrier& barrier) {
  return reinterpret_cast<std::uint64_t*>(&barrier);
}

// Called by one thread, after arrive_and_expect_tx on `full`. The map's box is one panel, and `outer` are the
// coordinates that follow the column.
template <int kRows, int kColumns, class... Coordinates>
__device__ __forceinline__ void tma_load(SmemTile<kRows, kColumns>& tile, Barrier& full, const CUtensorMap& map,
                                         int column, Coordinates... outer) {
  constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
#pragma unroll
  for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
    cute::SM90_TMA_LOAD::copy(&map, mbarrier_of(full), kHint, tile.rows[panel], column + (panel * kPanelColumns),
                              outer...);
  }
}

// Starts bringing such a tile into L2.
template <int kColumns, class... Coordinates>
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, Coordinates... outer) {
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    cute::SM90_TMA_LOAD::PREFETCH::copy(&map, column, outer...);
  }
}

// A load of contiguous bytes: a bulk copy, which needs no tensor map.
template <class T>
__device__ __forceinline__ void tma_load(T& target, Barrier& full, const T* source) {
  static_assert(sizeof(T) % 16 == 0, "TMA moves multiples of 16 bytes");
  cute::SM90_BULK_COPY_G2S::copy(source, mbarrier_of(full), &target, sizeof(T));
}

// The byte offset of a row's 16-byte chunk within a panel, under the 128-byte swizzle.
__device__ __forceinline__ int swizzled_offset(int row, int chunk) {
  return (row * kSwizzleBytes) + ((chunk ^ (row % 8)) * 16);
}

// Writes one panel of the warp's 16 rows, swizzled, at `rows` in shared memory.
template <int kColumns>
__device__ __forceinline__ void stmatrix_panel(char* rows, const Fragment<kColumns>& fragment, int panel) {
#pragma unroll
  for (int step = 0; step < kPanelColumns / 16; ++step) {
    if ((panel * kPanelColumns) + (16 * step) >= kColumns) break;
    const std::uint32_t* pairs = fragment.pairs + (panel * kPanelColumns / 4) + (4 * step);
    auto& target = *reinterpret_cast<cute::uint128_t*>(rows + swizzled_offset(lane() % 16, (2 * step) + (lane() / 16)));
    cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3], target);
  }
}

using WarpScratch = SmemTile<kWarpRows, kPanelColumns>;

// Stores the first `rows` of the warp's 16 rows to global memory, and of each the first `columns`, a multiple of 8.
// They pass through the warp's scratch, so that each store covers whole 128-byte lines.
template <int kColumns>
__device__ __forceinline__ void store_rows(const Fragment<kColumns>& fragment, WarpScratch& scratch, char* target,
                                           std::int64_t stride_bytes, int rows, int columns) {
  constexpr int kChunks = kSwizzleBytes / 16;
  constexpr int kRowsAtOnce = kWarp / kChunks;
  const int chunk = lane() % kChunks;
  const int first_row = lane() / kChunks;
  char* staged = scratch.rows[0][0];
  target += (first_row * stride_bytes) + (chunk * 16);
#pragma unroll
  for (int panel = 0; panel < ceil_div(kColumns, kPanelColumns); ++panel) {
    stmatrix_panel(staged, fragment, panel);
    __syncwarp();
    uint4 lines[kWarpRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i) {
      lines[i] = *reinterpret_cast<const uint4*>(staged + swizzled_offset(first_row + (i * kRowsAtOnce), chunk));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpRows / kRowsAtOnce; ++i) {
      if (first_row + (i * kRowsAtOnce) >= rows || (panel * kPanelColumns) + (8 * chunk) >= columns) continue;
      *reinterpret_cast<uint4*>(target + (i * kRowsAtOnce * stride_bytes) + (panel * kSwizzleBytes)) = lines[i];
    }
  }
  __syncwarp();  // or the compiler takes a loop that ends here for divergent, and leaves the uniform registers
}

// The same with no shared memory. Each quad transposes 4 x 4 pairs, so that its stores cover 64 bytes of a row.
template <int kColumns>
__device__ __forceinline__ void store_rows_by_shuffles(const Fragment<kColumns>& fragment, char* target,
                                                       std::int64_t stride_bytes, int rows, int columns) {
  const auto exchange = [](std::uint32_t& low, std::uint32_t& high, int distance) {
    const bool is_upper = (lane() & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kFullMask, is_upper ? low : high, distance);
    low = is_upper ? received : low;
    high = is_upper ? high : received;
  };
  target += (lane() / 4 * stride_bytes) + (lane() % 4 * 16);
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t* pairs = fragment.pairs + (column / 4) + half;
      uint4 words{pairs[0], pairs[2], pairs[4], pairs[6]};
      exchange(words.x, words.y, 1);
      exchange(words.z, words.w, 1);
      exchange(words.x, words.z, 2);
      exchange(words.y, words.w, 2);
      if ((lane() / 4) + (8 * half) >= rows || column + (lane() % 4 * 8) >= columns) continue;
      *reinterpret_cast<uint4*>(target + (8 * half * stride_bytes) + (2 * column)) = words;
    }
  }
  __syncwarp();
}

}  // namespace mfuse::kernels::sm90
