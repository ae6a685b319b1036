#include <algorithm>

#include "kernels/support/column_sums.cuh"
#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"
#include "kernels/support/sample_sums.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kColumns = 64;
constexpr int kRowsInFlight = 16;

struct Params {
  Operand outputs[SampleSums::kOutputs];
  const float* partials[SampleSums::kOutputs];
  int rows, width;
};

// A thread takes one column of one sample of one output.
__global__ void __launch_bounds__(kColumns* SampleSums::kOutputs) add_up_sample_sums(const __grid_constant__ Params p) {
  pdl_wait();
  const auto column = static_cast<int>((blockIdx.x * kColumns) + threadIdx.x);
  if (column >= p.width) return;
  const float* partials = p.partials[threadIdx.y] + (std::int64_t{blockIdx.y} * p.rows * p.width) + column;
  double total = 0;  // in fp32, this sum would be the least accurate step
  for (int first = 0; first < p.rows; first += kRowsInFlight) {
    Floats<kRowsInFlight> loaded;
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      loaded[i] = first + i < p.rows ? partials[std::int64_t{first + i} * p.width] : 0;
    }
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) total += loaded[i];
  }
  const Operand& output = p.outputs[threadIdx.y];
  char* const row = output.data + (blockIdx.y * output.stride[1]);
  with_dtype(output.dtype, [&](auto type) { store<type(), 1>(row, column, {static_cast<float>(total)}); });
}

}  // namespace

// More blocks fill the last wave better, but each takes as long as a few rows to start and to leave its sums.
unsigned SampleSums::blocks_per_sample(unsigned samples, unsigned tokens) {
  constexpr unsigned kRowsOfOverhead = 8;
  constexpr unsigned kMostWaves = 4;
  const auto sms = static_cast<unsigned>(sm_count());
  const auto time = [&](unsigned blocks) {
    return std::uint64_t{ceil_div(samples * blocks, sms)} * (ceil_div(tokens, blocks) + kRowsOfOverhead);
  };
  unsigned best = 1;
  for (unsigned waves = 1; waves <= kMostWaves && samples > 0; ++waves) {
    const unsigned blocks = std::min(waves * sms / samples, tokens);
    if (blocks > 0 && time(blocks) < time(best)) best = blocks;
  }
  return best;
}

SampleSums::SampleSums(const Outputs& wanted, float* workspace, unsigned sample_count, unsigned blocks_of_each,
                       int columns)
    : outputs(wanted), samples(sample_count), blocks(blocks_of_each), width(columns) {
  for (int i = 0; i < kOutputs; ++i) {
    if (!outputs[i].rows) continue;
    require(workspace != nullptr, "workspace is required for the gradient of a vector");
    partials[i] = workspace + (std::int64_t{i} * samples * blocks * width);
  }
}

void SampleSums::add_up(void* stream) const {
  Params params{.rows = static_cast<int>(blocks), .width = width};
  unsigned count = 0;
  for (int i = 0; i < kOutputs; ++i) {
    if (!outputs[i].rows) continue;
    if (outputs[i].is_shared) {
      PartialSums({outputs[i].rows}, partials[i], static_cast<int>(samples * blocks), width).add_up(stream);
    } else {
      params.outputs[count] = outputs[i].rows;
      params.partials[count++] = partials[i];
    }
  }
  if (count == 0 || samples == 0 || width == 0) return;
  const dim3 grid(ceil_div(width, kColumns), samples);
  launch_with_pdl(add_up_sample_sums, {.grid = grid, .block = dim3(kColumns, count), .stream = stream}, params);
}

}  // namespace mfuse::kernels
