// The persistent grouped GEMM behind all six GEMMs of a layer of experts. Its tiles, its multicast and the overlap of
// an epilogue with the next mainloop are those of gemm/gemm.cuh. Three things differ.
//
// Ragged sizes. In the forward pass and for the inputs' gradients, an expert's rows are M. For the weights' gradients
// they are K. They start and end anywhere, without padding (boxes.cuh), and only the device knows where (tiles.cuh).
// A warpgroup whose 64 rows lie past the end sits the tile out, so an expert wastes 64 rows on average, not 128.
//
// Gathering. A's rows can be those of the tokens, which are then never copied into the experts' order. Hopper's TMA
// cannot gather, so two warps do it with cp.async. That has no multicast, so the gathered operand is always A, of which
// a block needs only 128 rows or columns. A weight's gradient is therefore computed as x^T @ rows, whichever way it is
// stored.
//
// Roles. A block has three warpgroups.
//
//     warpgroup 0, warp 0     one thread issues the TMA loads
//     warpgroup 0, warp 1     in block 0: claims and finds the cluster's tiles, one ahead of the loads
//     warpgroup 0, warps 2-3  each gathers A for one consumer
//     warpgroups 1 and 2      consumers: the wgmma mainloop, the bias, and the epilogue
#pragma once

#include <climits>

#include "kernels/sm90/arch/launch.cuh"
#include "kernels/sm90/arch/tile_scheduler.cuh"
#include "kernels/sm90/experts/boxes.cuh"
#include "kernels/sm90/experts/gather.cuh"

namespace mfuse::kernels::sm90::experts {

constexpr int kStages = 4;
constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kRegistersOfAllRoles = 504;  // of one thread in each warpgroup

// As gemm::GemmEpilogue, whose comments hold here too.
template <class E>
concept GroupedEpilogue =
    requires(E epilogue, const typename E::Args& args, typename E::Staging& staging, typename E::Storage& storage,
             int warp, int subtile, const Fragment<kBlockN>& values, const Tile& tile) {
      requires E::kType == Dtype::kFloat16 || E::kType == Dtype::kBfloat16;
      { E::kRagged } -> std::convertible_to<Ragged>;
      { E::kDual } -> std::convertible_to<bool>;
      requires E::kSubtiles > 0;
      // A consumer thread's. The larger number leaves the gather too few to keep several copies in flight.
      requires E::kRegisters == 232 || E::kRegisters == 240;
      requires std::is_trivially_copyable_v<typename E::Args>;
      requires sizeof(typename E::Staging) <= gemm::kStagingBytes;
      storage.init();
      E(args, staging, storage, warp);
      // It is not called for a tile in which the warpgroup has no rows.
      epilogue.process(subtile, values, tile);
    };

struct Stage {
  Box a[kConsumers];
  Box b[kPanels];
};

template <class Epilogue>
struct SharedStorage {
  Stage stages[kStages];
  typename Epilogue::Staging staging;
  typename Epilogue::Storage storage;
  Pipeline<kStages> pipeline;
  TileQueue tiles;
  Barrier loads_begun;  // completes a phase for each tile
};

struct Operands {
  // The second of each is for a dual GEMM's second result, or for the second half of K.
  RaggedMap<kWarpgroupM> a[2];
  CUtensorMap b[2];
  Operand biases[2];
  TokenRows gathered;  // A, if `tokens` is given
  const std::int32_t* tokens;
  int outputs;  // N
  bool transposed, has_bias;
};

template <class Epilogue>
struct Params {
  Operands operands;
  typename Epilogue::Args args;
  Tiling tiling;
  void* counter;
};

template <class Epilogue>
__device__ __forceinline__ void schedule(const Params<Epilogue>& p, SharedStorage<Epilogue>& shared) {
  TileFinder<Epilogue::kRagged> finder(p.tiling);
  const TileScheduler scheduler(p.counter, finder.count());
  auto id = static_cast<int>(blockIdx.x / kClusterBlocks);
#pragma unroll 1
  for (std::uint32_t tile_index = 0;; ++tile_index) {
    const Tile tile = finder.find(id);
    shared.tiles.send(tile_index, tile);
    if (tile.k_blocks == 0) return;
    if (tile_index == 0 && lane() == 0) scheduler.init();
    shared.loads_begun.wait(tile_index % 2);
    if (lane() == 0) id = scheduler.next_tile() - static_cast<int>(gridDim.x / kClusterBlocks);  // it counts blocks
    id = warp_uniform(id);
  }
}

template <class Epilogue>
__device__ __forceinline__ void load_by_tma(const Operands& operands, SharedStorage<Epilogue>& shared) {
  constexpr bool kRaggedK = Epilogue::kRagged == Ragged::kK;
  constexpr int kOwnPanels = kPanels / kClusterBlocks;
  constexpr std::uint16_t kBothBlocks = 0b11;
  constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const bool loads_a = operands.tokens == nullptr;
  std::uint32_t index = 0;
#pragma unroll 1
  for (std::uint32_t tile_index = 0;; ++tile_index) {
    const Tile tile = shared.tiles.receive(tile_index);
    if (tile.k_blocks == 0) break;
    if (cluster_rank() == 0) shared.loads_begun.arrive();
    const int column = tile.column + (Epilogue::kDual ? 0 : cluster_rank() * kOwnPanels * kPanelColumns);
    int half = 0;
#pragma unroll 1
    for (int k_block = 0, k = tile.k_first; k_block < tile.k_blocks; ++k_block, ++index, k += kBlockK) {
      if (!kRaggedK && k >= tile.k_end) k = 0, half = 1;
      Stage& stage = shared.stages[shared.pipeline.stage_of(index)];
      Barrier& full = shared.pipeline.full_barrier(index);
      shared.pipeline.producer_acquire(index);
      full.arrive_and_expect_tx(loads_a ? sizeof(stage) : sizeof(stage.b));

      // Multicast this block's half of B. The other half arrives from the other block.
#pragma unroll
      for (int panel = 0; panel < kOwnPanels; ++panel) {
        const int n = column + (panel * kPanelColumns);
        const CUtensorMap* map = &operands.b[Epilogue::kDual ? cluster_rank() : half];
        Box* box = &stage.b[(cluster_rank() * kOwnPanels) + panel];
        if constexpr (kRaggedK) {
          const RaggedCoord at = RaggedMap<kBlockK>::box_at(k, tile.k_end, n);
          cute::SM90_TMA_LOAD_MULTICAST_4D::copy(map, mbarrier_of(full), kBothBlocks, kHint, box, at.column, at.row,
                                                 at.shift, at.wrap);
        } else {
          cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, mbarrier_of(full), kBothBlocks, kHint, box,
                                                 operands.transposed ? n : k, operands.transposed ? k : n, tile.expert);
        }
      }
      if (!loads_a) continue;
#pragma unroll
      for (int warpgroup = 0; warpgroup < kConsumers; ++warpgroup) {
        const int m = tile.row_of(warpgroup);
        const RaggedCoord at = kRaggedK ? RaggedMap<kBlockK>::box_at(k, tile.k_end, m)
                                        : RaggedMap<kWarpgroupM>::box_at(m, tile.row_end, k);
        tma_load(stage.a[warpgroup], full, operands.a[half].map, at.column, at.row, at.shift, at.wrap);
      }
    }
  }
  // The producer's tail: the other block still arrives on these barriers, so this block must not exit yet.
  for (int stage = 0; stage < kStages; ++stage) shared.pipeline.producer_acquire(index + stage);
}

template <class Epilogue>
__device__ __forceinline__ void gather(const Params<Epilogue>& p, SharedStorage<Epilogue>& shared, int warpgroup) {
  constexpr bool kRaggedK = Epilogue::kRagged == Ragged::kK;
  const auto first_tokens = [&](const Tile& tile) {
    return kRaggedK ? BoxTokens(p.operands.tokens, tile.k_first, tile.k_end)
                    : BoxTokens(p.operands.tokens, tile.row_of(warpgroup), tile.row_end);
  };
  std::uint32_t index = 0;
  BoxTokens next = first_tokens(shared.tiles.receive(0));
#pragma unroll 1
  for (std::uint32_t tile_index = 0;; ++tile_index) {
    const Tile& tile = shared.tiles.received(tile_index);
    if (tile.k_blocks == 0) break;
    const int m = tile.row_of(warpgroup);
    const bool has_rows = m < tile.row_end;
    const int width = tile.k_first < tile.k_end ? p.tiling.depth : 0;
#pragma unroll 1
    for (int left = tile.k_blocks, k = tile.k_first; left > 0; --left, ++index, k += kBlockK) {
      // The tokens are loaded a k-block ahead, so that the wait for a stage hides their latency.
      const BoxTokens tokens = next;
      if (left == 1) {
        next = first_tokens(shared.tiles.receive(tile_index + 1));
      } else if (kRaggedK) {
        next = BoxTokens(p.operands.tokens, k + kBlockK, tile.k_end);
      }
      shared.pipeline.producer_acquire(index);
      Box& box = shared.stages[shared.pipeline.stage_of(index)].a[warpgroup];
      if (has_rows) gather_box(box, p.operands.gathered, tokens, kRaggedK ? m : k, width);
      // As in CUTLASS's and FlashAttention-3's cp.async mainloops, wgmma then reads the box with no proxy fence.
      cutlass::arch::cpasync_barrier_arrive_noinc(mbarrier_of(shared.pipeline.full_barrier(index)));
    }
  }
}

// It leaves the accumulator as it is: any other write to it would make the compiler serialise the wgmmas.
template <class Epilogue>
__device__ __forceinline__ Fragment<kBlockN> with_biases(const Accumulator<kBlockN>& acc, const Operands& operands,
                                                         const Tile& tile) {
  Fragment<kBlockN> biased;
  constexpr int kParts = Epilogue::kDual ? 2 : 1;
  constexpr int kGroups = kBlockN / 8 / kParts;
  const int column = tile.column + (lane() % 4 * 2);
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const Operand& bias = operands.biases[part];
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(bias.flat_row(tile.expert)) + (column / 2);
    const int columns_left = bias ? operands.outputs - column : 0;
    std::uint32_t loaded[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      loaded[group] = 8 * group < columns_left ? __ldg(pairs + (4 * group)) : 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 values = gemm::unpack_pair<Epilogue::kType>(loaded[group]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = (2 * ((part * kGroups) + group)) + half;
        biased.pairs[pair] = pack_pair<Epilogue::kType>(acc[2 * pair] + values.x, acc[(2 * pair) + 1] + values.y);
      }
    }
  }
  return biased;
}

template <class Epilogue, Major kMajorB>
__device__ __forceinline__ void consume(const Params<Epilogue>& p, SharedStorage<Epilogue>& shared, int warp) {
  constexpr int kSubtiles = Epilogue::kSubtiles;
  constexpr Major kMajorA = Epilogue::kRagged == Ragged::kK ? Major::MN : Major::K;
  const int warpgroup = warp / kWarpsPerWarpgroup;
  // Both blocks' producers write to a stage, so lanes 0 and 1 each release it in one.
  const auto release = [&](std::uint32_t index, bool wanted) {
    shared.pipeline.empty_barrier(index).arrive(lane(), wanted && lane() < kClusterBlocks);
  };
  // The tile's k-blocks, negated if this warpgroup has no rows in it.
  const auto work_in = [&](const Tile& tile) {
    return warp_uniform(tile.row_of(warpgroup) < tile.row_end ? tile.k_blocks : -tile.k_blocks);
  };

  Accumulator<kBlockN> acc;
  Fragment<kBlockN> finished;
  Epilogue epilogue(p.args, shared.staging, shared.storage, warp);
  std::uint32_t index = 0;
  int subtile = kSubtiles;  // the first tile has no epilogue to overlap
  int work = work_in(shared.tiles.receive(0));
#pragma unroll 1
  for (std::uint32_t tile_index = 0;; ++tile_index) {
    const Tile& before = shared.tiles.received(tile_index - 1);
    const int k_blocks = abs(work);
    const bool has_rows = work > 0;
    // Subtiles are spread over the k-blocks, and the warpgroups alternate.
    const auto k_block_of = [&](std::uint32_t next) {
      return next == kSubtiles ? INT_MAX : static_cast<int>((((2 * next) + warpgroup) * k_blocks) / (2 * kSubtiles));
    };
    int due = k_block_of(subtile);
    int k_block = 0;
    if (has_rows) {
#pragma unroll 1
      for (; k_block < k_blocks; ++k_block, ++index) {
        const Stage& stage = shared.stages[shared.pipeline.stage_of(index)];
        shared.pipeline.consumer_wait(index);
        wgmma_async<Epilogue::kType, kBlockK>(acc, stage.a[warpgroup].template operand<kMajorA>(),
                                              stage.b[0].template operand<kMajorB>(), k_block > 0);
        wgmma_wait<1>();
        release(index - 1, k_block > 0);
        if (k_block >= due) {
          epilogue.process(subtile, finished, before);
          due = k_block_of(++subtile);
        }
      }
      work = work_in(shared.tiles.receive(tile_index + 1));
      wgmma_wait<0>(acc);
      release(index - 1, true);
    }
    // Release the stages of a tile without rows, and finish the epilogue.
#pragma unroll 1
    while (k_block < k_blocks || subtile < kSubtiles) {
      if (k_block < min(k_blocks, due)) {
        shared.pipeline.consumer_wait(index);
        release(index++, true);
        ++k_block;
      } else {
        epilogue.process(subtile, finished, before);
        due = k_block_of(++subtile);
      }
    }
    if (k_blocks == 0) break;
    has_rows ? subtile = 0 : work = work_in(shared.tiles.receive(tile_index + 1));
    // Free the accumulator for the next tile.
    finished = Epilogue::kRagged == Ragged::kM && p.operands.has_bias
                   ? with_biases<Epilogue>(acc, p.operands, shared.tiles.received(tile_index))
                   : to_fragment<Epilogue::kType>(acc);
  }
  cute::tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

template <class Epilogue>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    grouped_gemm(const __grid_constant__ Params<Epilogue> p) {
  auto& shared = shared_storage<SharedStorage<Epilogue>>();
  const bool gathers = p.operands.tokens != nullptr;
  // Set up the barriers. The other block arrives on them, so the whole cluster waits.
  if (threadIdx.x == 0) {
    shared.pipeline.init(kClusterBlocks * kConsumers * kWarpsPerWarpgroup, gathers ? 1 + (kConsumers * kWarp) : 1);
    shared.tiles.init();
    shared.loads_begun.init(1);
    shared.storage.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  cute::cluster_sync();

  // Split into roles. The producer warpgroup gives its registers to the consumers.
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / kWarp));
  if (warp < kWarpsPerWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<kRegistersOfAllRoles - (kConsumers * Epilogue::kRegisters)>();
    if (warp == 0) {
      if (cute::elect_one_sync()) load_by_tma(p.operands, shared);
    } else if (warp == 1) {
      if (cluster_rank() == 0) schedule(p, shared);
    } else if (gathers) {
      gather(p, shared, warp - 2);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<Epilogue::kRegisters>();
    Epilogue::kRagged == Ragged::kK || p.operands.transposed
        ? consume<Epilogue, Major::MN>(p, shared, warp - kWarpsPerWarpgroup)
        : consume<Epilogue, Major::K>(p, shared, warp - kWarpsPerWarpgroup);
  }
}

// A without B.
inline Operands rows_operand(const Problem& problem, int outputs) {
  const Operand sorted = problem.tokens == nullptr ? problem.x : Operand{};
  return {.a = {{sorted, problem.groups.rows(), problem.depth}},
          .gathered = {problem.x.data, static_cast<int>(problem.x.stride[2])},
          .tokens = problem.tokens,
          .outputs = outputs,
          .transposed = problem.transposed};
}

// `most_tiles_m` bounds the sum over all experts.
template <GroupedEpilogue Epilogue>
void launch_tiles(const Problem& problem, const Operands& operands, const typename Epilogue::Args& args,
                  std::int64_t most_tiles_m, int k_blocks, void* stream) {
  require_hopper();
  const int columns = kBlockN / (Epilogue::kDual ? 2 : 1);
  const int tiles_n = ceil_div(operands.outputs, columns);
  require(most_tiles_m * tiles_n < INT_MAX / 2, "the result has 2^30 tiles or more");
  const Params<Epilogue> params{.operands = operands,
                                .args = args,
                                .tiling = {problem.groups, problem.depth, columns, tiles_n, k_blocks},
                                .counter = problem.workspace};
  const int clusters = std::min(static_cast<int>(most_tiles_m * tiles_n), sm_count() / kClusterBlocks);
  launch_persistent<SharedStorage<Epilogue>>(grouped_gemm<Epilogue>, clusters * kClusterBlocks, kThreads, stream,
                                             params);
}

template <GroupedEpilogue Epilogue>
void launch_by_rows(const RowProblem& problem, const typename Epilogue::Args& args, void* stream) {
  const int rows = problem.groups.rows();
  Operands operands = rows_operand(problem, problem.outputs);
  operands.a[1] = {problem.second_x, rows, problem.depth};
  operands.b[0] = stack_map(problem, problem.weight, problem.outputs);
  operands.b[1] = stack_map(problem, problem.second_weight, problem.outputs);
  operands.biases[0] = problem.bias;
  operands.biases[1] = problem.second_bias;
  operands.has_bias = problem.bias || problem.second_bias;
  launch_tiles<Epilogue>(problem, operands, args, (rows / kClusterM) + std::min(rows, problem.groups.count()),
                         ceil_div(problem.depth, kBlockK) * (problem.second_x ? 2 : 1), stream);
}

template <class Body>
void with_type(const Problem& problem, Body body) {
  problem.dtype == MFUSE_BFLOAT16 ? body(DtypeTag<Dtype::kBfloat16>{}) : body(DtypeTag<Dtype::kFloat16>{});
}

template <class Body>
void with_type_and_form(const Problem& problem, Form form, Body body) {
  with_type(problem, [&](auto type) {
    if (form == Form::kPlain) body(type, std::integral_constant<Form, Form::kPlain>{});
    if (form == Form::kDual) body(type, std::integral_constant<Form, Form::kDual>{});
    if (form == Form::kInterleaved) body(type, std::integral_constant<Form, Form::kInterleaved>{});
  });
}

}  // namespace mfuse::kernels::sm90::experts
