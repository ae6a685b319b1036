// One attention call, checked and in the form that the kernels address.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numbers>

#include "kernels/sm90/attention/dropout.cuh"
#include "kernels/sm90/attention/variants.h"
#include "kernels/support/operand.h"

namespace mfuse::kernels::attention {

// batch x heads x positions x head_dim
struct HeadTensor {
  [[nodiscard]] constexpr char* row(int batch, int head, int position) const {
    return data + (batch * batch_stride) + (head * head_stride) + (position * row_stride);
  }

  char* data = nullptr;
  std::int64_t batch_stride = 0, head_stride = 0, row_stride = 0;  // bytes
};

// The keys that a query sees: first <= key < end.
struct alignas(8) Span {
  [[nodiscard]] constexpr bool empty() const { return end <= first; }
  int first, end;
};

struct Sizes {
  explicit Sizes(const mfuse_attention_args& args);
  [[nodiscard]] Variant variant() const { return variant_for(head_dim, value_dim); }

  int batch, heads, kv_heads, queries, keys, head_dim, value_dim;
  int group_size;  // query heads per KV head
  bool has_short_window;
};

enum class Pass : std::uint8_t { kForward, kBackward };

struct Problem : Sizes {
  // Throws std::invalid_argument naming what is wrong.
  Problem(const mfuse_attention_args& args, Pass pass);

  // Empty for a query that does not exist.
  [[nodiscard]] constexpr Span span(int batch_row, int query) const {
    if (query < 0 || query >= queries) return {0, 0};
    Span seen{std::max(query - window_left, 0), std::min(query + window_right + 1, keys)};
    if (spans != nullptr) {
      const Span given = spans[(batch_row * spans_stride) + query];
      seen = {std::max(seen.first, given.first), std::min(seen.end, given.end)};
    }
    return seen.empty() ? Span{0, 0} : seen;
  }

  [[nodiscard]] constexpr std::int64_t row_index(int batch_row, int head, int query) const {
    return (((std::int64_t{batch_row} * heads) + head) * queries) + query;
  }

  // In base 2, as the LSE is. -infinity without sinks.
  [[nodiscard]] constexpr float sink_log2(int batch_row, int head, int query) const {
    if (sinks.data == nullptr) return -std::numeric_limits<float>::infinity();
    return *reinterpret_cast<const float*>(sinks.row(batch_row, head, query)) * std::numbers::log2e_v<float>;
  }

  Dtype dtype;
  HeadTensor query, key, value, out, dout, dq, dk, dv;
  HeadTensor sinks;  // one fp32 column
  float *lse, *sinks_grad;
  const Span* spans;
  std::int64_t spans_stride;
  int window_left, window_right;  // how many keys a query sees on either side of itself
  Dropout dropout;
  // Before normalising, P = exp2(scale_log2 * x), where x is q . k, or tanh(softcap_scale * q . k) with a soft cap.
  float scale, softcap_scale, scale_log2;
  bool deterministic;
};

}  // namespace mfuse::kernels::attention
