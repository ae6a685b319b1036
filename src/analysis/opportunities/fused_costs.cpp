#include "analysis/opportunities/fused_costs.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "kernels/limits_and_rates.h"
#include "mfuse/delta_rule.h"

namespace mfuse::analysis {
namespace {

using namespace limits;

bool is_hopper(const Hardware& hardware) { return hardware.device.compute_major == 9; }

bool is_among(double value, std::span<const int> values) { return std::ranges::find(values, value) != values.end(); }

bool has_dtype(const OpCost& gemm, std::span<const int> dtypes) {
  return (gemm.dtype == Dtype::kBf16 && is_among(MFUSE_BFLOAT16, dtypes)) ||
         (gemm.dtype == Dtype::kFp16 && is_among(MFUSE_FLOAT16, dtypes));
}

double rounded_up(double value, double multiple) { return std::ceil(value / multiple) * multiple; }

const OpCost& scores_of(const Region& attention) {
  return attention.main->masked != nullptr ? attention.main->masked->scores : *attention.first_gemm->gemm;
}

bool runs_our_attention(const Region& region, const Hardware& hardware) {
  if (region.kind != Fusion::kAttention || !is_hopper(hardware)) return false;
  const OpCost& scores = scores_of(region);
  return has_dtype(scores, kAttentionDtypes) && scores.k <= kAttentionMaxHeadSize &&
         std::fmod(scores.k, kAttentionHeadMultiple) == 0;
}

// This and the next are the rules of python/mfuse/ops/linear, as far as a trace's shapes and dtypes show them.
bool fits_mlp_epilogue(const OpCost& gemm, double elements, const Hardware& hardware) {
  if (!has_dtype(gemm, kMlpEpilogueDtypes) || elements < kMlpEpilogueMinElements) return false;
  const double rows = gemm.batch * gemm.m;
  const double width = elements / rows;
  if (std::fmod(width, kGemmWidthMultiple) != 0 || std::fmod(gemm.k, kGemmWidthMultiple) != 0) return false;
  const int tiles_per_wave = std::max(hardware.device.sm_count.value_or(kHopperSms) / kGemmSmsPerTile, 1);
  const double tiles = std::ceil(rows / kGemmTile) * std::ceil(width / kGemmTile);
  const double room = rounded_up(tiles, tiles_per_wave) * kGemmTile * kGemmTile;
  return elements * (gemm.k + kMlpEpilogueSavedDepth) >= room * gemm.k;
}

bool fits_lm_head_epilogue(const OpCost& gemm) {
  const double tokens = gemm.batch * gemm.m;
  const double chunks = std::max(2.0, std::ceil(tokens / kLossChunkTokens));
  const double rows = std::min(tokens, rounded_up(tokens / chunks, kLossChunkMultiple));
  return has_dtype(gemm, kLmHeadEpilogueDtypes) && std::fmod(gemm.k, kGemmWidthMultiple) == 0 &&
         gemm.k <= kLmHeadEpilogueMaxDepth && rows >= kLmHeadEpilogueMinRows &&
         rows * rounded_up(gemm.n, kVocabularyMultiple) >= kLmHeadEpilogueMinLogits;
}

bool runs_in_epilogue(const Region& region, const Hardware& hardware) {
  if (region.producer == nullptr || !is_hopper(hardware)) return false;
  return region.kind == Fusion::kLoss ? fits_lm_head_epilogue(*region.producer)
                                      : fits_mlp_epilogue(*region.producer, region.elements, hardware);
}

struct Sums {
  double time = 0;
  double kernels = 0;
  double arithmetic_time = 0;
  double weight_cast_time = 0;
  double flops = 0;
  double longest_forward = 0;  // Of the kernels that are no GEMMs, as is the next.
  double longest_backward = 0;
  bool has_backward = false;
};

Sums sum_up(const Region& region) {
  Sums sums;
  for (const Call* call : region.calls) {
    sums.time += call->time;
    sums.kernels += call->kernels;
    sums.arithmetic_time += call->arithmetic_time;
    sums.weight_cast_time += call->weight_cast_time;
    sums.flops += call->flops;
    sums.has_backward |= call->has_backward;
    if (call->is_anchor()) continue;
    sums.longest_forward = std::max<double>(sums.longest_forward, call->longest[0]);
    sums.longest_backward = std::max<double>(sums.longest_backward, call->longest[1]);
  }
  return sums;
}

// The length of a causal window's blocks, or 0 where SDPA does not take it in blocks.
double window_block(const Region& region, const Mask& mask) {
  const double length = rounded_up(mask.window, kWindowBlockMultiple);
  return !region.has_sinks && 4 * length <= scores_of(region).n ? length : 0;
}

double attention_time(const Region& region, const Sums& sums, const Hardware& hardware) {
  const OpCost& scores = scores_of(region);
  const bool is_sdpa = region.main->masked != nullptr;
  // Flash attention in fp32 is no faster than the GEMMs that it replaces.
  if (scores.width != 2 || !hardware.tensor_flops) return is_sdpa ? sums.time : sums.arithmetic_time;
  const bool is_ours = runs_our_attention(region, hardware);
  const bool is_widened = region.has_sinks && !is_ours;
  const double width = scores.k + (is_widened ? kSinkColumns : 0);
  const AttentionRate& rate =
      (is_ours ? kOurAttention : kCudnnAttention)[width > 64 ? 1 : 0][region.has_dropout ? 1 : 0];
  // For the keys that a query sees on average. Each tile has a fixed cost, whatever the mask hides.
  const double assumed = region.is_causal ? 0.5 : 1;
  const auto flash_time = [&](double keys) {
    const double per_key = 4 * scores.batch * scores.m * width / *hardware.tensor_flops * 1e9;
    const double forward = per_key / rate.forward_limit * (keys + assumed * rate.forward_half_length);
    const double backward = 2.5 * per_key / rate.backward_limit * (keys + assumed * rate.backward_half_length);
    return (forward + (sums.has_backward ? backward : 0)) * (is_widened ? kSinkCost : 1);
  };
  const double copy_time =
      time_to_move(region.elements * scores.width * kSdpaCopyPasses * (sums.has_backward ? 1 : 0.5), hardware)
          .value_or(0);
  const double for_sinks = is_widened ? copy_time : 0;

  const Mask* mask = region.is_causal ? region.main->mask : nullptr;
  if (mask == nullptr && is_sdpa && !is_ours) return sums.time;
  const bool is_triangle = mask != nullptr && std::abs(mask->visible_share - 0.5) <= 1 / scores.n;
  if (mask == nullptr || is_triangle) return flash_time(assumed * scores.n) + for_sinks;
  if (is_ours && mask->visible_share < 1) return flash_time(mask->visible_share * scores.n);

  // SDPA computes every score under a dense mask. A window's blocks have twice as many keys as queries.
  const double dense_time = is_sdpa ? sums.time : flash_time(scores.n) * (is_ours ? 1 : kDenseMaskCost);
  const double block = is_ours ? 0 : window_block(region, *mask);
  return block > 0 ? dense_time * flash_time(2 * block) / flash_time(scores.n) + copy_time : dense_time + for_sinks;
}

// The share of the rows that the loss computes.
double kept_rows(const OpCost& head, double labelled_share) {
  const double rows = head.batch * head.m;
  const double kept = rounded_up(std::max(rows * labelled_share, 1.0), kGemmTile);
  return (rows - kept) * head.k * head.n >= static_cast<double>(kLossLeastSkippedWork) ? kept / rows : 1;
}

// The head's GEMMs stay as they are, but for a vocabulary that is padded.
double head_time(const Region& region, const Sums& sums, const Hardware& hardware) {
  const double aligned = time_to_multiply(sums.flops, hardware).value_or(0);
  const bool is_padded = region.first_gemm->is_misaligned && aligned > 0;
  return is_padded ? aligned : sums.arithmetic_time;
}

// Without autocast the loop works in fp32, so only its first call shows the operands' dtype.
bool runs_our_delta_rule(const Region& region, const Hardware& hardware) {
  const OpCost& gemm = *region.first_gemm->gemm;
  const bool is_bf16 = gemm.dtype == Dtype::kBf16 || region.calls.front()->arguments->dtype == Dtype::kBf16;
  return is_hopper(hardware) && is_bf16 && gemm.k <= int{MFUSE_DELTA_MOST_KEY_COLUMNS};
}

double delta_chunks(const Region& region) {
  const OpCost& gemm = *region.first_gemm->gemm;
  return region.elements / (gemm.batch * gemm.n * kDeltaChunk);
}

double delta_rule_time(const Region& region, const Sums& sums, const Hardware& hardware) {
  if (runs_our_delta_rule(region, hardware)) {
    const double bytes = kDeltaForwardBytes + (sums.has_backward ? kDeltaBackwardBytes : 0);
    return time_to_move(region.elements * bytes, hardware).value_or(sums.time);
  }
  // Of python/mfuse/ops/delta/chunked.py: batched GEMMs in fp32 for all chunks at once, and a loop for their states.
  if (!hardware.plain_flops) return sums.time;
  const double keys = region.first_gemm->gemm->k;
  const double values = region.first_gemm->gemm->n;
  // Multiply-adds for a token of a head: within its chunk, with the state, and in the scan over the states.
  const double work =
      kDeltaChunk * (3 * keys + 2 * values) + keys * (keys + 3 * values) + keys * keys * values / kDeltaChunk;
  const double inverting = 10 * kDeltaChunk * kDeltaChunk;
  const double flops = 2 * region.elements / values * (sums.has_backward ? 4 * work + 2 * inverting : work + inverting);
  const double bytes = region.elements * sizeof(float) * kDeltaPasses * (sums.has_backward ? 1 : 0.25);
  return flops / (*hardware.plain_flops * kDeltaGemmShare) * 1e9 + time_to_move(bytes, hardware).value_or(0);
}

double kernels_after(const Region& region, const Sums& sums, const Hardware& hardware) {
  const double launches = sums.has_backward ? 3 : 1;  // For each of the forward pass.
  switch (region.kind) {
    case Fusion::kExperts:
      return kExpertsKernels * launches;
    case Fusion::kLinearAttention:
      return (runs_our_delta_rule(region, hardware) ? kDeltaOurKernels : kDeltaKernels + 2 * delta_chunks(region)) *
             launches;
    case Fusion::kAttention:
    case Fusion::kLoss:
      return 2 * launches;
    default:
      return launches;
  }
}

}  // namespace

bool runs_our_experts(const OpCost& gemm, const Hardware& hardware) {
  return is_hopper(hardware) && has_dtype(gemm, kExpertsDtypes) && std::fmod(gemm.k, kGemmWidthMultiple) == 0 &&
         std::fmod(gemm.n, kGemmWidthMultiple) == 0;
}

std::optional<double> time_to_move(double bytes, const Hardware& hardware) {
  if (!hardware.bytes_per_second) return std::nullopt;
  return bytes / (*hardware.bytes_per_second * kCopyShare * kKernelShare) * 1e9;
}

std::optional<double> time_to_multiply(double flops, const Hardware& hardware) {
  if (!hardware.tensor_flops) return std::nullopt;
  return flops / (*hardware.tensor_flops * kSustainedShare) * 1e9;
}

Replacement replace(const Region& region, const Hardware& hardware, double labelled_share) {
  const Sums sums = sum_up(region);
  Replacement replacement{.time_before = sums.time, .kernels_before = sums.kernels};
  for (const Call* call : region.calls) replacement.taken.emplace_back(call->work, call->time);
  for (const Call* gemm : region.gemms) {
    const double around = gemm->time - gemm->arithmetic_time - gemm->weight_cast_time;
    replacement.taken.emplace_back(gemm->work, around);
    replacement.time_before += around;
    replacement.kernels_before += gemm->kernels - (gemm->has_backward ? 3.0 : 1.0);
  }

  const double passes = sums.has_backward ? 2 : 1;
  replacement.kernels_after = std::min(sums.kernels, kernels_after(region, sums, hardware));
  // Our attention writes its gradients side by side, so they are only read again, for the bias's, and not copied.
  const double backward_bytes = region.backward_bytes * (runs_our_attention(region, hardware) ? 0.5 : 1);
  const std::optional<double> moving =
      time_to_move(region.elements * (region.forward_bytes + (sums.has_backward ? backward_bytes : 0)), hardware);
  replacement.is_rough = !moving || region.elements == 0;
  const double longest = region.kind == Fusion::kAttention ? 0 : sums.longest_forward + sums.longest_backward;
  double after = replacement.is_rough ? longest : moving.value_or(0);
  if (runs_in_epilogue(region, hardware)) after *= kEpilogueShare;
  if (region.kind == Fusion::kAttention) after += attention_time(region, sums, hardware);
  if (region.kind == Fusion::kLoss) {
    after = (after + head_time(region, sums, hardware)) * kept_rows(*region.first_gemm->gemm, labelled_share) +
            sums.weight_cast_time;
  }
  if (region.kind == Fusion::kExperts)
    after += time_to_multiply(sums.flops, hardware).value_or(0) * kSustainedShare / kExpertsShare;
  if (region.kind == Fusion::kLinearAttention) after += delta_rule_time(region, sums, hardware);
  if (region.kind == Fusion::kCompiled) after /= kInductorShare;
  replacement.time_after = std::min(replacement.time_before, std::max(after, passes * kShortestKernelNs));
  return replacement;
}

}  // namespace mfuse::analysis
