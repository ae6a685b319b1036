#include <cmath>
#include <numbers>
#include <string>

#include "kernels/limits_and_rates.h"
#include "kernels/sm90/attention/problem.h"

namespace mfuse::kernels::attention {
namespace {

// A position plus a window then fits an int.
constexpr std::int64_t kMaxPositions = (std::int64_t{1} << 30) - 1024;

int counted(std::int64_t count, const char* message) {
  require(count > 0 && count <= kMaxPositions, message);
  return static_cast<int>(count);
}

int width_of(std::int64_t columns, const char* name) {
  static_assert(kVariants.back().head_dim == limits::kAttentionMaxHeadSize);
  if (columns <= 0 || columns > limits::kAttentionMaxHeadSize || columns % limits::kAttentionHeadMultiple != 0)
    throw std::invalid_argument(std::string(name) + " must be a multiple of 8, from 8 to 512");
  return static_cast<int>(columns);
}

HeadTensor sinks_of(const mfuse_tensor& tensor) {
  require(tensor.data == nullptr || tensor.dtype == MFUSE_FLOAT32, "sinks must be fp32");
  return {static_cast<char*>(tensor.data), 4 * tensor.stride[0], 4 * tensor.stride[1], 4 * tensor.stride[2]};
}

bool is_aligned(const void* address, std::uintptr_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

HeadTensor heads_of(const mfuse_tensor& tensor, Dtype dtype, const std::int64_t (&sizes)[3], const char* name) {
  const auto refuse = [name](const char* why) { throw std::invalid_argument(std::string(name) + why); };
  if (tensor.data == nullptr) refuse(" is required");
  if (tensor.dtype != static_cast<std::int64_t>(dtype)) refuse(" must have the type of query");
  if (!is_aligned(tensor.data, 16)) refuse(" must be 16-byte aligned");
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t stride = tensor.stride[axis];
    if (sizes[axis] > 1 && (stride <= 0 || stride % 8 != 0))
      refuse("'s strides must be positive multiples of 16 bytes");
  }
  return {static_cast<char*>(tensor.data), 2 * tensor.stride[0], 2 * tensor.stride[1], 2 * tensor.stride[2]};
}

}  // namespace

Sizes::Sizes(const mfuse_attention_args& args)
    : batch(counted(args.shape[0], "the batch must have at least 1 row, and under 2^30")),
      heads(counted(args.shape[1], "there must be at least 1 head, and under 2^30")),
      kv_heads(counted(args.key_heads, "key_heads must be at least 1, and under 2^30")),
      queries(counted(args.shape[2], "there must be at least 1 query, and under 2^30")),
      keys(counted(args.keys, "keys must be at least 1, and under 2^30")),
      head_dim(width_of(args.shape[3], "the head size")),
      value_dim(args.value_size == 0 ? head_dim : width_of(args.value_size, "value_size")),
      group_size(heads / kv_heads),
      has_short_window(args.window > 0 && args.window <= keys / 4) {
  require(heads % kv_heads == 0, "key_heads must divide the number of heads");
  const double tiles = static_cast<double>(batch) * heads * ceil_div(std::max(queries, keys), 32);
  require(tiles < kMaxPositions, "batch x heads x positions must be under 2^35");
}

Problem::Problem(const mfuse_attention_args& args, Pass pass)
    : Sizes(args),
      dtype(float_dtype(args.query.dtype, "query")),
      sinks(sinks_of(args.sinks)),
      lse(args.log_sum),
      sinks_grad(args.sinks_grad),
      spans(reinterpret_cast<const Span*>(args.spans)),
      spans_stride(args.spans_stride),
      window_left(static_cast<int>(args.window > 0 ? std::min(args.window - 1, kMaxPositions) : kMaxPositions)),
      window_right(args.causal != 0 ? 0 : window_left),
      dropout(args.dropout),
      scale(static_cast<float>(args.scale)),
      softcap_scale(args.cap == 0 ? 0 : static_cast<float>(args.scale / args.cap)),
      scale_log2(static_cast<float>((args.cap == 0 ? args.scale : args.cap) * std::numbers::log2e)),
      deterministic(args.deterministic != 0) {
  require(dtype != Dtype::kFloat32, "query must be fp16 or bf16");
  require(scale > 0 && std::isfinite(scale), "scale must be positive and finite");
  require(args.cap == 0 || (softcap_scale > 0 && std::isfinite(scale_log2)), "cap must be 0, or positive and finite");
  require(args.window >= 0, "window must not be negative");
  require(lse != nullptr, "log_sum is required");
  require(is_aligned(spans, sizeof(Span)), "spans must be 8-byte aligned");
  require(spans_stride >= 0, "spans_stride must not be negative");
  require(args.workspace != nullptr && is_aligned(args.workspace, 16),
          "workspace is required, and must be 16-byte aligned");

  const std::int64_t like_query[3] = {batch, heads, queries};
  const std::int64_t like_key[3] = {batch, kv_heads, keys};
  query = heads_of(args.query, dtype, like_query, "query");
  key = heads_of(args.key, dtype, like_key, "key");
  value = heads_of(args.value, dtype, like_key, "value");
  out = heads_of(args.out, dtype, like_query, "out");
  if (pass == Pass::kForward) return;
  dout = heads_of(args.out_grad, dtype, like_query, "out_grad");
  dq = heads_of(args.query_grad, dtype, like_query, "query_grad");
  dk = heads_of(args.key_grad, dtype, like_key, "key_grad");
  dv = heads_of(args.value_grad, dtype, like_key, "value_grad");
}

}  // namespace mfuse::kernels::attention
