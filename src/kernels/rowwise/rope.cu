// Rotary position embedding. Every column becomes x * own + partner * other, where `own` and `other` come from the cos
// and sin tables; the backward pass is the same with `other` exchanged inside each pair. A thread reads its table
// entries once and applies them to several heads.
#include <algorithm>
#include <bit>

#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"
#include "mfuse/heads.h"

namespace mfuse::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;

// Where the pairs lie in the input and in the output.
enum class Pairing : std::uint8_t { kHalves, kNeighbours, kNeighboursToHalves, kHalvesToNeighbours };

struct Params {
  Operand x, cos, sin, out;  // the rows of x and out start at their first rotated column
  std::uint32_t threads[3];  // along each axis
  int shared_axis;           // the tables are constant along it
  std::uint32_t shared_size;
  int rotary_start, rotary_width;
  Divisor per_row, middle, inner;  // threads
  bool table_per_pair, transpose, in_place;
  float sin_sign;
};

// A thread's two packs. Half-split pairs lie across them; interleaved pairs lie inside each, unless it is one element.
template <int kPack, bool kInterleaved>
struct Pairs {
  static constexpr bool kInsidePack = kInterleaved && kPack > 1;
  static constexpr int partner(int i) { return kInsidePack ? i ^ 1 : i ^ kPack; }
  static constexpr bool leads(int i) { return i < partner(i); }

  __device__ Pairs(int thread, int rotary_width) {
    constexpr bool kNeighbours = kInterleaved && !kInsidePack;
    columns[0] = kNeighbours ? 2 * thread : thread * kPack;
    columns[1] = columns[0] + (kNeighbours ? 1 : rotary_width / 2);
  }

  [[nodiscard]] __device__ Floats<2 * kPack> table(Dtype dtype, const char* row, bool per_pair) const {
    Floats<2 * kPack> entries;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kInterleaved && per_pair) {
        const auto pack = load_any<ceil_div(kPack, 2)>(dtype, row, columns[half] / 2);
#pragma unroll
        for (int i = 0; i < kPack; ++i) entries[(half * kPack) + i] = pack[i / 2];
      } else {
        const auto pack = load_any<kPack>(dtype, row, per_pair ? columns[0] : columns[half]);
#pragma unroll
        for (int i = 0; i < kPack; ++i) entries[(half * kPack) + i] = pack[i];
      }
    }
    return entries;
  }

  int columns[2]{};
};

template <Dtype kType, int kPack, Pairing kPairing>
__global__ void __launch_bounds__(kThreads, 2) rope(const __grid_constant__ Params p) {
  constexpr bool kRegroupsInput = kPairing == Pairing::kNeighboursToHalves;
  constexpr bool kRegroupsOutput = kPairing == Pairing::kHalvesToNeighbours;
  constexpr bool kRegroups = kRegroupsInput || kRegroupsOutput;
  pdl_wait();
  std::uint32_t index[3] = {(blockIdx.x * kThreads) + threadIdx.x};
  const auto in_row = static_cast<int>(p.per_row.divmod(index[0]));
  index[2] = p.inner.divmod(index[0]);
  index[1] = p.middle.divmod(index[0]);
  const bool is_spare = index[0] >= p.threads[0];
  if (is_spare && !kRegroups) return;
  if (is_spare) index[0] = 0;  // it stays for the barrier
  const auto start_of = [&](const Operand& operand) {
    return operand.data + (index[0] * operand.stride[0]) + (index[1] * operand.stride[1]) +
           (index[2] * operand.stride[2]);
  };
  const std::uint32_t step = p.threads[p.shared_axis];
  std::uint32_t first = 0;
#pragma unroll
  for (int axis = 0; axis < 3; ++axis) first = axis == p.shared_axis ? index[axis] : first;
  const auto exists = [&](int iter) { return !is_spare && first + (iter * step) < p.shared_size; };
  const auto row_of = [&](const Operand& operand, int iter) {
    return start_of(operand) + (iter * (step * operand.stride[p.shared_axis]));
  };

  const int rotating_threads = p.rotary_width / (2 * kPack);
  if (in_row >= rotating_threads) {
    int column = ((in_row - rotating_threads) * kPack) - p.rotary_start;
    if (column >= 0) column += p.rotary_width;
    Stored<kType, kPack> copied[kRowsPerThread]{};
#pragma unroll
    for (int iter = 0; iter < kRowsPerThread; ++iter) {
      if (exists(iter)) copied[iter] = load<kType, kPack>(row_of(p.x, iter), column);
    }
#pragma unroll
    for (int iter = 0; iter < kRowsPerThread; ++iter) {
      if (exists(iter)) store<kType>(row_of(p.out, iter), column, decode(copied[iter]));
    }
    return;
  }

  using Layout = Pairs<kPack, kPairing == Pairing::kNeighbours>;
  const Layout pairs(in_row, p.rotary_width);
  // A regrouping rotation works on half-split pairs. On its other side, the same pairs fill two adjacent packs.
  const auto column_of = [&](bool regrouped, int half) {
    return regrouped ? ((2 * in_row) + half) * kPack : pairs.columns[half];
  };
  const auto element_of = [](bool regrouped, int i) { return regrouped ? (2 * (i % kPack)) + (i / kPack) : i; };
  Stored<kType, kPack> loaded[kRowsPerThread][2]{};
#pragma unroll
  for (int iter = 0; iter < kRowsPerThread; ++iter) {
    if (!exists(iter)) continue;
    loaded[iter][0] = load<kType, kPack>(row_of(p.x, iter), column_of(kRegroupsInput, 0));
    loaded[iter][1] = load<kType, kPack>(row_of(p.x, iter), column_of(kRegroupsInput, 1));
  }
  const auto own = pairs.table(p.cos.dtype, start_of(p.cos), p.table_per_pair);
  const auto sin = pairs.table(p.sin.dtype, start_of(p.sin), p.table_per_pair);
  Floats<2 * kPack> other;
#pragma unroll
  for (int i = 0; i < 2 * kPack; ++i) {
    other[i] = (p.transpose ? -sin[Layout::partner(i)] : sin[i]) * (Layout::leads(i) ? -p.sin_sign : p.sin_sign);
  }
  if (kRegroups && p.in_place) __syncthreads();  // a thread writes columns that the others of its row read

#pragma unroll
  for (int iter = 0; iter < kRowsPerThread; ++iter) {
    if (!exists(iter)) continue;
    const Floats<kPack> x[2] = {decode(loaded[iter][0]), decode(loaded[iter][1])};
    Floats<kPack> rotated[2];
#pragma unroll
    for (int i = 0; i < 2 * kPack; ++i) {
      const int from = element_of(kRegroupsInput, i);
      const int partner = element_of(kRegroupsInput, Layout::partner(i));
      const int to = element_of(kRegroupsOutput, i);
      rotated[to / kPack][to % kPack] =
          (x[from / kPack][from % kPack] * own[i]) + (x[partner / kPack][partner % kPack] * other[i]);
    }
    store<kType>(row_of(p.out, iter), column_of(kRegroupsOutput, 0), rotated[0]);
    store<kType>(row_of(p.out, iter), column_of(kRegroupsOutput, 1), rotated[1]);
  }
}

template <Dtype kType, int kPack>
auto kernel_for(const mfuse_partial_rope_args& args) {
  if (args.regroups == 0) {
    return args.interleaved != 0 ? rope<kType, kPack, Pairing::kNeighbours> : rope<kType, kPack, Pairing::kHalves>;
  }
  return args.transpose != 0 ? rope<kType, kPack, Pairing::kHalvesToNeighbours>
                             : rope<kType, kPack, Pairing::kNeighboursToHalves>;
}

// In place, the threads of a row must be in one block.
static_assert(MFUSE_WIDEST_REGROUPING_IN_PLACE == 2 * kThreads);

void run(const mfuse_partial_rope_args& args, void* stream) {
  const Shape shape(args.shape);
  require(args.rotary_width > 0 && args.rotary_width % 2 == 0 && args.rotary_width <= shape.width,
          "rotary_width must be even, positive and at most the width");
  require(args.rotary_start >= 0 && args.rotary_start <= shape.width - args.rotary_width,
          "rotary_start must leave the rotated columns inside the row");
  require(args.regroups == 0 || args.interleaved == 0, "regroups excludes interleaved");
  require(args.table_width == args.rotary_width || args.table_width * 2 == args.rotary_width,
          "table_width must be rotary_width or half of it");
  if (shape.empty()) return;
  const Shape table_shape({args.shape[0], args.shape[1], args.shape[2], args.table_width});
  Params p{.x = rows_of(args.x, shape, "x"),
           .cos = rows_of(args.cos, table_shape, "cos"),
           .sin = rows_of(args.sin, table_shape, "sin"),
           .out = rows_of(args.out, shape, "out"),
           .threads = {shape.sizes[0], shape.sizes[1], shape.sizes[2]},
           .shared_axis = 0,
           .shared_size = 0,
           .rotary_start = static_cast<int>(args.rotary_start),
           .rotary_width = static_cast<int>(args.rotary_width),
           .per_row = {},
           .middle = {},
           .inner = {},
           .table_per_pair = args.table_width != args.rotary_width,
           .transpose = args.transpose != 0,
           .in_place = args.x.data == args.out.data,
           .sin_sign = args.clockwise != 0 ? -1.0F : 1.0F};
  require(p.x && p.cos && p.sin && p.out, "x, cos, sin and out are required");
  require(p.x.dtype == p.out.dtype, "x and out must have one type");
  require(!p.in_place || args.regroups == 0 ||
              (std::has_single_bit<unsigned>(p.rotary_width) && p.rotary_width <= MFUSE_WIDEST_REGROUPING_IN_PLACE),
          "this rotary_width cannot be regrouped in place");
  require(!p.in_place || std::ranges::equal(p.x.stride, p.out.stride),
          "in place, x and out must have the same strides");
  p.x.data += args.rotary_start * bytes_of(p.x.dtype);
  p.out.data += args.rotary_start * bytes_of(p.x.dtype);
  const int copied = p.in_place ? 0 : shape.width - p.rotary_width;

  for (int axis = 0; axis < 3; ++axis) {
    // The innermost such axis that is long enough keeps a thread's rows close together in memory.
    if (p.cos.stride[axis] != 0 || p.sin.stride[axis] != 0) continue;
    if (shape.sizes[axis] < std::min<std::uint32_t>(p.shared_size, kRowsPerThread)) continue;
    p.shared_axis = axis;
    p.shared_size = shape.sizes[axis];
  }
  if (p.shared_size == 0) {
    p.shared_size = shape.sizes[0];  // no axis shares entries: each thread's second row is already past the end
  } else {
    p.threads[p.shared_axis] = ceil_div<std::uint32_t>(p.shared_size, kRowsPerThread);
  }

  p.middle = Divisor(p.threads[1]);
  p.inner = Divisor(p.threads[2]);

  with_dtype(p.x.dtype, [&](auto type) {
    const auto with_pack = [&](auto pack) {
      p.per_row = Divisor((copied + (p.rotary_width / 2)) / pack());
      const std::uint64_t threads = std::uint64_t{p.threads[0]} * p.threads[1] * p.threads[2] * p.per_row.value;
      require(threads < (std::uint64_t{1} << 31) - kThreads, "shape is too large for one call");
      launch_with_pdl(kernel_for<type(), pack()>(args),
                      {.grid = ceil_div<unsigned>(threads, kThreads), .block = kThreads, .stream = stream}, p);
    };
    const bool aligned = p.x.aligned && p.out.aligned && p.cos.aligned && p.sin.aligned &&
                         p.rotary_width % (2 * kFullPack<type()>) == 0 && p.rotary_start % kFullPack<type()> == 0;
    aligned ? with_pack(std::integral_constant<int, kFullPack<type()>>{}) : with_pack(std::integral_constant<int, 1>{});
  });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_rope(const mfuse_rope_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& given) {
    mfuse::kernels::run({.shape = {given.shape[0], given.shape[1], given.shape[2], given.shape[3]},
                         .x = given.x,
                         .cos = given.cos,
                         .sin = given.sin,
                         .out = given.out,
                         .rotary_width = given.rotary_width,
                         .table_width = given.table_width,
                         .interleaved = given.interleaved,
                         .clockwise = given.clockwise,
                         .transpose = given.transpose},
                        stream);
  });
}

mfuse_status mfuse_partial_rope(const mfuse_partial_rope_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}
