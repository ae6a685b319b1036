// A persistent, warp-specialised GEMM whose epilogue overlaps the next tile's mainloop.
//
// Why not cuBLAS. The MLP and the LM head follow their GEMMs with elementwise passes over the widest tensors of the
// model. cuBLASLt's epilogues cannot gate, save an activation's derivative or exponentiate, so each such pass costs a
// round trip through HBM. Here it is an epilogue: any type that satisfies GemmEpilogue (epilogue.cuh).
//
// Tiles. A cluster of two blocks computes 256 x 256 of the result, in k-blocks of 64 through a pipeline of 4 stages.
//
//                         256 columns
//               +-----------------------------+
//     block 0   | consumer 0         64 rows  |    Each block loads its own 128 rows of A, and half of B, which
//               | consumer 1         64 rows  |    TMA multicasts to both.
//               +-----------------------------+
//     block 1   | consumer 0         64 rows  |    In a dual GEMM (Epilogue::kDual) the two halves of B are the same
//               | consumer 1         64 rows  |    128 columns of two weights, such as gate_proj and up_proj.
//               +-----------------------------+
//
// Roles. A block has three warpgroups.
//
//     warpgroup 0, warp 0   producer: one thread issues the TMA loads. In block 0 it also claims the cluster's next
//                           tile from the TileScheduler, and broadcasts it to both blocks
//     warpgroup 0, warp 1   loads the epilogue's auxiliary inputs, such as biases, into shared memory
//     warpgroups 1 and 2    consumers: the wgmma mainloop and the epilogue
//
// Overlap. CUTLASS's cooperative schedule leaves the tensor cores idle during the epilogue, and its ping-pong schedule
// hides the epilogue at the price of smaller tiles. This kernel keeps the large tile. After a tile's last k-block, a
// consumer rounds its 128 accumulator registers to 64 registers of 16-bit pairs, and starts on the next tile at once.
// It then runs the epilogue on those registers in subtiles, spread evenly between the next tile's k-blocks:
//
//     consumer 0   k k k k k k k k | k e k k k k e k k k | ...    k: a k-block of the current tile
//     consumer 1   k k k k k k k k | k k k e k k k k e k | ...    e: an epilogue subtile of the tile before
//
// So one consumer always feeds the tensor cores, and the stores are spread over the whole kernel. An epilogue sees
// values that are rounded to 16 bits, as an unfused op after a GEMM does.
//
// LoRA. An adapter's product takes a few more k-blocks, which the producer loads from other tensors. TMA fills what
// lies outside a tensor with zeros, so a rank needs no padding. In a dual GEMM, A has the low-rank values of both
// adapters side by side, and the second adapter is read from negative coordinates so as to meet its own.
#pragma once

#include <algorithm>
#include <climits>
#include <cute/arch/cluster_sm90.hpp>

#include "kernels/sm90/arch/launch.cuh"
#include "kernels/sm90/arch/tile_scheduler.cuh"
#include "kernels/sm90/gemm/epilogue.cuh"

namespace mfuse::kernels::sm90::gemm {

constexpr int kClusterBlocks = 2;
constexpr int kBlockM = kConsumers * kWarpgroupM;
constexpr int kClusterM = kClusterBlocks * kBlockM;
constexpr int kBlockK = kPanelColumns;
constexpr int kStages = 4;
// These need no release: the mainloop's pipeline keeps the producer within kStages + 2 tiles of every reader.
constexpr int kBroadcastStages = 8;
constexpr int kThreads = (1 + kConsumers) * kWarpgroup;

// The output columns of a tile. A dual GEMM's accumulator holds the same 128 columns of two results.
template <class Epilogue>
constexpr int kOutputN = kBlockN / (Epilogue::kDual ? 2 : 1);

__device__ __forceinline__ int cluster_rank() { return static_cast<int>(blockIdx.x % kClusterBlocks); }

// Grouped rasterisation: tile ids run down a group of a few tile rows, then across, so that the tiles in flight share
// their operands in L2.
struct TileOrder {
  TileOrder(const Shape& shape, int k, int tile_columns)
      : columns(tile_columns),
        tiles_m(ceil_div<std::uint32_t>(shape.rows, kClusterM)),
        count(tiles_m * ceil_div(shape.width, columns)),
        group_rows(std::min<std::uint32_t>(tiles_m, k <= 1024 ? 16 : 8)),
        last_group_rows(std::max(tiles_m % group_rows.value, 1U)),
        in_group(group_rows.value * (count / tiles_m)) {}

  // Past the last tile, the result does not exist().
  [[nodiscard]] __device__ __forceinline__ TileCoord coord(std::uint32_t tile) const {
    if (tile >= count) return {0, -1};
    std::uint32_t within = in_group.divmod(tile);
    const std::uint32_t first = tile * group_rows.value;
    const std::uint32_t row = (first + group_rows.value <= tiles_m ? group_rows : last_group_rows).divmod(within);
    return {static_cast<int>((first + row) * kClusterM), static_cast<int>(within) * columns};
  }

  [[nodiscard]] __device__ __forceinline__ TileCoord first() const { return coord(blockIdx.x / kClusterBlocks); }

  int columns;
  std::uint32_t tiles_m, count;
  Divisor group_rows, last_group_rows, in_group;
};

// Sends the cluster's next tile to both blocks, through distributed shared memory. `tile_index` counts the tiles that
// this cluster has worked on.
class TileBroadcast {
 public:
  __device__ void init() { pipeline_.init(1); }

  __device__ __forceinline__ void send(std::uint32_t tile_index, TileCoord coord) {
    Barrier& barrier = pipeline_.full_barrier(tile_index);
    const auto put = [&](int& target, int value, int block) {
      cute::store_shared_remote(value, cute::cast_smem_ptr_to_uint(&target), cute::cast_smem_ptr_to_uint(&barrier),
                                block);
    };
#pragma unroll
    for (int block = 0; block < kClusterBlocks; ++block) {
      barrier.arrive_and_expect_tx(sizeof(coord), block);
      put(coords_[pipeline_.stage_of(tile_index)].row, coord.row, block);
      put(coords_[pipeline_.stage_of(tile_index)].column, coord.column, block);
    }
  }

  __device__ __forceinline__ TileCoord receive(std::uint32_t tile_index) {
    pipeline_.consumer_wait(tile_index);
    return coords_[pipeline_.stage_of(tile_index)];
  }

 private:
  Pipeline<kBroadcastStages> pipeline_;
  TileCoord coords_[kBroadcastStages];
};

struct Stage {
  SmemTile<kBlockM, kBlockK> a;
  SmemTile<kPanelColumns, kBlockK> b[kPanels];  // each for 64 columns of the result, K-major or MN-major
};

template <class Epilogue>
struct SharedStorage {
  Stage stages[kStages];
  typename Epilogue::Staging staging;
  typename Epilogue::Storage storage;
  Pipeline<kStages> pipeline;
  TileBroadcast next_tiles;
};

// The same epilogue, in a kernel that takes adapters. One without them then pays nothing.
template <class Epilogue>
struct WithLora : Epilogue {
  using Epilogue::Epilogue;
};

template <class Epilogue>
constexpr bool kHasLora = false;
template <class Epilogue>
constexpr bool kHasLora<WithLora<Epilogue>> = true;

template <bool kIsPresent>
struct LoraParams {};

template <>
struct LoraParams<true> {
  CUtensorMap a, b[kClusterBlocks];
  int start, up_start;  // along K: where the adapters begin, and from there the second one
};

template <class Epilogue>
struct Params {
  CUtensorMap a, b[kClusterBlocks];
  typename Epilogue::Args args;
  TileOrder order;
  void* counter;
  int k_blocks;
  bool transposed;
  LoraParams<kHasLora<Epilogue>> lora;
};

template <class Epilogue>
__device__ __forceinline__ void produce(const Params<Epilogue>& p, SharedStorage<Epilogue>& shared) {
  constexpr int kOwnPanels = kPanels / kClusterBlocks;
  constexpr std::uint16_t kBothBlocks = 0b11;
  constexpr auto kHint = static_cast<std::uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const TileScheduler scheduler(p.counter, static_cast<int>(p.order.count));
  // The atomics are issued while the pipeline is full, which hides their latency. The claim comes late in a tile,
  // because an early one would take work from a cluster that is free sooner.
  const int init_at = min(kStages, p.k_blocks) - 1;
  const int claim_at = max(p.k_blocks - 2, init_at);
  std::uint32_t index = 0;
  std::uint32_t tile_index = 0;
  for (TileCoord tile = p.order.first(); tile.exists(); tile = shared.next_tiles.receive(tile_index++)) {
    const int column = tile.column + (Epilogue::kDual ? 0 : cluster_rank() * kOwnPanels * kPanelColumns);
    for (int k_block = 0; k_block < p.k_blocks; ++k_block, ++index) {
      // Wait until the consumers of both blocks have released the stage.
      Stage& stage = shared.stages[shared.pipeline.stage_of(index)];
      Barrier& full = shared.pipeline.full_barrier(index);
      shared.pipeline.producer_acquire(index);
      full.arrive_and_expect_tx(sizeof(stage));

      // Load this block's A, and multicast its half of B. The other half arrives from the other block.
      const auto load = [&](const auto& maps, int a_offset, int k_offset) {
        tma_load(stage.a, full, maps.a, a_offset, tile.row + (cluster_rank() * kBlockM));
#pragma unroll
        for (int panel = 0; panel < kOwnPanels; ++panel) {
          const int n_offset = column + (panel * kPanelColumns);
          cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&maps.b[cluster_rank()], mbarrier_of(full), kBothBlocks, kHint,
                                                 &stage.b[(cluster_rank() * kOwnPanels) + panel],
                                                 p.transposed ? n_offset : k_offset,
                                                 p.transposed ? k_offset : n_offset);
        }
      };
      const int offset = k_block * kBlockK;
      if constexpr (kHasLora<Epilogue>) {
        const int in_lora = offset - p.lora.start;
        in_lora < 0 ? load(p, offset, offset) : load(p.lora, in_lora, in_lora - (cluster_rank() * p.lora.up_start));
      } else {
        load(p, offset, offset);
      }

      // Claim the cluster's next tile.
      if (cluster_rank() != 0) continue;
      if (tile_index == 0 && k_block == init_at) scheduler.init();
      if (k_block == claim_at) {
        const int claimed = scheduler.next_tile() - static_cast<int>(gridDim.x / kClusterBlocks);  // it counts blocks
        shared.next_tiles.send(tile_index, p.order.coord(claimed));
      }
    }
  }
  // The producer's tail: the other block still arrives on these barriers, so this block must not exit yet.
  for (int stage = 0; stage < kStages; ++stage) shared.pipeline.producer_acquire(index + stage);
}

template <class Epilogue, Major kMajor>
__device__ __forceinline__ void consume(const Params<Epilogue>& p, SharedStorage<Epilogue>& shared, int warp) {
  constexpr int kSubtiles = Epilogue::kSubtiles;
  const int warpgroup = warp / kWarpsPerWarpgroup;
  const auto own_coord = [&](TileCoord tile) {
    return TileCoord{warp_uniform(tile.row) + (cluster_rank() * kBlockM) + (warpgroup * kWarpgroupM),
                     warp_uniform(tile.column)};
  };
  // Both producers write to a stage, so lanes 0 and 1 each release it in one block.
  const auto release = [&](std::uint32_t index, bool wanted) {
    shared.pipeline.empty_barrier(index).arrive(lane(), wanted && lane() < kClusterBlocks);
  };
  // The k-block after which a subtile is due. Subtiles are spread out, since a burst of their traffic would delay the
  // operands. The warpgroups alternate, so that one of them always feeds the tensor cores.
  const auto k_block_of = [&](std::uint32_t subtile) {
    return subtile == kSubtiles ? INT_MAX
                                : static_cast<int>((((2 * subtile) + warpgroup) * p.k_blocks) / (2 * kSubtiles));
  };

  Accumulator<kBlockN> acc;
  WarpgroupTile finished;
  finished.next = own_coord(p.order.first());
  Epilogue epilogue(p.args, shared.staging, shared.storage, warp, finished.next);
  std::uint32_t index = 0;
  int subtile = kSubtiles;  // the first tile has no epilogue to overlap
  for (std::uint32_t tile_index = 0;; ++tile_index) {
    TileCoord following{};
    if (finished.next.exists()) {
      int due = k_block_of(subtile);
#pragma unroll 1
      for (int k_block = 0; k_block < p.k_blocks; ++k_block, ++index) {
        const Stage& stage = shared.stages[shared.pipeline.stage_of(index)];
        // Issue this k-block's wgmmas.
        shared.pipeline.consumer_wait(index);
        wgmma_async<Epilogue::kType, kBlockK>(acc, stage.a.operand<Major::K>(warpgroup * kWarpgroupM),
                                              stage.b[0].operand<kMajor>(), k_block > 0);
        // Those of the k-block before are then done, and their stage is free.
        wgmma_wait<1>();
        release(index - 1, k_block > 0);
        // While they run, process a subtile of the previous tile.
        if (k_block >= due) {
          epilogue.process(subtile, finished);
          due = k_block_of(++subtile);
        }
      }
      // Learn the next tile while the last k-block drains.
      following = own_coord(shared.next_tiles.receive(tile_index));
      wgmma_wait<0>(acc);
      release(index - 1, true);
    }
    // Finish the epilogue: K was too short to hold all its subtiles, or no tile is left.
#pragma unroll 1
    for (; subtile < kSubtiles; ++subtile) epilogue.process(subtile, finished);
    if (!finished.next.exists()) break;
    // Free the accumulator for the next tile.
    finished = {to_fragment<Epilogue::kType>(acc), finished.next, following};
    subtile = 0;
  }
  cute::tma_store_wait<0>();  // shared memory must outlive the stores that read it
}

template <class Epilogue>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    gemm_with_epilogue(const __grid_constant__ Params<Epilogue> p) {
  if (!Epilogue::is_needed(p.args)) return;
  auto& shared = shared_storage<SharedStorage<Epilogue>>();
  // Set up the barriers. The other block arrives on them, so the whole cluster waits.
  if (threadIdx.x == 0) {
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.a));
    cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&p.b[cluster_rank()]));
    shared.pipeline.init(kClusterBlocks * kConsumers * kWarpsPerWarpgroup);
    shared.next_tiles.init();
    shared.storage.init();
    cutlass::arch::fence_barrier_init();
  }
  __syncwarp();
  cute::cluster_sync();

  // Split into roles. The producer warpgroup gives its registers to the consumers.
  const int warp = warp_uniform(static_cast<int>(threadIdx.x / kWarp));
  if (warp < kWarpsPerWarpgroup) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == 0 && cute::elect_one_sync()) produce(p, shared);
    if (warp == 1 && Epilogue::needs_aux(p.args)) {
      std::uint32_t tile_index = 0;
      for (TileCoord tile = p.order.first(); tile.exists(); tile = shared.next_tiles.receive(tile_index++)) {
        Epilogue::load_aux(p.args, shared.storage, {tile.row + (cluster_rank() * kBlockM), tile.column}, tile_index);
      }
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    p.transposed ? consume<Epilogue, Major::MN>(p, shared, warp - kWarpsPerWarpgroup)
                 : consume<Epilogue, Major::K>(p, shared, warp - kWarpsPerWarpgroup);
  }
}

template <GemmEpilogue Epilogue>
void launch_gemm(const Problem& problem, const typename Epilogue::Args& args, void* stream) {
  const auto b_map = [&](const Operand& weight, int k) {
    return problem.transposed ? panel_map(weight, k, problem.shape.width, kBlockK)
                              : panel_map(weight, problem.shape.width, k, kPanelColumns);
  };
  const CUtensorMap b = b_map(problem.weight, problem.k);
  Params<Epilogue> params{.a = panel_map(problem.a, problem.shape.rows, problem.k, kBlockM),
                          .b = {b, Epilogue::kDual ? b_map(problem.up_weight, problem.k) : b},
                          .args = args,
                          .order = TileOrder(problem.shape, problem.k, kOutputN<Epilogue>),
                          .counter = problem.workspace,
                          .k_blocks = ceil_div(problem.k, kBlockK),
                          .transposed = problem.transposed,
                          .lora = {}};
  if constexpr (kHasLora<Epilogue>) {
    const Lora& lora = problem.lora;
    const CUtensorMap adapter = b_map(lora.adapter, lora.rank);
    params.lora = {.a = panel_map(lora.low_rank, problem.shape.rows, lora.k(), kBlockM),
                   .b = {adapter, Epilogue::kDual ? b_map(lora.up_adapter, lora.rank) : adapter},
                   .start = params.k_blocks * kBlockK,
                   .up_start = lora.up_start};
    params.k_blocks += ceil_div(lora.k(), kBlockK);
  }
  const auto clusters = std::min<std::uint32_t>(params.order.count, sm_count() / kClusterBlocks);
  launch_persistent<SharedStorage<Epilogue>>(gemm_with_epilogue<Epilogue>, static_cast<int>(clusters) * kClusterBlocks,
                                             kThreads, stream, params);
}

template <GemmEpilogue Epilogue>
void launch_with_any_lora(const Problem& problem, const typename Epilogue::Args& args, void* stream) {
  problem.lora.low_rank ? launch_gemm<WithLora<Epilogue>>(problem, args, stream)
                        : launch_gemm<Epilogue>(problem, args, stream);
}

// Calls body(type, gated?).
template <class Body>
void with_variant(Dtype dtype, bool gated, Body body) {
  const auto with_gating = [&](auto type) { gated ? body(type, std::true_type{}) : body(type, std::false_type{}); };
  dtype == Dtype::kBfloat16 ? with_gating(DtypeTag<Dtype::kBfloat16>{}) : with_gating(DtypeTag<Dtype::kFloat16>{});
}

}  // namespace mfuse::kernels::sm90::gemm
