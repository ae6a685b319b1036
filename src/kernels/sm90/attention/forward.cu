// Attention's forward pass on Hopper, after FlashAttention-3 (Shah et al., 2024). backward.cu has the other half.
//
// Masks. Every mask is one interval of keys for each query (Problem::span). So causality, sliding windows, padding and
// packed sequences share one code path. It skips the KV tiles outside the intervals, and masks only those at an edge.
//
// Tiles. The kernel is persistent. A block claims a tile of one head's queries from the TileScheduler, and loops over
// the tiles of keys that they see, from the last to the first. variants.h has the tiles' sizes.
//
//     S = Q @ K^T           SS wgmma
//     P = exp2(S - max)     online softmax in registers (softmax.cuh)
//     O += P @ V            RS wgmma: P never leaves the registers
//
// Roles. One producer warp finds each tile's range of keys, and loads Q, K and V with TMA, each through its own
// pipeline. Two or three consumer warpgroups own 64 queries each.
//
// Overlap. The softmax is slow, and leaves the tensor cores idle. Three things give them other work meanwhile:
//
//   1. Within a warpgroup, Q @ K^T of tile j is issued together with P @ V of tile j - 1, and the softmax of tile j
//      starts as soon as the first of the two is done.
//   2. Between warpgroups, PingPong orders the GEMMs, so that one's softmax runs during another's GEMMs:
//
//          consumer 0   | QK PV | softmax | QK PV | softmax |
//          consumer 1           | QK PV | softmax | QK PV | softmax |
//
//   3. Between query tiles the loop does not drain: the last P @ V of one is issued with the first Q @ K^T of the next,
//      whose Q has its own buffer if there is room. So short sequences lose little to prologues and epilogues.
#include "kernels/sm90/arch/tile_scheduler.cuh"
#include "kernels/sm90/arch/wgmma_80.cuh"
#include "kernels/sm90/attention/passes.h"
#include "kernels/sm90/attention/softmax.cuh"

namespace mfuse::kernels::attention {
namespace {

struct Params {
  CUtensorMap query, key, value;
  Problem problem;
  TileOrder order;
  void* workspace;
};

// A tile of queries. Its KV tiles are visited downwards from the one that starts at `last_key`.
struct WorkTile {
  int batch, head, first_query, last_key;
  int key_tiles;  // 0 when no work is left
};

template <Dtype kTypeOf, int kHeadDimOf, bool kDropoutOf>
struct Config {
  static constexpr Dtype kType = kTypeOf;
  static constexpr int kHeadDim = kHeadDimOf;
  static constexpr bool kDropout = kDropoutOf;
  static constexpr int kValueDim = variant_for(kHeadDim).value_dim;
  static constexpr int kSlices = variant_for(kHeadDim).slices;
  static constexpr int kSliceDim = kValueDim / kSlices;
  // At head_dim 64 the softmax takes longer than the GEMMs, and a third warpgroup fills the gap. Dropout needs more
  // registers than three can have.
  static constexpr int kConsumers = kHeadDim == 64 && !kDropout ? 3 : 2;
  static constexpr int kBlockM = kConsumers / kSlices * kWgmmaM;
  static constexpr int kBlockN = variant_for(kHeadDim).forward_keys;
  static constexpr int kWarps = kConsumers * kWarpsPerWarpgroup;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
  static constexpr int kQStages = variant_for(kHeadDim).forward_q_stages;
  static constexpr int kStages = variant_for(kHeadDim).forward_kv_stages;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  struct SharedStorage {
    PaddedTile<kBlockM, kHeadDim> q[kQStages];
    PaddedTile<kBlockN, kHeadDim> k[kStages];
    PaddedTile<kBlockN, kValueDim> v[kStages];
    WarpScratch scratch[kWarps];
    KeyWords<kBlockN> key_words[2 * kStages];  // read after their K is released, hence twice as many
    WorkTile works[2];
    Pipeline<kQStages> q_pipeline;
    Pipeline<kStages> k_pipeline, v_pipeline;
  };
};

template <class C>
class Producer {
 public:
  __device__ Producer(const Params& params, typename C::SharedStorage& shared) : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run() {
    const Problem& problem = params_.problem;
    const TileScheduler scheduler(params_.workspace, params_.order.count());
    int tile_id = blockIdx.x;
    std::uint32_t work_index = 0;
    for (; tile_id < params_.order.count(); ++work_index) {
      // Load Q, and then every K and V that it sees.
      const WorkTile work = work_tile_of(tile_id);
      if constexpr (C::kQStages > 1) {
        publish(work_index, work);
      } else if (lane() == 0) {
        tma_prefetch<C::kHeadDim>(params_.query, work.first_query, work.head, work.batch);
      }
      const int kv_head = work.head / problem.group_size;
      for (int tile = 0; tile < work.key_tiles; ++tile) {
        // Claim late, so that a tile goes to a block that is about to be free.
        if (tile == work.key_tiles - 1 && lane() == 0 && work_index > 0) tile_id = scheduler.next_tile();
        load_k({work.batch, kv_head, work.last_key - (tile * C::kBlockN)});
        // A single Q buffer comes free after the stages of the first K and of the pending V.
        if (C::kQStages == 1 && tile == 0) publish(work_index, work);
      }
      // The first claim needs the scheduler set up, and that must not delay the first loads.
      if (lane() == 0 && work_index == 0) {
        scheduler.init();
        tile_id = scheduler.next_tile();
      }
      tile_id = warp_uniform(tile_id);
    }

    // The last V is still pending. An empty tile then ends the consumers.
    load_v();
    publish(work_index, WorkTile{});
  }

 private:
  struct KvTile {
    int batch, head, first;
  };

  __device__ __forceinline__ WorkTile work_tile_of(int tile_id) const {
    const Problem& problem = params_.problem;
    const auto [batch, head, tile] = params_.order[tile_id];
    // Counted from the end, so that a causal mask makes the part-filled tile the cheapest.
    const int first_query = (ceil_div(problem.queries, kWgmmaM) * kWgmmaM) - ((tile + 1) * C::kBlockM);
    const KeyTiles keys = key_tiles_of<C::kBlockM, C::kBlockN>(problem, batch, first_query);
    return {batch, head, first_query, keys.last_key, keys.count};
  }

  // Hands the consumers a WorkTile, and loads its Q.
  __device__ __forceinline__ void publish(std::uint32_t index, const WorkTile& work) {
    shared_.q_pipeline.producer_acquire(index);
    if (lane() != 0) return;
    shared_.works[index % 2] = work;
    Barrier& full = shared_.q_pipeline.full_barrier(index);
    if (work.key_tiles == 0) {
      full.arrive();
      return;
    }
    full.arrive_and_expect_tx(sizeof(shared_.q[0]));
    tma_load(shared_.q[index % C::kQStages], full, params_.query, 0, work.first_query, work.head, work.batch);
  }

  // V is loaded one tile behind K, which is the order in which their stages come free.
  __device__ __forceinline__ void load_k(const KvTile& keys) {
    const Problem& problem = params_.problem;
    shared_.k_pipeline.producer_acquire(index_);
    if constexpr (C::kDropout) {
      shared_.key_words[index_ % (2 * C::kStages)].fill(*problem.dropout.seed,
                                                        (keys.batch * problem.kv_heads) + keys.head, keys.first);
      if (lane() != 0) shared_.k_pipeline.full_barrier(index_).arrive();  // lane 0 does when it starts the load
    }
    load(shared_.k[index_ % C::kStages], shared_.k_pipeline.full_barrier(index_), params_.key, keys);
    if (index_ > 0) load_v();
    pending_ = keys;
    ++index_;
  }

  __device__ __forceinline__ void load_v() {
    const std::uint32_t index = index_ - 1;
    shared_.v_pipeline.producer_acquire(index);
    load(shared_.v[index % C::kStages], shared_.v_pipeline.full_barrier(index), params_.value, pending_);
  }

  template <class Tile>
  static __device__ __forceinline__ void load(Tile& tile, Barrier& full, const CUtensorMap& map, const KvTile& keys) {
    if (lane() == 0) {
      full.arrive_and_expect_tx(sizeof(tile));
      tma_load(tile, full, map, 0, keys.first, keys.head, keys.batch);
    }
    __syncwarp();
  }

  const Params& params_;
  typename C::SharedStorage& shared_;
  std::uint32_t index_ = 0;
  KvTile pending_{};
};

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Problem& problem, typename C::SharedStorage& shared, int warp)
      : problem_(problem), shared_(shared), warp_(warp), ping_pong_(warp / kWarpsPerWarpgroup) {}

  __device__ __forceinline__ void run() {
    // Prologue: the block's first S and its softmax, with no P @ V to overlap.
    wait_for_work();
    ping_pong_.wait();
    issue_qk();
    ping_pong_.arrive();
    start_rows();
    wgmma_wait<0>(acc_s_);
    softmax_step();
    while (true) {
      p_ = to_fragment<C::kType>(acc_s_);
      // Mainloop. P @ V of the previous KV tile runs during the softmax of this one.
      while (key_tiles_left_ > 0) {
        issue_qk_and_pv();
        wgmma_wait<1>(acc_s_);
        const RowScales scales = softmax_step();
        // O can be rescaled only once P @ V is done. With that wait behind a branch, ptxas cannot move the exponentials
        // after it.
        fence_operand(acc_s_);
        if (scales.needed) {
          wgmma_wait<0>(acc_o_);
          rescale(acc_o_, scales);
        }
        wait_pv();
        p_ = to_fragment<C::kType>(acc_s_);
      }

      // Release Q, and take the next tile of queries.
      const WorkTile finished = shared_.works[work_index_ % 2];
      if constexpr (C::kQStages > 1) shared_.q_pipeline.consumer_release(work_index_);
      ++work_index_;
      wait_for_work();
      if (key_tiles_left_ == 0) return finish_last(finished);

      // Epilogue, overlapped: the new tile's first S runs with the finished tile's last P @ V.
      issue_qk_and_pv();
      const RowScales final_scales = finish_rows(finished);
      start_rows();
      wgmma_wait<1>(acc_s_);
      softmax_step();
      wait_pv();
      store(finished, final_scales);
    }
  }

 private:
  __device__ __forceinline__ int first_row(const WorkTile& work) const {
    return work.first_query + (row_warp() * kWarpRows);
  }
  __device__ __forceinline__ int row_warp() const { return C::kSlices == 1 ? warp_ : warp_ % kWarpsPerWarpgroup; }
  __device__ __forceinline__ int first_column() const {
    return C::kSlices == 1 ? 0 : warp_ / kWarpsPerWarpgroup * C::kSliceDim;
  }

  __device__ __forceinline__ void wait_for_work() {
    shared_.q_pipeline.consumer_wait(work_index_);
    const WorkTile& work = shared_.works[work_index_ % 2];
    key_tiles_left_ = warp_uniform(work.key_tiles);
    first_key_ = warp_uniform(work.last_key);
  }

  __device__ __forceinline__ void start_rows() {
    const WorkTile& work = shared_.works[work_index_ % 2];
    softmax_.template start<C::kDropout>(problem_, work.batch, work.head, first_row(work) + (lane() / 4));
  }

  __device__ __forceinline__ RowScales finish_rows(const WorkTile& work) const {
    return softmax_.finish(problem_, work.batch, work.head, first_row(work) + (lane() / 4));
  }

  // S = Q @ K^T
  __device__ __forceinline__ void issue_qk() {
    shared_.k_pipeline.consumer_wait(index_);
    const auto queries =
        shared_.q[work_index_ % C::kQStages].template operand<Major::K>(row_warp() / kWarpsPerWarpgroup * kWgmmaM);
    wgmma_async<C::kType, C::kHeadDim>(acc_s_, queries, shared_.k[index_ % C::kStages].template operand<Major::K>(),
                                       false);
  }

  // O += P @ V, for the KV tile before the current one.
  __device__ __forceinline__ void issue_pv() {
    v_index_ = index_ - 1;
    shared_.v_pipeline.consumer_wait(v_index_);
    wgmma_async<C::kType>(
        acc_o_, p_, shared_.v[v_index_ % C::kStages].template operand<Major::MN>(0, first_column() / kPanelColumns));
  }

  __device__ __forceinline__ void issue_qk_and_pv() {
    ping_pong_.wait();
    issue_qk();
    issue_pv();
    ping_pong_.arrive();
  }

  // Releases K, turns S into P, and moves on to the next KV tile.
  __device__ __forceinline__ RowScales softmax_step() {
    shared_.k_pipeline.consumer_release(index_);
    if (C::kQStages == 1 && key_tiles_left_ == 1) shared_.q_pipeline.consumer_release(work_index_);
    const auto& words = shared_.key_words[index_ % (2 * C::kStages)];
    const RowScales scales = softmax_.template step<C::kDropout>(problem_, acc_s_, first_key_, words);
    first_key_ -= C::kBlockN;
    --key_tiles_left_;
    ++index_;
    return scales;
  }

  __device__ __forceinline__ void wait_pv() {
    fence_operand(acc_s_);
    wgmma_wait<0>(acc_o_, p_);
    shared_.v_pipeline.consumer_release(v_index_);
  }

  // Normalises and stores O, and clears it for the next tile.
  __device__ __forceinline__ void store(const WorkTile& work, const RowScales& final_scales) {
    rescale(acc_o_, final_scales);
    const int row = first_row(work);
    store_rows(to_fragment<C::kType>(acc_o_), shared_.scratch[warp_],
               problem_.out.row(work.batch, work.head, row) + (2 * first_column()), problem_.out.row_stride,
               row < 0 ? 0 : problem_.queries - row, problem_.value_dim - first_column());
    acc_o_ = {};
  }

  // The block's last epilogue has nothing to overlap with.
  __device__ __forceinline__ void finish_last(const WorkTile& work) {
    issue_pv();
    const RowScales final_scales = finish_rows(work);
    wgmma_wait<0>(acc_o_);
    store(work, final_scales);
    if (warp_ < kWarpsPerWarpgroup) ping_pong_.wait();
  }

  const Problem& problem_;
  typename C::SharedStorage& shared_;
  const int warp_;
  const PingPong<C::kConsumers> ping_pong_;
  std::uint32_t work_index_ = 0, index_ = 0, v_index_ = 0;
  int key_tiles_left_ = 0, first_key_ = 0;
  OnlineSoftmax<C::kBlockN> softmax_;
  Accumulator<C::kBlockN> acc_s_;
  Fragment<C::kBlockN> p_;
  Accumulator<C::kSliceDim> acc_o_{};
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) attention_forward(const __grid_constant__ Params params) {
  auto& shared = shared_storage<typename C::SharedStorage>();
  if (threadIdx.x == 0) {
    shared.q_pipeline.init(C::kWarps * kWarp);
    shared.k_pipeline.init(C::kWarps * kWarp, C::kDropout ? kWarp : 1);
    shared.v_pipeline.init(C::kWarps * kWarp);
    fence_async_shared();
  }
  __syncthreads();
  // Split into roles. The producer warpgroup gives its registers to the consumers.
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp < kWarpsPerWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == 0) Producer<C>(params, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    Consumer<C>(params.problem, shared, warp - kWarpsPerWarpgroup).run();
  }
}

template <class C>
void launch_variant(const Problem& problem, void* workspace, void* stream) {
  const Params params{query_map(problem, problem.query, problem.head_dim, C::kBlockM),
                      key_map(problem, problem.key, problem.head_dim, C::kBlockN),
                      key_map(problem, problem.value, problem.value_dim, C::kBlockN),
                      problem,
                      TileOrder(problem.batch, problem.heads, ceil_div(problem.queries, C::kBlockM), 3),
                      workspace};
  launch_persistent<typename C::SharedStorage>(attention_forward<C>, params.order.blocks(), C::kThreads, stream,
                                               params);
}

}  // namespace

void forward(const Problem& problem, void* workspace, void* stream) {
  with_variant(problem, [&](auto type, auto head_dim) {
    if (problem.dropout.seed != nullptr)
      return launch_variant<Config<type(), head_dim(), true>>(problem, workspace, stream);
    return launch_variant<Config<type(), head_dim(), false>>(problem, workspace, stream);
  });
}

}  // namespace mfuse::kernels::attention
