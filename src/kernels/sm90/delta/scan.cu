// The loop over a sequence's chunks (chunk.cuh). A block takes 64 value columns of one head.
//
// Everything is computed transposed, with the value columns as the rows of each GEMM. The state is then an accumulator,
// and each result is the next GEMM's A operand as it lies in registers. So the chain from one state to the next is
// three wgmmas, with no shared memory and no barrier between them:
//
//   forward   X = S^T @ K^T     U^T  = (beta * (V^T - carried * X)) @ T^T    S^T  += (remaining * U^T) @ K
//   reverse   X = dS^T @ K^T    dZ^T = (remaining * X + dO^T @ P) @ T        dS^T -= (beta * carried * dZ^T) @ K
//
// The output's GEMMs, and the stores of the previous chunk, run in the shadow of that chain. One warp loads the chunks.
// The backward pass's two scans do not depend on each other, so they share a launch.
#include <cute/arch/copy_sm75.hpp>

#include "kernels/sm90/delta/chunk.cuh"

namespace mfuse::kernels::delta {
namespace {

constexpr int kStages = 3;

enum class Scan : std::uint8_t { kOutput, kStates, kReverse };

struct Params {
  CUtensorMap q, k, v, dout;
  Problem problem;
  Chunks chunks{problem};
};

struct Stage {
  KeyTile k, q;
  ValueTile values;  // V, or in reverse dO
  Matrices matrices;
};

// Each warp's rows, on their way to global memory.
struct Staging {
  SmemTile<kWarpRows, kKeyColumns> state;
  WarpScratch tokens;  // U^T, or O or dZ
};

struct SharedStorage {
  Stage stages[kStages];
  Staging staging[kWarpsPerWarpgroup];
  Gates gates[kStages];
  Pipeline<kStages> pipeline;
};

struct Work {
  __device__ Work(const Problem& problem, int id)
      : slice(id % problem.slices),
        head(id / problem.slices % problem.heads),
        index(id / problem.slices / problem.heads),
        sequence(problem.sequence(index)) {}

  [[nodiscard]] __device__ int slot(Scan scan, int step) const {
    return sequence.first_slot + (scan == Scan::kReverse ? sequence.chunks() - 1 - step : step);
  }

  int slice, head, index;
  Sequence sequence;
};

__device__ __forceinline__ void produce(const Params& params, SharedStorage& shared, const Work& work, Scan scan) {
  const int key_head = work.head / params.problem.group_size;
  for (int step = 0; step < work.sequence.chunks(); ++step) {
    const int slot = work.slot(scan, step);
    const Chunk chunk(work.sequence, slot);
    const int index = (slot * params.problem.heads) + work.head;
    Stage& stage = shared.stages[step % kStages];
    Barrier& full = shared.pipeline.full_barrier(step);
    const bool has_queries = scan != Scan::kStates;
    shared.pipeline.producer_acquire(step);
    full.arrive_and_expect_tx(sizeof(Stage) + sizeof(Gates) -
                              (has_queries ? 0 : sizeof(stage.q) + sizeof(stage.matrices.scores)));
    tma_load(stage.k, full, params.k, 0, chunk.first, key_head, chunk.batch);
    tma_load(stage.values, full, scan == Scan::kReverse ? params.dout : params.v, work.slice * kSlice, chunk.first,
             work.head, chunk.batch);
    tma_load(shared.gates[step % kStages], full, params.chunks.gates + index);
    if (has_queries) {
      tma_load(stage.q, full, params.q, 0, chunk.first, key_head, chunk.batch);
      tma_load(stage.matrices, full, params.chunks.matrices + index);
    } else {
      tma_load(stage.matrices.inverse, full, &params.chunks.matrices[index].inverse);
    }
  }
}

class Consumer {
 public:
  __device__ Consumer(const Problem& problem, SharedStorage& shared, const Work& work, int warp)
      : problem_(problem), shared_(shared), work_(work), warp_(warp), staging_(shared.staging[warp]) {}

  template <Scan kScan>
  __device__ __forceinline__ void run() {
    state_ = {};
    if (const float* given = kScan == Scan::kReverse ? problem_.dfinal : problem_.initial) {
      each_element([&](float& element, std::int64_t index) { element = given[index]; });
    }

    const int steps = warp_uniform(work_.sequence.chunks());
    for (int step = 0; step < steps; ++step) {
      const Stage& stage = shared_.stages[step % kStages];
      const Gates& gates = shared_.gates[step % kStages];
      // A single chunk is the forward scan's.
      if (kScan != Scan::kOutput && step == steps - 1 && (kScan == Scan::kStates || steps > 1))
        store_edge_term(kScan, step);
      Fragment<kKeyColumns> state = to_fragment<kType>(state_);
      Square predicted{};
      shared_.pipeline.consumer_wait(step);
      wgmma_async<kType>(predicted, state, stage.k.operand<Major::K>());
      if constexpr (kScan != Scan::kOutput) store_low_bits(kScan, step);
      if constexpr (kScan == Scan::kReverse) {
        reverse_step(stage, gates, step, state, predicted);
      } else {
        forward_step<kScan>(stage, gates, step, state, predicted);
      }
      shared_.pipeline.consumer_release(step);
    }
    if (kScan != Scan::kStates && steps > 0) store_tokens(kScan, steps - 1);
    cute::tma_store_wait<0>();

    float* wanted = kScan == Scan::kReverse ? problem_.dinitial : problem_.final;
    if (kScan != Scan::kStates && wanted != nullptr) {
      each_element([&](float element, std::int64_t index) { wanted[index] = element; });
    }
  }

 private:
  template <Scan kScan>
  __device__ __forceinline__ void forward_step(const Stage& stage, const Gates& gates, int step,
                                               Fragment<kKeyColumns>& state, Square& predicted) {
    constexpr bool kHasOutput = kScan == Scan::kOutput;
    if (kHasOutput && step > 0) store_tokens(kScan, step - 1);
    const Fragment<kChunk> values = load_transposed(stage.values);
    decay(gates);

    wgmma_wait<0>(predicted, state);
    const auto error = [&](int i) {
      return at_column(gates.beta, i) * (element_of(values, i) - (at_column(gates.carried, i) * predicted[i]));
    };
    Fragment<kChunk> errors = fragment_of(error);
    Fragment<kChunk> lost_errors = fragment_of([&](int i) { return error(i) - element_of(errors, i); });
    Square updates;
    times_inverse<Major::K>(updates, errors, stage);
    const auto update = [&](int i) { return updates[i] * at_column(gates.remaining, i); };
    if constexpr (kHasOutput) {
      Square out{};
      wgmma_async<kType>(out, state, stage.q.operand<Major::K>());

      wgmma_wait<1>(updates, errors);
      Fragment<kChunk> written = fragment_of(update);
      wgmma_async<kType>(state_, written, stage.k.operand<Major::MN>());
      Fragment<kChunk> rounded = to_fragment<kType>(updates);
      wgmma_wait<1>(out, state);
#pragma unroll
      for (int i = 0; i < Square::kCount; ++i) out[i] *= at_column(gates.query, i);
      wgmma_async<kType>(out, rounded, stage.matrices.scores.operand<Major::K>());
      wgmma_wait<0>(state_, written, out, rounded);
      pending_ = to_fragment<kType>(out);
    } else {
      // This scan runs beside the longer reverse one. It has time to add what its two roundings lose, which dg feels.
      wgmma_async<kType>(updates, lost_errors, stage.matrices.inverse[0].operand<Major::K>());
      store_state(state, scanned(kScan, step).state);

      wgmma_wait<0>(updates, errors, lost_errors);
      Fragment<kChunk> written = fragment_of(update);
      Fragment<kChunk> lost = fragment_of([&](int i) { return update(i) - element_of(written, i); });
      wgmma_async<kType>(state_, written, stage.k.operand<Major::MN>());
      wgmma_async<kType>(state_, lost, stage.k.operand<Major::MN>());
      stmatrix_panel(staging_.tokens.rows[0][0], to_fragment<kType>(updates), 0);
      send(staging_.tokens, scanned(kScan, step).updates);
      wgmma_wait<0>(state_, written, lost);
    }
  }

  __device__ __forceinline__ void reverse_step(const Stage& stage, const Gates& gates, int step,
                                               Fragment<kKeyColumns>& state, Square& through_state) {
    Fragment<kChunk> dout = load_transposed(stage.values);
    Square through_out{};
    wgmma_async<kType>(through_out, dout, stage.matrices.scores.operand<Major::MN>());
    store_state(state, scanned(Scan::kReverse, step).state_grad);
    if (step > 0) store_tokens(Scan::kReverse, step - 1);
    decay(gates);

    wgmma_wait<0>(through_state, state, through_out, dout);
    Fragment<kChunk> du =
        fragment_of([&](int i) { return (at_column(gates.remaining, i) * through_state[i]) + through_out[i]; });
    Square dz;
    times_inverse<Major::MN>(dz, du, stage);
    Fragment<kChunk> read = fragment_of([&](int i) { return element_of(dout, i) * at_column(gates.query, i); });
    wgmma_async<kType>(state_, read, stage.q.operand<Major::MN>());

    wgmma_wait<1>(dz, du);
    Fragment<kChunk> erased =
        fragment_of([&](int i) { return -at_column(gates.beta, i) * at_column(gates.carried, i) * dz[i]; });
    wgmma_wait<0>(state_, read);
    wgmma_async<kType>(state_, erased, stage.k.operand<Major::MN>());
    pending_ = to_fragment<kType>(dz);
    wgmma_wait<0>(state_, erased);
  }

  // As one commit group.
  template <Major kMajor>
  static __device__ __forceinline__ void times_inverse(Square& result, Fragment<kChunk>& left, const Stage& stage) {
    using Atom = typename WgmmaAtoms<kType, kChunk, Major::K, kMajor>::RS;
    fence_operand(left);
    fence_operand(result);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < 2 * kChunk / kWgmmaK; ++step) {
      const std::uint32_t* pairs = left.pairs + (step / 2 * 4);
      issue<Atom>(result, step > 0, std::make_integer_sequence<int, Square::kCount>(), pairs[0], pairs[1], pairs[2],
                  pairs[3], stage.matrices.inverse[step % 2].operand<kMajor>()[step / 2]);
    }
    cute::warpgroup_commit_batch();
  }

  template <class Element>
  static __device__ __forceinline__ Fragment<kChunk> fragment_of(Element element) {
    Square elements;
#pragma unroll
    for (int i = 0; i < Square::kCount; ++i) elements[i] = element(i);
    return to_fragment<kType>(elements);
  }

  __device__ __forceinline__ void decay(const Gates& gates) {
    const float factor = gates.carried[kChunk - 1];
#pragma unroll
    for (float& element : state_.values) element *= factor;
  }

  // Calls body(element, index) for each of the thread's elements that the user's state has.
  template <class Body>
  __device__ __forceinline__ void each_element(Body body) {
    // Made anew in each call, or the compiler would keep all 64 addresses through the loop over chunks.
    const std::int64_t first = problem_.state_index(work_.index, warp_uniform(work_.head), 0, 0);
#pragma unroll
    for (int i = 0; i < Accumulator<kKeyColumns>::kCount; ++i) {
      const int value = (work_.slice * kSlice) + row_of(i);
      if (value >= problem_.value_size || column_of(i) >= problem_.key_size) continue;
      body(state_[i], first + ((column_of(i) * problem_.value_size) + value));
    }
    __syncwarp();
  }

  // For a transposing ldmatrix or stmatrix of 16 tokens: the lane's token, and which 8 of the warp's columns it has.
  static __device__ __forceinline__ int matrix_token() { return (lane() / 16 * 8) + (lane() % 8); }
  static __device__ __forceinline__ int matrix_half() { return lane() / 8 % 2; }

  __device__ __forceinline__ Fragment<kChunk> load_transposed(const ValueTile& tile) const {
    Fragment<kChunk> fragment;
#pragma unroll
    for (int first = 0; first < kChunk; first += 16) {
      const char* source = tile.rows[0][0] + swizzled_offset(first + matrix_token(), (2 * warp_) + matrix_half());
      std::uint32_t* pairs = fragment.pairs + (first / 4);
      cute::SM75_U16x8_LDSM_T::copy(*reinterpret_cast<const cute::uint128_t*>(source), pairs[0], pairs[1], pairs[2],
                                    pairs[3]);
    }
    return fragment;
  }

  // Stores the warp's 16 columns of O, or of dZ where dV will be.
  __device__ __forceinline__ void store_tokens(Scan scan, int step) const {
    const auto staged = [&](int token, int half) {
      return staging_.tokens.rows[0][0] + (32 * token) + (16 * (half ^ (token / 4 % 2)));
    };
#pragma unroll
    for (int first = 0; first < kChunk; first += 16) {
      const std::uint32_t* pairs = pending_.pairs + (first / 4);
      cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                    *reinterpret_cast<cute::uint128_t*>(staged(first + matrix_token(), matrix_half())));
    }
    __syncwarp();
    const TokenTensor& tensor = scan == Scan::kReverse ? problem_.dv : problem_.out;
    const Chunk chunk(work_.sequence, work_.slot(scan, step));
    const int column = (work_.slice * kSlice) + (warp_ * kWarpRows) + (lane() % 2 * 8);
    char* target = tensor.at(chunk.batch, chunk.first + (lane() / 2), work_.head) + (2 * column);
#pragma unroll
    for (int first = 0; first < kChunk; first += 16) {
      const uint4 words = *reinterpret_cast<const uint4*>(staged(first + (lane() / 2), lane() % 2));
      if (first + (lane() / 2) >= chunk.rows || column >= problem_.value_size) continue;
      *reinterpret_cast<uint4*>(target + (first * tensor.stride[1])) = words;
    }
    __syncwarp();
  }

  __device__ __forceinline__ int index_of(Scan scan, int step) const {
    return (((work_.slot(scan, step) * problem_.heads) + work_.head) * problem_.slices) + work_.slice;
  }

  __device__ __forceinline__ Scanned& scanned(Scan scan, int step) const {
    return static_cast<Scanned*>(problem_.workspace)[index_of(scan, step)];
  }

  __device__ __forceinline__ void store_edge_term(Scan scan, int step) {
    float sum = 0;
    if (const float* other = scan == Scan::kReverse ? problem_.initial : problem_.dfinal) {
      each_element([&](float element, std::int64_t index) { sum += element * other[index]; });
    }
    sum = sum_over_lanes(sum, 1, kWarp);
    if (lane() == 0) edge_terms(problem_, index_of(scan, step)).of_warp[warp_] = sum;
    __syncwarp();
  }

  __device__ __forceinline__ void store_low_bits(Scan scan, int step) const {
    LowBits& target = scan == Scan::kReverse ? scanned(scan, step).state_grad_bits : scanned(scan, step).state_bits;
#pragma unroll
    for (int panel = 0; panel < StateTile::kPanels; ++panel) {
      const auto word = [&](int i) { return LowBits::of(state_.values + (((4 * panel) + i) * LowBits::kPerWord)); };
      target.of_thread[panel][threadIdx.x] = {word(0), word(1), word(2), word(3)};
    }
  }

  // Also waits until the previous chunk's U has left its buffer.
  __device__ __forceinline__ void store_state(const Fragment<kKeyColumns>& state, StateTile& target) const {
    cute::tma_store_wait<0>();
    __syncwarp();
#pragma unroll
    for (int panel = 0; panel < StateTile::kPanels; ++panel)
      stmatrix_panel(staging_.state.rows[panel][0], state, panel);
    send(staging_.state, target);
  }

  template <int kColumns>
  __device__ __forceinline__ void send(const SmemTile<kWarpRows, kColumns>& staged,
                                       SmemTile<kSlice, kColumns>& target) const {
    fence_async_shared();
    __syncwarp();
    if (lane() == 0) {
#pragma unroll
      for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
        bulk_store(target.rows[panel][warp_ * kWarpRows], staged.rows[panel], sizeof(staged.rows[panel]));
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  const Problem& problem_;
  SharedStorage& shared_;
  const Work& work_;
  const int warp_;
  Staging& staging_;
  Accumulator<kKeyColumns> state_;  // S^T, or in reverse dS^T
  Fragment<kChunk> pending_{};      // the previous chunk's O^T or dZ^T
};

template <bool kBackward>
__global__ void __launch_bounds__(kWarpgroup + kWarp, 1) delta_rule_scan(const __grid_constant__ Params params) {
  auto& shared = shared_storage<SharedStorage>();
  if (threadIdx.x == 0) {
    shared.pipeline.init(kWarpgroup);
    fence_async_shared();
  }
  __syncthreads();
  const Work work(params.problem, blockIdx.x);
  const Scan backward_scan = blockIdx.y == 0 ? Scan::kReverse : Scan::kStates;
  const Scan scan = kBackward ? backward_scan : Scan::kOutput;
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp == kWarpsPerWarpgroup) {
    if (lane() == 0) produce(params, shared, work, scan);
    return;
  }
  Consumer consumer(params.problem, shared, work, warp);
  if (scan == Scan::kOutput) {
    consumer.run<Scan::kOutput>();
  } else if (scan == Scan::kStates) {
    consumer.run<Scan::kStates>();
  } else {
    consumer.run<Scan::kReverse>();
  }
}

}  // namespace

void scan(const Problem& problem, bool is_backward, void* stream) {
  const Params params{map_of(problem, problem.q, problem.key_heads, problem.key_size),
                      map_of(problem, problem.k, problem.key_heads, problem.key_size),
                      map_of(problem, problem.v, problem.heads, problem.value_size),
                      is_backward ? map_of(problem, problem.dout, problem.heads, problem.value_size) : CUtensorMap{},
                      problem};
  const dim3 grid(problem.sequences * problem.heads * problem.slices, is_backward ? 2 : 1);
  launch(is_backward ? delta_rule_scan<true> : delta_rule_scan<false>,
         {grid, kWarpgroup + kWarp, stream, sizeof(SharedStorage)}, params);
}

}  // namespace mfuse::kernels::delta
