// The MLP's up_proj GEMM, with bias and activation as its epilogue. A gated MLP runs gate_proj (`weight`) and up_proj
// (`up_weight`) as one dual GEMM.
//
// For the backward pass it saves the derivatives of `hidden` (the C API's `slope` and `up_slope`), not the
// pre-activations. They take the same memory, and reduce the activation's gradient to one multiplication.
#include "kernels/sm90/gemm/gemm.cuh"
#include "kernels/sm90/gemm/mlp_arguments.h"

namespace mfuse::kernels::sm90::gemm {
namespace {

struct ForwardArgs {
  explicit ForwardArgs(const MlpForward& args)
      : hidden(map_of(args.hidden, args.shape)),
        derivative(map_of(args.derivative, args.shape)),
        up_derivative(map_of(args.up_derivative, args.shape)),
        bias(args.bias),
        up_bias(args.up_bias),
        activation(args.activation),
        width(args.shape.width),
        has_biases(args.bias || args.up_bias),
        saves_derivatives(args.derivative) {}

  static CUtensorMap map_of(const Operand& out, const Shape& shape) {
    return panel_map(out, shape.rows, shape.width, kBoxRows);
  }

  CUtensorMap hidden, derivative, up_derivative;
  Operand bias, up_bias;
  Activation activation;
  int width;
  bool has_biases, saves_derivatives;
};

// Each warp works alone. A subtile is one WarpBox, or half of one if gated.
template <Dtype kElement, bool kGated>
class ActivationEpilogue {
 public:
  static constexpr Dtype kType = kElement;
  static constexpr bool kDual = kGated;
  static constexpr int kOwnPanels = kGated ? kPanels / 2 : kPanels;
  static constexpr int kSubtiles = 8;
  using Args = ForwardArgs;
  using Staging = WarpBox[kConsumers * kWarpsPerWarpgroup][4];

  struct Storage {
    __device__ void init() { aux.init(kConsumers * kWarpgroup, kWarp); }
    Pipeline<2> aux;
    float4 biases[2][kPanels][kBoxPairs / 2][4];  // [stage][panel][two of a thread's pairs][lane % 4]
  };

  static __device__ __forceinline__ bool is_needed(const Args& /*args*/) { return true; }
  static __device__ __forceinline__ bool needs_aux(const Args& args) { return args.has_biases; }

  // Loads the tile's biases, in the order in which the consumers' threads read them.
  static __device__ __forceinline__ void load_aux(const Args& args, Storage& storage, TileCoord tile,
                                                  std::uint32_t tile_index) {
    storage.aux.producer_acquire(tile_index);
#pragma unroll
    for (int i = 0; i < kPanels / 2; ++i) {
      const int panel = (2 * i) + (lane() / 16);
      const Operand& bias = kGated && i == 1 ? args.up_bias : args.bias;
      const int first = tile.column + (panel % kOwnPanels * kPanelColumns) + (lane() % 16 / 4 * 16) + (lane() % 4 * 2);
      const auto at = [&](int offset) {
        return load_any<1>(bias.dtype, bias.data, min(first + offset, args.width - 1))[0];
      };
      storage.biases[storage.aux.stage_of(tile_index)][panel][lane() % 16 / 4][lane() % 4] =
          bias ? float4{at(0), at(1), at(8), at(9)} : float4{};
    }
    storage.aux.full_barrier(tile_index).arrive();
  }

  __device__ ActivationEpilogue(const Args& args, Staging& boxes, Storage& storage, int warp, TileCoord /*first*/)
      : args_(args), boxes_(boxes[warp]), storage_(storage), first_row_(warp % kWarpsPerWarpgroup * kWarpRows) {}

  __device__ __forceinline__ void process(std::uint32_t subtile, const WarpgroupTile& finished) {
    // Unpack the subtile's pre-activations, and add the biases.
    Pairs x;
    Pairs up;
    with_constant<kSubtiles>(subtile, [&](auto known) {
      constexpr SubtileCoord kPosition = subtile_coord(known());
#pragma unroll
      for (int i = 0; i < kSubtilePairs; ++i) {
        const int pair = WarpBox::pair_in_tile(kPosition.panel, kPosition.half, kPosition.first_pair + i);
        x[i] = unpack_pair<kType>(finished.values.pairs[pair]);
        if constexpr (kGated) up[i] = unpack_pair<kType>(finished.values.pairs[pair + (kOwnPanels * kPairsInPanel)]);
      }
    });
    const SubtileCoord position = subtile_coord(subtile);
    if (args_.has_biases) {
      if (subtile == 0) storage_.aux.consumer_wait(tile_index_);
      add_bias(x, position.panel, position.first_pair);
      if constexpr (kGated) add_bias(up, kOwnPanels + position.panel, position.first_pair);
    }

    // Wait until TMA has read the boxes. Without a gate there are two sets, and one may still be in flight.
    WarpBox* boxes = boxes_ + (kGated ? 0 : 2 * position.half);
    cute::tma_store_wait<kGated ? 0 : 1>();
    __syncwarp();

    // Stage hidden, its derivative by x, and its derivative by up.
    with_activation<kType>(args_.activation, [&](auto activate) {
#pragma unroll
      for (int first = 0; first < kSubtilePairs; first += 4) {
        std::uint32_t results[3][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const ValueAndDerivative low = activate(x[first + i].x);
          const ValueAndDerivative high = activate(x[first + i].y);
          const float2 factor = kGated ? up[first + i] : float2{1, 1};
          results[0][i] = pack_pair<kType>(low.value * factor.x, high.value * factor.y);
          results[1][i] = pack_pair<kType>(low.derivative * factor.x, high.derivative * factor.y);
          results[2][i] = pack_pair<kType>(low.value, high.value);
        }
#pragma unroll
        for (int out = 0; out < (kGated ? 3 : 2); ++out) boxes[out].write(position.first_pair + first, results[out]);
      }
    });
    if (position.first_pair + kSubtilePairs < kBoxPairs) return;

    // The boxes are complete: store them.
    fence_async_shared();
    __syncwarp();
    elect_one([&] {
      const TileCoord coord{finished.coord.row + first_row_ + (position.half * kBoxRows),
                            finished.coord.column + (position.panel * kPanelColumns)};
      tma_store(args_.hidden, &boxes[0], coord);
      if (args_.saves_derivatives) {
        tma_store(args_.derivative, &boxes[1], coord);
        if constexpr (kGated) tma_store(args_.up_derivative, &boxes[2], coord);
      }
      cute::tma_store_arrive();
    });
    if (subtile == kSubtiles - 1 && args_.has_biases) storage_.aux.empty_barrier(tile_index_++).arrive();
  }

 private:
  static constexpr int kSubtilePairs = kBoxPairs * 2 * kOwnPanels / kSubtiles;
  using Pairs = float2[kSubtilePairs];

  struct SubtileCoord {
    int panel, half, first_pair;
  };

  static constexpr SubtileCoord subtile_coord(std::uint32_t subtile) {
    const std::uint32_t pairs = subtile * kSubtilePairs;
    return {static_cast<int>(pairs / kBoxPairs / 2), static_cast<int>(pairs / kBoxPairs % 2),
            static_cast<int>(pairs % kBoxPairs)};
  }

  __device__ __forceinline__ void add_bias(Pairs& values, int panel, int first_pair) const {
#pragma unroll
    for (int i = 0; i < kSubtilePairs; i += 2) {
      const float4 bias = storage_.biases[storage_.aux.stage_of(tile_index_)][panel][(first_pair + i) / 2][lane() % 4];
      values[i] = {values[i].x + bias.x, values[i].y + bias.y};
      values[i + 1] = {values[i + 1].x + bias.z, values[i + 1].y + bias.w};
    }
  }

  const Args& args_;
  WarpBox* boxes_;
  Storage& storage_;
  int first_row_;
  std::uint32_t tile_index_ = 0;
};

void forward(const MlpForward& args, void* stream) {
  if (args.shape.empty()) return;
  require_hopper();
  with_variant(args.a.dtype, static_cast<bool>(args.up_weight), [&](auto type, auto gated) {
    launch_with_any_lora<ActivationEpilogue<type(), gated()>>(args, ForwardArgs(args), stream);
  });
}

}  // namespace
}  // namespace mfuse::kernels::sm90::gemm

mfuse_status mfuse_mlp_forward(const mfuse_mlp_forward_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { sm90::gemm::forward(sm90::gemm::MlpForward(checked), stream); });
}
