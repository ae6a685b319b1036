// The short depthwise causal convolution, with its SiLU and the L2 norms of its heads, on rows of channels.
//
// A block takes a tile of columns and a strip of rows, and the grid is one wave. A thread keeps one pack of columns and
// walks down the strip, with its weights, their gradients and the last few rows in registers. That leaves no registers
// for loads in flight, so each thread queues its next rows in shared memory with cp.async. It reads only its own
// entries, and no barrier is needed.
//
// The backward pass recomputes the forward one. A row's gradient is complete three rows later, so a strip also
// recomputes the first three rows of the next.
#include <cuda_pipeline.h>

#include <algorithm>
#include <bit>

#include "kernels/linear_attention/heads.cuh"
#include "kernels/support/column_sums.cuh"
#include "kernels/support/pdl.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kTaps = MFUSE_MOST_CONV_TAPS;
constexpr int kParts = MFUSE_MOST_CONV_PARTS;
constexpr int kQueuedRows = 8;
constexpr unsigned kShortestStrip = 16;
constexpr int kForwardBlocks = 4;  // on an SM
constexpr int backward_blocks(bool has_bias) { return has_bias ? 2 : 3; }

struct Part {
  Operand rows;  // the result, or its gradient
  int first_column, width;
  unsigned first_tile;
  int head_lanes;  // 0 without a norm
};

struct Params {
  Operand x, weight, bias, x_grad;
  Part parts[kParts];
  const std::int32_t* positions;
  float *weight_partials, *bias_partials;
  Divisor length;
  std::uint32_t rows, strip_rows;
  int width, taps;
  float eps;
  bool has_silu;
};

// This thread's pack of `count` rows of each stream, in order.
template <Dtype kType, int kStreams>
class RowQueue {
 public:
  using Pack = Stored<kType, kFullPack<kType>>;
  struct Stream {
    const char* next;
    std::int64_t stride;
  };

  __device__ RowQueue(const Stream (&streams)[kStreams], std::uint32_t count) : count_(count) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) streams_[i] = streams[i];
#pragma unroll
    for (int i = 0; i < kQueuedRows - 1; ++i) request();
  }

  __device__ __forceinline__ void advance() {
    request();
    __pipeline_wait_prior(kQueuedRows - 1);
  }

  [[nodiscard]] __device__ __forceinline__ auto current(int stream) const { return decode(slot(stream)); }

 private:
  // The oldest entry, which the next request overwrites.
  [[nodiscard]] __device__ __forceinline__ Pack& slot(int stream) const {
    __shared__ Pack slots[kQueuedRows][kStreams][kThreads];
    return slots[requested_ % kQueuedRows][stream][threadIdx.x];
  }

  __device__ __forceinline__ void request() {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) {
      if (requested_ < count_) __pipeline_memcpy_async(&slot(i), streams_[i].next, sizeof(Pack));
      streams_[i].next += streams_[i].stride;
    }
    __pipeline_commit();
    ++requested_;
  }

  Stream streams_[kStreams];
  std::uint32_t count_, requested_ = 0;
};

// This thread's columns and rows. Lanes past the part's last column repeat its first pack, and write nothing.
template <Dtype kType>
struct Strip {
  static constexpr int kPack = kFullPack<kType>;

  __device__ explicit Strip(const Params& p)
      : part(p.parts[(blockIdx.x >= p.parts[1].first_tile ? 1 : 0) + (blockIdx.x >= p.parts[2].first_tile ? 1 : 0)]),
        first(blockIdx.y * p.strip_rows),
        end(min(first + p.strip_rows, p.rows)) {
    const auto own = static_cast<int>(((blockIdx.x - part.first_tile) * kThreads) + threadIdx.x) * kPack;
    exists = own < part.width;
    warp_exists = own - (static_cast<int>(threadIdx.x % kWarp) * kPack) < part.width;
    part_column = exists ? own : 0;
    column = part.first_column + part_column;
  }

  [[nodiscard]] __device__ char* in_part(std::uint32_t row) const {
    return part.rows.flat_row(row) + (part_column * bytes_of(kType));
  }
  [[nodiscard]] __device__ char* in(const Operand& whole, std::uint32_t row) const {
    return whole.flat_row(row) + (std::int64_t{column} * bytes_of(kType));
  }

  const Part& part;
  std::uint32_t first, end;
  int part_column, column;
  bool exists, warp_exists;
};

// The convolution of one pack of columns, a row at a time. Its arrays are indexed by lag: 0 is the current row.
template <Dtype kType>
struct Filter {
  static constexpr int kPack = kFullPack<kType>;
  using Values = Floats<kPack>;

  __device__ Filter(const Params& p, const Strip<kType>& strip, bool has_bias) {
#pragma unroll
    for (int lag = 0; lag < kTaps - 1; ++lag) {
      const std::uint32_t back = min(strip.first, static_cast<std::uint32_t>(lag + 1));
      x[lag] = decode(load<kType, kPack>(strip.in(p.x, strip.first - back), 0));
    }
    with_dtype(p.weight.dtype, [&](auto type) {
#pragma unroll
      for (int at = 0; at < kTaps * kPack; ++at) {
        const int lag = at % kTaps;
        const int index = ((strip.column + (at / kTaps)) * p.taps) + (p.taps - 1 - min(lag, p.taps - 1));
        weight[lag][at / kTaps] = decode(load<type(), 1>(p.weight.data, index))[0];
      }
    });
#pragma unroll
    for (int i = 0; i < kPack; ++i) bias[i] = has_bias ? element_of(p.bias, strip.column + i) : 0;
    look_at(p, strip.first);
  }

  __device__ __forceinline__ Values step(const Params& p, std::uint32_t row, const Values& incoming) {
    reach = row < p.rows ? min(next_position_, p.taps - 1) : 0;
    look_at(p, min(row + 1, p.rows - 1));
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) x[lag] = x[lag - 1];
    x[0] = incoming;
    Values sum = bias;
    each_tap([&](int lag, int i) { sum[i] += weight[lag][i] * x[lag][i]; });
    return sum;
  }

  // A tap that is out of reach is skipped: a zero weight would let a NaN in from the document before.
  template <class Body>
  __device__ __forceinline__ void each_tap(Body body) const {
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) {
      if (lag > 0 && lag > reach) continue;
#pragma unroll
      for (int i = 0; i < kPack; ++i) body(lag, i);
    }
  }

  Values weight[kTaps], bias, x[kTaps];
  int reach = 0;  // the largest lag that the current row sees

 private:
  __device__ __forceinline__ void look_at(const Params& p, std::uint32_t row) {
    next_position_ = p.positions != nullptr ? p.positions[row] : static_cast<int>(p.length.divmod(row));
  }

  int next_position_;  // read a row ahead, to hide the load
};

// Unrolled by the filter's length, so that moving its rows along only renames registers. A way out in between would
// undo that, so up to three rows past `end` come too, with whatever the queue holds.
template <class Body>
__device__ __forceinline__ void each_row(std::uint32_t first, std::uint32_t end, Body body) {
  for (std::uint32_t row = first; row < end; row += kTaps) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) body(row + i);
  }
}

template <Dtype kType>
__global__ void __launch_bounds__(kThreads, kForwardBlocks) causal_conv_forward(const __grid_constant__ Params p) {
  constexpr int kPack = kFullPack<kType>;
  pdl_wait();
  const Strip<kType> strip(p);
  if (!strip.warp_exists) return;
  RowQueue<kType, 1> queue({{strip.in(p.x, strip.first), p.x.stride[2]}}, strip.end - strip.first);
  Filter<kType> filter(p, strip, static_cast<bool>(p.bias));
  each_row(strip.first, strip.end, [&](std::uint32_t row) {
    queue.advance();
    Floats<kPack> y = filter.step(p, row, queue.current(0));
    if (p.has_silu) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) y[i] = silu<kType>(y[i]).value;
    }
    if (strip.part.head_lanes > 0) {
      const float scale = inverse_root(head_sums<1>({dot(y, y)}, strip.part.head_lanes)[0] + p.eps);
#pragma unroll
      for (int i = 0; i < kPack; ++i) y[i] *= scale;
    }
    if (strip.exists && row < strip.end) store<kType>(strip.in_part(row), 0, y);
  });
}

// From the gradient of a part to that of the filter's sum `y`.
template <Dtype kType, int kPack>
__device__ __forceinline__ Floats<kPack> gradient_of_sum(const Params& p, int head_lanes, Floats<kPack> y,
                                                         Floats<kPack> grad) {
  Floats<kPack> slope;
#pragma unroll
  for (int i = 0; i < kPack; ++i) slope[i] = 1;
  if (p.has_silu) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const ValueAndDerivative activated = silu<kType>(y[i]);
      y[i] = activated.value;
      slope[i] = activated.derivative;
    }
  }
  if (head_lanes > 0) {
    const Floats<2> sums = head_sums<2>({dot(y, y), dot(y, grad)}, head_lanes);
    const float scale = inverse_root(sums[0] + p.eps);
    const float along = sums[1] * scale * scale;
#pragma unroll
    for (int i = 0; i < kPack; ++i) grad[i] = (grad[i] - (y[i] * along)) * scale;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) grad[i] *= slope[i];
  return grad;
}

template <int kPack>
__device__ __forceinline__ void store_weight_sums(const Params& p, int column, const Floats<kPack> (&sums)[kTaps]) {
  float* partials = p.weight_partials + (((std::int64_t{blockIdx.y} * p.width) + column) * p.taps);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    if (p.taps == kTaps) {
      store<Dtype::kFloat32, kTaps>(partials, i * kTaps, {sums[3][i], sums[2][i], sums[1][i], sums[0][i]});
      continue;
    }
#pragma unroll
    for (int lag = 0; lag < kTaps - 1; ++lag) {
      if (lag < p.taps) partials[((i + 1) * p.taps) - 1 - lag] = sums[lag][i];
    }
  }
}

template <Dtype kType, bool kBias>
__global__ void __launch_bounds__(kThreads, backward_blocks(kBias))
    causal_conv_backward(const __grid_constant__ Params p) {
  constexpr int kPack = kFullPack<kType>;
  constexpr unsigned kDelay = kTaps - 1;
  using Values = Floats<kPack>;
  pdl_wait();
  const Strip<kType> strip(p);
  if (!strip.warp_exists) return;
  RowQueue<kType, 2> queue(
      {{strip.in(p.x, strip.first), p.x.stride[2]}, {strip.in_part(strip.first), strip.part.rows.stride[2]}},
      min(strip.end + kDelay, p.rows) - strip.first);
  Filter<kType> filter(p, strip, kBias);
  Values x_grad[kTaps]{};
  Values weight_grad[kTaps]{};
  Values bias_grad{};
  each_row(strip.first, strip.end + kDelay, [&](std::uint32_t row) {
    queue.advance();
    const Values sum = filter.step(p, row, queue.current(0));
    const Values grad = gradient_of_sum<kType>(p, strip.part.head_lanes, sum, queue.current(1));
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) x_grad[lag] = x_grad[lag - 1];
    x_grad[0] = {};
    filter.each_tap([&](int lag, int i) { x_grad[lag][i] += filter.weight[lag][i] * grad[i]; });
    if (strip.exists && row >= strip.first + kDelay && row < strip.end + kDelay) {
      store<kType>(strip.in(p.x_grad, row - kDelay), 0, x_grad[kDelay]);
    }
    if (row >= strip.end) return;
    filter.each_tap([&](int lag, int i) { weight_grad[lag][i] += filter.x[lag][i] * grad[i]; });
    if constexpr (kBias) bias_grad += grad;
  });
  if (!strip.exists) return;
  if (p.weight_partials != nullptr) store_weight_sums(p, strip.column, weight_grad);
  if (kBias && p.bias_partials != nullptr) {
    store<Dtype::kFloat32>(p.bias_partials, (std::int64_t{blockIdx.y} * p.width) + strip.column, bias_grad);
  }
}

Operand matrix_of(const mfuse_tensor& tensor, const Shape& shape, Dtype dtype, const char* name) {
  const Operand operand = flat_rows_of(tensor, shape, name);
  require(operand && operand.aligned, "a tensor is missing, or its rows are not 16-byte aligned");
  require(operand.dtype == dtype, "x, the parts and their gradients must have one type");
  return operand;
}

// Fills in the parts, and returns the number of column tiles.
unsigned lay_out_parts(const mfuse_causal_conv_args& args, const mfuse_tensor (&tensors)[kParts], Params& p) {
  const int pack = 16 / bytes_of(p.x.dtype);
  int column = 0;
  unsigned tiles = 0;
  for (int i = 0; i < kParts; ++i) {
    const Shape shape({args.shape[0], args.shape[1], args.shape[2], args.widths[i]});
    const std::int64_t head = args.head_widths[i];
    require(shape.width <= p.width - column, "the widths must add up to the channels");
    require(head == 0 || (head >= pack && head <= std::int64_t{pack} * kWarp &&
                          std::has_single_bit(static_cast<std::uint64_t>(head)) && shape.width % head == 0),
            "a head's width must be a power of two of 16 to 512 bytes that divides its part's");
    p.parts[i] = {.rows = shape.width > 0 ? matrix_of(tensors[i], shape, p.x.dtype, "a part") : Operand{},
                  .first_column = column,
                  .width = shape.width,
                  .first_tile = tiles,
                  .head_lanes = static_cast<int>(head / pack)};
    column += shape.width;
    tiles += ceil_div(shape.width, kThreads * pack);
  }
  require(column == p.width, "the widths must add up to the channels");
  return tiles;
}

void run(const mfuse_causal_conv_args& args, bool backward, void* stream) {
  const Shape shape(args.shape);
  require(args.taps >= 1 && args.taps <= kTaps, "taps must be 1 to 4");
  require(args.eps >= 0, "eps must not be negative");
  const Shape weights({1, 1, 1, shape.width * args.taps});
  const Operand weight_grad = backward ? vector_of(args.weight_grad, weights, "weight_grad") : Operand{};
  const Operand bias_grad = backward ? vector_of(args.bias_grad, shape, "bias_grad") : Operand{};
  if (shape.empty()) {
    PartialSums({weight_grad}, args.workspace, 0, weights.width).add_up(stream);
    PartialSums({bias_grad}, args.workspace, 0, shape.width).add_up(stream);
    return;
  }
  const Dtype dtype = float_dtype(args.x.dtype, "x");
  Params p{.x = matrix_of(args.x, shape, dtype, "x"),
           .weight = vector_of(args.weight, weights, "weight"),
           .bias = vector_of(args.bias, shape, "bias"),
           .x_grad = backward ? matrix_of(args.x_grad, shape, dtype, "x_grad") : Operand{},
           .positions = args.positions,
           .length = shape.inner,
           .rows = shape.rows,
           .width = shape.width,
           .taps = static_cast<int>(args.taps),
           .eps = static_cast<float>(args.eps),
           .has_silu = args.silu != 0};
  require(static_cast<bool>(p.weight), "weight is required");
  require(p.bias || !bias_grad, "bias_grad needs a bias");
  const unsigned tiles = lay_out_parts(args, backward ? args.out_grads : args.outs, p);

  const bool has_bias = static_cast<bool>(p.bias);
  unsigned most_strips = std::max(1U, sm_count() * (backward ? backward_blocks(has_bias) : kForwardBlocks) / tiles);
  if (backward) most_strips = std::min<unsigned>(most_strips, PartialSums::max_rows(weights.width));
  p.strip_rows = std::max(kShortestStrip, ceil_div(p.rows, most_strips));
  const auto strips = static_cast<int>(ceil_div(p.rows, p.strip_rows));
  const PartialSums weight_sums({weight_grad}, args.workspace, strips, weights.width);
  float* rest = args.workspace == nullptr ? nullptr : args.workspace + (std::int64_t{strips} * weights.width);
  const PartialSums bias_sums({bias_grad}, rest, strips, shape.width);
  p.weight_partials = weight_sums.partials[0];
  p.bias_partials = bias_sums.partials[0];
  with_dtype(dtype, [&](auto type) {
    auto* kernel = has_bias ? causal_conv_backward<type(), true> : causal_conv_backward<type(), false>;
    launch_with_pdl(backward ? kernel : causal_conv_forward<type()>,
                    {.grid = dim3(tiles, strips), .block = kThreads, .stream = stream}, p);
  });
  weight_sums.add_up(stream);
  bias_sums.add_up(stream);
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_causal_conv_forward(const mfuse_causal_conv_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, false, stream); });
}

mfuse_status mfuse_causal_conv_backward(const mfuse_causal_conv_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, true, stream); });
}
