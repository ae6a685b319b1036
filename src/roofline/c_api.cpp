#include <limits>

#include "mfuse/roofline.h"
#include "roofline/flops.h"
#include "roofline/gpus.h"

namespace roofline = mfuse::roofline;

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

double mfuse_peak_flops(const char* device_name, const char* dtype) {
  if (device_name == nullptr || dtype == nullptr) {
    return kUnknown;
  }
  const auto precision = roofline::parse_precision(dtype);
  return precision ? roofline::peak_flops(device_name, *precision).value_or(kUnknown) : kUnknown;
}

double mfuse_flops_per_token(double parameters, int64_t layers, int64_t heads, int64_t head_dim,
                             int64_t sequence_length) {
  const roofline::TransformerShape shape = {.parameters = parameters,
                                            .layers = layers,
                                            .heads = heads,
                                            .head_dim = head_dim,
                                            .sequence_length = sequence_length};
  return roofline::flops_per_token(shape).value_or(kUnknown);
}

double mfuse_mfu(double tokens_per_second, double flops_per_token, double peak_flops) {
  return roofline::mfu(tokens_per_second, flops_per_token, peak_flops).value_or(kUnknown);
}
