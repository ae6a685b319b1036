// What lies between an expert's GEMMs, and its derivatives. The emulator shares this file.
#pragma once

#include <cmath>
#include <limits>

#include "kernels/support/activations.cuh"
#include "mfuse/experts.h"

namespace mfuse::kernels::sm90::experts {

// Where the second factor comes from.
enum class Form : std::uint8_t { kPlain, kDual, kInterleaved };

struct Hidden {
  float value, by_gate, by_up;
};

class Gating {
 public:
  explicit Gating(const mfuse_gating& gating)
      : activation_(gating.activation),
        limit_(static_cast<float>(gating.limit)),
        up_offset_(static_cast<float>(gating.up_offset)),
        no_gradient_from_(gating.limit_has_gradient != 0 ? std::nextafter(limit_, INFINITY) : limit_),
        is_swiglu_(gating.activation == MFUSE_SILU && gating.alpha == 1 && std::isinf(limit_) && up_offset_ == 0) {
    require(gating.limit >= 0, "gating.limit must not be negative");
    require(gating.alpha == 1 || gating.activation == MFUSE_SILU, "gating.alpha must be 1, except for MFUSE_SILU");
    if (gating.activation == MFUSE_SILU) activation_.linear = static_cast<float>(gating.alpha);
    if (std::isinf(limit_)) no_gradient_from_ = std::numeric_limits<float>::quiet_NaN();
  }

  // Calls body(f), where f(gate, up) gives a Hidden. The comparisons are written so that a NaN stays one.
  template <Form kForm, class Body>
  __device__ __forceinline__ void apply(Body body) const {
    if (kForm != Form::kPlain && is_swiglu_) {  // most experts', in half the instructions
      body([](float gate, float up) {
        const float sigmoid = fast_reciprocal(1 + fast_exp(-gate));
        const float silu = gate * sigmoid;
        return Hidden{silu * up, (sigmoid + (silu - (silu * sigmoid))) * up, silu};
      });
      return;
    }
    with_activation<Dtype::kBfloat16>(activation_, [&](auto activate) {
      body([&](float gate, float up) {
        const ValueAndDerivative point = activate(gate > limit_ ? limit_ : gate);
        const float slope = gate >= no_gradient_from_ ? 0 : point.derivative;
        if constexpr (kForm == Form::kPlain) return Hidden{point.value, slope, 0};
        const float factor = (fabsf(up) > limit_ ? copysignf(limit_, up) : up) + up_offset_;
        return Hidden{point.value * factor, slope * factor, fabsf(up) >= no_gradient_from_ ? 0 : point.value};
      });
    });
  }

 private:
  Activation activation_;
  float limit_, up_offset_, no_gradient_from_;
  bool is_swiglu_;
};

}  // namespace mfuse::kernels::sm90::experts
