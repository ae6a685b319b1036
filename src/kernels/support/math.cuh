// One-instruction approximations (about one unit in the last place), without the library's care for subnormals.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <numbers>

namespace mfuse::kernels {

constexpr float kLog2E = std::numbers::log2e_v<float>;

__device__ __forceinline__ float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * kLog2E); }

__device__ __forceinline__ float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0F / x;
#endif
}

}  // namespace mfuse::kernels
