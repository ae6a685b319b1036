// Gradients of vectors of which each sample has its own. As in column_sums.cuh, each block of a kernel leaves one row
// of partial sums in the workspace. A block stays within one sample, and a second kernel adds up each sample's rows.
#pragma once

#include <array>

#include "kernels/support/operand.h"

namespace mfuse::kernels {

struct SampleSums {
  static constexpr int kOutputs = 4;
  struct Output {
    Operand rows;    // stride[1] leads to the next sample's
    bool is_shared;  // it has one row, the sum over all samples
  };
  using Outputs = std::array<Output, kOutputs>;

  // For a kernel that runs one block on an SM at a time.
  static unsigned blocks_per_sample(unsigned samples, unsigned tokens);

  SampleSums(const Outputs& wanted, float* workspace, unsigned sample_count, unsigned blocks_of_each, int columns);
  void add_up(void* stream) const;

  Outputs outputs;
  float* partials[kOutputs]{};  // samples x blocks x width; null where the output is absent
  unsigned samples;
  unsigned blocks;
  int width;
};

}  // namespace mfuse::kernels
