// The ops that the program wrote, in order, each with its GPU time in both passes.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "analysis/attribution/recorder.h"
#include "analysis/study.h"

namespace mfuse::analysis {

// A call of SDPA with a dense mask that all heads share.
struct MaskedSdpa {
  OpCost scores;  // As if a batched GEMM made them.
  bool has_dropout = false;
};

// Times are nanoseconds.
struct Call {
  enum class Role : std::uint8_t {
    kGemm,
    kBatchedGemm,
    kAttention,
    kBarrier,  // Any other arithmetic, or what mfuse has already fused. No pattern reaches across the first four.
    kMove,     // A cast, a copy, or a view whose gradient is one.
    kElementwise,
    kMask,
    kSoftmax,
    kDropout,
    kNorm,
    kReduction,
    kActivation,
    kJoin,
    kLoss,
    kOther,
  };

  std::string_view name;  // "matmul"
  Role role = Role::kOther;
  bool is_compiled = false;
  bool is_misaligned = false;
  bool is_recomputed = false;
  bool is_in_block = false;  // In a module that the model repeats.
  bool has_forward = false;  // Kernels in that pass, as is the next.
  bool has_backward = false;
  std::uint32_t work = 0;  // One of its kernels, for the layer and the source line.
  std::uint32_t kernels = 0;
  const OpCost* arguments = nullptr;
  const OpCost* gemm = nullptr;  // Of the forward GEMM inside it. Never null for the two GEMM roles.
  const MaskedSdpa* masked = nullptr;
  const Mask* mask = nullptr;  // What the recorder saw, for attention and softmax.

  double time = 0;
  double hidden_time = 0;  // The part of that which other streams' kernels were given.
  double arithmetic_time = 0;
  double weight_cast_time = 0;  // Autocast's, which a fused model also makes.
  double flops = 0;
  std::array<float, 2> longest{};  // Its longest kernel, forward and backward.

  bool is_anchor() const { return role <= Role::kBarrier; }
};

struct Calls {
  std::vector<Call> forward;
  std::vector<Call> compiled_backward;  // A compiled graph is one autograd node, so these have no forward op.
  std::deque<MaskedSdpa> masked;
};

Calls list_calls(const Study& study, const Recording& recording);

}  // namespace mfuse::analysis
