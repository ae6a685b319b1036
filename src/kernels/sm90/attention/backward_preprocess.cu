// Fills the backward pass's workspace. A block takes one tile of queries.
#include "kernels/sm90/attention/backward_workspace.cuh"

namespace mfuse::kernels::attention {
namespace {

constexpr int kThreads = 256;

struct Params {
  Problem problem;
  BackwardWorkspace workspace;
};

// Called by one warp.
template <int kBlockM, int kBlockN>
__device__ KeyRange key_range_of(const Problem& problem, int batch, int first_query) {
  Span any{problem.keys, 0};
  Span all{0, problem.keys};
  for (int query = first_query + lane(); query < min(first_query + kBlockM, problem.queries); query += kWarp) {
    const Span span = problem.span(batch, query);
    all = {max(all.first, span.first), min(all.end, span.end)};
    if (!span.empty()) any = {min(any.first, span.first), max(any.end, span.end)};
  }
  any = {__reduce_min_sync(kFullMask, any.first), __reduce_max_sync(kFullMask, any.end)};
  all = {__reduce_max_sync(kFullMask, all.first), __reduce_min_sync(kFullMask, all.end)};
  if (any.empty()) return {0, 0, all};  // some KV tile must write dQ's zeros
  return {any.first / kBlockN, (any.end - 1) / kBlockN, all};
}

template <Dtype kType, int kHeadDim>
__global__ void __launch_bounds__(kThreads) attention_backward_preprocess(const __grid_constant__ Params params) {
  constexpr Variant kVariant = variant_for(kHeadDim);
  constexpr int kBlockM = kVariant.backward_queries;
  constexpr int kPack = kFullPack<kType>;
  constexpr int kPacksInRow = std::bit_ceil(unsigned{kVariant.value_dim / kPack});
  constexpr int kThreadsInRow = kPacksInRow < kWarp ? kPacksInRow : kWarp;
  constexpr int kPacks = kPacksInRow / kThreadsInRow;  // of a thread, in each row
  constexpr int kRowsAtOnce = kThreads / kThreadsInRow;
  constexpr int kRounds = kBlockM / kRowsAtOnce;
  const auto& [problem, workspace] = params;
  // From the end: the main kernel starts with the first heads, and finds those in L2.
  const int index = gridDim.x - 1 - blockIdx.x;
  const int tile = index % workspace.query_tiles;
  const int flat_head = index / workspace.query_tiles;
  const int head = flat_head % problem.heads;
  const int batch = flat_head / problem.heads;
  const int first_query = tile * kBlockM;
  auto& row_stats = static_cast<RowStats<kBlockM>*>(workspace.row_stats)[index];

  // Start loading O and dO.
  const int first_row = threadIdx.x / kThreadsInRow;
  const int column = threadIdx.x % kThreadsInRow * kPack;
  Stored<kType, kPack> outs[kRounds][kPacks]{}, grads[kRounds][kPacks]{};
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int query = first_query + first_row + (round * kRowsAtOnce);
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int at = column + (pack * kThreadsInRow * kPack);
      if (query >= problem.queries || at >= problem.value_dim) continue;
      outs[round][pack] = load<kType, kPack>(problem.out.row(batch, head, query), at);
      grads[round][pack] = load<kType, kPack>(problem.dout.row(batch, head, query), at);
    }
  }

  // Meanwhile, a thread for each query writes its RowStats, and the last warp the KeyRange and the counters.
  if (const int row = threadIdx.x; row < kBlockM) {
    const int query = first_query + row;
    const Span span = problem.span(batch, query);
    row_stats.first_key.of(row) = span.first;
    row_stats.end_key.of(row) = span.end;
    row_stats.lse.of(row) = query < problem.queries ? problem.lse[problem.row_index(batch, head, query)] : INFINITY;
    row_stats.dropout_word.of(row) =
        problem.dropout.seed == nullptr ? 0 : Dropout::query_word(*problem.dropout.seed, flat_head, query);
  } else if (threadIdx.x >= kThreads - kWarp) {
    if (head == 0) {
      const KeyRange range = key_range_of<kBlockM, kVariant.backward_keys>(problem, batch, first_query);
      if (lane() == 0) workspace.key_ranges[(batch * workspace.query_tiles) + tile] = range;
    }
    if (lane() < kBackwardConsumers) workspace.semaphores[(index * kBackwardConsumers) + lane()] = 0;
    if (lane() == 0 && index == 0) *workspace.tile_counter = 0;
  }

  // delta = rowsum(O * dO)
  const float kept = problem.dropout.scale == 0 ? 0 : 1 / problem.dropout.scale;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    float sum = 0;
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const Floats<kPack> out = decode(outs[round][pack]);
      const Floats<kPack> grad = decode(grads[round][pack]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum += out[i] * grad[i];
    }
#pragma unroll
    for (int distance = kThreadsInRow / 2; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kFullMask, sum, distance);
    if (column == 0) row_stats.delta.of(first_row + (round * kRowsAtOnce)) = sum * kept;
  }

  // A sink's dP is 0, so its dS is -P * delta.
  if (problem.sinks_grad == nullptr) return;
  __syncthreads();
  if (const int row = threadIdx.x, query = first_query + row; row < kBlockM && query < problem.queries) {
    const float p = exp2f(problem.sink_log2(batch, head, query) - row_stats.lse.of(row));
    problem.sinks_grad[problem.row_index(batch, head, query)] = -p * row_stats.delta.of(row) * problem.dropout.scale;
  }
}

}  // namespace

void preprocess_backward(const Problem& problem, const BackwardWorkspace& workspace, void* stream) {
  const unsigned tiles = problem.batch * problem.heads * workspace.query_tiles;
  with_variant(problem, [&](auto type, auto head_dim) {
    launch(attention_backward_preprocess<type(), head_dim()>, {tiles, kThreads, stream}, Params{problem, workspace});
  });
}

}  // namespace mfuse::kernels::attention
