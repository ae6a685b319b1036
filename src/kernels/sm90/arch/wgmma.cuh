// wgmma on 16-bit operands, over CuTe's instruction wrappers.
//
// A "panel" is 64 columns of a tile in shared memory: one 128-byte swizzle atom wide, and the box of one TMA copy.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>
#include <type_traits>
#include <utility>

#include "kernels/sm90/arch/barrier.cuh"
#include "kernels/sm90/arch/tensor_map.h"

namespace mfuse::kernels::sm90 {

using cute::SM90::GMMA::Major;  // K: the reduction runs along each row of a tile. MN: down each column.

constexpr int kWgmmaM = 64;    // rows of one wgmma
constexpr int kWarpRows = 16;  // of which each warp holds this many
constexpr int kWgmmaK = 16;    // reduction length of one wgmma
constexpr int kPanelColumns = kSwizzleBytes / 2;

// A wgmma operand in shared memory.
template <Major kMajor, int kTileRows>
struct SmemOperand {
  // The matrix descriptor of the `step`th slice of kWgmmaK along K.
  __device__ __forceinline__ std::uint64_t operator[](int step) const {
    constexpr int kPanelBytes = kTileRows * kSwizzleBytes;
    constexpr int kStepsInPanel = kPanelColumns / kWgmmaK;
    const int offset = kMajor == Major::K ? (step / kStepsInPanel * kPanelBytes) + (step % kStepsInPanel * kWgmmaK * 2)
                                          : step * kWgmmaK * kSwizzleBytes;
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : kPanelBytes / 16;
    descriptor.bitfield.stride_byte_offset_ = 8 * kSwizzleBytes / 16;
    descriptor.bitfield.layout_type_ = static_cast<std::uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    descriptor.reg32_[0] += start + (offset / 16);
    return descriptor;
  }

  std::uint32_t start;  // in units of 16 bytes
};

// A 16-bit matrix in shared memory, as swizzled panels of 64 columns.
template <int kRows, int kColumns>
struct alignas(8 * kSwizzleBytes) SmemTile {
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0, "a tile is made of whole swizzle patterns");
  static constexpr int kPanels = kColumns / kPanelColumns;

  // The operand that starts at this row (a multiple of 8) and this panel.
  template <Major kMajor>
  __device__ __forceinline__ SmemOperand<kMajor, kRows> operand(int row = 0, int panel = 0) const {
    constexpr std::uint32_t kOffsetInBlock = 0x3FFFF;  // in a cluster, the higher bits name the block
    return {(cute::cast_smem_ptr_to_uint(rows[panel][row]) & kOffsetInBlock) / 16};
  }

  char rows[kPanels][kRows][kSwizzleBytes];
};

// Room for this many columns, in whole panels.
template <int kRows, int kColumns>
using PaddedTile = SmemTile<kRows, ceil_div(kColumns, kPanelColumns) * kPanelColumns>;

// A thread's registers of a 64 x kN fp32 accumulator.
// Element 4 * g + 2 * r + c lies in row 16 * warp + lane / 4 + 8 * r and column 8 * g + 2 * (lane % 4) + c.
template <int kN>
struct Accumulator {
  static constexpr int kCount = kN / 2;
  __device__ __forceinline__ float& operator[](int i) { return values[i]; }
  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
  float values[kCount];
};

// The same elements in 16 bits: pair i holds elements 2 * i and 2 * i + 1. This is also the layout of an A operand in
// registers, so one GEMM's result can feed the next.
template <int kN>
struct Fragment {
  std::uint32_t pairs[kN / 4];
};

template <Dtype kType>
__device__ __forceinline__ std::uint32_t pack_pair(float low, float high) {
  if constexpr (kType == Dtype::kFloat16) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

template <Dtype kType, int kN>
__device__ __forceinline__ Fragment<kN> to_fragment(const Accumulator<kN>& acc, float factor = 1) {
  Fragment<kN> fragment;
#pragma unroll
  for (int i = 0; i < kN / 4; ++i) fragment.pairs[i] = pack_pair<kType>(acc[2 * i] * factor, acc[(2 * i) + 1] * factor);
  return fragment;
}

template <Dtype kType, int kN, Major kMajorA, Major kMajorB>
struct WgmmaAtoms;

#define MFUSE_WGMMA_OF(TYPE, NAME, N)                                                    \
  template <Major kMajorA, Major kMajorB>                                                \
  struct WgmmaAtoms<Dtype::TYPE, N, kMajorA, kMajorB> {                                  \
    using SS = cute::SM90::GMMA::MMA_64x##N##x16_F32##NAME##NAME##_SS<kMajorA, kMajorB>; \
    using RS = cute::SM90::GMMA::MMA_64x##N##x16_F32##NAME##NAME##_RS<kMajorA, kMajorB>; \
  };
#define MFUSE_WGMMA(N) MFUSE_WGMMA_OF(kFloat16, F16, N) MFUSE_WGMMA_OF(kBfloat16, BF16, N)
MFUSE_WGMMA(32)
MFUSE_WGMMA(64)
MFUSE_WGMMA(96)
MFUSE_WGMMA(128)
MFUSE_WGMMA(192)
MFUSE_WGMMA(256)

// Keeps the compiler from moving a use of these registers across this point.
template <int kN>
__device__ __forceinline__ void fence_operand(Accumulator<kN>& acc) {
#pragma unroll
  for (int i = 0; i < Accumulator<kN>::kCount; ++i) cute::warpgroup_fence_operand(acc[i]);
}

template <int kN>
__device__ __forceinline__ void fence_operand(Fragment<kN>& fragment) {
#pragma unroll
  for (int i = 0; i < kN / 4; ++i) cute::warpgroup_fence_operand(fragment.pairs[i]);
}

template <class Atom, int kN, int... kIndex, class... Operands>
__device__ __forceinline__ void issue(Accumulator<kN>& acc, bool accumulate, std::integer_sequence<int, kIndex...>,
                                      Operands... operands) {
  using cute::SM90::GMMA::ScaleOut;
  Atom::fma(operands..., acc.values[kIndex]..., accumulate ? ScaleOut::One : ScaleOut::Zero);
}

// SS form: issues acc = a @ b over kK, or acc += a @ b, as one commit group.
template <Dtype kType, int kK, int kN, Major kMajorA, int kRowsA, Major kMajorB, int kRowsB>
__device__ __forceinline__ void wgmma_async(Accumulator<kN>& acc, SmemOperand<kMajorA, kRowsA> a,
                                            SmemOperand<kMajorB, kRowsB> b, bool accumulate) {
  using Atom = typename WgmmaAtoms<kType, kN, kMajorA, kMajorB>::SS;
  fence_operand(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kK / kWgmmaK; ++step) {
    issue<Atom>(acc, accumulate || step > 0, std::make_integer_sequence<int, kN / 2>(), a[step], b[step]);
  }
  cute::warpgroup_commit_batch();
}

// RS form: issues acc += a @ b as one commit group. `a` must not change until the group has finished.
template <Dtype kType, int kK, int kN, Major kMajorB, int kRowsB>
__device__ __forceinline__ void wgmma_async(Accumulator<kN>& acc, Fragment<kK>& a, SmemOperand<kMajorB, kRowsB> b) {
  using Atom = typename WgmmaAtoms<kType, kN, Major::K, kMajorB>::RS;
  fence_operand(a);
  fence_operand(acc);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kK / kWgmmaK; ++step) {
    const std::uint32_t* pairs = a.pairs + (4 * step);
    issue<Atom>(acc, true, std::make_integer_sequence<int, kN / 2>(), pairs[0], pairs[1], pairs[2], pairs[3], b[step]);
  }
  cute::warpgroup_commit_batch();
}

// Waits for all but the latest kPending commit groups. `results` are the registers that the finished groups used.
template <int kPending, class... Results>
__device__ __forceinline__ void wgmma_wait(Results&... results) {
  cute::warpgroup_wait<kPending>();
  (fence_operand(results), ...);
}

}  // namespace mfuse::kernels::sm90
