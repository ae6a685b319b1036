#include "analysis/result.h"

#include <algorithm>

namespace mfuse::analysis {
namespace {

constexpr std::array<CauseInfo, kCauses> kCauseInfo = {{
    {"input-bound", "input waits"},
    {"launch-bound", "launch gaps"},
    {"profiler", "profiler overhead"},
    {"driver-bound", "long driver calls"},
    {"sync-bound", "host syncs"},
    {"communication-bound", "exposed communication"},
    {"memory-bound", "memory-bound kernels"},
    {"few-sms", "idle SMs"},
    {"unknown-kernels", "unknown kernels"},
    {"no-tensor-cores", "no tensor cores"},
    {"misaligned-gemm", "misaligned GEMMs"},
    {"slow-products", "GEMMs below peak"},
    {"unknown-products", "GEMMs, rate unknown"},
    {"extra-flops", "executed - model FLOPs"},
    {"model-flops", "model FLOPs at peak"},
}};

constexpr auto kFusionInfo = std::to_array<FusionInfo>({
    {"attention", "flash attention"},
    {"mlp", "bias + activation"},
    {"norm", "residual + norm + cast"},
    {"softmax", "scale + mask + softmax"},
    {"rope", "rotary embedding"},
    {"dropout-add", "dropout + residual"},
    {"loss", "head + cross-entropy"},
    {"experts", "routing + grouped GEMMs"},
    {"linear-attention", "gated delta rule"},
    {"compiled", "Inductor's kernels"},
    {"optimizer", "mfuse.AdamW"},
    {"optimizer", "mfuse.Muon"},
});

std::optional<double> ratio(std::optional<double> amount, std::optional<double> base) {
  if (!amount || !base || *base <= 0) return std::nullopt;
  return *amount / *base;
}

}  // namespace

const CauseInfo& info(Cause cause) { return kCauseInfo.at(static_cast<std::size_t>(cause)); }
const FusionInfo& info(Fusion fusion) { return kFusionInfo.at(static_cast<std::size_t>(fusion)); }

std::optional<double> Usage::flops_per_byte() const { return ratio(flops, bytes); }
std::optional<double> Usage::flops_per_second() const { return ratio(flops, time_us / 1e6); }
std::optional<double> Usage::bytes_per_second() const { return ratio(bytes, time_us / 1e6); }

double Result::time_us(Cause cause) const {
  const auto stage = std::ranges::find(waterfall, cause, &Stage::cause);
  return stage == waterfall.end() ? 0 : stage->time_us;
}

}  // namespace mfuse::analysis
