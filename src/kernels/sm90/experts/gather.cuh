// A warp's gather of 64 columns of 64 tokens into a swizzled box, with cp.async.
#pragma once

#include "kernels/sm90/experts/boxes.cuh"

namespace mfuse::kernels::sm90::experts {

// Eight lanes copy a row's whole line, so a warp takes four rows at once.
constexpr int kRowLanes = kSwizzleBytes / 16;
constexpr int kRowsAtOnce = kWarp / kRowLanes;

struct TokenRows {
  const char* data;
  int stride;  // in bytes
};

// A box's tokens. Each group of eight lanes holds those of the 16 rows that it copies.
//
// Rows past the end repeat the last one. Their results are dropped, or they are multiplied by zeros; and where that
// makes a NaN of an infinity, the last row has already spoilt the same sum.
struct BoxTokens {
  __device__ __forceinline__ BoxTokens(const std::int32_t* tokens, int first, int end) {
    const int row = first + (lane() % kRowLanes * kRowsAtOnce) + (lane() / kRowLanes);
    if (first >= end) return;
    low = __ldg(tokens + min(row, end - 1));
    high = __ldg(tokens + min(row + kWarp, end - 1));
  }

  int low = 0, high = 0;
};

// Columns from `width` on become zeros.
__device__ __forceinline__ void gather_box(Box& box, TokenRows rows, BoxTokens tokens, int column, int width) {
  constexpr int kCopies = kWarpgroupM / kRowsAtOnce;
  column += lane() % kRowLanes * 8;
  const std::uint32_t target =
      cute::cast_smem_ptr_to_uint(&box) + swizzled_offset(lane() / kRowLanes, lane() % kRowLanes);
  // A cp.async holds its address registers until it has left the queue, so copies that share a pair take 90 cycles
  // each. To leave the compiler several pairs, the rows have one predicate, and `source` is hidden from the optimiser.
  const char* source = rows.data + (2 * std::int64_t{column});
  asm volatile("" : "+l"(source));
#pragma unroll
  for (int copy = 0; copy < kCopies; ++copy) {
    const int token = __shfl_sync(kFullMask, copy < kRowLanes ? tokens.low : tokens.high, copy % kRowLanes, kRowLanes);
    const int row = copy * kRowsAtOnce;
    asm volatile(
        "{.reg .pred outside; .reg .b64 line; setp.ge.s32 outside, %4, %5; mad.wide.s32 line, %1, %2, %3;"
        " cp.async.cg.shared.global.L2::256B [%0], [line], 16, outside;}"
        :
        : "r"((target ^ (row % 8 * 16)) + (row * kSwizzleBytes)), "r"(token), "r"(rows.stride), "l"(source),
          "r"(column), "r"(width)
        : "memory");
  }
}

}  // namespace mfuse::kernels::sm90::experts
