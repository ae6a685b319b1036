// Stands in for CUDA's header of this name, so that a host compiler builds the kernels and a CPU runs them. It checks
// their indexing, arithmetic and barriers; it says nothing about speed or about the hardware's memory model.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl37-c,cert-dcl51-cpp): CUDA's names.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#undef __forceinline__
#define __shared__ thread_local
#define __launch_bounds__(...)
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__

extern thread_local uint3 threadIdx;
extern thread_local uint3 blockIdx;
extern thread_local dim3 blockDim;
extern thread_local dim3 gridDim;

void __syncthreads();
float __shfl_xor_sync(unsigned mask, float value, int distance);
int __shfl_sync(unsigned mask, int value, int lane);
int __shfl_up_sync(unsigned mask, int value, int distance);
unsigned __match_any_sync(unsigned mask, int value);
inline void atomicAdd(int* target, int value) { *target += value; }

using std::min;
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<unsigned>(bits)); }
inline int __ffs(int bits) { return bits == 0 ? 0 : std::countr_zero(static_cast<unsigned>(bits)) + 1; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (static_cast<unsigned long long>(high) << 32) | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((bytes >> (8 * ((selector >> (4 * i)) & 7))) & 0xff) << (8 * i);
  return result;
}

namespace emulator {
cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread_body);
}

template <class Params>
cudaError_t cudaFuncSetAttribute(void (* /*kernel*/)(Params), cudaFuncAttribute /*which*/, int /*value*/) {
  return cudaSuccess;
}

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params), const Params& params) {
  return emulator::run_grid(*config, [&] { kernel(params); });
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,cert-dcl37-c,cert-dcl51-cpp)
