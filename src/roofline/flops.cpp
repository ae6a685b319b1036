#include "roofline/flops.h"

#include <algorithm>
#include <cmath>

namespace mfuse::roofline {
namespace {

bool is_positive(double value) { return std::isfinite(value) && value > 0; }

}  // namespace

std::optional<double> flops_per_token(const TransformerShape& shape) {
  const auto attention_sizes = {shape.layers, shape.heads, shape.head_dim, shape.sequence_length};
  if (!is_positive(shape.parameters) || std::min(attention_sizes) < 0) {
    return std::nullopt;
  }
  double attention = 12;
  for (const std::int64_t size : attention_sizes) {
    attention *= static_cast<double>(size);
  }
  return 6 * shape.parameters + attention;
}

std::optional<double> mfu(double tokens_per_second, double flops_per_token, double peak_flops) {
  const bool is_rate = tokens_per_second == 0 || is_positive(tokens_per_second);
  if (!is_rate || !is_positive(flops_per_token) || !is_positive(peak_flops)) {
    return std::nullopt;
  }
  return tokens_per_second * flops_per_token / peak_flops;
}

}  // namespace mfuse::roofline
