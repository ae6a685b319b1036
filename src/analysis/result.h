// All that the analysis of one trace finds. Every view reads this and nothing else.
//
// Its size does not grow with the trace's length. Times are microseconds, and ratios run from 0 to 1. Names come from
// the trace: they are valid UTF-8, and each view must escape them.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mfuse::analysis {

// Where a step's time goes, in the waterfall's order.
enum class Cause : std::uint8_t {
  kInput,
  kLaunch,
  kProfiler,  // The part of the launch gaps that a step without the profiler is known not to have.
  kDriver,    // The GPU idles while the host is held in one long call, as at start-up.
  kSync,
  kCommunication,
  kMemory,
  kFewSms,
  kUnknownKernels,
  kNoTensorCores,
  kMisaligned,
  kSlowGemms,
  kUnknownGemms,  // Their FLOPs or the GPU's peak are unknown, so their time cannot be split.
  kExtraFlops,    // Executed less model FLOPs, at the peak. Negative where causal attention skips its masked half.
  kModelFlops,    // At the peak. Its share of the step is the MFU.
  kCount,
};

inline constexpr std::size_t kCauses = static_cast<std::size_t>(Cause::kCount);

struct CauseInfo {
  std::string_view key;    // In JSON. For a cause that can be a verdict, it is that verdict.
  std::string_view label;  // For people.
};

const CauseInfo& info(Cause cause);

// What mfuse can replace.
enum class Fusion : std::uint8_t {
  kAttention,
  kMlp,
  kNorm,
  kSoftmax,
  kRope,
  kDropoutAdd,
  kLoss,
  kExperts,
  kLinearAttention,
  kCompiled,
  kAdamW,
  kMuon,
};

// As opposed to what mfuse.fuse does.
inline bool is_optimizer(Fusion fusion) { return fusion == Fusion::kAdamW || fusion == Fusion::kMuon; }

struct FusionInfo {
  std::string_view key;
  std::string_view fused_op;
};

const FusionInfo& info(Fusion fusion);

// Hardware counters, as means over time.
enum class Activity : std::uint8_t { kSm, kTensor, kDram, kOccupancy, kAlu, kFma, kXu, kLsu, kAdu, kCount };

inline constexpr std::size_t kActivities = static_cast<std::size_t>(Activity::kCount);
inline constexpr std::array<std::string_view, kActivities> kActivityKeys = {
    "sm_active",  "tensor_active", "dram_active", "sm_occupancy", "alu_active",
    "fma_active", "xu_active",     "lsu_active",  "adu_active"};

struct Measured {
  std::array<std::optional<double>, kActivities> values;

  std::optional<double> operator[](Activity activity) const { return values[static_cast<std::size_t>(activity)]; }
};

// What a set of kernels, copies and memsets did. Counts, times, FLOPs and bytes are per step.
struct Usage {
  double count = 0;
  double time_us = 0;
  double forward_us = 0;        // All that is not in the backward pass.
  double backward_us = 0;       // Recomputation included.
  std::optional<double> flops;  // Executed, in GEMMs, convolutions and attention.
  std::optional<double> model_flops;
  std::optional<double> bytes;  // The fewest that the ops' shapes and types call for.
  std::optional<double> mfu;    // Over this set's own time.
  std::optional<double> sm_efficiency_estimated;
  std::optional<double> occupancy_estimated;
  Measured measured;
  bool too_short = false;      // Most of the time is in kernels so short that their neighbours blur `measured`.
  std::optional<Cause> bound;  // What takes most of the time. kModelFlops stands for arithmetic.

  // The position on the roofline. Nothing where FLOPs or bytes are unknown.
  std::optional<double> flops_per_byte() const;
  std::optional<double> flops_per_second() const;
  std::optional<double> bytes_per_second() const;
};

// One of a repeated layer's instances that takes far longer than the others.
struct Outlier {
  std::string name;
  bool in_backward = false;
  double time_us = 0;     // In that pass.
  double typical_us = 0;  // The median of all instances.
};

struct Layer {
  // A module; the loss, optimizer, clipping, input or communication; an op outside any module; or work with no launch.
  enum class Kind : std::uint8_t { kModule, kPhase, kOp, kUnattributed };

  std::string name;  // Unique: "model.layers.*.mlp".
  Kind kind = Kind::kModule;
  std::optional<std::size_t> parent;  // An index into Result::layers, below this layer's own.
  int instances = 1;                  // How many modules are folded into it.
  Usage self;                         // These add up, over all layers, to all GPU work.
  Usage total;                        // With its descendants.
  std::optional<Outlier> outlier;
};

// All GPU work of one name.
struct Kernel {
  std::string name;
  std::string op;  // Where most of its time comes from, as is the next. Empty where unknown.
  std::string layer;
  Usage usage;
};

struct Stage {
  Cause cause = Cause::kModelFlops;
  double time_us = 0;  // Per step.
  double share = 0;
};

struct Finding {
  std::string verdict;  // A cause's key, "healthy" or "no-gpu-work".
  double time_us = 0;   // Lost in each step.
  double share = 0;
  std::string summary;  // Whole sentences, as are the next two.
  std::string evidence;
  std::string fix;
  std::string layer;   // Where most of it is lost. Empty where unknown, as is the next.
  std::string source;  // "train.py(85): main"
};

// Per step, with repeated layers summed.
struct Opportunity {
  Fusion kind = Fusion::kAttention;
  std::string layer;
  std::vector<std::string> chain;  // The forward ops of one instance, in order: "matmul", "div", ...
  double kernels = 0;              // Forward and backward.
  double time_us = 0;
  std::map<std::string, double> taken_us;  // `time_us` by the layers that spend it now. The fused op runs in `layer`.
  double kernel_saving_us = 0;             // An estimate of how much of `time_us` goes.
  double saving_us = 0;                    // An estimate of how much shorter the step gets, launch gaps included.
  std::string source;
};

// One step in the middle of the trace, coarsely, for drawing. Times count from that step's start.
struct StepView {
  static constexpr std::size_t kSlices = 1000;

  struct Span {
    std::size_t layer = 0;  // An index into Result::layers: the one that takes most of these slices.
    bool in_backward = false;
    double start_us = 0;
    double duration_us = 0;
  };

  double duration_us = 0;
  std::vector<double> busy;        // For each of kSlices equal slices, the share in which the GPU has work.
  std::vector<Measured> measured;  // Likewise. Empty without counters.
  std::vector<Span> spans;         // In order, and without overlap.
};

struct Collective {
  std::string kind;   // "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv" or other.
  std::string group;  // The process group's name. Empty where unknown.
  std::optional<double> bytes;  // The larger of its input and its output.
  std::optional<int> group_size;
  std::int64_t start_ns = 0;  // Unix time, which ranks share as far as their clocks agree.
  double duration_us = 0;     // With the wait for the last rank to join.
  double hidden_us = 0;       // The part of that in which compute runs too.
  bool on_host = false;       // As gloo's are.
  bool is_16_bits = false;    // Or fewer, for an element.
};

struct StepTime {
  std::int64_t number = 0;  // The profiler's.
  double time_us = 0;       // From the end of the previous step's GPU work to the end of its own.
};

// What comparing the ranks of a job needs. Times are per step.
struct RankSummary {
  static constexpr std::size_t kMostCollectives = 4096;
  static constexpr std::size_t kMostSteps = 4096;

  std::optional<int> rank;
  std::optional<int> world_size;
  std::string backend;
  double compute_us = 0;  // The union of all GPU work but communication.
  double communication_us = 0;
  double overlap_us = 0;                // In which both run.
  std::vector<StepTime> steps;          // The first kMostSteps.
  std::vector<Collective> collectives;  // The first kMostCollectives of those steps, in order of start.
  std::size_t collective_count = 0;     // Of all steps.
  bool accumulates_gradients = false;
};

// Shares of the time of a step's kernels, without communication and copies to and from the host. They add up to 1.
struct KernelShares {
  double ours = 0;
  double library = 0;  // Others' GEMMs, convolutions and attention, whoever launches them: cuBLAS's and cuDNN's.
  double compiled = 0;
  double eager = 0;
};

struct Result {
  std::string trace;  // Its path, as it was given.
  bool was_cut_off = false;
  bool counts_incomplete_steps = false;  // See Options::keeps_all_steps.
  std::string gpu;                       // Empty where unknown.
  std::optional<double> peak_flops;
  std::string peak_dtype;  // "bf16", "fp16", "tf32", ... Empty where the peak is unknown, or was given.
  std::optional<double> peak_bytes_per_second;
  std::optional<double> counter_period_us;

  // Of the whole file.
  std::size_t kernel_count = 0;
  double gpu_busy_us = 0;
  double gpu_span_us = 0;
  std::optional<double> gemm_flops;

  // Over the window, from the first step's start to the end of the last step's GPU work.
  std::optional<double> gpu_utilization;
  std::optional<double> sm_efficiency_estimated;
  Measured measured;

  // Per step. A trace without step markers counts as one step.
  std::size_t step_count = 0;  // The whole steps that are marked.
  std::optional<double> step_us;
  std::optional<double> unprofiled_step_us;
  std::optional<double> model_flops;
  std::optional<double> executed_flops;
  std::optional<double> mfu;
  std::optional<double> predicted_step_us;  // The step, less the profiler's overhead and every opportunity's saving.
  std::optional<double> predicted_mfu;
  std::optional<double> fp8_saving_us;  // What FP8 could take off the predicted step's GPU time.
  std::optional<KernelShares> kernel_shares;

  std::vector<Finding> findings;           // Never empty. The first is the verdict, and smaller losses follow.
  std::vector<Stage> waterfall;            // The causes that occur. They add up to the step.
  std::vector<Opportunity> opportunities;  // Largest saving first.
  std::vector<Layer> layers;               // Each is followed by its descendants; siblings go by total time.
  std::vector<Kernel> kernels;             // Longest total time first.
  StepView step_view;
  RankSummary rank;
  std::vector<std::string> warnings;  // What was repaired, what is unknown and why, and what may mislead.

  const Finding& verdict() const { return findings.front(); }
  double time_us(Cause cause) const;  // In the waterfall.
};

}  // namespace mfuse::analysis
