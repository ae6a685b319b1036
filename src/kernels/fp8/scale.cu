// The first pass of an FP8 cast: the largest finite magnitude of each tile, and from those the scale. The pass also
// sums columns, for a bias's gradient.
#include "kernels/fp8/source.cuh"
#include "kernels/support/reduce.cuh"

namespace mfuse::kernels::fp8 {
namespace {

constexpr float kLargestE4m3 = 448;
constexpr float kLargestE5m2 = 57344;
constexpr float kLeastMaximum = 0x1p-100F;  // so that a scale and its reciprocal are normal numbers

struct MaximaParams {
  Inputs inputs;
  float *maxima, *sums[3];
  std::int64_t sums_stride;
};

// Every thread of the block must call it.
__device__ __forceinline__ void store_sums(const Floats<kPack>& sums, float* destination, int count) {
  __shared__ Floats<kPack> per_thread[kLanes][kLanes];
  __syncthreads();
  per_thread[threadIdx.x / kLanes][threadIdx.x % kLanes] = sums;
  __syncthreads();
  const auto column = static_cast<int>(threadIdx.x);
  if (column >= min(count, kTile)) return;
  float sum = 0;
  for (const auto& group : per_thread) sum += group[column / kPack][column % kPack];
  destination[column] = sum;
}

template <class Source>
__global__ void __launch_bounds__(kThreads, Source::kMinBlocks) fp8_maxima(const __grid_constant__ MaximaParams p) {
  constexpr int kFirst = Source::kMatrices > 1 ? 1 : 0;
  // From the end: L2 still holds what the previous kernel wrote last, and will then hold what the cast reads first.
  const TileCoord tile(p.inputs, gridDim.x - 1 - blockIdx.x);
  const Shape& shape = p.inputs.shape;
  float largest = 0;
  typename Source::Values sums{};
  pdl_wait();
  if (tile.own_column() < shape.width) {
    Source::with_formula(p.inputs, [&](auto formula) {
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        typename Source::Loaded loaded[kRows]{};
        Source::load_rows(p.inputs, tile.own_row(step), tile.own_column(), loaded);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          const auto values = formula(loaded[row]);
          const bool exists = tile.own_row(step) + row < shape.rows;
#pragma unroll
          for (int matrix = kFirst; matrix < Source::kMatrices; ++matrix) {
#pragma unroll
            for (int i = 0; i < kPack; ++i) largest = fmaxf(largest, fabsf(infinity_as_nan(values.of[matrix][i])));
            if (exists) sums.of[matrix] += values.of[matrix];
          }
        }
      }
    });
  }
  largest = Team<>().max(largest);
  if (threadIdx.x == 0) p.maxima[blockIdx.x] = largest;
#pragma unroll
  for (int matrix = kFirst; matrix < Source::kMatrices; ++matrix) {
    if (p.sums[matrix] == nullptr) continue;
    store_sums(sums.of[matrix], p.sums[matrix] + (tile.row / kTile * p.sums_stride) + tile.column,
               shape.width - tile.column);
  }
}

__global__ void __launch_bounds__(kThreads) fp8_scale(const __grid_constant__ mfuse_fp8_scale_args p) {
  pdl_wait();
  float largest = kLeastMaximum;
#pragma unroll 16
  for (std::int64_t at = threadIdx.x; at < p.count; at += kThreads) largest = fmaxf(largest, p.maxima[at]);
  largest = Team<>().max(largest);
  if (threadIdx.x == 0) *p.scale = largest * (p.format == MFUSE_E4M3 ? 1 / kLargestE4m3 : 1 / kLargestE5m2);
}

void find_maxima(const mfuse_fp8_cast_args& args, void* stream) {
  const MaximaParams params{.inputs = Inputs(args),
                            .maxima = args.maxima,
                            .sums = {args.sums[0], args.sums[1], args.sums[2]},
                            .sums_stride = args.sums_stride};
  if (params.inputs.shape.empty()) return;
  require(args.maxima != nullptr, "maxima is required");
  with_source(params.inputs, [&](auto source) {
    launch_with_pdl(fp8_maxima<decltype(source)>, params.inputs.launch(stream), params);
  });
}

void find_scale(const mfuse_fp8_scale_args& args, void* stream) {
  require(args.format == MFUSE_E4M3 || args.format == MFUSE_E5M2, "format must be E4M3 or E5M2");
  require(args.scale != nullptr && (args.count == 0 || (args.count > 0 && args.maxima != nullptr)),
          "scale is required, and maxima unless count is 0");
  launch_with_pdl(fp8_scale, {.grid = 1, .block = kThreads, .stream = stream}, args);
}

}  // namespace
}  // namespace mfuse::kernels::fp8

mfuse_status mfuse_fp8_maxima(const mfuse_fp8_cast_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::fp8::find_maxima(checked, stream); });
}

mfuse_status mfuse_fp8_scale(const mfuse_fp8_scale_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::fp8::find_scale(checked, stream); });
}
