// What python/mfuse/fusion/replay calls. It is not part of the C API: the two sides ship together.
#pragma once

#include <array>
#include <cstdint>

#include "mfuse/kernels.h"

namespace mfuse::kernels {

class Run;

// Adds an address to one word of a step's argument struct.
struct Patch {
  std::int64_t word, address;
};

struct Step {
  mfuse_status (*call)(const void* args, void* stream);
  const std::int64_t* args;  // a struct of kernels.h, with offsets in place of addresses
  const Patch* patches;
  std::int64_t patch_count;
  std::int64_t sums_can_wait;  // no later step touches its column sums, or their workspace
};

// One cublasLtMatmul. The functions come from the copy of cuBLASLt that PyTorch has loaded.
struct Product {
  using Matmul = int(void*, void*, const float*, const void*, void*, const void*, void*, const float*, const void*,
                     void*, void*, void*, const void*, void*, std::size_t, void*);
  using SetAttribute = int(void*, int, const void*, std::size_t);

  std::int64_t size;
  void *left, *right, *bias, *result, *workspace;
  Matmul* matmul;
  SetAttribute* set_attribute;
  void *handle, *operation, *left_layout, *right_layout, *result_layout;
  std::array<std::uint64_t, 8> algorithm;
  std::int64_t workspace_bytes, accumulates;
};

}  // namespace mfuse::kernels

extern "C" {
#pragma GCC visibility push(default)

mfuse_status mfuse_replay_product(const mfuse::kernels::Product* args, void* stream);

// Copies the steps. Null on failure.
mfuse::kernels::Run* mfuse_replay_create(const mfuse::kernels::Step* steps, std::int64_t step_count);
void mfuse_replay_destroy(mfuse::kernels::Run* run);

// Enqueues all steps. `announce`, unless it is null, is given each step's index first.
mfuse_status mfuse_replay(const mfuse::kernels::Run* run, const std::int64_t* addresses, void* stream,
                          void (*announce)(std::int64_t));

#pragma GCC visibility pop
}
