// RMSNorm of each head, times the SiLU of a gate, in one pass. A few lanes of a warp take a head, and have several in
// flight. The backward pass recomputes the RMS.
#include <algorithm>
#include <bit>

#include "kernels/linear_attention/heads.cuh"
#include "kernels/support/column_sums.cuh"
#include "kernels/support/pdl.cuh"

namespace mfuse::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kForwardRows = 4;  // in flight
constexpr int kBackwardRows = 3;
constexpr int kForwardBlocks = 3;  // on an SM
constexpr int kBackwardBlocks = 2;

struct Params {
  Operand x, gate, weight, out, x_grad, gate_grad;  // in the backward pass, `out` is the result's gradient
  Shape shape;
  float* partials;
  float eps, weight_offset, per_column;
};

// This thread's pack of a head. Lanes past its width and rows past the last still take part in the warp's sums.
template <Dtype kType>
class Columns {
 public:
  static constexpr int kPack = kFullPack<kType>;
  using Values = Floats<kPack>;
  using Pack = Stored<kType, kPack>;

  __device__ explicit Columns(const Params& p) : shape_(p.shape), first_(static_cast<int>(threadIdx.x) * kPack) {}

  [[nodiscard]] __device__ bool has(std::uint32_t row) const { return first_ < shape_.width && row < shape_.rows; }

  [[nodiscard]] __device__ Pack read(const Operand& operand, std::uint32_t row) const {
    return has(row) ? load<kType, kPack>(operand.row(shape_, row), first_) : Pack{};
  }

  __device__ void write(const Operand& operand, std::uint32_t row, const Values& values) const {
    store<kType>(operand.row(shape_, row), first_, values);
  }

  [[nodiscard]] __device__ Values weight(const Params& p) const {
    Values values;
    with_dtype(p.weight.dtype, [&](auto type) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        values[i] = decode(load<type(), 1>(p.weight.data, (has(0) ? first_ : 0) + i))[0] + p.weight_offset;
      }
    });
    return values;
  }

 private:
  const Shape& shape_;
  int first_;
};

template <Dtype kType>
__global__ void __launch_bounds__(kThreads, kForwardBlocks) gated_norm_forward(const __grid_constant__ Params p) {
  using Own = Columns<kType>;
  pdl_wait();
  const Own columns(p);
  const std::uint32_t first = (blockIdx.x * kForwardRows * blockDim.y) + threadIdx.y;
  typename Own::Pack xs[kForwardRows];
  typename Own::Pack gates[kForwardRows];
#pragma unroll
  for (int at = 0; at < kForwardRows; ++at) {
    xs[at] = columns.read(p.x, first + (at * blockDim.y));
    gates[at] = columns.read(p.gate, first + (at * blockDim.y));
  }
  const auto weight = columns.weight(p);
#pragma unroll
  for (int at = 0; at < kForwardRows; ++at) {
    auto x = decode(xs[at]);
    const auto gate = decode(gates[at]);
    const float squares = head_sums<1>({dot(x, x)}, static_cast<int>(blockDim.x))[0];
    const float scale = inverse_root((squares * p.per_column) + p.eps);
#pragma unroll
    for (int i = 0; i < Own::kPack; ++i) x[i] = x[i] * scale * weight[i] * silu<kType>(gate[i]).value;
    if (const std::uint32_t row = first + (at * blockDim.y); columns.has(row)) columns.write(p.out, row, x);
  }
}

template <int kPack>
__device__ __forceinline__ void store_block_sums(const Params& p, const Floats<kPack>& sums) {
  __shared__ float by_thread[kThreads * kPack];
  const auto thread = static_cast<int>((threadIdx.y * blockDim.x) + threadIdx.x);
#pragma unroll
  for (int i = 0; i < kPack; ++i) by_thread[(thread * kPack) + i] = sums[i];
  __syncthreads();
  if (thread >= p.shape.width) return;
  float total = 0;
  for (int at = thread; at < kThreads * kPack; at += static_cast<int>(blockDim.x) * kPack) total += by_thread[at];
  p.partials[(blockIdx.x * p.shape.width) + thread] = total;
}

template <Dtype kType>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks) gated_norm_backward(const __grid_constant__ Params p) {
  using Own = Columns<kType>;
  using Values = typename Own::Values;
  pdl_wait();
  const Own columns(p);
  const Values weight = columns.weight(p);
  Values weight_grad{};
  const std::uint32_t step = kBackwardRows * blockDim.y;
  for (std::uint32_t start = blockIdx.x * step; start < p.shape.rows; start += gridDim.x * step) {
    typename Own::Pack xs[kBackwardRows];
    typename Own::Pack gates[kBackwardRows];
    typename Own::Pack out_grads[kBackwardRows];
#pragma unroll
    for (int at = 0; at < kBackwardRows; ++at) {
      const std::uint32_t row = start + (at * blockDim.y) + threadIdx.y;
      xs[at] = columns.read(p.x, row);
      gates[at] = columns.read(p.gate, row);
      out_grads[at] = columns.read(p.out, row);
    }
#pragma unroll
    for (int at = 0; at < kBackwardRows; ++at) {
      const std::uint32_t row = start + (at * blockDim.y) + threadIdx.y;
      const Values x = decode(xs[at]);
      Values gate_grad = decode(gates[at]);
      Values gated = decode(out_grads[at]);  // becomes the gradient of the norm's result
      Values x_grad;
#pragma unroll
      for (int i = 0; i < Own::kPack; ++i) {
        const ValueAndDerivative gate = silu<kType>(gate_grad[i]);
        gate_grad[i] = gated[i] * gate.derivative * weight[i];
        gated[i] *= gate.value;
        x_grad[i] = gated[i] * weight[i];
      }
      const Floats<2> sums = head_sums<2>({dot(x, x), dot(x, x_grad)}, static_cast<int>(blockDim.x));
      if (!columns.has(row)) continue;
      const float scale = inverse_root((sums[0] * p.per_column) + p.eps);
      const float along = sums[1] * p.per_column * scale;
#pragma unroll
      for (int i = 0; i < Own::kPack; ++i) {
        const float normed = x[i] * scale;
        weight_grad[i] += gated[i] * normed;
        gate_grad[i] *= normed;
        x_grad[i] = (x_grad[i] - (normed * along)) * scale;
      }
      columns.write(p.x_grad, row, x_grad);
      columns.write(p.gate_grad, row, gate_grad);
    }
  }
  if (p.partials != nullptr) store_block_sums(p, weight_grad);
}

void run(const mfuse_gated_norm_args& args, bool backward, void* stream) {
  const Shape shape(args.shape);
  require(args.eps >= 0, "eps must not be negative");
  const Operand weight_grad = backward ? vector_of(args.weight_grad, shape, "weight_grad") : Operand{};
  if (shape.empty()) {
    PartialSums({weight_grad}, args.workspace, 0, shape.width).add_up(stream);
    return;
  }
  const Dtype dtype = float_dtype(args.x.dtype, "x");
  require(shape.width <= MFUSE_MOST_HEAD_BYTES / bytes_of(dtype), "a head must not be wider than 512 bytes");
  const auto heads_of = [&](const mfuse_tensor& tensor, const char* name) {
    const Operand operand = rows_of(tensor, shape, name);
    require(operand && operand.aligned, "a tensor is missing, or its rows are not 16-byte aligned");
    require(operand.dtype == dtype, "x, gate, out and their gradients must have one type");
    return operand;
  };
  Params p{.x = heads_of(args.x, "x"),
           .gate = heads_of(args.gate, "gate"),
           .weight = vector_of(args.weight, shape, "weight"),
           .out = backward ? heads_of(args.out_grad, "out_grad") : heads_of(args.out, "out"),
           .x_grad = backward ? heads_of(args.x_grad, "x_grad") : Operand{},
           .gate_grad = backward ? heads_of(args.gate_grad, "gate_grad") : Operand{},
           .shape = shape,
           .partials = nullptr,
           .eps = static_cast<float>(args.eps),
           .weight_offset = static_cast<float>(args.weight_offset),
           .per_column = 1.0F / static_cast<float>(shape.width)};
  require(static_cast<bool>(p.weight), "weight is required");

  const unsigned lanes = std::bit_ceil(static_cast<unsigned>(shape.width * bytes_of(dtype) / 16));
  const dim3 block(lanes, kThreads / lanes);
  unsigned blocks = ceil_div(shape.rows, block.y * (backward ? kBackwardRows : kForwardRows));
  if (backward) blocks = std::min<unsigned>(blocks, sm_count() * kBackwardBlocks);
  const PartialSums sums({weight_grad}, args.workspace, static_cast<int>(blocks), shape.width);
  p.partials = sums.partials[0];
  with_dtype(dtype, [&](auto type) {
    launch_with_pdl(backward ? gated_norm_backward<type()> : gated_norm_forward<type()>,
                    {.grid = blocks, .block = block, .stream = stream}, p);
  });
  sums.add_up(stream);
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_gated_norm_forward(const mfuse_gated_norm_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, false, stream); });
}

mfuse_status mfuse_gated_norm_backward(const mfuse_gated_norm_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, true, stream); });
}
