// From the experts' rows back to the tokens. Each token gathers its own, so the sum needs no atomics and has one order.
#include "kernels/experts/groups.h"
#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"

namespace mfuse::kernels::experts {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;

struct CombineParams {
  Operand rows, out;
  Groups groups;
  const std::int32_t* slots;
  const float* row_weights;
  int width, top_k;
};

// A block for each token.
template <Dtype kType>
__global__ void __launch_bounds__(kThreads) combine_rows(const __grid_constant__ CombineParams p) {
  constexpr int kPack = kFullPack<kType>;
  pdl_wait();
  const int last_end = p.groups.last_end();
  const std::int32_t* slots = p.slots + (std::int64_t{blockIdx.x} * p.top_k);
  for (int column = static_cast<int>(threadIdx.x) * kPack; column < p.width; column += kThreads * kPack) {
    Floats<kPack> sum{};
    for (int first = 0; first < p.top_k; first += kLoadsInFlight) {
      Stored<kType, kPack> loaded[kLoadsInFlight]{};
      float weights[kLoadsInFlight]{};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const int row = first + i < p.top_k ? slots[first + i] : last_end;
        if (row >= last_end) continue;
        loaded[i] = load<kType, kPack>(p.rows.flat_row(row), column);
        weights[i] = p.row_weights != nullptr ? p.row_weights[row] : 1;
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const Floats<kPack> values = decode(loaded[i]);
#pragma unroll
        for (int at = 0; at < kPack; ++at) sum[at] += weights[i] * values[at];
      }
    }
    store<kType>(p.out.flat_row(blockIdx.x), column, sum);
  }
}

void combine(const mfuse_combine_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.empty()) return;
  require(args.top_k > 0 && args.top_k <= std::numeric_limits<int>::max(), "top_k must be positive");
  require(args.slots != nullptr, "slots is required");
  require(args.rows.dtype == args.out.dtype, "rows and out must have one type");
  const CombineParams params{.rows = aligned_matrix(args.rows, shape.width, "rows"),
                             .out = aligned_matrix(args.out, shape.width, "out"),
                             .groups = Groups(args.ends, args.experts, shape.rows * args.top_k),
                             .slots = args.slots,
                             .row_weights = args.row_weights,
                             .width = shape.width,
                             .top_k = static_cast<int>(args.top_k)};
  with_dtype(params.out.dtype, [&](auto type) {
    launch_with_pdl(combine_rows<type()>, {.grid = shape.rows, .block = kThreads, .stream = stream}, params);
  });
}

struct ClearParams {
  Operand rows;
  Groups groups;
  int packs;  // of 16 bytes, in a row
};

__global__ void __launch_bounds__(kThreads) clear_padding_rows(const __grid_constant__ ClearParams p) {
  pdl_wait();
  const auto rows = static_cast<std::uint32_t>(p.groups.rows());
  for (std::uint32_t row = p.groups.last_end() + blockIdx.x; row < rows; row += gridDim.x) {
    auto* packs = reinterpret_cast<uint4*>(p.rows.flat_row(row));
    for (int pack = static_cast<int>(threadIdx.x); pack < p.packs; pack += kThreads) packs[pack] = {};
  }
}

void clear_padding(const mfuse_clear_padding_args& args, void* stream) {
  constexpr unsigned kBlocksPerSm = 8;
  const Shape shape(args.shape);
  if (shape.empty()) return;
  const Operand rows = aligned_matrix(args.rows, shape.width, "rows");
  const ClearParams params{.rows = rows,
                           .groups = Groups(args.ends, args.experts, shape.rows),
                           .packs = shape.width / (16 / bytes_of(rows.dtype))};
  const unsigned blocks = std::min(shape.rows, kBlocksPerSm * sm_count());
  launch_with_pdl(clear_padding_rows, {.grid = blocks, .block = kThreads, .stream = stream}, params);
}

}  // namespace
}  // namespace mfuse::kernels::experts

mfuse_status mfuse_combine(const mfuse_combine_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::experts::combine(checked, stream); });
}

mfuse_status mfuse_clear_padding(const mfuse_clear_padding_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { experts::clear_padding(checked, stream); });
}
