// The GEMM for the gradient of the experts' hidden values, which is never stored. Its epilogue reloads the
// pre-activations, recomputes `hidden`, and gives all that the rest of the backward pass needs from either:
//
//     the pre-activations' gradients   for those of x and of the first weights
//     routing weight * hidden          for the down projection's, so that out_grad can be gathered unscaled
//     <the GEMM's result, hidden>      the routing weight's, so that the experts' outputs need not be kept
#include "kernels/sm90/experts/grouped_gemm.cuh"

namespace mfuse::kernels::sm90::experts {
namespace {

static_assert(MFUSE_EXPERTS_PARTIAL_COLUMNS == kBlockN);

using gemm::kBoxRows;
using gemm::WarpBox;
using Map = RaggedMap<kBoxRows>;

struct HiddenGradArgs {
  Map saved[2], grads[2], weighted_hidden;
  Gating gating;
  const float* row_weights;
  float* partials;
  int rows;
  bool stores_grads, stores_hidden;
};

// Each warp works alone, on 8 rows of one panel at a time, so a thread has a single row. There is no room for two sets
// of boxes, so each such piece takes two subtiles: one loads its pre-activations, and the next, a few k-blocks later,
// turns them into gradients in place.
template <Dtype kElement, Form kForm>
class GatingGradEpilogue {
 public:
  static constexpr Dtype kType = kElement;
  static constexpr Ragged kRagged = Ragged::kM;
  static constexpr bool kDual = false;
  static constexpr int kPieces = 2 * kPanels;
  static constexpr int kSubtiles = 2 * kPieces;
  static constexpr int kWarps = kConsumers * kWarpsPerWarpgroup;
  static constexpr int kRegisters = kForm == Form::kInterleaved ? 240 : 232;
  using Args = HiddenGradArgs;
  using Staging = WarpBox[kWarps][3];

  struct Storage {
    __device__ void init() {
      for (Barrier& barrier : loaded) barrier.init(1);
    }
    Barrier loaded[kWarps];
  };

  __device__ GatingGradEpilogue(const Args& args, Staging& boxes, Storage& storage, int warp)
      : args_(args), boxes_(boxes[warp]), loaded_(storage.loaded[warp]), warp_(warp) {}

  __device__ __forceinline__ void process(int subtile, const Fragment<kBlockN>& values, const Tile& tile) {
    const int piece = subtile / 2;
    subtile % 2 == 0 ? fetch(piece, tile) : finish(piece, values, tile);
  }

 private:
  static constexpr int kInputs = kForm == Form::kPlain ? 1 : 2;

  [[nodiscard]] __device__ __forceinline__ int row_of(int piece, const Tile& tile) const {
    return tile.row_of(warp_ / kWarpsPerWarpgroup) + (warp_ % kWarpsPerWarpgroup * kWarpRows) +
           (piece / kPanels * kBoxRows);
  }

  [[nodiscard]] __device__ __forceinline__ RaggedCoord box_of(int piece, const Tile& tile) const {
    return Map::box_at(row_of(piece, tile), tile.row_end, tile.column + (piece % kPanels * kPanelColumns));
  }

  // Calls body(box, which of the two maps, where) for the pre-activations of the hidden values `at`.
  template <class Body>
  static __device__ __forceinline__ void for_inputs(RaggedCoord at, Body body) {
#pragma unroll
    for (int box = 0; box < kInputs; ++box) {
      kForm == Form::kInterleaved ? body(box, 0, RaggedCoord{(2 * at.column) + (box * kPanelColumns), at.row, at.shift})
                                  : body(box, box, at);
    }
  }

  __device__ __forceinline__ void fetch(int piece, const Tile& tile) {
    if (piece % kPanels == 0) {
      const int row = row_of(piece, tile) + (lane() / 4);
      weight_ = args_.row_weights != nullptr && row < tile.row_end ? __ldg(args_.row_weights + row) : 1;
      dot_ = 0;
    }
    cute::tma_store_wait<0>();
    gemm::elect_one([&] {
      loaded_.arrive_and_expect_tx(kInputs * sizeof(WarpBox));
      for_inputs(box_of(piece, tile), [&](int box, int map, RaggedCoord at) {
        cute::SM90_TMA_LOAD_4D::copy(&args_.saved[map].map, mbarrier_of(loaded_), gemm::kEvictFirst, &boxes_[box],
                                     at.column, at.row, at.shift, at.wrap);
      });
      // A few k-blocks are too short to hide HBM's latency, so the next piece is prefetched into L2.
      if (piece + 1 == kPieces) return;
      for_inputs(box_of(piece + 1, tile), [&](int /*box*/, int map, RaggedCoord at) {
        cute::SM90_TMA_LOAD_4D::PREFETCH::copy(&args_.saved[map].map, at.column, at.row, at.shift, at.wrap);
      });
    });
  }

  __device__ __forceinline__ void finish(int piece, const Fragment<kBlockN>& values, const Tile& tile) {
    loaded_.wait(piece % 2);
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) convert(values, piece, step);
    fence_async_shared();
    __syncwarp();
    gemm::elect_one([&] {
      const RaggedCoord hidden_at = box_of(piece, tile);
      if (args_.stores_grads) {
        for_inputs(hidden_at,
                   [&](int box, int map, RaggedCoord at) { store_box(args_.grads[map].map, &boxes_[box], at); });
      }
      if (args_.stores_hidden) store_box(args_.weighted_hidden.map, &boxes_[2], hidden_at);
      cute::tma_store_arrive();
    });

    if (piece % kPanels < kPanels - 1 || args_.partials == nullptr) return;
    dot_ += __shfl_xor_sync(kFullMask, dot_, 1);
    dot_ += __shfl_xor_sync(kFullMask, dot_, 2);
    const int row = row_of(piece, tile) + (lane() / 4);
    gemm::store_if(lane() % 4 == 0 && row < tile.row_end,
                   args_.partials + (std::int64_t{tile.column / kBlockN} * args_.rows) + row, dot_);
  }

  // A thread takes this many pairs at a time. More would not fit the registers that the mainloop leaves.
  static constexpr int kStepPairs = 4;
  static constexpr int kSteps = gemm::kBoxPairs / kStepPairs;

  // The word of a box that holds this thread's `pair`th pair of columns.
  __device__ __forceinline__ std::uint32_t& word(int box, int pair) {
    return *reinterpret_cast<std::uint32_t*>(boxes_[box].tile.rows[0][0] + swizzled_offset(lane() / 4, pair) +
                                             (lane() % 4 * 4));
  }

  // The two words with the gates and ups of those columns.
  __device__ __forceinline__ uint2& interleaved_words(int pair) {
    const int chunk = (pair % 4 * 2) + (lane() % 4 / 2);
    return *reinterpret_cast<uint2*>(boxes_[pair / 4].tile.rows[0][0] + swizzled_offset(lane() / 4, chunk) +
                                     (lane() % 2 * 8));
  }

  __device__ __forceinline__ void convert(const Fragment<kBlockN>& values, int piece, int step) {
    uint2 words[kStepPairs];
#pragma unroll
    for (int i = 0; i < kStepPairs; ++i) {
      const int pair = (step * kStepPairs) + i;
      words[i] = kForm == Form::kInterleaved ? interleaved_words(pair)
                                             : uint2{word(0, pair), kForm == Form::kDual ? word(1, pair) : 0};
    }
    float2 grads[kStepPairs];
    gemm::with_constant<kPieces * kSteps>((piece * kSteps) + step, [&](auto known) {
      constexpr int kPiece = known() / kSteps;
#pragma unroll
      for (int i = 0; i < kStepPairs; ++i) {
        const int pair = WarpBox::pair_in_tile(kPiece % kPanels, kPiece / kPanels, (known() % kSteps * kStepPairs) + i);
        grads[i] = gemm::unpack_pair<kType>(values.pairs[pair]);
      }
    });
    args_.gating.apply<kForm>([&](auto hidden) {
#pragma unroll
      for (int i = 0; i < kStepPairs; ++i) {
        const int pair = (step * kStepPairs) + i;
        const float2 first = gemm::unpack_pair<kType>(words[i].x);
        const float2 second = gemm::unpack_pair<kType>(words[i].y);
        const Hidden low = hidden(first.x, kForm == Form::kInterleaved ? first.y : second.x);
        const Hidden high = hidden(kForm == Form::kInterleaved ? second.x : first.y, second.y);
        dot_ += (grads[i].x * low.value) + (grads[i].y * high.value);
        const float2 grad{weight_ * grads[i].x, weight_ * grads[i].y};
        word(2, pair) = pack_pair<kType>(weight_ * low.value, weight_ * high.value);
        if constexpr (kForm == Form::kInterleaved) {
          interleaved_words(pair) = {pack_pair<kType>(grad.x * low.by_gate, grad.x * low.by_up),
                                     pack_pair<kType>(grad.y * high.by_gate, grad.y * high.by_up)};
        } else {
          word(0, pair) = pack_pair<kType>(grad.x * low.by_gate, grad.y * high.by_gate);
          if constexpr (kForm == Form::kDual) word(1, pair) = pack_pair<kType>(grad.x * low.by_up, grad.y * high.by_up);
        }
      }
    });
  }

  const Args& args_;
  WarpBox* boxes_;
  Barrier& loaded_;
  int warp_;
  float weight_ = 1, dot_ = 0;
};

void hidden_grad(const HiddenGrad& problem, void* stream) {
  const int rows = problem.groups.rows();
  const HiddenGradArgs args{
      .saved = {{problem.gate, rows, problem.gate_width}, {problem.up, rows, problem.outputs}},
      .grads = {{problem.gate_grad, rows, problem.gate_width}, {problem.up_grad, rows, problem.outputs}},
      .weighted_hidden = {problem.weighted_hidden, rows, problem.outputs},
      .gating = problem.gating,
      .row_weights = problem.row_weights,
      .partials = problem.partials,
      .rows = rows,
      .stores_grads = static_cast<bool>(problem.gate_grad),
      .stores_hidden = static_cast<bool>(problem.weighted_hidden)};
  with_type_and_form(problem, problem.form, [&](auto type, auto form) {
    launch_by_rows<GatingGradEpilogue<type(), form()>>(problem, args, stream);
  });
}

}  // namespace
}  // namespace mfuse::kernels::sm90::experts

mfuse_status mfuse_experts_hidden_grad(const mfuse_experts_hidden_grad_args* args, void* stream) {
  using namespace mfuse::kernels::sm90::experts;
  return mfuse::kernels::guarded(args, [&](const auto& checked) { hidden_grad(HiddenGrad(checked), stream); });
}
