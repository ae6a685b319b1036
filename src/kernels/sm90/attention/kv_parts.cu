// Adds up the parts of dK and dV, where the query heads of a KV head were shared out among several blocks.
#include "kernels/sm90/attention/backward_workspace.cuh"

namespace mfuse::kernels::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kPack = 8;

struct Params {
  HeadTensor parts[2], sums[2];  // dK and dV
  Divisor packs[2];              // in a row
  Divisor keys, kv_heads;
  std::uint32_t rows;
  int count;
};

template <Dtype kType>
__global__ void __launch_bounds__(kThreads) attention_backward_sum(const __grid_constant__ Params params) {
  const unsigned which = blockIdx.y;
  std::uint32_t rest = (blockIdx.x * kThreads) + threadIdx.x;
  const int column = params.packs[which].divmod(rest) * kPack;
  if (rest >= params.rows) return;
  const int key = params.keys.divmod(rest);
  const int kv_head = params.kv_heads.divmod(rest);
  Floats<kPack> sum{};
#pragma unroll 4
  for (int part = 0; part < params.count; ++part) {
    sum += decode(load<kType, kPack>(params.parts[which].row(rest, (kv_head * params.count) + part, key), column));
  }
  store<kType>(params.sums[which].row(rest, kv_head, key), column, sum);
}

}  // namespace

void sum_kv_parts(const Problem& problem, const BackwardWorkspace& workspace, void* stream) {
  const std::uint32_t rows = problem.batch * problem.kv_heads * problem.keys;
  const Params params{{workspace.dk_parts, workspace.dv_parts},
                      {problem.dk, problem.dv},
                      {Divisor(problem.head_dim / kPack), Divisor(problem.value_dim / kPack)},
                      Divisor(problem.keys),
                      Divisor(problem.kv_heads),
                      rows,
                      workspace.kv_parts};
  const std::uint32_t packs = rows * (std::max(problem.head_dim, problem.value_dim) / kPack);
  const Launch how{dim3(ceil_div<std::uint32_t>(packs, kThreads), 2), kThreads, stream};
  if (problem.dtype == Dtype::kFloat16) {
    launch(attention_backward_sum<Dtype::kFloat16>, how, params);
  } else {
    launch(attention_backward_sum<Dtype::kBfloat16>, how, params);
  }
}

}  // namespace mfuse::kernels::attention
