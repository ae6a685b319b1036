// The gated delta rule on Hopper, in chunks of 64 tokens (Yang et al., 2025). It is exact: nothing is truncated.
//
// One chunk. Let G be the running sum of g, D[i][j] = exp(G[i] - G[j]) the decay between two tokens, and S the state at
// the chunk's start. A token's update depends on the earlier ones, which is a triangular system:
//
//     A  = beta * D * (K @ K^T), below the diagonal      T = (I + A)^-1
//     P  = scale * D * (Q @ K^T), on and below it
//     U  = T @ (beta * (V - carried * K @ S))            carried = exp(G)
//     O  = scale * carried * Q @ S + P @ U
//     S' = carried[last] * S + K^T @ (remaining * U)     remaining = exp(G[last] - G)
//
// Kernels. Only the last three lines need S, and only they run in sequence.
//
//     prepare.cu      T, P and the gates, for all chunks at once. They are kept for the backward pass
//     scan.cu         the loop over chunks. The backward pass runs it again for S and U, and beside it in reverse for
//                     dS' and dZ = T^T @ dU
//     gradients.cu    dQ, dK, dV, dg and dbeta from those four, for all chunks at once
//
// What one kernel leaves for the next lies in global memory as it will in shared memory, so one bulk copy moves it.
// A sequence's last chunk may reach into the next document. Those tokens have gates of zero, and so no effect.
#pragma once

#include "kernels/sm90/arch/launch.cuh"
#include "kernels/sm90/arch/tma.cuh"
#include "kernels/sm90/delta/problem.h"
#include "kernels/support/math.cuh"
#include "kernels/support/pack.cuh"

namespace mfuse::kernels::delta {

using namespace sm90;

constexpr Dtype kType = Dtype::kBfloat16;  // fp16 lacks the range for a state

using KeyTile = SmemTile<kChunk, kKeyColumns>;
using ValueTile = SmemTile<kChunk, kSlice>;
using StateTile = SmemTile<kSlice, kKeyColumns>;  // transposed, as the scan holds it
using Square = Accumulator<kChunk>;

struct alignas(16) Gates {
  float log_decay[kChunk];  // G, in base 2
  float carried[kChunk], remaining[kChunk], beta[kChunk];
  float query[kChunk];  // scale * carried
};

struct Matrices {
  // T, and what rounding it has lost. With repeated keys and a beta near 2, its entries are large and cancel.
  SmemTile<kChunk, kChunk> inverse[2];
  SmemTile<kChunk, kChunk> scores;  // P
};

// Each is slots x heads.
struct Chunks {
  explicit Chunks(const Problem& problem)
      : matrices(static_cast<Matrices*>(problem.chunks)),
        gates(reinterpret_cast<Gates*>(matrices + (std::int64_t{problem.slots} * problem.heads))) {}

  Matrices* matrices;
  Gates* gates;
};

// dg has the term sum(S * dS'). Where the decay is slow, that term is large, and bf16 would double dg's error. So each
// element keeps the next four bits of its mantissa too, in the order of the scan's accumulator.
struct LowBits {
  static constexpr int kPerWord = 8;

  static __device__ __forceinline__ std::uint32_t of(const float* elements) {
    const auto second_bytes = [](const float* four) {
      const auto of_two = [](const float* two) {
        return __byte_perm(__float_as_uint(two[0]), __float_as_uint(two[1]), 0x51);
      };
      return __byte_perm(of_two(four), of_two(four + 2), 0x5410);
    };
    return ((second_bytes(elements) >> 4) & 0x0F0F0F0FU) | (second_bytes(elements + 4) & 0xF0F0F0F0U);
  }

  // Read with a sign, the bits also undo a rounding up. What lies below them is taken at its mean. A tie that was
  // rounded down reads as one that was rounded up, which would step below zero, to a NaN.
  static __device__ __forceinline__ float restored(float rounded, std::uint32_t word, int i) {
    const int bits = static_cast<int>(word << (28 - (8 * (i % 4)) - (4 * (i / 4)))) >> 28;
    return rounded == 0 ? 0 : __int_as_float(__float_as_int(rounded) + (bits * 0x1000) + 0x800);
  }

  uint4 of_thread[StateTile::kPanels][kWarpgroup];
};

// The backward workspace has slots x heads x slices of these.
struct Scanned {
  StateTile state, state_grad;       // S and dS'
  SmemTile<kSlice, kChunk> updates;  // U^T
  LowBits state_bits, state_grad_bits;
};

// In a sequence of a few tokens that term is nearly all of dg. So in a first or last chunk, where one factor is the
// user's, the scan computes it in fp32. These follow the Scanned in the workspace, one for each.
struct EdgeTerms {
  float of_warp[kWarpsPerWarpgroup];
};

__device__ __forceinline__ EdgeTerms& edge_terms(const Problem& problem, int index) {
  const int count = problem.slots * problem.heads * problem.slices;
  return reinterpret_cast<EdgeTerms*>(static_cast<Scanned*>(problem.workspace) + count)[index];
}

struct Chunk {
  // `rows` is not positive for an unused slot.
  __device__ Chunk(const Sequence& sequence, int slot)
      : batch(sequence.batch),
        first(sequence.first + ((slot - sequence.first_slot) * kChunk)),
        rows(slot < sequence.first_slot ? 0 : min(sequence.end - first, kChunk)),
        is_edge(first == sequence.first || first + kChunk >= sequence.end) {}

  int batch, first, rows;
  bool is_edge;
};

// Its coordinates are column, position, head and batch.
inline CUtensorMap map_of(const Problem& problem, const TokenTensor& tensor, int heads, int columns) {
  return tensor_map(tensor.data, kType,
                    {{columns, 0, kPanelColumns},
                     {problem.positions, tensor.stride[1], kChunk},
                     {heads, tensor.stride[2], 1},
                     {problem.batch, tensor.stride[0], 1}});
}

// Where element i of a 64 x 64 accumulator lies.
__device__ __forceinline__ int warp_in_group() { return threadIdx.x / kWarp % kWarpsPerWarpgroup; }
__device__ __forceinline__ int row_of(int i) { return (warp_in_group() * kWarpRows) + (lane() / 4) + (i / 2 % 2 * 8); }
__device__ __forceinline__ int column_of(int i) { return (i / 4 * 8) + (lane() % 4 * 2) + (i % 2); }

// A gate's value at the column of element i. Neighbours share a load.
__device__ __forceinline__ float at_column(const float (&gate)[kChunk], int i) {
  const float2 pair = *reinterpret_cast<const float2*>(gate + column_of(i / 2 * 2));
  return i % 2 == 0 ? pair.x : pair.y;
}

__device__ __forceinline__ float element_of(const Fragment<kChunk>& fragment, int i) {
  return decode(Stored<kType, 2>{fragment.pairs[i / 2]})[i % 2];
}

__device__ __forceinline__ float sum_over_lanes(float value, int first_distance, int end_distance) {
#pragma unroll
  for (int distance = first_distance; distance < end_distance; distance *= 2) {
    value += __shfl_xor_sync(kFullMask, value, distance);
  }
  return value;
}

// Each lane of a warp has two neighbours of 64 values. Returns their inclusive prefix sums.
__device__ __forceinline__ float2 prefix_sums(float2 pair) {
  float through = pair.x + pair.y;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float earlier = __shfl_up_sync(kFullMask, through, distance);
    if (lane() >= distance) through += earlier;
  }
  const float before = __shfl_up_sync(kFullMask, through, 1);
  return {(lane() == 0 ? 0 : before) + pair.x, through};
}

// A bulk copy from shared memory, in the calling thread's current group.
__device__ __forceinline__ void bulk_store(void* target, const void* source, int bytes) {
  cute::SM90_BULK_COPY_S2G::copy(source, target, bytes);
}

void prepare(const Problem& problem, void* stream);
void scan(const Problem& problem, bool is_backward, void* stream);
void gradients(const Problem& problem, void* stream);

}  // namespace mfuse::kernels::delta
