#include <cmath>
#include <string>

#include "kernels/sm90/delta/problem.h"
#include "kernels/support/device.cuh"

namespace mfuse::kernels::delta {
namespace {

constexpr std::int64_t kMaxCount = std::int64_t{1} << 30;

int counted(std::int64_t count, const char* name) {
  if (count <= 0 || count >= kMaxCount) throw std::invalid_argument(std::string(name) + " must be from 1 to 2^30 - 1");
  return static_cast<int>(count);
}

bool is_aligned(const void* address) {
  return address != nullptr && reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

TokenTensor gates_of(const mfuse_tensor& tensor, const char* name) {
  if (tensor.data == nullptr) throw std::invalid_argument(std::string(name) + " is required");
  TokenTensor gates;
  gates.data = static_cast<char*>(tensor.data);
  gates.dtype = float_dtype(tensor.dtype, name);
  for (int axis = 0; axis < 3; ++axis) gates.stride[axis] = tensor.stride[axis] * bytes_of(gates.dtype);
  return gates;
}

TokenTensor heads_of(const mfuse_tensor& tensor, const std::int64_t (&sizes)[3], const char* name) {
  const TokenTensor heads = gates_of(tensor, name);
  bool fits = heads.dtype == Dtype::kBfloat16 && is_aligned(heads.data);
  for (int axis = 0; axis < 3; ++axis)
    fits &= sizes[axis] == 1 || (heads.stride[axis] > 0 && heads.stride[axis] % 16 == 0);
  if (!fits)
    throw std::invalid_argument(std::string(name) + " must be bf16, with positive strides and 16-byte aligned rows");
  return heads;
}

mfuse_status run(const mfuse_delta_rule_args* args, void* stream, bool is_backward) {
  return guarded(args, [&](const mfuse_delta_rule_args& given) {
    const Problem problem(given, is_backward);
    require_hopper();
    (is_backward ? backward : forward)(problem, stream);
  });
}

}  // namespace

Sizes::Sizes(const std::int64_t (&shape)[4], std::int64_t documents)
    : batch(counted(shape[0], "the batch")),
      positions(counted(shape[1], "the positions")),
      heads(counted(shape[2], "the heads")),
      value_size(counted(shape[3], "the value size")),
      sequences(documents == 0 ? batch : counted(documents, "documents")),
      slices(ceil_div(value_size, kSlice)),
      slots(counted(documents == 0 ? shape[0] * ceil_div(positions, kChunk) : (positions / kChunk) + documents,
                    "the chunks")) {
  require(value_size % 8 == 0, "the value size must be a multiple of 8");
  require(documents == 0 || batch == 1, "boundaries need a batch of one row");
  require(static_cast<double>(slots) * heads * slices < kMaxCount, "chunks x heads x value size must be under 2^36");
}

Problem::Problem(const mfuse_delta_rule_args& args, bool is_backward)
    : Sizes(args.shape, args.documents),
      key_heads(counted(args.key_heads, "key_heads")),
      key_size(counted(args.key_size, "key_size")),
      group_size(heads / key_heads),
      g(gates_of(args.g, "g")),
      beta(gates_of(args.beta, "beta")),
      initial(args.initial_state),
      dfinal(args.final_state_grad),
      final(args.final_state),
      dinitial(args.initial_state_grad),
      boundaries(args.boundaries),
      chunks(args.chunks),
      workspace(args.workspace),
      scale(static_cast<float>(args.scale)),
      unit_keys(args.unit_keys != 0) {
  require(heads % key_heads == 0, "key_heads must divide the number of heads");
  require(key_size % 8 == 0 && key_size <= kKeyColumns, "key_size must be a multiple of 8, up to 128");
  require((boundaries == nullptr) == (args.documents == 0), "boundaries and documents go together");
  require(is_aligned(chunks), "chunks is required, and must be 16-byte aligned");
  const std::int64_t like_key[3] = {batch, positions, key_heads};
  const std::int64_t like_value[3] = {batch, positions, heads};
  q = heads_of(args.q, like_key, "q");
  k = heads_of(args.k, like_key, "k");
  v = heads_of(args.v, like_value, "v");
  if (!is_backward) {
    out = heads_of(args.out, like_value, "out");
    return;
  }
  require(is_aligned(workspace), "workspace is required, and must be 16-byte aligned");
  dout = heads_of(args.out_grad, like_value, "out_grad");
  dq = heads_of(args.q_grad, like_key, "q_grad");
  dk = heads_of(args.k_grad, like_key, "k_grad");
  dv = heads_of(args.v_grad, like_value, "v_grad");
  dg = gates_of(args.g_grad, "g_grad");
  dbeta = gates_of(args.beta_grad, "beta_grad");
}

}  // namespace mfuse::kernels::delta

namespace delta = mfuse::kernels::delta;

mfuse_status mfuse_delta_rule_forward(const mfuse_delta_rule_args* args, void* stream) {
  return delta::run(args, stream, false);
}

mfuse_status mfuse_delta_rule_backward(const mfuse_delta_rule_args* args, void* stream) {
  return delta::run(args, stream, true);
}

std::int64_t mfuse_delta_rule_workspace_bytes(std::int64_t batch, std::int64_t positions, std::int64_t heads,
                                              std::int64_t value_size, std::int64_t documents, std::int64_t backward) {
  try {
    return delta::workspace_bytes(delta::Sizes({batch, positions, heads, value_size}, documents), backward != 0);
  } catch (...) {
    mfuse::kernels::status_of_current_exception();
    return -1;
  }
}
