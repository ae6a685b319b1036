// The gradients of every chunk, from what the scans have left (chunk.cuh). With dV = beta * dZ:
//
//     M_q = scale * D * (dO @ U^T), on and below the diagonal        M_k = -beta * D * (dZ @ U^T), below it
//     dQ  = scale * carried * dO @ S^T + M_q @ K
//     dK  = remaining * U @ dS'^T - beta * carried * dZ @ S^T + M_q^T @ Q + (M_k + M_k^T) @ K
//
// dg and dbeta are sums over the same terms, each times the operand that it would have multiplied.
//
// A block takes one key head, and sums dQ and dK over its value heads. A "step" is one slice of one of those. Each of
// two warpgroups owns 64 key columns, and one of M_q and M_k, which meet in shared memory. Memory sets the time here.
#include <cute/arch/copy_sm75.hpp>

#include "kernels/sm90/delta/chunk.cuh"

namespace mfuse::kernels::delta {
namespace {

constexpr int kWarpgroups = kKeyColumns / kPanelColumns;
constexpr int kWarps = kWarpgroups * kWarpsPerWarpgroup;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStages = 2;
constexpr int kPack = kFullPack<kType>;

struct Params {
  CUtensorMap q, k, v, dout, dz;
  Problem problem;
  Chunks chunks{problem};
};

struct Stage {
  ValueTile grads[2], values;  // dO and dZ, and V
  Scanned scanned;
};

// The terms of a head's dg and dbeta, for each token.
struct GateTerms {
  float from_here[kWarpgroups][kChunk];   // of dg, for this token and the earlier ones
  float to_here[kWarps][kChunk];          // likewise, but subtracted
  float after_here[kWarpgroups][kChunk];  // of dg, for the later tokens
  float everywhere[kWarps];
  float beta[kWarpgroups + 1][kChunk];
};

struct SharedStorage {
  KeyTile tokens[2];  // Q and K
  Stage stages[kStages];
  SmemTile<kChunk, kChunk> mixed[2];  // M_q and M_k
  Gates gates[kStages + 1];           // a head's are read after its last stage is free
  GateTerms terms;
  Barrier tokens_full, full[kStages];
};

__device__ __forceinline__ float dot(const Floats<kPack>& left, const Floats<kPack>& right) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) sum += left[i] * right[i];
  return sum;
}

class Block {
 public:
  __device__ Block(const Params& params, SharedStorage& shared, const Chunk& chunk, int slot, int key_head)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        chunk_(chunk),
        slot_(slot),
        key_head_(key_head),
        warp_(warp_uniform(threadIdx.x / kWarp)) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x == 0) start_loads();
    __syncthreads();
    Square dq{}, dk{};
    int step = 0;
#pragma unroll 1
    for (int member = 0; member < problem_.group_size; ++member) {
      Sums sums{};
#pragma unroll 1
      for (int slice = 0; slice < problem_.slices; ++slice) add_step(sums, member, slice, step++);
      shared_.tokens_full.wait(0);
      add_state_terms(sums, gates_of(member), dq, dk);
      share_mixed(sums.mixed, gates_of(member));
      fence_async_shared();
      __syncthreads();

      const auto keys = shared_.tokens[1].operand<Major::MN>(0, warpgroup());
      const auto queries = shared_.tokens[0].operand<Major::MN>(0, warpgroup());
      wgmma_async<kType, kChunk>(dq, shared_.mixed[0].operand<Major::K>(), keys, true);
      wgmma_async<kType, kChunk>(dk, shared_.mixed[0].operand<Major::MN>(), queries, true);
      wgmma_async<kType, kChunk>(dk, shared_.mixed[1].operand<Major::K>(), keys, true);
      wgmma_async<kType, kChunk>(dk, shared_.mixed[1].operand<Major::MN>(), keys, true);
      wgmma_wait<0>(dq, dk);
      if (warp_ == kWarps - 1) store_gate_grads(head_of(member));
    }
    store_grad(dq, problem_.dq);
    store_grad(dk, problem_.dk);
  }

 private:
  // Over a head's slices.
  struct Sums {
    Square mixed;                  // dO @ U^T or dZ @ U^T
    Square read, erased, written;  // dO @ S^T, dZ @ S^T and U @ dS'^T
    float dz_values, states;       // the thread's parts of a row of dZ * V, and of S * dS'
  };

  __device__ __forceinline__ int warpgroup() const { return warp_ / kWarpsPerWarpgroup; }
  __device__ __forceinline__ int head_of(int member) const { return (key_head_ * problem_.group_size) + member; }
  __device__ __forceinline__ Gates& gates_of(int member) const { return shared_.gates[member % (kStages + 1)]; }

  __device__ __forceinline__ void start_loads() {
    shared_.tokens_full.init(1);
    for (Barrier& full : shared_.full) full.init(1);
    fence_async_shared();
    for (int step = 0; step < kStages; ++step) load_step(step);
    shared_.tokens_full.arrive_and_expect_tx(sizeof(shared_.tokens));
    tma_load(shared_.tokens[0], shared_.tokens_full, params_.q, 0, chunk_.first, key_head_, chunk_.batch);
    tma_load(shared_.tokens[1], shared_.tokens_full, params_.k, 0, chunk_.first, key_head_, chunk_.batch);
  }

  __device__ __forceinline__ void load_step(int step) {
    const int member = step / problem_.slices;
    const int slice = step % problem_.slices;
    if (member >= problem_.group_size) return;
    const int index = (slot_ * problem_.heads) + head_of(member);
    Stage& stage = shared_.stages[step % kStages];
    Barrier& full = shared_.full[step % kStages];
    full.arrive_and_expect_tx(sizeof(Stage) + (slice == 0 ? sizeof(Gates) : 0));
    const auto load_tile = [&](ValueTile& tile, const CUtensorMap& map) {
      tma_load(tile, full, map, slice * kSlice, chunk_.first, head_of(member), chunk_.batch);
    };
    tma_load(stage.scanned, full, static_cast<const Scanned*>(problem_.workspace) + (index * problem_.slices) + slice);
    load_tile(stage.grads[0], params_.dout);
    load_tile(stage.grads[1], params_.dz);
    load_tile(stage.values, params_.v);
    if (slice == 0) tma_load(gates_of(member), full, params_.chunks.gates + index);
  }

  __device__ __forceinline__ void add_step(Sums& sums, int member, int slice, int step) {
    const Stage& stage = shared_.stages[step % kStages];
    const auto updates = stage.scanned.updates.operand<Major::MN>();
    const auto state = stage.scanned.state.operand<Major::MN>(0, warpgroup());
    shared_.full[step % kStages].wait(step / kStages % 2);
    wgmma_async<kType, kSlice>(sums.mixed, stage.grads[warpgroup()].operand<Major::K>(), updates, true);
    wgmma_async<kType, kSlice>(sums.read, stage.grads[0].operand<Major::K>(), state, true);
    wgmma_async<kType, kSlice>(sums.erased, stage.grads[1].operand<Major::K>(), state, true);
    wgmma_async<kType, kSlice>(sums.written, updates, stage.scanned.state_grad.operand<Major::MN>(0, warpgroup()),
                               true);

    // Meanwhile, four threads to a token turn dZ into dV, in place.
    const int row = threadIdx.x / 4;
    char* target = problem_.dv.at(chunk_.batch, chunk_.first + row, head_of(member));
#pragma unroll 1
    for (int pack = threadIdx.x % 4; pack < kSlice / kPack; pack += 4) {
      const auto pack_of = [&](const ValueTile& tile) {
        return decode(load<kType, kPack>(tile.rows[0][0] + swizzled_offset(row, pack), 0));
      };
      Floats<kPack> grad = pack_of(stage.grads[1]);
      sums.dz_values += dot(grad, pack_of(stage.values));
#pragma unroll
      for (float& element : grad.values) element *= gates_of(member).beta[row];
      const int column = (slice * kSlice) + (pack * kPack);
      if (row < chunk_.rows && column < problem_.value_size) store<kType>(target, column, grad);
    }
    __syncwarp();
    if (!chunk_.is_edge) sums.states += dot_of_states(stage.scanned);
    if (chunk_.is_edge && threadIdx.x < kWarpsPerWarpgroup) {
      const int index = (((slot_ * problem_.heads) + head_of(member)) * problem_.slices) + slice;
      sums.states += edge_terms(problem_, index).of_warp[threadIdx.x];
    }
    __syncwarp();

    wgmma_wait<0>(sums.mixed, sums.read, sums.erased, sums.written);
    __syncthreads();
    if (threadIdx.x == 0) load_step(step + kStages);
    __syncwarp();
  }

  // Eight of the thread's elements of the warpgroup's panel, in an accumulator's order.
  __device__ __forceinline__ Floats<kPack> elements_of(const KeyTile& tile, int step) const {
    const char* source =
        tile.rows[warpgroup()][warp_in_group() * kWarpRows] + swizzled_offset(lane() % 16, (2 * step) + (lane() / 16));
    Stored<kType, kPack> stored;
    cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(source), stored.words[0], stored.words[1],
                                  stored.words[2], stored.words[3]);
    return decode(stored);
  }

  // The thread's part of sum(S * dS').
  __device__ __forceinline__ float dot_of_states(const Scanned& scanned) const {
    const auto restored = [&](const StateTile& tile, const LowBits& bits, int step) {
      const uint4& words = bits.of_thread[warpgroup()][threadIdx.x % kWarpgroup];
      const std::uint32_t word = reinterpret_cast<const std::uint32_t*>(&words)[step];
      Floats<kPack> elements = elements_of(tile, step);
#pragma unroll
      for (int i = 0; i < kPack; ++i) elements[i] = LowBits::restored(elements[i], word, i);
      return elements;
    };
    float sum = 0;
#pragma unroll 1
    for (int step = 0; step < kPanelColumns / 16; ++step) {
      sum += dot(restored(scanned.state, scanned.state_bits, step),
                 restored(scanned.state_grad, scanned.state_grad_bits, step));
    }
    return sum;
  }

  // The sums of the thread's two rows of `factors` times the warpgroup's columns of Q or K, over its quad.
  __device__ __forceinline__ float2 row_dots(const Square& factors, const KeyTile& tile) const {
    float sums[2]{};
#pragma unroll
    for (int step = 0; step < kPanelColumns / 16; ++step) {
      const Floats<kPack> elements = elements_of(tile, step);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sums[i / 2 % 2] += elements[i] * factors[(kPack * step) + i];
    }
    return {sum_over_lanes(sums[0], 1, 4), sum_over_lanes(sums[1], 1, 4)};
  }

  __device__ __forceinline__ void add_state_terms(const Sums& sums, const Gates& gates, Square& dq, Square& dk) {
    GateTerms& terms = shared_.terms;
    const float2 read = row_dots(sums.read, shared_.tokens[0]);
    const float2 erased = row_dots(sums.erased, shared_.tokens[1]);
    const float2 written = row_dots(sums.written, shared_.tokens[1]);
    if (lane() % 4 < 2) {  // each takes one of the quad's two rows
      const int row = row_of(2 * (lane() % 4));
      const auto mine = [](float2 pair) { return lane() % 4 == 0 ? pair.x : pair.y; };
      const float dbeta = -gates.carried[row] * mine(erased);
      terms.beta[warpgroup()][row] = dbeta;
      terms.from_here[warpgroup()][row] = (gates.query[row] * mine(read)) + (gates.beta[row] * dbeta);
      terms.after_here[warpgroup()][row] = gates.remaining[row] * mine(written);
    }
    const float dz_values = sum_over_lanes(sums.dz_values, 1, 4);
    const float states = sum_over_lanes(sums.states, 1, kWarp);
    if (lane() % 4 == 0) terms.beta[kWarpgroups][threadIdx.x / 4] = dz_values;
    if (lane() == 0) terms.everywhere[warp_] = states * gates.carried[kChunk - 1];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) {
      const int row = row_of(i);
      dq[i] += gates.query[row] * sums.read[i];
      dk[i] += (gates.remaining[row] * sums.written[i]) - (gates.beta[row] * gates.carried[row] * sums.erased[i]);
    }
  }

  // Makes the warpgroup's M, and adds its terms of dg and dbeta. The diagonal has no decay, and so no part in dg.
  __device__ __forceinline__ void share_mixed(Square& mixed, const Gates& gates) {
    Square dots;  // Q @ K^T or K @ K^T
    wgmma_async<kType, kKeyColumns>(dots, shared_.tokens[warpgroup()].operand<Major::K>(),
                                    shared_.tokens[1].operand<Major::K>(), false);
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      factors[half] = warpgroup() == 0 ? problem_.scale : -gates.beta[row_of(2 * half)];
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) {
      const float decay = fast_exp2(gates.log_decay[row_of(i)] - at_column(gates.log_decay, i));
      mixed[i] = row_of(i) < chunk_.rows && row_of(i) >= column_of(i) + warpgroup() ? mixed[i] * decay : 0;
    }
    wgmma_wait<0>(dots);

    float row_sums[2]{};
#pragma unroll
    for (int pair = 0; pair < Square::kCount / 2; ++pair) {
      float column_sum = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int i = (pair / 2 * 4) + (2 * half) + (pair % 2);
        const float term = row_of(i) > column_of(i) ? mixed[i] * dots[i] : 0;
        row_sums[half] += term;
        column_sum += factors[half] * term;
        mixed[i] *= factors[half];
      }
      column_sum = sum_over_lanes(column_sum, 4, kWarp);
      if (lane() < 4) shared_.terms.to_here[warp_][column_of((pair / 2 * 4) + (pair % 2))] = column_sum;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sum_over_lanes(row_sums[half], 1, 4);
      if (lane() % 4 != half) continue;
      shared_.terms.from_here[warpgroup()][row_of(2 * half)] += factors[half] * sum;
      if (warpgroup() == 1) shared_.terms.beta[1][row_of(2 * half)] -= sum;
    }
    __syncwarp();
    stmatrix_panel(shared_.mixed[warpgroup()].rows[0][warp_in_group() * kWarpRows], to_fragment<kType>(mixed), 0);
  }

  // Called by one warp, whose lanes have two tokens each.
  __device__ __forceinline__ void store_gate_grads(int head) const {
    const GateTerms& terms = shared_.terms;
    const auto total = [](const auto& parts, int token) {
      float sum = 0;
#pragma unroll
      for (const auto& part : parts) sum += token < 0 ? 0 : part[token];
      return sum;
    };
    const auto net = [&](int token) { return total(terms.from_here, token) - total(terms.to_here, token); };
    // A suffix sum is a prefix sum from the far end.
    const int token = 2 * lane();
    const float2 mirrored = prefix_sums({net(kChunk - 1 - token), net(kChunk - 2 - token)});
    const float later[2] = {__shfl_xor_sync(kFullMask, mirrored.y, kWarp - 1),
                            __shfl_xor_sync(kFullMask, mirrored.x, kWarp - 1)};
    const float2 earlier = prefix_sums({total(terms.after_here, token - 1), total(terms.after_here, token)});
    float everywhere = 0;
#pragma unroll
    for (const float part : terms.everywhere) everywhere += part;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (token + i >= chunk_.rows) continue;
      const auto put = [&](const TokenTensor& grad, float value) {
        char* target = grad.at(chunk_.batch, chunk_.first + token + i, head);
        with_dtype(grad.dtype, [&](auto type) { store<type()>(target, 0, Floats<1>{value}); });
      };
      put(problem_.dg, later[i] + (i == 0 ? earlier.x : earlier.y) + everywhere);
      put(problem_.dbeta, total(terms.beta, token + i));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void store_grad(const Square& grad, const TokenTensor& target) const {
    const int row = warp_in_group() * kWarpRows;
    const int column = warpgroup() * kPanelColumns;
    store_rows_by_shuffles(to_fragment<kType>(grad),
                           target.at(chunk_.batch, chunk_.first + row, key_head_) + (2 * column), target.stride[1],
                           chunk_.rows - row, problem_.key_size - column);
  }

  const Params& params_;
  const Problem& problem_;
  SharedStorage& shared_;
  const Chunk chunk_;
  const int slot_, key_head_, warp_;
};

__global__ void __launch_bounds__(kThreads, 1) delta_rule_gradients(const __grid_constant__ Params params) {
  const int slot = blockIdx.x / params.problem.key_heads;
  const Chunk chunk(params.problem.sequence_at(slot), slot);
  if (chunk.rows <= 0) return;
  Block(params, shared_storage<SharedStorage>(), chunk, slot, blockIdx.x % params.problem.key_heads).run();
}

}  // namespace

void gradients(const Problem& problem, void* stream) {
  const auto of_keys = [&](const TokenTensor& tensor) {
    return map_of(problem, tensor, problem.key_heads, problem.key_size);
  };
  const auto of_values = [&](const TokenTensor& tensor) {
    return map_of(problem, tensor, problem.heads, problem.value_size);
  };
  const Params params{of_keys(problem.q),      of_keys(problem.k),    of_values(problem.v),
                      of_values(problem.dout), of_values(problem.dv), problem};
  launch(delta_rule_gradients, {dim3(problem.slots * problem.key_heads), kThreads, stream, sizeof(SharedStorage)},
         params);
}

}  // namespace mfuse::kernels::delta
