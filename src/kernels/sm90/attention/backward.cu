// Attention's backward pass on Hopper, for heads of up to 128 columns. forward.cu describes the masks.
//
// Tiles. The kernel is persistent. A block claims a tile of 128 keys of one KV head, and keeps its dK and dV in
// registers. A "step" pairs it with one tile of queries (128 at head_dim 64, else 64) that sees any of those keys.
// Steps cover every query head of the GQA group, so dK and dV need no reduction across blocks, unless that leaves too
// few tiles (backward_plan.cu). Each step runs five GEMMs:
//
//     S^T  = K @ Q^T                     SS
//     dP^T = V @ dO^T                    SS
//     P = exp2(S - LSE),  dS = P * (dP - delta)       in registers (softmax_backward.cuh)
//     dV  += P^T @ dO                    RS
//     dK  += dS^T @ Q                    RS
//     dQ   = dS @ K                      SS, summed across blocks (dq_reducer.cuh)
//
// S and dP are computed transposed, so that P^T and dS^T are A operands as they lie in registers. A kernel before this
// one (backward_preprocess.cu) computes delta = rowsum(O * dO), and which KV tiles each tile of queries sees.
//
// Roles. A block has three warpgroups.
//
//     warpgroup 0, warp 0        producer: claims tiles, lists their steps, and loads K, V, Q, dO and RowStats with TMA
//     warpgroup 0, warps 1, 2    one thread each is the DqReducer of one consumer
//     warpgroups 1 and 2         consumers, with 64 of the keys each
//
// Overlap. The consumers ping-pong around the softmax's gradient, so that one of them always has GEMMs in flight. But
// dQ sums over the keys of both, whose dS meet in shared memory, and each consumer computes half of dQ. Consumer 1 goes
// second, so it has both parts of dS at once. Consumer 0 does not wait for them: it computes its half one step late.
#include "kernels/sm90/arch/wgmma_80.cuh"
#include "kernels/sm90/attention/dq_reducer.cuh"
#include "kernels/sm90/attention/softmax_backward.cuh"

namespace mfuse::kernels::attention {
namespace {

constexpr int kWarps = kBackwardConsumers * kWarpsPerWarpgroup;
constexpr int kThreads = (kBackwardConsumers + 1) * kWarpgroup;
constexpr int kBlockN = kBackwardConsumers * kWgmmaM;  // keys in a tile
constexpr int kStages = 2;
constexpr int kStepStages = 8;

struct Params {
  CUtensorMap query, key, value, dout;
  Problem problem;
  TileOrder order, local_order;
  BackwardWorkspace workspace;
  Divisor query_tiles{static_cast<std::uint32_t>(workspace.query_tiles)};
  Divisor heads{static_cast<std::uint32_t>(problem.heads)};
};

// A tile of keys.
struct WorkTile {
  int batch, kv_head, kv_part, first_key;  // `kv_part` counts through the KV heads
  int steps;                               // 0 when no work is left
};

template <int kHeadDim>
struct SharedStorage {
  static constexpr int kBlockM = variant_for(kHeadDim).backward_queries;
  static_assert(kBlockM * ceil_div(kHeadDim, kPanelColumns) == kBackwardConsumers * kWgmmaM,
                "each consumer holds 64 x 64 of dQ");
  static_assert(variant_for(kHeadDim).backward_keys == kBlockN);
  PaddedTile<kBlockN, kHeadDim> k[2], v;
  PaddedTile<kBlockM, kHeadDim> q[kStages], dout[kStages];
  SmemTile<kBlockN, kBlockM> ds[2];
  DqAccum dq_accum[kBackwardConsumers];
  RowStats<kBlockM> row_stats[kStages];
  // Step t is entry t + 1. Entry 0 contributes nothing: it is what consumer 0, a step late, submits in step 0.
  BackwardStep steps[kStepStages];
  WorkTile works[2];
  Pipeline<2> k_pipeline;
  Pipeline<1> v_pipeline;
  Pipeline<kStages> q_pipeline;
  Pipeline<kStepStages> step_pipeline;
  DqBuffer dq_buffers[kBackwardConsumers];
};

template <int kHeadDim>
class Producer {
 public:
  __device__ Producer(const Params& params, SharedStorage<kHeadDim>& shared) : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run() {
    if (lane() == 0) publish(0, BackwardStep{});
    const TileOrder& order = is_local() ? params_.local_order : params_.order;
    for (std::uint32_t work_index = 0;; ++work_index) {
      // Claim a KV tile. Tiles start in the order of their ids, which the dQ reduction needs to be free of deadlock.
      const int tile_id = warp_uniform(lane() == 0 ? atomicAdd(params_.workspace.tile_counter, 1) : 0);
      if (tile_id >= params_.order.count()) return finish(work_index);
      const QuerySteps<kBlockN> steps{params_.workspace, order[tile_id]};

      // Load K and V, and then the operands of each step.
      const auto begin = [&](int count) {
        if (lane() == 0) load_kv(work_index, steps.keys, count);
      };
      steps.run(begin, [&](int head, int tile, const BackwardStep& step) {
        load_q_and_dout(steps.keys.batch, head, tile, step);
      });
    }
  }

 private:
  using TileIndex = TileOrder::TileIndex;
  static constexpr int kBlockM = SharedStorage<kHeadDim>::kBlockM;

  // Whether queries see few of the keys, as in packed documents. Neighbouring KV tiles that start together then spend
  // their short lives waiting for each other's dQ, so it pays to interleave more heads. Every block finds the same.
  __device__ __forceinline__ bool is_local() const {
    const Problem& problem = params_.problem;
    if (problem.spans == nullptr) return false;
    const std::int64_t ranges = std::int64_t{problem.batch} * params_.workspace.query_tiles;
    const KeyRange range = params_.workspace.key_ranges[ranges * ((2 * lane()) + 1) / (2 * kWarp)];
    const int seen = __reduce_add_sync(kFullMask, range.last_tile - range.first_tile + 1);
    return seen < kWarp * (problem.keys / kBlockN) / 4;
  }

  __device__ __forceinline__ void load_kv(std::uint32_t index, const TileIndex& keys, int steps) {
    const int first_key = keys.tile * kBlockN;
    const int kv_head = keys.head / params_.workspace.kv_parts;
    shared_.k_pipeline.producer_acquire(index);
    shared_.works[index % 2] = {keys.batch, kv_head, keys.head, first_key, steps};
    shared_.k_pipeline.full_barrier(index).arrive_and_expect_tx(sizeof(shared_.v));
    tma_load(shared_.k[index % 2], shared_.k_pipeline.full_barrier(index), params_.key, 0, first_key, kv_head,
             keys.batch);
    shared_.v_pipeline.producer_acquire(index);
    shared_.v_pipeline.full_barrier(index).arrive_and_expect_tx(sizeof(shared_.v));
    tma_load(shared_.v, shared_.v_pipeline.full_barrier(index), params_.value, 0, first_key, kv_head, keys.batch);
  }

  __device__ __forceinline__ void load_q_and_dout(int batch, int head, int tile, BackwardStep step) {
    const std::uint32_t index = index_++;
    if (lane() == 0) {
      step.index = (((batch * params_.problem.heads) + head) * params_.workspace.query_tiles) + tile;
      publish(index + 1, step);
      const std::uint32_t stage = index % kStages;
      Barrier& full = shared_.q_pipeline.full_barrier(index);
      shared_.q_pipeline.producer_acquire(index);
      full.arrive_and_expect_tx((2 * sizeof(shared_.q[0])) + sizeof(shared_.row_stats[0]));
      tma_load(shared_.q[stage], full, params_.query, 0, tile * kBlockM, head, batch);
      tma_load(shared_.dout[stage], full, params_.dout, 0, tile * kBlockM, head, batch);
      tma_load(shared_.row_stats[stage], full,
               static_cast<const RowStats<kBlockM>*>(params_.workspace.row_stats) + step.index);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void publish(std::uint32_t entry, const BackwardStep& step) {
    shared_.step_pipeline.producer_acquire(entry);
    shared_.steps[entry % kStepStages] = step;
    shared_.step_pipeline.full_barrier(entry).arrive();
  }

  // Ends the reducers and the consumers.
  __device__ __forceinline__ void finish(std::uint32_t work_index) {
    if (lane() != 0) return;
    publish(index_ + 1, BackwardStep{BackwardStep::kNoMore});
    shared_.k_pipeline.producer_acquire(work_index);
    shared_.works[work_index % 2] = {};
    shared_.k_pipeline.full_barrier(work_index).arrive();
  }

  const Params& params_;
  SharedStorage<kHeadDim>& shared_;
  std::uint32_t index_ = 0;
};

// Run by one thread for each consumer.
template <int kHeadDim>
__device__ __forceinline__ void reduce_dq(const Params& params, SharedStorage<kHeadDim>& shared, int warpgroup) {
  DqReducer reducer(params.workspace, params.problem.deterministic, warpgroup, shared.dq_accum[warpgroup],
                    shared.dq_buffers[warpgroup]);
  for (std::uint32_t entry = 0;; ++entry) {
    shared.step_pipeline.consumer_wait(entry);
    const BackwardStep step = shared.steps[entry % kStepStages];
    if (step.index == BackwardStep::kNoMore) return;
    if (entry >= warpgroup) reducer.reduce(step, entry - warpgroup);
    shared.step_pipeline.empty_barrier(entry).arrive();
  }
}

template <Dtype kType, int kHeadDim, Extras kExtras>
class Consumer {
 public:
  __device__ Consumer(const Params& params, SharedStorage<kHeadDim>& shared, int warp)
      : params_(params),
        problem_(params.problem),
        shared_(shared),
        warp_(warp),
        warpgroup_(warp / kWarpsPerWarpgroup),
        ping_pong_(warpgroup_) {}

  __device__ __forceinline__ void run() {
    for (;; ++work_index_) {
      // Take the next KV tile.
      shared_.k_pipeline.consumer_wait(work_index_);
      const WorkTile& work = shared_.works[work_index_ % 2];
      const int steps = warp_uniform(work.steps);
      if (steps == 0) break;
      if (kExtras != Extras::kNone && problem_.dropout.seed != nullptr) {
        key_word_ = Dropout::key_word(*problem_.dropout.seed, (work.batch * problem_.kv_heads) + work.kv_head, key());
      }

      // Run its steps. The last one stores dK and dV.
      acc_dk_ = {};
      acc_dv_ = {};
      shared_.v_pipeline.consumer_wait(work_index_);
      const std::uint32_t first_index = index_;
      for (int remaining = steps; remaining > 0; --remaining, ++index_) run_step(index_ == first_index, remaining == 1);
    }

    // Consumer 0 still owes its half of the last step's dQ.
    if (warpgroup_ != 0) return;
    ping_pong_.wait();
    if (index_ == 0) return finish_idle();
    DqAccumulator dq;
    issue_dq(dq, work_index_ - 1);
    wgmma_wait<0>(dq);
    submit_dq(dq, [] {});
  }

 private:
  static constexpr int kBlockM = SharedStorage<kHeadDim>::kBlockM;
  using DqAccumulator = Accumulator<kPanelColumns>;

  // The lower of the thread's two keys.
  __device__ __forceinline__ int key() const {
    return shared_.works[work_index_ % 2].first_key + (warp_ * kWarpRows) + (lane() / 4);
  }

  __device__ __forceinline__ void run_step(bool is_first, bool is_last) {
    const auto& q = shared_.q[index_ % kStages];
    const auto& dout = shared_.dout[index_ % kStages];
    const int my_keys = warpgroup_ * kWgmmaM;
    Accumulator<kBlockM> acc_s, acc_dp;

    // S^T = K @ Q^T and dP^T = V @ dO^T. S is masked while dP is in flight.
    shared_.q_pipeline.consumer_wait(index_);
    wgmma_async<kType, kHeadDim>(acc_s, shared_.k[work_index_ % 2].template operand<Major::K>(my_keys),
                                 q.template operand<Major::K>(), false);
    wgmma_async<kType, kHeadDim>(acc_dp, shared_.v.template operand<Major::K>(my_keys),
                                 dout.template operand<Major::K>(), false);
    const bool needs_mask = warp_uniform(shared_.steps[(index_ + 1) % kStepStages].needs_mask) != 0;
    wgmma_wait<1>(acc_s);
    if (needs_mask) apply_mask(acc_s, shared_.row_stats[index_ % kStages], key());
    wgmma_wait<0>(acc_dp);
    if (is_last) shared_.v_pipeline.consumer_release(work_index_);

    // In ping-pong order: compute P and dS, issue dV += P^T @ dO and dK += dS^T @ Q, and share dS.
    PAndDs<kBlockM> fragments;
    ping_pong_.wait();
    softmax_backward<kType, kExtras>(fragments, problem_, acc_s, acc_dp,
                                     QueryColumns<kBlockM>{shared_.row_stats[index_ % kStages], key_word_});
    wgmma_async<kType>(acc_dv_, fragments.p, dout.template operand<Major::MN>());
    wgmma_async<kType>(acc_dk_, fragments.ds, q.template operand<Major::MN>());
#pragma unroll
    for (int panel = 0; panel < kBlockM / kPanelColumns; ++panel) {
      stmatrix_panel(shared_.ds[index_ % 2].rows[panel][warp_ * kWarpRows], fragments.ds, panel);
    }
    fence_async_shared();
    ping_pong_.arrive();

    // dQ = dS @ K. In a tile's first step, consumer 0 is still at the previous tile's dQ, and needs that tile's K. Its
    // very first dQ is discarded.
    const bool lags = warpgroup_ == 0 && is_first && work_index_ > 0;
    if (warpgroup_ != 0) ping_pong_.sync_warpgroup();
    DqAccumulator dq;
    issue_dq(dq, work_index_ - (lags ? 1 : 0));

    // Release Q and dO when dV and dK are done, and then hand dQ to the reducer.
    wgmma_wait<1>(acc_dv_, acc_dk_, fragments.p, fragments.ds);
    shared_.q_pipeline.consumer_release(index_);
    wgmma_wait<0>(dq);
    if (lags) shared_.k_pipeline.consumer_release(work_index_ - 1);
    submit_dq(dq, [&] {
      if (!is_last) return;
      store_dk_and_dv();
      if (warpgroup_ != 0) shared_.k_pipeline.consumer_release(work_index_);
    });
  }

  // Each consumer computes 64 x 64 of dQ: half of the queries at head_dim 64, and else one panel of the columns.
  __device__ __forceinline__ int query_panel() const { return kHeadDim == kPanelColumns ? warpgroup_ : 0; }
  __device__ __forceinline__ int head_panel() const { return kHeadDim == kPanelColumns ? 0 : warpgroup_; }

  __device__ __forceinline__ void issue_dq(DqAccumulator& dq, std::uint32_t work_index) {
    const auto ds = shared_.ds[(index_ + warpgroup_ + 1) % 2].template operand<Major::MN>(0, query_panel());
    const auto keys = shared_.k[work_index % 2].template operand<Major::MN>(0, head_panel());
    wgmma_async<kType, kBlockN>(dq, ds, keys, false);
  }

  // This warp's part of the consumer's dQ buffer.
  __device__ __forceinline__ auto& staged() const {
    return shared_.dq_accum[warpgroup_].vectors[warp_ % kWarpsPerWarpgroup];
  }
  __device__ __forceinline__ WarpScratch& scratch() const { return reinterpret_cast<WarpScratch&>(staged()); }

  // Stores dQ if this is its last contribution, and otherwise stages it for the reducer. `while_free` may use the
  // buffer as scratch: shared memory has no room for another.
  template <class Body>
  __device__ __forceinline__ void submit_dq(DqAccumulator& dq, Body while_free) {
    DqBuffer& buffer = shared_.dq_buffers[warpgroup_];
    const BackwardStep step = shared_.steps[(index_ + warpgroup_) % kStepStages];
    buffer.pipeline.producer_acquire(index_);
    if (step.is_last_contribution()) store_dq(dq, step);
    while_free();
    if (step.has_later_contribution()) {
#pragma unroll
      for (int i = 0; i < DqAccum::kVectors; ++i) {
        staged()[i][lane()] = {dq[4 * i], dq[(4 * i) + 1], dq[(4 * i) + 2], dq[(4 * i) + 3]};
      }
    }
    fence_async_shared();
    buffer.pipeline.full_barrier(index_).arrive();
  }

  // Other blocks claimed every tile. The reducer still expects entry 0.
  __device__ __forceinline__ void finish_idle() { shared_.dq_buffers[0].pipeline.full_barrier(0).arrive(); }

  // Adds the earlier contributions, which the reducer has fetched, and stores the finished dQ in 16 bits.
  __device__ __forceinline__ void store_dq(DqAccumulator& dq, const BackwardStep& step) {
    if (step.rank > 0) {
      shared_.dq_buffers[warpgroup_].fetched.wait(fetches_++ % 2);
#pragma unroll
      for (int i = 0; i < DqAccum::kVectors; ++i) {
        const float4 earlier = staged()[i][lane()];
        dq[4 * i] += earlier.x;
        dq[(4 * i) + 1] += earlier.y;
        dq[(4 * i) + 2] += earlier.z;
        dq[(4 * i) + 3] += earlier.w;
      }
      __syncwarp();
    }
    std::uint32_t rest = step.index;
    const int tile = params_.query_tiles.divmod(rest);
    const int head = params_.heads.divmod(rest);
    const int query = (tile * kBlockM) + (query_panel() * kPanelColumns) + (warp_ % kWarpsPerWarpgroup * kWarpRows);
    char* target = problem_.dq.row(rest, head, query) + (head_panel() * kSwizzleBytes);
    store_rows(to_fragment<kType>(dq, problem_.scale * problem_.dropout.scale), scratch(), target,
               problem_.dq.row_stride, problem_.queries - query, problem_.head_dim - (head_panel() * kPanelColumns));
  }

  __device__ __forceinline__ void store_dk_and_dv() {
    const WorkTile work = shared_.works[work_index_ % 2];
    const int key = work.first_key + (warp_ * kWarpRows);
    const auto store = [&](const Accumulator<kHeadDim>& grad, float factor, const HeadTensor& target, int columns) {
      store_rows(to_fragment<kType>(grad, factor), scratch(), target.row(work.batch, work.kv_part, key),
                 target.row_stride, problem_.keys - key, columns);
    };
    store(acc_dv_, problem_.dropout.scale, problem_.dv, problem_.value_dim);
    store(acc_dk_, problem_.scale * problem_.dropout.scale, problem_.dk, problem_.head_dim);
  }

  const Params& params_;
  const Problem& problem_;
  SharedStorage<kHeadDim>& shared_;
  const int warp_, warpgroup_;
  const PingPong<kBackwardConsumers> ping_pong_;
  std::uint32_t work_index_ = 0, index_ = 0, fetches_ = 0, key_word_ = 0;
  Accumulator<kHeadDim> acc_dk_, acc_dv_;
};

template <Dtype kType, int kHeadDim, Extras kExtras>
__global__ void __launch_bounds__(kThreads, 1) attention_backward(const __grid_constant__ Params params) {
  auto& shared = shared_storage<SharedStorage<kHeadDim>>();
  if (threadIdx.x == 0) {
    shared.k_pipeline.init(kWarps * kWarp);
    shared.v_pipeline.init(kWarps * kWarp);
    shared.q_pipeline.init(kWarps * kWarp);
    shared.step_pipeline.init(kBackwardConsumers);
    for (DqBuffer& buffer : shared.dq_buffers) buffer.init();
    fence_async_shared();
  }
  __syncthreads();
  // Split into roles. The producer warpgroup gives its registers to the consumers.
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp < kWarpsPerWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == 0) {
      Producer<kHeadDim>(params, shared).run();
    } else if (warp <= kBackwardConsumers && lane() == 0) {
      reduce_dq(params, shared, warp - 1);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Consumer<kType, kHeadDim, kExtras>(params, shared, warp - kWarpsPerWarpgroup).run();
  }
}

}  // namespace

void launch_backward(const Problem& problem, const BackwardWorkspace& workspace, void* stream) {
  const int block_m = problem.variant().backward_queries;
  const auto order_with = [&](int rounds) {
    return TileOrder(problem.batch, problem.kv_heads * workspace.kv_parts, ceil_div(problem.keys, kBlockN), rounds);
  };
  const Params params{query_map(problem, problem.query, problem.head_dim, block_m),
                      key_map(problem, problem.key, problem.head_dim, kBlockN),
                      key_map(problem, problem.value, problem.value_dim, kBlockN),
                      query_map(problem, problem.dout, problem.value_dim, block_m),
                      problem,
                      order_with(1),
                      order_with(4),
                      workspace};
  with_variant(problem, [&](auto type, auto head_dim) {
    if constexpr (!variant_for(head_dim()).is_wide()) {
      auto* kernel = attention_backward<type(), head_dim(), Extras::kNone>;
      if (problem.dropout.seed != nullptr) kernel = attention_backward<type(), head_dim(), Extras::kDropout>;
      if (problem.softcap_scale != 0) kernel = attention_backward<type(), head_dim(), Extras::kSoftcapAndDropout>;
      launch_persistent<SharedStorage<head_dim()>>(kernel, params.order.blocks(), kThreads, stream, params);
    }
  });
}

}  // namespace mfuse::kernels::attention
