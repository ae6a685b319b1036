// The experts' gradients that need no GEMM: those of the biases, and of the routing weights.
#include "kernels/experts/groups.h"
#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"
#include "kernels/support/reduce.cuh"

namespace mfuse::kernels::experts {
namespace {

constexpr int kPack = 8;
constexpr int kThreads = 256;
constexpr int kPacksInLine = 8;  // 128 bytes
constexpr int kLineColumns = kPacksInLine * kPack;
constexpr int kRowsAtOnce = kThreads / kPacksInLine;

struct SumsParams {
  Operand source, sums;
  Groups groups;
  const std::int32_t* tokens;
  const float* row_weights;
  int width;
};

// A block sums one line's columns over all the rows of one expert.
template <Dtype kType>
__global__ void __launch_bounds__(kThreads) sum_by_expert(const __grid_constant__ SumsParams p) {
  // In fp32 a long running sum would be the least accurate step. In 16 bits the inputs' rounding hides it.
  using Sum = std::conditional_t<kType == Dtype::kFloat32, double, float>;
  __shared__ Sum partials[kRowsAtOnce][kLineColumns];
  pdl_wait();
  const auto expert = static_cast<int>(blockIdx.y);
  const auto first_column = static_cast<int>(blockIdx.x * kLineColumns);
  const auto own_row = static_cast<int>(threadIdx.x / kPacksInLine);
  const auto own_column = static_cast<int>(threadIdx.x % kPacksInLine * kPack);
  const RowRange range = first_column + own_column < p.width ? p.groups.rows_of(expert) : RowRange{};
  Sum sum[kPack]{};
#pragma unroll 4
  for (int row = range.first + own_row; row < range.end; row += kRowsAtOnce) {
    const char* source = p.source.flat_row(p.tokens != nullptr ? p.tokens[row] : row);
    const Sum weight = p.row_weights != nullptr ? p.row_weights[row] : 1;
    const Floats<kPack> values = decode(load<kType, kPack>(source, first_column + own_column));
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[i] += weight * values[i];
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) partials[own_row][own_column + i] = sum[i];
  __syncthreads();

  const auto column = static_cast<int>(threadIdx.x);
  if (column >= kLineColumns || first_column + column >= p.width) return;
  Sum total = 0;
  for (const auto& partial : partials) total += partial[column];
  store<kType, 1>(p.sums.flat_row(expert), first_column + column, {static_cast<float>(total)});
}

void expert_sums(const mfuse_expert_sums_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.width == 0) return;
  require(shape.width % kPack == 0, "the width must be a multiple of 8");
  require(args.source.dtype == args.sums.dtype, "source and sums must have one type");
  const SumsParams params{.source = aligned_matrix(args.source, shape.width, "source", shape.rows > 0),
                          .sums = aligned_matrix(args.sums, shape.width, "sums"),
                          .groups = Groups(args.ends, args.experts, shape.rows),
                          .tokens = args.tokens,
                          .row_weights = args.row_weights,
                          .width = shape.width};
  const dim3 grid(ceil_div(shape.width, kLineColumns), params.groups.count());
  with_dtype(params.sums.dtype, [&](auto type) {
    launch_with_pdl(sum_by_expert<type()>, {.grid = grid, .block = kThreads, .stream = stream}, params);
  });
}

struct RoutingParams {
  Operand out_grad, down_bias, weights_grad;
  Groups groups;
  Divisor top_k;
  const std::int32_t* slots;
  const float* partials;
  int partial_count, width;
};

// A team for each choice: a warp if there is a bias, and otherwise one thread.
__global__ void __launch_bounds__(kThreads) routing_weights_grad(const __grid_constant__ RoutingParams p) {
  pdl_wait();
  const std::uint32_t rows = p.groups.rows();
  const std::uint32_t choice = (blockIdx.x * blockDim.y) + threadIdx.y;
  std::uint32_t token = min(choice, rows - 1);
  const int row = p.slots[token];
  const auto rank = static_cast<int>(p.top_k.divmod(token));
  const auto member = static_cast<int>(threadIdx.x);
  const auto members = static_cast<int>(blockDim.x);
  float sum = 0;
  if (row < p.groups.last_end()) {
    for (int part = member; part < p.partial_count; part += members)
      sum += p.partials[(std::int64_t{part} * rows) + row];
    if (p.down_bias) {
      const char* bias = p.down_bias.flat_row(p.groups.expert_of(row));
      for (int column = member * kPack; column < p.width; column += members * kPack) {
        const auto factors = load_any<kPack>(p.down_bias.dtype, bias, column);
        const auto grads = load_any<kPack>(p.down_bias.dtype, p.out_grad.flat_row(token), column);
#pragma unroll
        for (int i = 0; i < kPack; ++i) sum += factors[i] * grads[i];
      }
    }
  }
  sum = Team().sum(sum);
  if (member != 0 || choice >= rows) return;
  with_dtype(p.weights_grad.dtype, [&](auto type) { store<type(), 1>(p.weights_grad.flat_row(token), rank, {sum}); });
}

void routing_grad(const mfuse_routing_grad_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.empty()) return;
  require(args.slots != nullptr && args.partials != nullptr && args.weights_grad.data != nullptr,
          "slots, partials and weights_grad are required");
  const bool has_bias = args.down_bias.data != nullptr;
  const std::int64_t dtype = args.down_bias.dtype;
  const RoutingParams params{
      .out_grad = has_bias ? half_matrix(args.out_grad, dtype, args.width, "out_grad") : Operand{},
      .down_bias = half_matrix(args.down_bias, dtype, args.width, "down_bias", false),
      .weights_grad = flat_rows_of(args.weights_grad, shape, "weights_grad"),
      .groups = Groups(args.ends, args.experts, std::int64_t{shape.rows} * shape.width),
      .top_k = Divisor(shape.width),
      .slots = args.slots,
      .partials = args.partials,
      .partial_count = static_cast<int>(args.partial_count),
      .width = static_cast<int>(args.width)};
  const unsigned team = has_bias ? kWarp : 1;
  const dim3 block(team, kThreads / team);
  const auto blocks = ceil_div<unsigned>(params.groups.rows(), block.y);
  launch_with_pdl(routing_weights_grad, {.grid = blocks, .block = block, .stream = stream}, params);
}

}  // namespace
}  // namespace mfuse::kernels::experts

mfuse_status mfuse_expert_sums(const mfuse_expert_sums_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { experts::expert_sums(checked, stream); });
}

mfuse_status mfuse_routing_grad(const mfuse_routing_grad_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { experts::routing_grad(checked, stream); });
}
