// The grouped GEMMs whose results are stored as they are: the down projection, and the gradients of x and the weights.
#include "kernels/sm90/experts/grouped_gemm.cuh"

namespace mfuse::kernels::sm90::experts {
namespace {

// A subtile is a panel.
template <Dtype kElement>
class StoreRows {
 public:
  static constexpr Dtype kType = kElement;
  static constexpr Ragged kRagged = Ragged::kM;
  static constexpr bool kDual = false;
  static constexpr int kSubtiles = kPanels;
  static constexpr int kRegisters = 232;
  using Args = RaggedMap<kWarpgroupM>;
  using Staging = BoxWriter::Staging;
  using Storage = NoStorage;

  __device__ StoreRows(const Args& out, Staging& boxes, Storage& /*storage*/, int warp)
      : out_(out), writer_(boxes, warp) {}

  __device__ __forceinline__ void process(int panel, const Fragment<kBlockN>& values, const Tile& tile) {
    const int column = tile.column + (panel * kPanelColumns);
    const RaggedCoord at = Args::box_at(tile.row_of(writer_.warpgroup()), tile.row_end, column);
    writer_.write_panel(values, panel);
    writer_.store(out_.map, at);
  }

 private:
  const Args& out_;
  BoxWriter writer_;
};

struct GradArgs {
  CUtensorMap grad;
  bool transposed;
};

// The accumulator is depth x outputs, which is how a transposed weight is stored. stmatrix turns it for any other.
template <Dtype kElement>
class StoreWeightGrad {
 public:
  static constexpr Dtype kType = kElement;
  static constexpr Ragged kRagged = Ragged::kK;
  static constexpr bool kDual = false;
  static constexpr int kSubtiles = kPanels;
  static constexpr int kRegisters = 232;
  using Args = GradArgs;
  using Staging = BoxWriter::Staging;
  using Storage = NoStorage;

  __device__ StoreWeightGrad(const Args& args, Staging& boxes, Storage& /*storage*/, int warp)
      : args_(args), writer_(boxes, warp) {}

  __device__ __forceinline__ void process(int panel, const Fragment<kBlockN>& values, const Tile& tile) {
    const int m = tile.row_of(writer_.warpgroup());
    const int n = tile.column + (panel * kPanelColumns);
    const StackCoord at{args_.transposed ? n : m, args_.transposed ? m : n, tile.expert};
    args_.transposed ? writer_.write_panel(values, panel) : writer_.write_panel<true>(values, panel);
    writer_.store(args_.grad, at);
  }

 private:
  const Args& args_;
  BoxWriter writer_;
};

void linear(const Linear& problem, void* stream) {
  const RaggedMap<kWarpgroupM> out(problem.out, problem.groups.rows(), problem.outputs);
  with_type(problem, [&](auto type) { launch_by_rows<StoreRows<type()>>(problem, out, stream); });
}

void weight_grad(const WeightGrad& problem, void* stream) {
  const int outputs = problem.shape.width;
  Operands operands = rows_operand(problem, outputs);
  operands.b[0] = RaggedMap<kBlockK>(problem.rows, problem.groups.rows(), outputs).map;
  const GradArgs args{stack_map(problem, problem.grad, outputs), problem.transposed};
  const std::int64_t tiles_m = std::int64_t{problem.groups.count()} * ceil_div(problem.depth, kClusterM);
  with_type(problem,
            [&](auto type) { launch_tiles<StoreWeightGrad<type()>>(problem, operands, args, tiles_m, 0, stream); });
}

}  // namespace
}  // namespace mfuse::kernels::sm90::experts

mfuse_status mfuse_experts_linear(const mfuse_experts_linear_args* args, void* stream) {
  using namespace mfuse::kernels::sm90::experts;
  return mfuse::kernels::guarded(args, [&](const auto& checked) { linear(Linear(checked), stream); });
}

mfuse_status mfuse_experts_weight_grad(const mfuse_experts_weight_grad_args* args, void* stream) {
  using namespace mfuse::kernels::sm90::experts;
  return mfuse::kernels::guarded(args, [&](const auto& checked) { weight_grad(WeightGrad(checked), stream); });
}
