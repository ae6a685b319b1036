#include "analysis/opportunities/calls.h"

#include <algorithm>
#include <optional>

#include "analysis/verdict/losses.h"
#include "common/text.h"

namespace mfuse::analysis {
namespace {

using trace::kNone;
using Role = Call::Role;

Role role_of(std::string_view name) {
  if (name.starts_with("triton_")) {
    if (contains_any(name, {"log_softmax", "nll_loss"})) return Role::kLoss;
    return contains_any(name, {"softmax"}) ? Role::kSoftmax : Role::kOther;
  }
  if (is_any(name, {"to",
                    "_to_copy",
                    "type_as",
                    "contiguous",
                    "clone",
                    "copy",
                    "reshape",
                    "view",
                    "flatten",
                    "split",
                    "chunk",
                    "unbind",
                    "slice",
                    "select",
                    "narrow",
                    "transpose",
                    "permute",
                    "expand",
                    "unsqueeze",
                    "split_with_sizes",
                    "repeat_interleave",
                    "view_as_complex",
                    "view_as_real"})) {
    return Role::kMove;
  }
  if (is_any(name, {"mul", "div", "add", "sub", "rsub", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal"})) {
    return Role::kElementwise;
  }
  if (is_any(name, {"masked_fill", "where", "eq", "bitwise_not", "logical_not", "tril", "triu"})) return Role::kMask;
  if (is_any(name, {"softmax", "_softmax", "_safe_softmax"})) return Role::kSoftmax;
  if (is_any(name, {"dropout", "native_dropout"})) return Role::kDropout;
  if (is_any(name, {"layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm"})) return Role::kNorm;
  if (is_any(name, {"mean", "var", "var_mean", "sum"})) return Role::kReduction;
  if (is_any(name, {"gelu", "silu", "relu", "tanh", "erf", "sigmoid"})) return Role::kActivation;
  if (is_any(name, {"cat", "stack", "concat"})) return Role::kJoin;
  const bool is_loss = is_any(name, {"cross_entropy_loss", "log_softmax", "nll_loss", "nll_loss_nd", "logsumexp"});
  return is_loss ? Role::kLoss : Role::kOther;
}

class CallMaker {
 public:
  CallMaker(const Study& study, const Recording& recording) : study_(study), recording_(recording) {}

  Call make(std::uint32_t op, const std::vector<std::uint32_t>& works) const {
    Call call{.name = bare_op_name(study_.op_name(op)), .work = works.front(), .arguments = &study_.cost(op)};
    call.role = role_of(call.name);
    call.is_compiled = call.name.starts_with("triton_");
    for (const std::uint32_t work : works) add(work, call);
    for (const std::uint32_t work : works) {
      if (call.gemm != nullptr && casts_weight(work, *call.gemm)) call.weight_cast_time += duration(work);
    }
    if (std::ranges::any_of(works, [&](std::uint32_t work) { return is_ours(work); })) call.role = Role::kBarrier;
    if (call.role == Role::kAttention || call.role == Role::kSoftmax) {
      const std::uint32_t module = study_.origin(call.work).module;
      call.mask =
          recording_.mask_in(module == kNone ? std::string_view() : study_.layers.folding().instance_names[module]);
    }
    const Layer& layer = study_.layers.rows()[study_.layers.row_of(call.work)];
    call.is_in_block = layer.kind == Layer::Kind::kModule && layer.instances > 1;
    return call;
  }

  std::optional<MaskedSdpa> masked_sdpa(std::uint32_t op, const std::vector<std::uint32_t>& works) const {
    const std::vector<trace::Input> inputs = study_.timeline.inputs(study_.timeline.ops[op]);
    if (inputs.size() < 5 || study_.cost(op).elements == 0) return std::nullopt;
    const std::vector<std::int64_t>& query = inputs[0].dims;
    const std::vector<std::int64_t>& key = inputs[1].dims;
    const std::vector<std::int64_t>& mask = inputs[3].dims;
    if (query.size() != 4 || key.size() != 4 || mask.size() < 2 || query[2] != key[2]) return std::nullopt;
    if (query[2] < 2 || mask[mask.size() - 2] != query[2] || (mask.size() > 2 && mask[mask.size() - 3] != 1)) {
      return std::nullopt;
    }
    const auto kernel =
        std::ranges::find_if(works, [&](std::uint32_t work) { return study_.load(work).is_arithmetic(); });
    const OpCost& inner = study_.cost(study_.origin(*kernel).op);  // Under autocast only this has the true type.
    const auto size = [&](std::size_t axis) { return static_cast<double>(query[axis]); };
    return MaskedSdpa{.scores = {.dtype = inner.dtype,
                                 .batch = size(0) * size(1),
                                 .m = size(2),
                                 .n = size(2),
                                 .k = size(3),
                                 .width = inner.width},
                      .has_dropout = parse_number(inputs[4].value).value_or(0) > 0};
  }

 private:
  double duration(std::uint32_t work) const { return static_cast<double>(study_.timeline.gpu_work[work].duration()); }

  bool is_ours(std::uint32_t work) const {
    return study_.origin(work).fused != kNone || study_.vocabulary.gpu(study_.timeline.gpu_work[work].name).is_ours;
  }

  bool casts_weight(std::uint32_t work, const OpCost& gemm) const {
    const Origin& origin = study_.origin(work);
    const OpCost& copied = study_.cost(origin.op);
    return !origin.has_forward && !study_.load(work).is_arithmetic() && copied.rank == 2 &&
           copied.elements == gemm.k * gemm.n;
  }

  void add(std::uint32_t work, Call& call) const {
    const Origin& origin = study_.origin(work);
    const Workload& load = study_.load(work);
    const double time = duration(work);
    ++call.kernels;
    call.time += time;
    call.hidden_time += time - study_.shares[work].time;
    call.is_recomputed |= origin.is_recomputed;
    (origin.has_forward ? call.has_backward : call.has_forward) = true;
    float& longest = call.longest[origin.has_forward ? 1 : 0];
    longest = std::max(longest, static_cast<float>(time));
    if (!load.is_arithmetic()) return;

    call.arithmetic_time += time;
    call.flops += load.flops;
    call.is_misaligned |= is_misaligned(study_, work);
    if (origin.has_forward || origin.op == kNone) return;
    const std::string_view op = study_.op_name(origin.op);
    if (load.kind == Workload::Kind::kAttention || contains_any(call.name, {"attention"})) {
      call.role = Role::kAttention;
    } else if (study_.vocabulary.host(study_.timeline.ops[origin.op].name).arithmetic == Arithmetic::kGemm) {
      call.role = op.ends_with("bmm") ? Role::kBatchedGemm : Role::kGemm;
      call.gemm = &study_.cost(origin.op);
    } else {
      call.role = Role::kBarrier;
    }
  }

  const Study& study_;
  const Recording& recording_;
};

}  // namespace

Calls list_calls(const Study& study, const Recording& recording) {
  std::vector<std::pair<std::uint32_t, std::uint32_t>> by_op;
  for (const std::uint32_t work : study.steps.work) {
    const Origin& origin = study.origin(work);
    const bool is_models = origin.phase == Phase::kNone || origin.phase == Phase::kLoss;
    const Workload& load = study.load(work);
    if (origin.call != kNone && is_models && load.computes()) {
      by_op.emplace_back(origin.call, work);
    }
  }
  std::ranges::sort(by_op);

  Calls calls;
  const CallMaker maker(study, recording);
  std::vector<std::uint32_t> works;
  for (auto entry = by_op.begin(); entry != by_op.end();) {
    const std::uint32_t op = entry->first;
    for (works.clear(); entry != by_op.end() && entry->first == op; ++entry) works.push_back(entry->second);
    const Origin& origin = study.origin(works.front());
    Call call = maker.make(op, works);
    if (call.role == Role::kAttention && call.name == "scaled_dot_product_attention") {
      if (const auto masked = maker.masked_sdpa(op, works)) call.masked = &calls.masked.emplace_back(*masked);
    }
    if (!origin.in_backward || origin.has_forward || origin.is_recomputed) {
      calls.forward.push_back(call);
    } else if (call.is_compiled || call.gemm != nullptr) {
      calls.compiled_backward.push_back(call);
      calls.compiled_backward.back().has_forward = false;
      calls.compiled_backward.back().has_backward = true;
    }
  }
  return calls;
}

}  // namespace mfuse::analysis
