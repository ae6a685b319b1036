// Sums dQ over the KV tiles, which different blocks work on.
//
// The first KV tile stores its contribution in an fp32 workspace, and the middle ones add theirs with TMA reductions.
// The last one fetches the sum, adds its own in registers, and writes dQ. So the workspace needs no clearing, and dQ no
// postprocessing kernel. A semaphore counts the contributions. A tile waits only for lower tiles, which were claimed
// before it, so there is no deadlock. In deterministic mode the middle tiles also wait for each other, in order.
#pragma once

#include "kernels/sm90/attention/query_steps.cuh"

namespace mfuse::kernels::attention {

// The barriers of a DqAccum in shared memory, which a consumer warpgroup fills in each step and its DqReducer drains.
struct DqBuffer {
  __device__ void init() {
    pipeline.init(1, kWarpgroup);
    fetched.init(1);
  }

  Pipeline<1> pipeline;
  Barrier fetched;  // the buffer holds the sum of all earlier contributions
};

class DqReducer {
 public:
  __device__ DqReducer(const BackwardWorkspace& workspace, bool deterministic, int warpgroup, DqAccum& staged,
                       DqBuffer& buffer)
      : workspace_(workspace), deterministic_(deterministic), warpgroup_(warpgroup), staged_(staged), buffer_(buffer) {}

  __device__ __forceinline__ void reduce(const BackwardStep& step, std::uint32_t index) {
    const std::int64_t half = (std::int64_t{step.index} * kBackwardConsumers) + warpgroup_;
    DqAccum* sum = workspace_.dq_accum + half;
    int* semaphore = workspace_.semaphores + half;

    // A middle contribution waits for the first one's store; the last, or a deterministic one, for all before it.
    if (step.rank > 0) wait_for(semaphore, deterministic_ || step.is_last_contribution() ? step.rank : 1);
    // The last one needs the sum in shared memory.
    if (step.rank > 0 && step.is_last_contribution()) {
      buffer_.fetched.arrive_and_expect_tx(sizeof(DqAccum));
      tma_load(staged_, buffer_.fetched, sum);
    }

    // Wait for the consumer. If it has written dQ itself, nothing is left to do.
    buffer_.pipeline.consumer_wait(index);
    if (!step.has_later_contribution()) {
      buffer_.pipeline.empty_barrier(index).arrive();
      return;
    }

    // Store or add the contribution, free the buffer, and count the contribution once it is visible.
    const std::uint32_t source = cute::cast_smem_ptr_to_uint(&staged_);
    if (step.rank == 0) {
      cute::SM90_BULK_COPY_S2G::copy(&staged_, sum, sizeof(DqAccum));
    } else {
      asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sum), "r"(source),
                   "n"(sizeof(DqAccum))
                   : "memory");
    }
    cute::tma_store_arrive();
    cute::tma_store_wait<0>();  // until the buffer has been read
    buffer_.pipeline.empty_barrier(index).arrive();
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");  // until the sum has been written
    fence_async_global();
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(semaphore) : "memory");
  }

 private:
  static __device__ __forceinline__ void fence_async_global() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  static __device__ __forceinline__ int load_acquire(const int* address) {
    int found = 0;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(found) : "l"(address) : "memory");
    return found;
  }

  static __device__ __forceinline__ void wait_for(const int* semaphore, int count) {
    while (load_acquire(semaphore) < count) {
    }
    fence_async_global();
  }

  const BackwardWorkspace& workspace_;
  const bool deterministic_;
  const int warpgroup_;
  DqAccum& staged_;
  DqBuffer& buffer_;
};

}  // namespace mfuse::kernels::attention
