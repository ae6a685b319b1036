// The head sizes that the kernels are built for, and their tiles. A call takes the first variant that is wide enough:
// TMA fills the columns that it lacks with zeros, and the stores leave them out.
#pragma once

#include <algorithm>
#include <array>

namespace mfuse::kernels::attention {

struct Variant {
  // dK and dV of 64 keys leave a warpgroup no registers for dQ. wide_backward.cu then computes it separately.
  [[nodiscard]] constexpr bool is_wide() const { return head_dim > 128; }
  [[nodiscard]] constexpr int slice_dim() const { return value_dim / slices; }

  int head_dim, value_dim;
  // A warpgroup's accumulator has at most 256 columns. With two slices, both warpgroups take the same 64 rows.
  int slices;
  int forward_keys, forward_q_stages, forward_kv_stages;
  int backward_queries, backward_keys;  // in a step of the loop that gives dK and dV
};

// clang-format off
inline constexpr std::array kVariants{
    //      head  value  slices | forward: keys  Q  KV | backward: queries  keys
    Variant{  64,    64,      1,            128, 2,  4,                128,  128},
    Variant{  80,    80,      1,            128, 2,  2,                 64,  128},
    Variant{  96,    96,      1,            128, 2,  2,                 64,  128},
    Variant{ 128,   128,      1,            128, 2,  2,                 64,  128},
    Variant{ 192,   128,      1,            128, 1,  2,                 64,  128},
    Variant{ 256,   256,      1,             64, 1,  2,                 64,  128},
    Variant{ 512,   512,      2,             32, 1,  2,                 32,   64},
};
// clang-format on

constexpr Variant variant_for(int head_dim, int value_dim = 0) {
  return *std::ranges::find_if(
      kVariants, [=](const Variant& each) { return head_dim <= each.head_dim && value_dim <= each.value_dim; });
}

}  // namespace mfuse::kernels::attention
