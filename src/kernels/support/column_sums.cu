#include <algorithm>

#include "kernels/support/column_sums.cuh"
#include "kernels/support/device.cuh"
#include "kernels/support/pack.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kColumns = 32;
constexpr int kRowLanes = 16;

__global__ void __launch_bounds__(kColumns* kRowLanes) add_up_partial_sums(const __grid_constant__ PartialSums sums) {
  __shared__ double per_lane[kRowLanes][kColumns];
  const Operand& output = sums.outputs[blockIdx.y];
  if (!output) return;
  const auto column = static_cast<int>((blockIdx.x * kColumns) + threadIdx.x);
  double sum = 0;
  if (column < sums.width) {
    const float* partials = sums.partials[blockIdx.y] + column;
#pragma unroll 9
    for (std::int64_t row = threadIdx.y; row < sums.rows; row += kRowLanes) sum += partials[row * sums.width];
  }
  per_lane[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= sums.width) return;
  double total = 0;
  for (const auto& lane : per_lane) total += lane[threadIdx.x];
  with_dtype(output.dtype, [&](auto type) { store<type(), 1>(output.data, column, {static_cast<float>(total)}); });
}

}  // namespace

int PartialSums::most_rows(int width) {
  return multiprocessor_count() * std::max(1, kColumnsPerMultiprocessor / std::max(width, 256));
}

PartialSums::PartialSums(std::initializer_list<Operand> wanted, float* workspace, int partial_rows, int columns)
    : rows(partial_rows), width(columns) {
  for (const Operand& output : wanted) {
    if (output) {
      require(workspace != nullptr, "workspace is required for the gradient of a per-column vector");
      outputs[count] = output;
      partials[count] = workspace + (std::int64_t{count} * rows * width);
    }
    ++count;
  }
}

void PartialSums::add_up(void* stream) const {
  if (width == 0 || std::ranges::count(partials, nullptr) == kMostOutputs) return;
  launch(add_up_partial_sums,
         {.grid = dim3(ceil_div(width, kColumns), count), .block = dim3(kColumns, kRowLanes), .stream = stream}, *this);
}

}  // namespace mfuse::kernels

int64_t mfuse_workspace_bytes(int64_t width) {
  using namespace mfuse::kernels;
  try {
    const Shape shape({1, 1, 1, width});
    return width * PartialSums::kMostOutputs * PartialSums::most_rows(shape.width) * std::int64_t{sizeof(float)};
  } catch (...) {
    return -status_of_current_exception();
  }
}
