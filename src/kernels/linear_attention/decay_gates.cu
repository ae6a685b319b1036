// The delta rule's two gates, in one launch for each pass. They have one number for each head, so it is the launches
// that cost time and not the bytes: a thread takes single elements, of any type.
#include "kernels/linear_attention/heads.cuh"
#include "kernels/rowwise/tiles.cuh"
#include "kernels/support/pdl.cuh"

namespace mfuse::kernels {
namespace {

constexpr float kSoftplusThreshold = 20;  // PyTorch's, above which it returns its argument

struct Params {
  Operand a, a_bias, log_rate, b, g, beta;  // in the backward pass, `g` and `beta` are their gradients
  Operand a_grad, b_grad;
  Shape shape;
  float *bias_partials, *rate_partials;
};

struct Element {
  [[nodiscard]] __device__ float read(const Operand& operand) const {
    return load_any<1>(operand.dtype, operand.row(shape, row), column)[0];
  }
  __device__ void write(const Operand& operand, float value) const {
    with_dtype(operand.dtype, [&](auto type) { store<type(), 1>(operand.row(shape, row), column, {value}); });
  }

  const Shape& shape;
  std::uint32_t row;
  int column;
};

__device__ __forceinline__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

__device__ __forceinline__ ValueAndDerivative softplus(float x) {
  return x > kSoftplusThreshold ? ValueAndDerivative{x, 1} : ValueAndDerivative{log1pf(expf(x)), sigmoid(x)};
}

// Calls body(element, -exp(log_rate), softplus(a + a_bias)) for this thread's elements.
template <class Body>
__device__ __forceinline__ void each_element(const Params& p, Body body) {
  const auto column = static_cast<int>((blockIdx.x * kWarp) + threadIdx.x);
  if (column >= p.shape.width) return;
  const float rate = -expf(element_of(p.log_rate, column));
  const float bias = p.a_bias ? element_of(p.a_bias, column) : 0;
  for (std::uint32_t row = (blockIdx.y * kTileLanes) + threadIdx.y; row < p.shape.rows; row += gridDim.y * kTileLanes) {
    const Element element{p.shape, row, column};
    body(element, rate, softplus(element.read(p.a) + bias));
  }
}

__global__ void __launch_bounds__(kTileThreads) decay_gates_forward(const __grid_constant__ Params p) {
  pdl_wait();
  each_element(p, [&](const Element& element, float rate, ValueAndDerivative step) {
    if (p.b) element.write(p.beta, sigmoid(element.read(p.b)));
    element.write(p.g, rate * step.value);
  });
}

__global__ void __launch_bounds__(kTileThreads) decay_gates_backward(const __grid_constant__ Params p) {
  pdl_wait();
  Floats<1> bias_grad{};
  Floats<1> rate_grad{};
  each_element(p, [&](const Element& element, float rate, ValueAndDerivative step) {
    const float step_grad = element.read(p.g) * rate;
    if (p.b) {
      const float b = element.read(p.b);
      element.write(p.b_grad, element.read(p.beta) * sigmoid(b) * sigmoid(-b));
    }
    element.write(p.a_grad, step_grad * step.derivative);
    bias_grad[0] += step_grad * step.derivative;
    rate_grad[0] += step_grad * step.value;
  });
  const auto first = static_cast<int>(blockIdx.x * kWarp);
  const std::int64_t at = (std::int64_t{blockIdx.y} * p.shape.width) + first;
  if (p.bias_partials != nullptr) store_tile_sums(bias_grad, p.bias_partials + at, p.shape.width - first);
  if (p.rate_partials != nullptr) store_tile_sums(rate_grad, p.rate_partials + at, p.shape.width - first);
}

void run(const mfuse_decay_gates_args& args, bool backward, void* stream) {
  const Shape shape(args.shape);
  const Operand bias_grad = backward ? vector_of(args.a_bias_grad, shape, "a_bias_grad") : Operand{};
  const Operand rate_grad = backward ? vector_of(args.log_rate_grad, shape, "log_rate_grad") : Operand{};
  if (shape.empty()) {
    PartialSums({bias_grad, rate_grad}, args.workspace, 0, shape.width).add_up(stream);
    return;
  }
  Params p{.a = rows_of(args.a, shape, "a"),
           .a_bias = vector_of(args.a_bias, shape, "a_bias"),
           .log_rate = vector_of(args.log_rate, shape, "log_rate"),
           .b = rows_of(args.b, shape, "b"),
           .g = backward ? rows_of(args.g_grad, shape, "g_grad") : rows_of(args.g, shape, "g"),
           .beta = backward ? rows_of(args.beta_grad, shape, "beta_grad") : rows_of(args.beta, shape, "beta"),
           .a_grad = rows_of(args.a_grad, shape, "a_grad"),
           .b_grad = rows_of(args.b_grad, shape, "b_grad"),
           .shape = shape};
  require(p.a && p.log_rate && p.g && (!backward || p.a_grad), "a tensor is missing");
  require(!p.b || (p.beta && (!backward || p.b_grad)), "b needs beta, or the gradients of both");

  constexpr int kBackwardRows = 2;  // of a thread; fewer blocks leave fewer partial sums
  const int rows_per_block = kTileLanes * (backward ? kBackwardRows : 1);
  const Launch how = tile_launch(shape, ceil_div(shape.width, kWarp), rows_per_block, backward, stream);
  const PartialSums sums({bias_grad, rate_grad}, args.workspace, static_cast<int>(how.grid.y), shape.width);
  p.bias_partials = sums.partials[0];
  p.rate_partials = sums.partials[1];
  launch_with_pdl(backward ? decay_gates_backward : decay_gates_forward, how, p);
  sums.add_up(stream);
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_decay_gates_forward(const mfuse_decay_gates_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, false, stream); });
}

mfuse_status mfuse_decay_gates_backward(const mfuse_decay_gates_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, true, stream); });
}
