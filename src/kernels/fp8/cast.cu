// The second pass of an FP8 cast, which writes both layouts: an FP8 GEMM needs each operand's summed axis adjacent in
// memory, and the backward pass sums over the other axis.
//
// Rows go straight from registers to memory. For the columns, a thread transposes its 4 x 8 bytes in registers, and
// shared memory gathers those words into whole cache lines.
#include <cuda_fp8.h>

#include "kernels/fp8/source.cuh"

namespace mfuse::kernels::fp8 {
namespace {

struct Params {
  Inputs inputs;
  const float* scales[3];
  char *rows[3], *columns[3];
  std::int64_t rows_stride, columns_stride;
};

using Word = std::uint32_t;
struct alignas(8) Bytes {  // a pack in FP8
  Word words[2];
};
using TransposedTile = Bytes[kTile][kLanes];

// Where a column keeps a pack of rows. The swizzle frees both the writes and the reads from bank conflicts.
__device__ __forceinline__ Bytes& pack_in(TransposedTile& tile, unsigned column, unsigned pack) {
  return tile[column][pack ^ (column / kPack)];
}

__device__ __forceinline__ Bytes quantize(const Floats<kPack>& values, float factor, __nv_fp8_interpretation_t format) {
  const auto pair = [&](int i) -> Word {
    const float2 scaled{infinity_as_nan(values[i] * factor), infinity_as_nan(values[i + 1] * factor)};
    return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, format);
  };
  return {{pair(0) | (pair(2) << 16), pair(4) | (pair(6) << 16)}};
}

// `group` counts the tile's rows in fours.
__device__ __forceinline__ void transpose_into(TransposedTile& tile, const Bytes (&rows)[kRows], unsigned group) {
#pragma unroll
  for (int pair = 0; pair < kPack / 2; ++pair) {
    const unsigned interleave = pair % 2 == 0 ? 0x5140 : 0x7362;
    const Word first_rows = __byte_perm(rows[0].words[pair / 2], rows[1].words[pair / 2], interleave);
    const Word last_rows = __byte_perm(rows[2].words[pair / 2], rows[3].words[pair / 2], interleave);
    const unsigned column = (threadIdx.x % kLanes * kPack) + (2 * pair);
    pack_in(tile, column, group / 2).words[group % 2] = __byte_perm(first_rows, last_rows, 0x5410);
    pack_in(tile, column + 1, group / 2).words[group % 2] = __byte_perm(first_rows, last_rows, 0x7632);
  }
}

__device__ __forceinline__ void store_columns(const Params& p, TileCoord coord, TransposedTile& tile, char* columns) {
  const unsigned pack = threadIdx.x % kLanes;
  const std::uint32_t row = coord.row + (pack * kPack);
  if (row / MFUSE_FP8_MULTIPLE * MFUSE_FP8_MULTIPLE >= p.inputs.shape.rows) return;
#pragma unroll
  for (int first = 0; first < kTile; first += kLanes) {
    const int column = first + static_cast<int>(threadIdx.x / kLanes);
    if (coord.column + column >= p.inputs.shape.width) return;
    *reinterpret_cast<Bytes*>(columns + ((coord.column + column) * p.columns_stride) + row) =
        pack_in(tile, column, pack);
  }
}

// kFormat is that of matrix 0.
template <class Source, __nv_fp8_interpretation_t kFormat>
__global__ void __launch_bounds__(kThreads, Source::kMinBlocks) fp8_cast(const __grid_constant__ Params p) {
  constexpr int kMatrices = Source::kMatrices;
  __shared__ TransposedTile transposed[kMatrices];
  const TileCoord tile(p.inputs, blockIdx.x);
  const Shape& shape = p.inputs.shape;
  pdl_wait();
  float scales[kMatrices];
#pragma unroll
  for (int matrix = 0; matrix < kMatrices; ++matrix) scales[matrix] = *p.scales[matrix];

  if (tile.own_column() < shape.width) {
    Source::with_formula(p.inputs, [&](auto formula) {
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        typename Source::Loaded loaded[kRows]{};
        Source::load_rows(p.inputs, tile.own_row(step), tile.own_column(), loaded);
        Bytes bytes[kMatrices][kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const auto values = formula(loaded[i]);
          const std::uint32_t row = tile.own_row(step) + i;
#pragma unroll
          for (int matrix = 0; matrix < kMatrices; ++matrix) {
            const Bytes cast = quantize(values.of[matrix], 1 / scales[matrix], matrix == 0 ? kFormat : __NV_E5M2);
            bytes[matrix][i] = row < shape.rows ? cast : Bytes{};
            if (row < shape.rows && p.rows[matrix] != nullptr) {
              *reinterpret_cast<Bytes*>(p.rows[matrix] + (row * p.rows_stride) + tile.own_column()) = cast;
            }
          }
        }
#pragma unroll
        for (int matrix = 0; matrix < kMatrices; ++matrix) {
          if (p.columns[matrix] != nullptr) transpose_into(transposed[matrix], bytes[matrix], tile.own_group(step));
        }
      }
    });
  }
  __syncthreads();
#pragma unroll
  for (int matrix = 0; matrix < kMatrices; ++matrix) {
    if (p.columns[matrix] != nullptr) store_columns(p, tile, transposed[matrix], p.columns[matrix]);
  }
}

void cast(const mfuse_fp8_cast_args& args, void* stream) {
  Params params{.inputs = Inputs(args), .rows_stride = args.rows_stride, .columns_stride = args.columns_stride};
  require(args.format == MFUSE_E4M3 || (args.format == MFUSE_E5M2 && args.is_activated == 0),
          "format must be E4M3, or without an activation E5M2");
  if (params.inputs.shape.empty()) return;
  with_source(params.inputs, [&](auto source) {
    using Source = decltype(source);
    for (int matrix = 0; matrix < Source::kMatrices; ++matrix) {
      require(args.scales[matrix] != nullptr, "each matrix needs a scale");
      const auto bits = reinterpret_cast<std::uintptr_t>(args.rows[matrix]) |
                        reinterpret_cast<std::uintptr_t>(args.columns[matrix]) |
                        static_cast<std::uintptr_t>(args.rows_stride | args.columns_stride);
      require(bits % MFUSE_FP8_MULTIPLE == 0, "rows, columns and their strides must be multiples of 16");
      params.scales[matrix] = args.scales[matrix];
      params.rows[matrix] = static_cast<char*>(args.rows[matrix]);
      params.columns[matrix] = static_cast<char*>(args.columns[matrix]);
    }
    auto* kernel = fp8_cast<Source, __NV_E4M3>;
    if constexpr (!Source::kIsActivated) {
      if (args.format == MFUSE_E5M2) kernel = fp8_cast<Source, __NV_E5M2>;
    }
    launch_with_pdl(kernel, params.inputs.launch(stream), params);
  });
}

}  // namespace
}  // namespace mfuse::kernels::fp8

mfuse_status mfuse_fp8_cast(const mfuse_fp8_cast_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::fp8::cast(checked, stream); });
}
