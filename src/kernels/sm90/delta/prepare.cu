// T, P and the gates of every chunk (chunk.cuh). A block takes one chunk of one head.
//
// T comes from forward substitution in fp32, a thread to a column. Summing powers of A on the tensor cores would be
// faster, but they grow like binomial coefficients where keys repeat.
#include "kernels/sm90/delta/chunk.cuh"

namespace mfuse::kernels::delta {
namespace {

constexpr float kLeastLogDecay = -100;  // its exponential is 0 too, and differences of G stay finite
constexpr int kPitch = kChunk + 4;      // no bank conflicts for an accumulator's transpose

struct Params {
  CUtensorMap q, k;
  Problem problem;
  Chunks chunks{problem};
};

struct SharedStorage {
  union {
    struct {
      KeyTile q, k;
    } operands;
    struct {
      Matrices matrices;
      float system[kChunk][kPitch];  // A^T
    } results;
  };
  Gates gates;
  Barrier full;
};

// Called by one warp, whose lanes have two tokens each.
__device__ __forceinline__ void fill_gates(Gates& gates, const Problem& problem, const Chunk& chunk, int head) {
  const auto pair_of = [&](const TokenTensor& gate) {
    const auto one = [&](int row) {
      return row < chunk.rows ? load_any<1>(gate.dtype, gate.at(chunk.batch, chunk.first + row, head), 0)[0] : 0.0F;
    };
    return float2{one(2 * lane()), one((2 * lane()) + 1)};
  };
  const float2 g = pair_of(problem.g);
  const float2 betas = pair_of(problem.beta);
  const auto in_base_2 = [](float x) { return (x < kLeastLogDecay ? kLeastLogDecay : x) * kLog2E; };  // keeps a NaN
  const float2 sums = prefix_sums({in_base_2(g.x), in_base_2(g.y)});
  const float total = __shfl_sync(kFullMask, sums.y, kWarp - 1);
  const auto fill = [&](int row, float sum, float beta) {
    gates.log_decay[row] = sum;
    gates.carried[row] = fast_exp2(sum);
    gates.beta[row] = beta;
    gates.remaining[row] = row < chunk.rows ? fast_exp2(total - sum) : 0;
    gates.query[row] = row < chunk.rows ? problem.scale * fast_exp2(sum) : 0;
  };
  fill(2 * lane(), sums.x, betas.x);
  fill((2 * lane()) + 1, sums.y, betas.y);
}

// A thread finds its column 16 rows at a time.
__device__ __forceinline__ void invert(SharedStorage& shared, int column) {
  constexpr int kRows = 16;
  const auto entry = [&](int part, int row) -> Stored<kType, 1>& {
    char* pack = shared.results.matrices.inverse[part].rows[0][0] + swizzled_offset(row, column / 8);
    return reinterpret_cast<Stored<kType, 1>*>(pack)[column % 8];
  };
#pragma unroll 1
  for (int first = 0; first < kChunk; first += kRows) {
    Floats<kRows> solution;
#pragma unroll
    for (int i = 0; i < kRows; ++i) solution[i] = first + i == column ? 1 : 0;
    const auto eliminate = [&](int row, float known, int first_unknown) {
#pragma unroll
      for (int pack = first_unknown / 4 * 4; pack < kRows; pack += 4) {
        const Floats<4> factors = decode(load<Dtype::kFloat32, 4>(shared.results.system[row], first + pack));
#pragma unroll
        for (int i = 0; i < 4; ++i) solution[pack + i] -= pack + i < first_unknown ? 0 : factors[i] * known;
      }
    };
#pragma unroll 4
    for (int row = column / kWarp * kWarp; row < first; ++row) {  // T is zero above its diagonal
      eliminate(row, decode(entry(0, row))[0] + decode(entry(1, row))[0], 0);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Stored<kType, 1> rounded = encode<kType>(Floats<1>{solution[i]});
      entry(0, first + i) = rounded;
      entry(1, first + i) = encode<kType>(Floats<1>{solution[i] - decode(rounded)[0]});
      eliminate(first + i, solution[i], i + 1);
    }
  }
}

template <bool kUnitKeys>
__global__ void __launch_bounds__(kWarpgroup, 5) delta_rule_prepare(const __grid_constant__ Params params) {
  auto& shared = shared_storage<SharedStorage>();
  const Problem& problem = params.problem;
  const int slot = blockIdx.x / problem.heads;
  const int head = blockIdx.x % problem.heads;
  const Chunk chunk(problem.sequence_at(slot), slot);
  if (chunk.rows <= 0) return;
  if (threadIdx.x == 0) {
    shared.full.init(1);
    fence_async_shared();
    shared.full.arrive_and_expect_tx(sizeof(shared.operands));
    tma_load(shared.operands.k, shared.full, params.k, 0, chunk.first, head / problem.group_size, chunk.batch);
    tma_load(shared.operands.q, shared.full, params.q, 0, chunk.first, head / problem.group_size, chunk.batch);
  }
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp == 1) fill_gates(shared.gates, problem, chunk, head);
  __syncthreads();

  Square key_key, scores;
  const auto keys = shared.operands.k.operand<Major::K>();
  shared.full.wait(0);
  wgmma_async<kType, kKeyColumns>(key_key, keys, keys, false);
  wgmma_async<kType, kKeyColumns>(scores, shared.operands.q.operand<Major::K>(), keys, false);
  wgmma_wait<0>(key_key, scores);
  if constexpr (kUnitKeys) {
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) {
      float& beta = shared.gates.beta[row_of(i)];
      if (row_of(i) == column_of(i)) beta = beta_for_unit_key(beta, key_key[i]);
    }
  }
  __syncthreads();

  // A and P, over the operands.
#pragma unroll
  for (int i = 0; i < Square::kCount; ++i) {
    const int row = row_of(i);
    const float decay = fast_exp2(shared.gates.log_decay[row] - at_column(shared.gates.log_decay, i));
    const bool exists = row < chunk.rows;
    scores[i] = exists && row >= column_of(i) ? problem.scale * decay * scores[i] : 0;
    shared.results.system[column_of(i)][row] =
        exists && row > column_of(i) ? shared.gates.beta[row] * decay * key_key[i] : 0;
  }
  stmatrix_panel(shared.results.matrices.scores.rows[0][warp * kWarpRows], to_fragment<kType>(scores), 0);
  __syncthreads();

  // Two warps find T: either pair, so that the blocks of an SM use all four schedulers.
  if (warp / 2 == __popc(blockIdx.x) % 2) invert(shared, threadIdx.x % kChunk);
  fence_async_shared();
  __syncthreads();
  if (threadIdx.x != 0) return;
  bulk_store(params.chunks.matrices + blockIdx.x, &shared.results.matrices, sizeof(Matrices));
  bulk_store(params.chunks.gates + blockIdx.x, &shared.gates, sizeof(Gates));
  cute::tma_store_arrive();
  cute::tma_store_wait<0>();
}

}  // namespace

void prepare(const Problem& problem, void* stream) {
  const Params params{map_of(problem, problem.q, problem.key_heads, problem.key_size),
                      map_of(problem, problem.k, problem.key_heads, problem.key_size), problem};
  launch(problem.unit_keys ? delta_rule_prepare<true> : delta_rule_prepare<false>,
         {dim3(problem.slots * problem.heads), kWarpgroup, stream, sizeof(SharedStorage)}, params);
}

std::int64_t workspace_bytes(const Sizes& sizes, bool is_backward) {
  const std::int64_t each =
      is_backward ? sizes.slices * (sizeof(Scanned) + sizeof(EdgeTerms)) : sizeof(Matrices) + sizeof(Gates);
  return each * sizes.slots * sizes.heads;
}

void forward(const Problem& problem, void* stream) {
  prepare(problem, stream);
  scan(problem, false, stream);
}

void backward(const Problem& problem, void* stream) {
  scan(problem, true, stream);
  gradients(problem, stream);
}

}  // namespace mfuse::kernels::delta
