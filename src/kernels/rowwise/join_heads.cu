// Joins each head's own columns with those that all heads share, as latent attention does with its keys. A thread takes
// one pack of columns of one token and loops over the heads, so the shared gradient is summed in its registers.
#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"
#include "mfuse/heads.h"

namespace mfuse::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadsInFlight = 8;
constexpr int kPackBytes = 16;

struct Params {
  Operand parts[2];  // from left to right; the shared one has a stride of 0 between heads
  Operand joined;
  Divisor per_row, positions;
  std::uint32_t threads, first_packs;
  int heads, shared_part;
};

// A thread's pack in each head of one tensor.
struct Column {
  char* start;
  std::int64_t step;

  template <Dtype kType>
  [[nodiscard]] __device__ Stored<kType, kFullPack<kType>>& at(int head) const {
    return *reinterpret_cast<Stored<kType, kFullPack<kType>>*>(start + (head * step));
  }
};

template <Dtype kType, bool kBackward>
__global__ void __launch_bounds__(kThreads, 3) concat_heads(const __grid_constant__ Params p) {
  pdl_wait();
  std::uint32_t index = (blockIdx.x * kThreads) + threadIdx.x;
  if (index >= p.threads) return;
  const std::uint32_t pack = p.per_row.divmod(index);
  const std::uint32_t position = p.positions.divmod(index);
  const auto column_of = [&](const Operand& operand, std::int64_t in_row) {
    return Column{operand.data + (index * operand.stride[0]) + (position * operand.stride[2]) + (in_row * kPackBytes),
                  operand.stride[1]};
  };
  const int side = pack < p.first_packs ? 0 : 1;
  const Column part = column_of(p.parts[side], pack - (side * p.first_packs));
  const Column joined = column_of(p.joined, pack);
  const Column source = kBackward ? joined : part;
  const Column target = kBackward ? part : joined;
  const bool is_summed = kBackward && side == p.shared_part;

  Floats<kFullPack<kType>> sum{};
  for (int first = 0; first < p.heads; first += kHeadsInFlight) {
    Stored<kType, kFullPack<kType>> loaded[kHeadsInFlight]{};
#pragma unroll
    for (int iter = 0; iter < kHeadsInFlight; ++iter) {
      if (first + iter < p.heads) loaded[iter] = source.at<kType>(first + iter);
    }
#pragma unroll
    for (int iter = 0; iter < kHeadsInFlight; ++iter) {
      if (is_summed) {
        sum += decode(loaded[iter]);
      } else if (first + iter < p.heads) {
        target.at<kType>(first + iter) = loaded[iter];
      }
    }
  }
  if (is_summed) target.at<kType>(0) = encode<kType>(sum);
}

void run(const mfuse_join_heads_args& args, bool backward, void* stream) {
  const Shape shape(args.shape);
  require(args.shared_width > 0 && args.shared_width < shape.width,
          "shared_width must be positive and below the width");
  require(shape.sizes[1] > 0, "there must be a head");
  if (shape.empty()) return;
  const std::int64_t own_width = shape.width - args.shared_width;
  const Operand own = rows_of(args.own, Shape({args.shape[0], args.shape[1], args.shape[2], own_width}), "own");
  const Operand shared = rows_of(args.shared, Shape({args.shape[0], 1, args.shape[2], args.shared_width}), "shared");
  const Operand joined = rows_of(args.joined, shape, "joined");
  for (const Operand& operand : {own, shared, joined}) {
    require(operand && operand.aligned, "a tensor is missing, or its rows are not 16-byte aligned");
    require(operand.dtype == joined.dtype, "own, shared and joined must have one type");
  }

  const bool shared_first = args.shared_first != 0;
  const int pack = kPackBytes / bytes_of(joined.dtype);
  const std::uint64_t threads = std::uint64_t{shape.sizes[0]} * shape.sizes[2] * (shape.width / pack);
  require(threads < (std::uint64_t{1} << 31) - kThreads, "shape is too large for one call");
  const Params p{.parts = {shared_first ? shared : own, shared_first ? own : shared},
                 .joined = joined,
                 .per_row = Divisor(shape.width / pack),
                 .positions = shape.inner,
                 .threads = static_cast<std::uint32_t>(threads),
                 .first_packs = static_cast<std::uint32_t>((shared_first ? args.shared_width : own_width) / pack),
                 .heads = static_cast<int>(shape.sizes[1]),
                 .shared_part = shared_first ? 0 : 1};
  with_dtype(joined.dtype, [&](auto type) {
    launch_with_pdl(backward ? concat_heads<type(), true> : concat_heads<type(), false>,
                    {.grid = ceil_div<unsigned>(threads, kThreads), .block = kThreads, .stream = stream}, p);
  });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_join_heads_forward(const mfuse_join_heads_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, false, stream); });
}

mfuse_status mfuse_join_heads_backward(const mfuse_join_heads_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, true, stream); });
}
