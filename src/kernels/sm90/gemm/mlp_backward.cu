// The GEMM for down_proj's input gradient, with the activation's gradient as its epilogue. The epilogue multiplies by
// the derivatives that mlp_forward.cu saved, and sums the bias gradients. So the gradient of `hidden` is never stored.
//
// A gated MLP has two branches, gate and up, each with its own derivative, gradient and bias.
#include "kernels/sm90/gemm/gemm.cuh"
#include "kernels/sm90/gemm/mlp_arguments.h"

namespace mfuse::kernels::sm90::gemm {
namespace {

struct BackwardArgs {
  explicit BackwardArgs(const MlpBackward& args) : rows(static_cast<int>(args.shape.rows)), width(args.shape.width) {
    for (int branch = 0; branch < 2; ++branch) {
      derivatives[branch] = panel_map(args.derivatives[branch], rows, width, kWarpgroupM);
      grads[branch] = panel_map(args.grads[branch], rows, width, kWarpgroupM);
      partials[branch] = args.partials[branch];
    }
  }

  CUtensorMap derivatives[2], grads[2];
  float* partials[2];
  int rows, width;
};

// Rounds once, as a multiplication in fp32 would.
template <Dtype kType>
__device__ __forceinline__ void multiply_pair(std::uint32_t& pair, std::uint32_t factors) {
  if constexpr (kType == Dtype::kBfloat16) {
    asm volatile("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  } else {
    asm volatile("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(factors));
  }
}

// A warpgroup works together. A subtile is one panel of one branch. TMA loads its derivatives into a box during the
// subtile before; they are multiplied in place, and stored from there as gradients.
template <Dtype kElement, bool kGated>
class ActivationGradEpilogue {
 public:
  static constexpr Dtype kType = kElement;
  static constexpr bool kDual = false;
  static constexpr int kBranches = kGated ? 2 : 1;
  static constexpr int kSubtiles = kPanels * kBranches;
  using Args = BackwardArgs;
  using Box = SmemTile<kWarpgroupM, kPanelColumns>;
  using Staging = Box[kConsumers][2];

  struct Storage {
    __device__ void init() {
      for (Pipeline<2>& pipeline : loads) pipeline.init(1);
    }
    Pipeline<2> loads[kConsumers];
  };

  static __device__ __forceinline__ bool is_needed(const Args& /*args*/) { return true; }
  static __device__ __forceinline__ bool needs_aux(const Args& /*args*/) { return false; }
  static __device__ __forceinline__ void load_aux(const Args&, Storage&, TileCoord, std::uint32_t) {}

  __device__ ActivationGradEpilogue(const Args& args, Staging& boxes, Storage& storage, int warp, TileCoord first)
      : args_(args),
        warpgroup_(warp / kWarpsPerWarpgroup),
        warp_(warp % kWarpsPerWarpgroup),
        boxes_(boxes[warpgroup_]),
        loads_(storage.loads[warpgroup_]) {
    if (warp_ == 0) elect_one([&] { fetch(0, first); });
  }

  __device__ __forceinline__ void process(std::uint32_t subtile, const WarpgroupTile& finished) {
    static_assert(kSubtiles % 4 == 0, "the pipeline's phases must be the same in every tile");
    Box& box = boxes_[loads_.stage_of(subtile)];
    const auto block16x16 = [&](int row, int index) -> cute::uint128_t& {
      return *reinterpret_cast<cute::uint128_t*>(box.rows[0][row] +
                                                 swizzled_offset(lane() % 16, (2 * index) + (lane() / 16)));
    };

    // Read the derivatives, multiply them by the GEMM's result, and write them back.
    loads_.consumer_wait(subtile);
    std::uint32_t pairs[kPairsInPanel];
#pragma unroll
    for (int i = 0; i < kPairsInPanel; i += 4) {
      cute::SM75_U32x4_LDSM_N::copy(block16x16(warp_ * kWarpRows, i / 4), pairs[i], pairs[i + 1], pairs[i + 2],
                                    pairs[i + 3]);
    }
    with_constant<kPanels>(subtile / kBranches, [&](auto panel) {
#pragma unroll
      for (int i = 0; i < kPairsInPanel; ++i)
        multiply_pair<kType>(pairs[i], finished.values.pairs[(panel() * kPairsInPanel) + i]);
    });
#pragma unroll
    for (int i = 0; i < kPairsInPanel; i += 4) {
      cute::SM90_U32x4_STSM_N::copy(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3],
                                    block16x16(warp_ * kWarpRows, i / 4));
    }
    fence_async_shared();
    cutlass::arch::NamedBarrier::sync(kWarpgroup, warpgroup_);  // also, nobody reads the other box any longer

    // Warp 0 loads the next box and stores this one, and warp 1 prefetches. One warp alone would delay the warpgroup.
    const TileCoord coord = coord_of(subtile, finished.coord);
    if (warp_ == 0) {
      cute::tma_store_wait<0>();
      const TileCoord next = subtile + 1 < kSubtiles ? finished.coord : finished.next;
      if (next.exists()) elect_one([&] { fetch(subtile + 1, next); });
      elect_one([&] {
        tma_store(args_.grads[subtile % kBranches], &box, coord);
        cute::tma_store_arrive();
      });
    } else if (warp_ == 1) {
      const std::uint32_t later = subtile + kPrefetchDistance;
      const TileCoord tile = later < kSubtiles ? finished.coord : finished.next;
      const TileCoord wanted = coord_of(later, tile);
      const CUtensorMap* map = &args_.derivatives[later % kBranches];
      if (tile.exists()) elect_one([&] { cute::SM90_TMA_LOAD_2D::PREFETCH::copy(map, wanted.column, wanted.row); });
    }

    // Sum the box's columns for the bias gradient.
    float* partials = args_.partials[subtile % kBranches];
    if (partials == nullptr) return;
    // Each warp sums 16 columns. Transposed, a thread's pairs lie in columns lane / 4 and 8 + lane / 4.
    float2 sums[2];
#pragma unroll
    for (int row = 0; row < kWarpgroupM; row += 16) {
      cute::SM75_U16x8_LDSM_T::copy(block16x16(row, warp_), pairs[0], pairs[1], pairs[2], pairs[3]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 values = unpack_pair<kType>(pairs[i]);
        sums[i / 2] = row == 0 && i % 2 == 0 ? values : float2{sums[i / 2].x + values.x, sums[i / 2].y + values.y};
      }
    }
    const bool is_odd = lane() % 2 == 1;
    const float low = sums[0].x + sums[0].y;
    const float high = sums[1].x + sums[1].y;
    float sum = (is_odd ? high : low) + __shfl_xor_sync(kFullMask, is_odd ? low : high, 1);
    sum += __shfl_xor_sync(kFullMask, sum, 2);
    const int column = coord.column + (warp_ * 16) + (lane() % 2 * 8) + (lane() / 4);
    store_if(lane() % 4 < 2 && coord.row < args_.rows && column < args_.width,
             partials + (std::int64_t{coord.row / kWarpgroupM} * args_.width) + column, sum);
  }

 private:
  // In subtiles. One subtile is too short to hide HBM's latency, so derivatives are first prefetched into L2.
  static constexpr int kPrefetchDistance = 3;

  static __device__ __forceinline__ TileCoord coord_of(std::uint32_t subtile, TileCoord tile) {
    return {tile.row, tile.column + static_cast<int>(subtile % kSubtiles / kBranches * kPanelColumns)};
  }

  __device__ __forceinline__ void fetch(std::uint32_t subtile, TileCoord tile) {
    const TileCoord coord = coord_of(subtile, tile);
    loads_.full_barrier(subtile).arrive_and_expect_tx(sizeof(Box));
    cute::SM90_TMA_LOAD_2D::copy(&args_.derivatives[subtile % kBranches], mbarrier_of(loads_.full_barrier(subtile)),
                                 kEvictFirst, &boxes_[loads_.stage_of(subtile)], coord.column, coord.row);
  }

  const Args& args_;
  std::uint32_t warpgroup_;
  int warp_;
  Box* boxes_;
  Pipeline<2>& loads_;
};

void backward(const MlpBackward& args, void* stream) {
  if (!args.shape.empty()) {
    require_hopper();
    with_variant(args.a.dtype, static_cast<bool>(args.derivatives[1]), [&](auto type, auto gated) {
      launch_with_any_lora<ActivationGradEpilogue<type(), gated()>>(args, BackwardArgs(args), stream);
    });
  }
  args.bias_sums().add_up(stream);
}

}  // namespace
}  // namespace mfuse::kernels::sm90::gemm

mfuse_status mfuse_mlp_backward(const mfuse_mlp_backward_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { sm90::gemm::backward(sm90::gemm::MlpBackward(checked), stream); });
}
