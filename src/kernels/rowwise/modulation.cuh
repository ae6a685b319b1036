// What the two passes of the modulated norm share. They are row kernels in which a block stays within one sample.
#pragma once

#include "kernels/rowwise/norm_statistics.cuh"
#include "kernels/rowwise/rows.cuh"
#include "mfuse/modulation.h"

namespace mfuse::kernels {

struct Samples {
  explicit Samples(const std::int64_t (&shape)[4]) : all(shape), one({1, 1, shape[2], shape[3]}), count(all.sizes[1]) {
    require(shape[0] == 1 && count <= MFUSE_MOST_SAMPLES, "shape must be 1 x at most 65535 samples x tokens x width");
  }

  // An operand with one row for each sample.
  [[nodiscard]] Operand vectors_of(const mfuse_tensor& tensor, const char* name) const {
    return rows_of(tensor, Shape({1, count, 1, all.width}), name);
  }

  template <int kInputs>
  [[nodiscard]] Launch launch_of(const RowPlan<kInputs>& plan, void* stream) const {
    Launch how = plan.on(stream);
    how.grid.y = count;
    return how;
  }

  Shape all, one;
  unsigned count;
};

// Calls body(Types), of which the first and third are the branch's and the output's, and the second is the stream's.
template <class Body>
void with_branch_and_stream(int width, Role branch, Role stream, Role vectors, Body body) {
  with_types(width, branch, stream, branch, vectors,
             [&]<class T>(T /*types*/) { body(std::conditional_t<T::kFirst == T::kThird, T, AnyTypes>{}); });
}

// This block's sample's.
template <int kPack>
__device__ __forceinline__ Floats<kPack> load_vector(const Operand& vectors, Pack pack) {
  return load_any<kPack>(vectors.dtype, vectors.data + (blockIdx.y * vectors.stride[1]), pack.column);
}

template <int kPack>
__device__ __forceinline__ Floats<kPack> load_factor(const Operand& scale, float offset, Pack pack) {
  Floats<kPack> values;
  with_dtype(scale.dtype, [&](auto type) {
    values = decode(load<type(), kPack>(scale.data + (blockIdx.y * scale.stride[1]), pack.column));
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] += offset;
    values = decode(encode<type()>(values));
  });
  return values;
}

// Both passes must get the same bits, hence the explicit FMA.
template <int kPack>
__device__ __forceinline__ Floats<kPack> gated_sum(Floats<kPack> residual, const Floats<kPack>& gate,
                                                   const Floats<kPack>& branch) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) residual[i] = fmaf(gate[i], branch[i], residual[i]);
  return residual;
}

template <Dtype kType, int kPack>
__device__ __forceinline__ Floats<kPack> rounded_like(const Operand& operand, Floats<kPack> values) {
  with_known<kType>(operand.dtype, [&](auto type) { values = decode(encode<type()>(values)); });
  return values;
}

}  // namespace mfuse::kernels
