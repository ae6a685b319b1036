// Reductions over a team of adjacent threads whose size is known only at run time (CUB's are sized at compile time).
#pragma once

#include "kernels/support/device.cuh"

namespace mfuse::kernels {

// A team is a power of two up to a warp, or whole warps. Every thread of the block must make the same calls, and every
// thread of a team receives the same result.
class Team {
 public:
  __device__ explicit Team(int size) : size_(size), first_warp_(threadIdx.x / size * size / kWarp) {}

  __device__ float2 sum(float2 value) {
    return reduce<true>(value, [](float a, float b) { return a + b; });
  }
  __device__ float sum(float value) {
    return reduce<false>({value, 0}, [](float a, float b) { return a + b; }).x;
  }
  __device__ float max(float value) {
    return reduce<false>({value, 0}, [](float a, float b) { return fmaxf(a, b); }).x;
  }

 private:
  // Two buffers in turn: a fast warp can then start the next reduction while a slow one still reads this one.
  __device__ float2* next_buffer() {
    __shared__ float2 buffers[2][kWarp];
    turn_ ^= 1;
    return buffers[turn_];
  }

  template <bool kPair, class Combine>
  __device__ __forceinline__ float2 reduce(float2 value, Combine combine) {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      if (distance >= size_) continue;
      value.x = combine(value.x, __shfl_xor_sync(kWholeWarp, value.x, distance));
      if constexpr (kPair) value.y = combine(value.y, __shfl_xor_sync(kWholeWarp, value.y, distance));
    }
    if (size_ <= kWarp) return value;

    float2* per_warp = next_buffer();
    if (threadIdx.x % kWarp == 0) per_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = per_warp[first_warp_];
#pragma unroll 4
    for (int warp = 1; warp < size_ / kWarp; ++warp) {
      const float2 other = per_warp[first_warp_ + warp];
      value.x = combine(value.x, other.x);
      if constexpr (kPair) value.y = combine(value.y, other.y);
    }
    return value;
  }

  int size_;
  unsigned first_warp_;
  int turn_ = 0;
};

}  // namespace mfuse::kernels
