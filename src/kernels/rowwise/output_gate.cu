// x * sigmoid(gate), and its gradients. It is a row kernel, unlike the activations, because its rows are heads that lie
// inside other tensors with any strides, and because the gradient of a head's single gate is a sum over its row.
#include "kernels/rowwise/rows.cuh"
#include "kernels/support/math.cuh"
#include "kernels/support/pdl.cuh"
#include "mfuse/output_gate.h"

namespace mfuse::kernels {
namespace {

constexpr int kX = 0;
constexpr int kGate = 1;
constexpr int kOutGrad = 2;

template <int kInputs>
struct Params {
  RowPlan<kInputs> plan;
  Operand row_gate;  // in place of the input kGate
  Operand out;       // the result, or in the backward pass the gradient of x
  Operand gate_grad;
};

template <Dtype kType>
__device__ __forceinline__ float sigmoid(float x) {
  if constexpr (bytes_of(kType) == 2) return fast_reciprocal(1 + fast_exp(-x));
  return 1 / (1 + expf(-x));
}

// The sigmoid of the row's single gate, if it has one.
template <class AnyRows, int kInputs>
__device__ __forceinline__ float row_factor(const AnyRows& rows, const Params<kInputs>& p) {
  if (!p.row_gate || rows.row() >= p.plan.shape.rows) return 0;
  return sigmoid<Dtype::kFloat32>(load_any<1>(p.row_gate.dtype, rows.start_of(p.row_gate, rows.row()), 0)[0]);
}

template <Dtype kType, class AnyRows>
__device__ __forceinline__ auto factors(const AnyRows& rows, Pack pack, float of_the_row) {
  typename AnyRows::Values values;
  if (rows.has(kGate)) {
    values = read<kGate>(rows, pack);
    rows.each_element([&](int i) { values[i] = sigmoid<kType>(values[i]); });
  } else {
    rows.each_element([&](int i) { values[i] = of_the_row; });
  }
  return values;
}

template <class V>
__global__ void __launch_bounds__(V::kThreads) output_gate_forward(const __grid_constant__ Params<2> p) {
  pdl_wait();
  constexpr Dtype kType = V::kFirst;
  Rows<V, kType, kType> rows(p.plan);
  rows.each_row(nullptr, [&](float2 /*saved*/) {
    const float of_the_row = row_factor(rows, p);
    char* const out_row = rows.start_of(p.out, rows.row());
    rows.each_pack([&](Pack pack) {
      auto values = read<kX>(rows, pack);
      const auto factor = factors<kType>(rows, pack, of_the_row);
      rows.each_element([&](int i) { values[i] *= factor[i]; });
      store_pack<kType>(p.out, out_row, pack, values);
    });
  });
}

template <class V>
__global__ void __launch_bounds__(V::kThreads) output_gate_backward(const __grid_constant__ Params<3> p) {
  pdl_wait();
  constexpr Dtype kType = V::kFirst;
  Rows<V, kType, kType, kType> rows(p.plan);
  rows.each_row(nullptr, [&](float2 /*saved*/) {
    const float of_the_row = row_factor(rows, p);
    char* const x_row = rows.start_of(p.out, rows.row());
    char* const gate_row = rows.start_of(p.gate_grad, rows.row());
    float row_grad = 0;
    rows.each_pack([&](Pack pack) {
      auto x_grad = read<kOutGrad>(rows, pack);
      auto gate_grad = read<kX>(rows, pack);
      const auto factor = factors<kType>(rows, pack, of_the_row);
      rows.each_element([&](int i) {
        x_grad[i] *= factor[i];
        gate_grad[i] *= x_grad[i] * (1 - factor[i]);
      });
      if (p.out) store_pack<kType>(p.out, x_row, pack, x_grad);
      if (p.row_gate) {
        row_grad += gate_grad.total();
      } else if (p.gate_grad) {
        store_pack<kType>(p.gate_grad, gate_row, pack, gate_grad);
      }
    });
    if (!p.row_gate || !p.gate_grad) return;
    row_grad = rows.sum(row_grad);
    if (threadIdx.x == 0 && rows.row() < p.plan.shape.rows) {
      store_pack<Dtype::kAny>(p.gate_grad, gate_row, Pack{}, Floats<1>{row_grad});
    }
  });
}

struct Gates {
  Gates(const mfuse_output_gate_args& args, const Shape& shape)
      : extent(args.per_row != 0 ? Shape({shape.sizes[0], shape.sizes[1], shape.sizes[2], 1}) : shape) {
    (args.per_row != 0 ? of_rows : of_elements) = rows_of(args.gate, extent, "gate");
  }

  Shape extent;
  Operand of_elements, of_rows;  // one of them is absent
};

// Calls body(Variant) for operands of one type.
template <int kPacks, class Body>
void with_variant(int width, Role operands, Body body) {
  with_types(width, operands, operands, operands, {}, [&]<class T>(T /*types*/) {
    constexpr bool kIsOneType = T::kFirst == T::kSecond && T::kFirst == T::kThird;
    held_or_streamed<kPacks>(std::conditional_t<kIsOneType, T, AnyTypes>{}, width, body);
  });
}

void forward(const mfuse_output_gate_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.empty()) return;
  const Gates gates(args, shape);
  const Operand x = rows_of(args.x, shape, "x");
  const Operand out = rows_of(args.out, shape, "out");
  require(x && args.gate.data != nullptr && out, "x, gate and out are required");
  with_variant<4>(shape.width, {x, gates.of_elements, out}, [&]<class V>(V variant) {
    const Params<2> params{
        .plan = RowPlan<2>(variant, shape, {x, gates.of_elements}), .row_gate = gates.of_rows, .out = out};
    launch_with_pdl(output_gate_forward<V>, params.plan.on(stream), params);
  });
}

void backward(const mfuse_output_gate_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.empty()) return;
  const Gates gates(args, shape);
  const Operand x = rows_of(args.x, shape, "x");
  const Operand out_grad = rows_of(args.out_grad, shape, "out_grad");
  const Operand x_grad = rows_of(args.x_grad, shape, "x_grad");
  const Operand gate_grad = rows_of(args.gate_grad, gates.extent, "gate_grad");
  require(x && args.gate.data != nullptr && out_grad, "x, gate and out_grad are required");
  const auto run_variant = [&]<class V>(V variant) {
    const Params<3> params{.plan = RowPlan<3>(variant, shape, {x, gates.of_elements, out_grad}),
                           .row_gate = gates.of_rows,
                           .out = x_grad,
                           .gate_grad = gate_grad};
    launch_with_pdl(output_gate_backward<V>, params.plan.on(stream), params);
  };
  with_variant<2>(shape.width, {x, gates.of_elements, out_grad, x_grad, gates.of_rows ? Operand{} : gate_grad},
                  run_variant);
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_output_gate_forward(const mfuse_output_gate_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::forward(checked, stream); });
}

mfuse_status mfuse_output_gate_backward(const mfuse_output_gate_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::backward(checked, stream); });
}
