// The backward pass of modulation_forward.cu. One pass over memory gives the gradients of x and the residual, and sums
// those of the bias, gate, scale and shift. A few persistent blocks share each sample's rows; see sample_sums.cuh.
#include "kernels/rowwise/modulation.cuh"
#include "kernels/support/pdl.cuh"
#include "kernels/support/sample_sums.cuh"

namespace mfuse::kernels {
namespace {

// Which parts a kernel has. Each vector and each column sum takes a register for each of a thread's columns, so a
// kernel with both parts gives a thread half as many columns.
template <bool kHasGate, bool kHasNorm>
struct Parts {
  static constexpr bool kGated = kHasGate;
  static constexpr bool kNormalizes = kHasNorm;
  static constexpr int kWidest = kGated && kNormalizes ? MFUSE_WIDEST_GATED_NORM : MFUSE_WIDEST_MODULATION;
  // The inputs that are present come first, which keeps the stages short.
  static constexpr int kX = kNormalizes ? 3 : 1;
};
constexpr int kSumGrad = 0;
constexpr int kOutGrad = 1;
constexpr int kResidual = 2;

struct Params {
  RowPlan<4> plan;
  Operand x_bias, gate, scale, x_grad, residual_grad;
  float *x_bias_partials, *gate_partials, *scale_partials, *shift_partials;
  const float2* statistics;
  NormFormula formula;
};

template <class V>
using WalkerOf = Rows<V, V::kSecond, V::kFirst, V::kSecond, V::kFirst>;

// Like `rows.keep`, if there are registers for it.
template <bool kKeeps, class AnyRows, class Compute>
__device__ __forceinline__ auto keep_if(const AnyRows& rows, Compute compute) {
  if constexpr (kKeeps) {
    return rows.keep(compute);
  } else {
    return compute;
  }
}

template <class V, class P>
__global__ void __launch_bounds__(V::kThreads, 1) modulated_norm_backward(const __grid_constant__ Params p) {
  pdl_wait();
  constexpr Dtype kBranch = V::kFirst;
  constexpr Dtype kStream = V::kSecond;
  constexpr int kPack = V::kPack;
  using Walker = WalkerOf<V>;
  using Values = typename Walker::Values;
  Walker rows(p.plan);
  const auto of_this_sample = [&](float* partials) {
    return partials == nullptr ? nullptr : partials + (std::int64_t{blockIdx.y} * gridDim.x * p.plan.shape.width);
  };
  typename Walker::ColumnSums x_bias_grad(rows, of_this_sample(p.x_bias_partials));
  typename Walker::ColumnSums gate_grad(rows, of_this_sample(p.gate_partials));
  typename Walker::ColumnSums scale_grad(rows, of_this_sample(p.scale_partials));
  typename Walker::ColumnSums shift_grad(rows, of_this_sample(p.shift_partials));
  const auto x_bias =
      keep_if<P::kGated>(rows, [&](Pack pack) { return p.x_bias ? rows.vector(p.x_bias, pack) : Values{}; });
  const auto gate = keep_if<P::kGated>(rows, [&](Pack pack) { return load_vector<kPack>(p.gate, pack); });
  const auto factor = keep_if<P::kNormalizes>(
      rows, [&](Pack pack) { return load_factor<kPack>(p.scale, p.formula.weight_offset, pack); });
  const auto branch = [&](Pack pack) { return read<P::kX>(rows, pack) += x_bias(pack); };

  const float2* statistics = P::kNormalizes ? p.statistics + (std::size_t{blockIdx.y} * p.plan.shape.rows) : nullptr;
  rows.each_row(statistics, [&](float2 saved) {
    const float mean = saved.x;
    const float rstd = saved.y;
    const auto normalized =
        keep_if < P::kGated &&
        P::kNormalizes > (rows, [&](Pack pack) {
          Values values = read<kResidual>(rows, pack);
          if constexpr (P::kGated) {
            values = rounded_like<kStream>(p.plan.inputs[kResidual], gated_sum(values, gate(pack), branch(pack)));
          }
          rows.each_element([&](int i) { values[i] = (values[i] - mean) * rstd; });
          return values;
        });

    float2 sums{0, 0};
    if constexpr (P::kNormalizes) {
      rows.each_pack([&](Pack pack) {
        const Values grad = read<kOutGrad>(rows, pack);
        const Values times = factor(pack);
        Values product = normalized(pack);
        rows.each_element([&](int i) {
          product[i] *= grad[i];
          sums.x += grad[i] * times[i];
          sums.y += product[i] * times[i];
        });
        shift_grad.add(pack, [&](int i) { return grad[i]; });
        scale_grad.add(pack, [&](int i) { return product[i]; });
      });
      sums = rows.sum(sums);
    }
    const float along_ones = p.formula.centers ? sums.x * p.formula.per_column : 0;
    const float along_row = sums.y * p.formula.per_column * projection_weight(p.formula, rstd);

    char* const residual_row = rows.start_of(p.residual_grad, rows.row());
    char* const x_row = rows.start_of(p.x_grad, rows.row());
    rows.each_pack([&](Pack pack) {
      Values grad = rows.has(kSumGrad) ? read<kSumGrad>(rows, pack) : Values{};
      if constexpr (P::kNormalizes) {
        const Values out_grad = read<kOutGrad>(rows, pack);
        const Values row = normalized(pack);
        const Values times = factor(pack);
        rows.each_element(
            [&](int i) { grad[i] += ((out_grad[i] * times[i]) - along_ones - (row[i] * along_row)) * rstd; });
      }
      if (p.residual_grad) store_pack<kStream>(p.residual_grad, residual_row, pack, grad);
      if constexpr (P::kGated) {
        const Values gated = branch(pack);
        const Values times = gate(pack);
        gate_grad.add(pack, [&](int i) { return grad[i] * gated[i]; });
        rows.each_element([&](int i) { grad[i] *= times[i]; });
      }
      x_bias_grad.add(pack, [&](int i) { return grad[i]; });
      if (p.x_grad) store_pack<kBranch>(p.x_grad, x_row, pack, grad);
    });
  });
  x_bias_grad.finish();
  if constexpr (P::kGated) gate_grad.finish();
  if constexpr (P::kNormalizes) {
    scale_grad.finish();
    shift_grad.finish();
  }
}

// With the usual 1024 threads it would have too few registers.
struct Streamed : BySample<Variant<Walk::kStreamed, AnyTypes, 4>> {
  static constexpr int kThreads = 512;
};

// Calls body(Variant, Parts).
template <class T, class Body>
void with_variant(bool gated, bool normalizes, int width, Body body) {
  const auto with_parts = [&]<class P>(P parts) {
    if constexpr (T::kIsFast) {
      using Staged = BySample<Variant<Walk::kStaged, T, P::kWidest / max_threads(Walk::kStaged) / T::kPack>>;
      if (width <= Staged::kWidest) return body(Staged{}, parts);
    }
    body(Streamed{}, parts);
  };
  if (!gated) return with_parts(Parts<false, true>{});
  normalizes ? with_parts(Parts<true, true>{}) : with_parts(Parts<true, false>{});
}

void run(const mfuse_modulation_backward_args& args, void* stream) {
  const Samples samples(args.shape);
  const Shape& shape = samples.all;
  const NormFormula formula(args.formula, shape.width);
  const auto wanted = [&](const mfuse_tensor& grad, const char* name) {
    return SampleSums::Output{.rows = samples.vectors_of(grad, name), .is_shared = grad.stride[1] == 0};
  };
  const std::array outputs{SampleSums::Output{vector_of(args.x_bias_grad, shape, "x_bias_grad"), true},
                           wanted(args.gate_grad, "gate_grad"), wanted(args.scale_grad, "scale_grad"),
                           wanted(args.shift_grad, "shift_grad")};
  if (shape.empty()) {
    SampleSums(outputs, args.workspace, samples.count, 0, shape.width).add_up(stream);
    return;
  }

  const auto rows_if = [&](bool is_read, const mfuse_tensor& tensor, const char* name) {
    const Operand operand = is_read ? rows_of(tensor, shape, name) : Operand{};
    if (is_read && !operand) throw std::invalid_argument(std::string(name) + " is required");
    return operand;
  };
  const Operand gate = samples.vectors_of(args.gate, "gate");
  const Operand scale = samples.vectors_of(args.scale, "scale");
  const bool gated = static_cast<bool>(gate);
  require(formula.normalizes ? scale && args.statistics != nullptr : gated,
          "scale and statistics are required with a norm, and gate without one");
  require((gated || !outputs[1].rows) && (formula.normalizes || (!outputs[2].rows && !outputs[3].rows)),
          "gate_grad needs a gate, and scale_grad and shift_grad need a norm");
  const Operand out_grad = rows_if(formula.normalizes, args.out_grad, "out_grad");
  const Operand sum_grad = rows_if(!formula.normalizes || args.sum_grad.data != nullptr, args.sum_grad, "sum_grad");
  const Operand residual = rows_if(formula.normalizes, args.residual, "residual");
  const Operand x = rows_if(gated, args.x, "x");
  const Operand x_bias = vector_of(args.x_bias, shape, "x_bias");
  const Operand x_grad = rows_of(args.x_grad, shape, "x_grad");
  const Operand residual_grad = rows_of(args.residual_grad, shape, "residual_grad");
  const auto inputs =
      formula.normalizes ? std::array{sum_grad, out_grad, residual, x} : std::array<Operand, 4>{sum_grad, x};

  const auto run_variant = [&]<class V, class P>(V variant, P /*parts*/) {
    RowPlan<4> plan(variant, samples.one, inputs, SumsColumns::kYes, WalkerOf<V>::kStagedEnds);
    plan.blocks = std::min(plan.blocks, SampleSums::blocks_per_sample(samples.count, samples.one.rows));
    const SampleSums sums(outputs, args.workspace, samples.count, plan.blocks, shape.width);
    launch_with_pdl(modulated_norm_backward<V, P>, samples.launch_of(plan, stream),
                    Params{.plan = plan,
                           .x_bias = x_bias,
                           .gate = gate,
                           .scale = scale,
                           .x_grad = x_grad,
                           .residual_grad = residual_grad,
                           .x_bias_partials = sums.partials[0],
                           .gate_partials = sums.partials[1],
                           .scale_partials = sums.partials[2],
                           .shift_partials = sums.partials[3],
                           .statistics = reinterpret_cast<const float2*>(args.statistics),
                           .formula = formula});
    sums.add_up(stream);
  };
  with_branch_and_stream(
      shape.width, {x, x_grad, out_grad}, {residual, sum_grad, residual_grad}, {x_bias, gate, scale},
      [&]<class T>(T /*types*/) { with_variant<T>(gated, formula.normalizes, shape.width, run_variant); });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_modulation_backward(const mfuse_modulation_backward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}

int64_t mfuse_modulation_workspace_bytes(int64_t samples, int64_t tokens, int64_t width) {
  using namespace mfuse::kernels;
  try {
    const Samples checked({1, samples, tokens, width});
    const std::int64_t blocks = samples * SampleSums::blocks_per_sample(checked.count, checked.one.rows);
    return SampleSums::kOutputs * blocks * width * std::int64_t{sizeof(float)};
  } catch (...) {
    return -status_of_current_exception();
  }
}
