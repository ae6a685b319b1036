// From Hopper on, a kernel can be set up while the one before it in the stream is still finishing.
#pragma once

#include <map>
#include <utility>

#include "kernels/support/device.cuh"

namespace mfuse::kernels {

// While one lives, launch_early on this thread is what it says, and otherwise an ordinary launch. A profiler would
// count the wait as the kernel's own time, so only a replay that is not being profiled asks for it.
class EarlyLaunches {
 public:
  explicit EarlyLaunches(bool wanted) { wanted_ = wanted; }
  EarlyLaunches(const EarlyLaunches&) = delete;
  EarlyLaunches& operator=(const EarlyLaunches&) = delete;
  EarlyLaunches(EarlyLaunches&&) = delete;
  EarlyLaunches& operator=(EarlyLaunches&&) = delete;
  ~EarlyLaunches() { wanted_ = false; }

  static bool are_wanted() { return wanted_; }

 private:
  static inline thread_local bool wanted_ = false;
};

// A kernel that launch_early starts must call this before it touches global memory.
__device__ __forceinline__ void await_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" : : : "memory");
#endif
}

#ifdef __CUDACC__
// What counts is the architecture that the kernel was compiled for, which may be older than the device.
inline bool awaits_previous_kernel(const void* kernel) {
  thread_local std::map<std::pair<const void*, int>, bool> answers;
  int device = 0;
  check(cudaGetDevice(&device));
  const auto [answer, is_new] = answers.try_emplace({kernel, device});
  if (is_new) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel));
    answer->second = attributes.ptxVersion >= 90;
  }
  return answer->second;
}
#endif

template <class Params>
void launch_early(void (*kernel)(Params), const Launch& how, const Params& params) {
#ifdef __CUDACC__
  if (EarlyLaunches::are_wanted() && awaits_previous_kernel(reinterpret_cast<const void*>(kernel))) {
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    launch(kernel, how, params, &early);
    return;
  }
#endif
  launch(kernel, how, params);
}

}  // namespace mfuse::kernels
