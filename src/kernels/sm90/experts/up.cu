// The experts' first GEMM, with the activation as its epilogue.
//
// For the backward pass it saves the pre-activations. The dense MLP saves derivatives instead, but here `hidden` would
// then have to be kept too, for the gradients of the down projection and of the routing weights.
#include "kernels/sm90/experts/grouped_gemm.cuh"

namespace mfuse::kernels::sm90::experts {
namespace {

using Map = RaggedMap<kWarpgroupM>;

struct UpArgs {
  Map saved[2], hidden;
  Gating gating;
  bool saves;
};

// A subtile is a panel: first those of the pre-activations, and then those of `hidden`.
template <Dtype kElement, Form kForm>
class GatingEpilogue {
 public:
  static constexpr Dtype kType = kElement;
  static constexpr Ragged kRagged = Ragged::kM;
  static constexpr bool kDual = kForm == Form::kDual;
  static constexpr int kHiddenPanels = kForm == Form::kPlain ? kPanels : kPanels / 2;
  static constexpr int kSubtiles = kPanels + kHiddenPanels;
  static constexpr int kRegisters = kForm == Form::kInterleaved ? 240 : 232;
  using Args = UpArgs;
  using Staging = BoxWriter::Staging;
  using Storage = NoStorage;

  __device__ GatingEpilogue(const Args& args, Staging& boxes, Storage& /*storage*/, int warp)
      : args_(args), writer_(boxes, warp) {}

  __device__ __forceinline__ void process(int subtile, const Fragment<kBlockN>& values, const Tile& tile) {
    const Map* map = &args_.hidden;
    int column = 0;
    if (subtile < kPanels) {
      if (!args_.saves) return;
      writer_.write_panel(values, subtile);
      map = &args_.saved[kDual ? subtile / kHiddenPanels : 0];
      column = tile.column + ((kDual ? subtile % kHiddenPanels : subtile) * kPanelColumns);
    } else {
      const int panel = subtile - kPanels;
#pragma unroll 1
      for (int step = 0; step < kStepsInPanel; ++step) write_hidden(values, panel, step);
      column = (tile.column / (kForm == Form::kInterleaved ? 2 : 1)) + (panel * kPanelColumns);
    }
    writer_.store(map->map, Map::box_at(tile.row_of(writer_.warpgroup()), tile.row_end, column));
  }

 private:
  __device__ __forceinline__ void write_hidden(const Fragment<kBlockN>& values, int panel, int step) {
    float2 gate[4];
    float2 up[4]{};
    gemm::with_constant<kHiddenPanels * kStepsInPanel>((panel * kStepsInPanel) + step, [&](auto known) {
      const auto pair = [&](int index) { return gemm::unpack_pair<kType>(values.pairs[index]); };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kForm == Form::kInterleaved) {
          // A pair is one column's gate and up. These two are in one row, and their columns of `hidden` are 4 apart.
          const float2 low = pair((8 * known()) + (i / 2 * 4) + (i % 2));
          const float2 high = pair((8 * known()) + (i / 2 * 4) + (i % 2) + 2);
          gate[i] = {low.x, high.x};
          up[i] = {low.y, high.y};
        } else {
          gate[i] = pair((4 * known()) + i);
          if constexpr (kDual) up[i] = pair((4 * known()) + i + (kHiddenPanels * gemm::kPairsInPanel));
        }
      }
    });
    std::uint32_t pairs[4];
    args_.gating.apply<kForm>([&](auto hidden) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = pack_pair<kType>(hidden(gate[i].x, up[i].x).value, hidden(gate[i].y, up[i].y).value);
    });
    if constexpr (kForm == Form::kInterleaved) {
      // Lane q of a quad has columns q and q + 4, and stmatrix wants 2q and 2q + 1.
#pragma unroll
      for (std::uint32_t& pair : pairs) {
        const std::uint32_t even = __shfl_sync(kFullMask, pair, 2 * (lane() % 2), 4);
        const std::uint32_t odd = __shfl_sync(kFullMask, pair, (2 * (lane() % 2)) + 1, 4);
        pair = __byte_perm(even, odd, lane() % 4 < 2 ? 0x5410 : 0x7632);
      }
    }
    writer_.write(step, pairs);
  }

  const Args& args_;
  BoxWriter writer_;
};

void up(const Up& problem, void* stream) {
  const int rows = problem.groups.rows();
  const UpArgs args{.saved = {{problem.gate, rows, problem.outputs}, {problem.up, rows, problem.outputs}},
                    .hidden = {problem.hidden, rows, problem.shape.width},
                    .gating = problem.gating,
                    .saves = static_cast<bool>(problem.gate)};
  with_type_and_form(problem, problem.form, [&](auto type, auto form) {
    launch_by_rows<GatingEpilogue<type(), form()>>(problem, args, stream);
  });
}

}  // namespace
}  // namespace mfuse::kernels::sm90::experts

mfuse_status mfuse_experts_up(const mfuse_experts_up_args* args, void* stream) {
  using namespace mfuse::kernels::sm90::experts;
  return mfuse::kernels::guarded(args, [&](const auto& checked) { up(Up(checked), stream); });
}
