// The arithmetic that the convolution and the gated norm share. In both, adjacent lanes of one warp hold a head.
#pragma once

#include "kernels/support/activations.cuh"
#include "kernels/support/device.cuh"
#include "kernels/support/pack.cuh"
#include "mfuse/linear_attention.h"

namespace mfuse::kernels {

static_assert(MFUSE_MOST_HEAD_BYTES == kWarp * 16);

// Sums each of the values over a head of `lanes` threads, a power of two. The whole warp must call it.
template <int kCount>
__device__ __forceinline__ Floats<kCount> head_sums(Floats<kCount> values, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(kFullMask, values[i], distance);
  }
  return values;
}

template <int kCount>
__device__ __forceinline__ float dot(const Floats<kCount>& a, const Floats<kCount>& b) {
  float sum = a[0] * b[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) sum += a[i] * b[i];
  return sum;
}

__device__ __forceinline__ float inverse_root(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / std::sqrt(x);
#endif
}

// In 16 bits, without the terms that sigmoid_gated has for GELU: these kernels have few instructions to spare.
template <Dtype kType>
__device__ __forceinline__ ValueAndDerivative silu(float x) {
  if constexpr (kType == Dtype::kFloat32) {
    return sigmoid_gated<true>(x, 1, 0);
  } else {
    const float gate = fast_reciprocal(1 + fast_exp2(x * -kLog2E));
    const float value = x * gate;
    return {value, gate + (value - (value * gate))};
  }
}

// For a parameter, which may start anywhere: a view of FSDP's flat parameter does.
__device__ __forceinline__ float element_of(const Operand& vector, int index) {
  return load_any<1>(vector.dtype, vector.data, index)[0];
}

}  // namespace mfuse::kernels
