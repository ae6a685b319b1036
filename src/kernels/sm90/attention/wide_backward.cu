// Attention's backward pass for heads wider than 128 columns. backward.cu has the notation.
//
// Why another kernel. A warpgroup's registers hold about 320 columns of accumulators. Keeping dK, dV and dQ at once
// would leave a block 64 keys, and the fp32 reductions of dQ, one for each KV tile, would outrun the L2 cache. So each
// gradient is a job of its own, which recomputes the scores and needs no reduction. That is seven or eight GEMMs in
// place of five, but the result is deterministic.
//
// Jobs. All have one shape. A block holds 128 rows of two operands, streams tiles of the other two, and sums a gradient
// for its rows. "Left" is the operand of the scores, and "right" that of dP:
//
//     job     held: left, right    streamed: left, right    accumulates
//     dQ      Q, dO                K, V                     dS   @ K
//     dK      K, V                 Q, dO                    dS^T @ Q
//     dV      K                    Q, dO                    P^T  @ dO
//
// Where both accumulators fit, one job gives dK and dV. One launch runs all jobs, those of the keys first: they are the
// longer ones, and dQ's fill the SMs that would be idle at the end.
//
// Pipeline. The held operands leave room for only three streamed tiles at 256 columns. So left and right tiles share
// one ring, in the order in which a step is done with them, and the next step's loads start in the middle of this one.
//
// Roles. One producer warp, and two consumer warpgroups that take turns to issue their score GEMMs.
#include "kernels/sm90/attention/query_steps.cuh"
#include "kernels/sm90/attention/row_spans.cuh"
#include "kernels/sm90/attention/softmax_backward.cuh"

namespace mfuse::kernels::attention {
namespace {

constexpr int kWarps = kBackwardConsumers * kWarpsPerWarpgroup;
constexpr int kThreads = (kBackwardConsumers + 1) * kWarpgroup;

enum class Job : std::uint8_t { kDq, kDk, kDv, kDkAndDv, kNone };

struct Operands {
  CUtensorMap left, right;
};

struct Params {
  Operands held[2], streamed[2];  // for dQ, and for the other jobs
  Problem problem;
  TileOrder key_order, query_order;
  BackwardWorkspace workspace;
};

struct WorkTile {
  Job job;
  int batch, head, first_row;  // for a tile of keys, `head` counts the parts of KV heads
  int steps;
  int last_key;  // where dQ's loop starts
};

template <Dtype kTypeOf, int kHeadDimOf, Extras kExtrasOf>
struct Config {
  static constexpr Dtype kType = kTypeOf;
  static constexpr Extras kExtras = kExtrasOf;
  static constexpr int kHeadDim = kHeadDimOf;
  static constexpr int kValueDim = variant_for(kHeadDim).value_dim;
  static constexpr int kSlices = variant_for(kHeadDim).slices;
  static constexpr int kHeld = variant_for(kHeadDim).backward_keys;
  static constexpr int kStreamed = variant_for(kHeadDim).backward_queries;
  static constexpr bool kJoinsDkAndDv = kHeadDim + kValueDim <= 320 && kExtras == Extras::kNone;
  static constexpr int kKeyJobs = kJoinsDkAndDv ? 1 : 2;
  static constexpr int kStages = kHeadDim < 256 ? 5 : 3;
  static constexpr int kStepsInFlight = (kStages + 1) / 2;

  union Stage {
    SmemTile<kStreamed, kHeadDim> left;
    SmemTile<kStreamed, kValueDim> right;
  };

  // What a step needs to know of its streamed rows. It arrives with the step's second tile.
  struct StepStats {
    union {
      RowStats<kStreamed> queries;
      KeyWords<kStreamed> keys;
    };
    int needs_mask;
  };

  struct SharedStorage {
    SmemTile<kHeld, kHeadDim> left;
    SmemTile<kHeld, kValueDim> right;
    Stage stages[kStages];
    StepStats stats[kStepsInFlight];
    WorkTile works[2];
    Pipeline<1> held_pipeline;
    Pipeline<kStages> pipeline;
  };
};

template <class C>
class Producer {
 public:
  __device__ Producer(const Params& params, typename C::SharedStorage& shared) : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run() {
    for (;; ++work_index_) {
      const int tile_id = warp_uniform(lane() == 0 ? atomicAdd(params_.workspace.tile_counter, 1) : 0);
      const int query_tile_id = tile_id - params_.key_order.count();
      if (query_tile_id >= params_.query_order.count()) return publish(WorkTile{Job::kNone});
      if (query_tile_id < 0) {
        load_key_job(params_.key_order[tile_id]);
      } else {
        load_query_job(params_.query_order[query_tile_id]);
      }
    }
  }

 private:
  struct Source {
    int batch, head, first_row;
  };

  __device__ __forceinline__ void load_key_job(TileOrder::TileIndex keys) {
    const BackwardWorkspace& workspace = params_.workspace;
    const Job either = keys.tile % 2 == 0 ? Job::kDk : Job::kDv;
    const Job job = C::kJoinsDkAndDv ? Job::kDkAndDv : either;
    keys.tile /= C::kKeyJobs;
    const auto begin = [&](int steps) { publish({job, keys.batch, keys.head, keys.tile * C::kHeld, steps}); };
    QuerySteps<C::kHeld>{workspace, keys}.run(begin, [&](int head, int tile, const BackwardStep& step) {
      load_step(job, {keys.batch, head, tile * C::kStreamed}, [&](typename C::StepStats& stats, Barrier& full) {
        if (lane() != 0) return;
        const int index = (((keys.batch * params_.problem.heads) + head) * workspace.query_tiles) + tile;
        stats.needs_mask = step.needs_mask;
        full.expect_transaction(sizeof(stats.queries));
        tma_load(stats.queries, full, static_cast<const RowStats<C::kStreamed>*>(workspace.row_stats) + index);
      });
    });
  }

  __device__ __forceinline__ void load_query_job(const TileOrder::TileIndex& queries) {
    const Problem& problem = params_.problem;
    const int first_query = (ceil_div(problem.queries, C::kHeld) - 1 - queries.tile) * C::kHeld;
    const KeyTiles tiles = key_tiles_of<C::kHeld, C::kStreamed>(problem, queries.batch, first_query);
    publish({Job::kDq, queries.batch, queries.head, first_query, tiles.count, tiles.last_key});
    Source keys{queries.batch, queries.head / problem.group_size, tiles.last_key};
#pragma unroll 1
    for (int remaining = tiles.count; remaining > 0; --remaining, keys.first_row -= C::kStreamed) {
      load_step(Job::kDq, keys, [&](typename C::StepStats& stats, Barrier& /*full*/) {
        if (C::kExtras == Extras::kNone || problem.dropout.seed == nullptr) return;
        stats.keys.fill(*problem.dropout.seed, (keys.batch * problem.kv_heads) + keys.head, keys.first_row);
      });
    }
  }

  // Hands the consumers a WorkTile, and loads what they hold.
  __device__ __forceinline__ void publish(const WorkTile& work) {
    if (lane() == 0) {
      Barrier& full = shared_.held_pipeline.full_barrier(work_index_);
      const Operands& maps = params_.held[work.job == Job::kDq ? 0 : 1];
      const int head = work.job == Job::kDq ? work.head : work.head / params_.workspace.kv_parts;
      const bool has_left = work.job != Job::kNone;
      const bool has_right = has_left && work.job != Job::kDv;
      // With one buffer, the load cannot start before the last step of the previous tile.
      if (has_left) tma_prefetch<C::kHeadDim>(maps.left, work.first_row, head, work.batch);
      if (has_right) tma_prefetch<C::kValueDim>(maps.right, work.first_row, head, work.batch);
      shared_.held_pipeline.producer_acquire(work_index_);
      shared_.works[work_index_ % 2] = work;
      full.arrive_and_expect_tx((has_left ? sizeof(shared_.left) : 0) + (has_right ? sizeof(shared_.right) : 0));
      if (has_right) tma_load(shared_.right, full, maps.right, 0, work.first_row, head, work.batch);
      if (has_left) tma_load(shared_.left, full, maps.left, 0, work.first_row, head, work.batch);
    }
    __syncwarp();
  }

  template <class FillStats>
  __device__ __forceinline__ void load_step(Job job, const Source& source, FillStats fill_stats) {
    const Operands& maps = params_.streamed[job == Job::kDq ? 0 : 1];
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const std::uint32_t index = (2 * step_) + second;
      Barrier& full = shared_.pipeline.full_barrier(index);
      auto& stage = shared_.stages[index % C::kStages];
      shared_.pipeline.producer_acquire(index);
      if (second == 1) fill_stats(shared_.stats[step_ % C::kStepsInFlight], full);
      if (C::kExtras != Extras::kNone && lane() != 0) full.arrive();  // each lane may have written dropout's words
      const auto load = [&](auto& tile, const CUtensorMap& map) {
        if (lane() != 0) return;
        full.arrive_and_expect_tx(sizeof(tile));
        tma_load(tile, full, map, 0, source.first_row, source.head, source.batch);
      };
      if ((second == 1) == (job == Job::kDv)) {
        load(stage.right, maps.right);
      } else {
        load(stage.left, maps.left);
      }
      __syncwarp();
    }
    ++step_;
  }

  const Params& params_;
  typename C::SharedStorage& shared_;
  std::uint32_t work_index_ = 0, step_ = 0;
};

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Params& params, typename C::SharedStorage& shared, int warp)
      : params_(params), problem_(params.problem), shared_(shared), warp_(warp), ping_pong_(warpgroup()) {}

  __device__ __forceinline__ void run() {
    for (;; ++work_index_) {
      shared_.held_pipeline.consumer_wait(work_index_);
      const auto job = static_cast<Job>(warp_uniform(static_cast<int>(work().job)));
      if (job == Job::kNone) break;
      if (job == Job::kDq) {
        run_query_job();
      } else if constexpr (C::kJoinsDkAndDv) {
        run_key_job<Job::kDkAndDv>();
      } else if (job == Job::kDk) {
        run_key_job<Job::kDk>();
      } else {
        run_key_job<Job::kDv>();
      }
    }
    if (warpgroup() == 0) ping_pong_.wait();
  }

 private:
  using Scores = Accumulator<C::kStreamed>;
  using LeftGrad = Accumulator<C::kHeadDim / C::kSlices>;
  using RightGrad = Accumulator<C::kValueDim / C::kSlices>;

  __device__ __forceinline__ const WorkTile& work() const { return shared_.works[work_index_ % 2]; }
  __device__ __forceinline__ int warpgroup() const { return warp_ / kWarpsPerWarpgroup; }
  __device__ __forceinline__ int slice() const { return C::kSlices == 1 ? 0 : warpgroup(); }
  __device__ __forceinline__ int first_row() const {
    return work().first_row + (warp_ % (kWarps / C::kSlices) * kWarpRows);
  }
  __device__ __forceinline__ const typename C::StepStats& stats() const {
    return shared_.stats[step_ % C::kStepsInFlight];
  }

  __device__ __forceinline__ void run_query_job() {
    const int query = first_row() + (lane() / 4);
    RowSpans spans;
    QueryRows<C::kStreamed> rows;
    const auto* all_stats = static_cast<const RowStats<C::kStreamed>*>(params_.workspace.row_stats) +
                            (((work().batch * problem_.heads) + work().head) * params_.workspace.query_tiles);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      spans.rows[row] = problem_.span(work().batch, query + (8 * row));
      const int existing = min(query + (8 * row), problem_.queries - 1);  // the span masks one that is not
      rows.set(row, all_stats[existing / C::kStreamed], existing % C::kStreamed);
    }

    LeftGrad dq{};
    int first_key = warp_uniform(work().last_key);
    for (int remaining = warp_uniform(work().steps); remaining > 0; --remaining, first_key -= C::kStreamed) {
      Scores acc_s, acc_dp;
      compute_scores<Job::kDq>(acc_s, acc_dp, remaining == 1);
      spans.mask(acc_s, first_key);
      PAndDs<C::kStreamed> fragments;
      rows.key_words = &stats().keys;
      softmax_backward<C::kType, C::kExtras>(fragments, problem_, acc_s, acc_dp, rows);
      accumulate(dq, fragments.ds, stage(1).left);
      wgmma_wait<0>(dq, fragments.ds);
      finish_step();
    }
    store(dq, problem_.scale * problem_.dropout.scale, problem_.dq, problem_.queries, problem_.head_dim);
  }

  template <Job kJob>
  __device__ __forceinline__ void run_key_job() {
    const int key = first_row() + (lane() / 4);
    std::uint32_t key_word = 0;
    if (C::kExtras != Extras::kNone && problem_.dropout.seed != nullptr) {
      const int kv_head = (work().batch * problem_.kv_heads) + (work().head / params_.workspace.kv_parts);
      key_word = Dropout::key_word(*problem_.dropout.seed, kv_head, key);
    }

    LeftGrad dk{};
    RightGrad dv{};
    for (int remaining = warp_uniform(work().steps); remaining > 0; --remaining) {
      Scores acc_s, acc_dp;
      compute_scores<kJob>(acc_s, acc_dp, remaining == 1);
      if (warp_uniform(stats().needs_mask) != 0) apply_mask(acc_s, stats().queries, key);
      PAndDs<C::kStreamed> fragments;
      // Without dP, only P is used.
      softmax_backward<C::kType, C::kExtras>(fragments, problem_, acc_s, kJob == Job::kDk ? acc_dp : acc_s,
                                             QueryColumns<C::kStreamed>{stats().queries, key_word});
      if constexpr (kJob == Job::kDv) {
        accumulate(dv, fragments.p, stage(1).right);
        wgmma_wait<0>(dv, fragments.p);
      } else if constexpr (kJob == Job::kDk) {
        accumulate(dk, fragments.ds, stage(1).left);
        wgmma_wait<0>(dk, fragments.ds);
      } else {  // beside both gradients, dP fits only once S is gone
        fence_operand(fragments.p);
        stop_hoisting(problem_.heads, -1);
        issue_dp(acc_dp);
        accumulate(dv, fragments.p, stage(0).right);
        wgmma_wait<0>(acc_dp, dv, fragments.p);
        shared_.pipeline.consumer_release(2 * step_);
        if (remaining == 1) shared_.held_pipeline.consumer_release(work_index_);
        fragments.ds = ds_from<C::kType>(fragments.p, acc_dp, stats().queries);
        accumulate(dk, fragments.ds, stage(1).left);
        wgmma_wait<0>(dk, fragments.ds);
      }
      finish_step();
    }
    if constexpr (kJob != Job::kDk) store(dv, problem_.dropout.scale, problem_.dv, problem_.keys, problem_.value_dim);
    if constexpr (kJob != Job::kDv) {
      store(dk, problem_.scale * problem_.dropout.scale, problem_.dk, problem_.keys, problem_.head_dim);
    }
  }

  __device__ __forceinline__ const typename C::Stage& stage(int second) const {
    return shared_.stages[((2 * step_) + second) % C::kStages];
  }

  // Made anew in each step, or the compiler keeps all descriptors of the held tiles in registers, and spills.
  __device__ __forceinline__ int held_row() const { return warp_uniform(C::kSlices == 1 ? warpgroup() * kWgmmaM : 0); }

  __device__ __forceinline__ void issue_s(Scores& acc_s, int second) const {
    wgmma_async<C::kType, C::kHeadDim>(acc_s, shared_.left.template operand<Major::K>(held_row()),
                                       stage(second).left.template operand<Major::K>(), false);
  }

  __device__ __forceinline__ void issue_dp(Scores& acc_dp) const {
    wgmma_async<C::kType, C::kValueDim>(acc_dp, shared_.right.template operand<Major::K>(held_row()),
                                        stage(0).right.template operand<Major::K>(), false);
  }

  // Computes S, and dP for a job that gives dQ or dK alone. Releases what the rest of the step does not read.
  template <Job kJob>
  __device__ __forceinline__ void compute_scores(Scores& acc_s, Scores& acc_dp, bool is_last) {
    constexpr bool kHasDp = kJob == Job::kDq || kJob == Job::kDk;
    shared_.pipeline.consumer_wait(2 * step_);
    ping_pong_.wait();
    if constexpr (kHasDp) issue_dp(acc_dp);
    if constexpr (kJob != Job::kDv) shared_.pipeline.consumer_wait((2 * step_) + 1);
    issue_s(acc_s, kJob == Job::kDv ? 0 : 1);
    ping_pong_.arrive();
    if constexpr (kHasDp) {
      wgmma_wait<1>(acc_dp);
      shared_.pipeline.consumer_release(2 * step_);
    }
    wgmma_wait<0>(acc_s);
    if constexpr (kJob == Job::kDv) {
      shared_.pipeline.consumer_release(2 * step_);
      shared_.pipeline.consumer_wait((2 * step_) + 1);
    }
    if (kJob != Job::kDkAndDv && is_last) shared_.held_pipeline.consumer_release(work_index_);
  }

  template <int kColumns, class Tile>
  __device__ __forceinline__ void accumulate(Accumulator<kColumns>& grad, Fragment<C::kStreamed>& weights,
                                             const Tile& tile) const {
    wgmma_async<C::kType>(grad, weights, tile.template operand<Major::MN>(0, slice() * kColumns / kPanelColumns));
  }

  __device__ __forceinline__ void finish_step() { shared_.pipeline.consumer_release((2 * step_++) + 1); }

  template <int kColumns>
  __device__ __forceinline__ void store(const Accumulator<kColumns>& grad, float factor, const HeadTensor& target,
                                        int rows, int columns) const {
    const int first_column = slice() * kColumns;
    store_rows_by_shuffles(to_fragment<C::kType>(grad, factor),
                           target.row(work().batch, work().head, first_row()) + (2 * first_column), target.row_stride,
                           rows - first_row(), columns - first_column);
  }

  const Params& params_;
  const Problem& problem_;
  typename C::SharedStorage& shared_;
  const int warp_;
  const PingPong<kBackwardConsumers> ping_pong_;
  std::uint32_t work_index_ = 0, step_ = 0;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1) attention_backward_wide(const __grid_constant__ Params params) {
  auto& shared = shared_storage<typename C::SharedStorage>();
  if (threadIdx.x == 0) {
    shared.held_pipeline.init(kWarps * kWarp);
    shared.pipeline.init(kWarps * kWarp, C::kExtras == Extras::kNone ? 1 : kWarp);
    fence_async_shared();
  }
  __syncthreads();
  // Split into roles. The producer warpgroup gives its registers to the consumers.
  const int warp = warp_uniform(threadIdx.x / kWarp);
  if (warp < kWarpsPerWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<C::kJoinsDkAndDv ? 24 : 40>();
    if (warp == 0) Producer<C>(params, shared).run();
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kJoinsDkAndDv ? 240 : 232>();
    Consumer<C>(params, shared, warp - kWarpsPerWarpgroup).run();
  }
}

template <class C>
void launch_variant(const Problem& problem, const BackwardWorkspace& workspace, void* stream) {
  const auto of_queries = [&](int rows) {
    return Operands{query_map(problem, problem.query, problem.head_dim, rows),
                    query_map(problem, problem.dout, problem.value_dim, rows)};
  };
  const auto of_keys = [&](int rows) {
    return Operands{key_map(problem, problem.key, problem.head_dim, rows),
                    key_map(problem, problem.value, problem.value_dim, rows)};
  };
  const int key_tiles = C::kKeyJobs * ceil_div(problem.keys, C::kHeld);
  const Params params{{of_queries(C::kHeld), of_keys(C::kHeld)},
                      {of_keys(C::kStreamed), of_queries(C::kStreamed)},
                      problem,
                      TileOrder(problem.batch, problem.kv_heads * workspace.kv_parts, key_tiles, 2),
                      TileOrder(problem.batch, problem.heads, ceil_div(problem.queries, C::kHeld), 2),
                      workspace};
  const int blocks = std::min(params.key_order.blocks() + params.query_order.blocks(), sm_count());
  launch_persistent<typename C::SharedStorage>(attention_backward_wide<C>, blocks, kThreads, stream, params);
}

}  // namespace

void launch_wide_backward(const Problem& problem, const BackwardWorkspace& workspace, void* stream) {
  with_variant(problem, [&](auto type, auto head_dim) {
    if constexpr (variant_for(head_dim()).is_wide()) {
      if (problem.softcap_scale != 0)
        return launch_variant<Config<type(), head_dim(), Extras::kSoftcapAndDropout>>(problem, workspace, stream);
      if (problem.dropout.seed != nullptr)
        return launch_variant<Config<type(), head_dim(), Extras::kDropout>>(problem, workspace, stream);
      launch_variant<Config<type(), head_dim(), Extras::kNone>>(problem, workspace, stream);
    }
  });
}

}  // namespace mfuse::kernels::attention
