#include "analysis/costs/workload.h"

#include <algorithm>
#include <span>
#include <unordered_map>

#include "analysis/attribution/recorder.h"
#include "analysis/study.h"

namespace mfuse::analysis {
namespace {

using trace::GpuWork;
using trace::kNone;
using Kind = Workload::Kind;

// Work that has an op or a fused op in common: that one's index, and the work's.
using Member = std::pair<std::uint32_t, std::uint32_t>;
using Group = std::span<const Member>;

class Weigher {
 public:
  explicit Weigher(const Study& study)
      : study_(study),
        timeline_(study.timeline),
        vocabulary_(study.vocabulary),
        costs_(study.costs),
        origins_(study.attribution.origins) {}

  Workloads weigh() && {
    found_.of.reserve(origins_.size());
    for (const Kind kind : classify(study_)) {
      found_.of.push_back(without_op(timeline_.gpu_work[found_.of.size()], kind));
    }
    each_group(&Origin::op, [&](Group group) { weigh_op(timeline_.ops[group.front().first], group); });
    each_group(&Origin::fused, [&](Group group) { weigh_fused(timeline_.annotations[group.front().first], group); });
    estimate_lost_launches();
    sum_unknown(study_.steps);
    sum_unknown_kernels(study_.steps);
    return std::move(found_);
  }

 private:
  double duration(std::uint32_t index) const {
    return static_cast<double>(std::max<Nanoseconds>(timeline_.gpu_work[index].duration(), 1));
  }

  Workload without_op(const GpuWork& work, Kind kind) const {
    const trace::GpuDetails& details = timeline_.details(work);
    Workload load{.kind = kind};
    load.knows_flops = !load.is_arithmetic() && kind != Kind::kUnknown;
    if (details.bytes) {
      const bool reads_too = work.kind == GpuWork::Kind::kCopy && load.kind == Kind::kStreaming;
      load.bytes = static_cast<float>(*details.bytes) * (reads_too ? 2.0F : 1.0F);
      load.knows_bytes = true;
    }
    return load;
  }

  template <class Visit>
  void each_group(std::uint32_t Origin::* owner, Visit visit) const {
    std::vector<Member> members;
    for (std::uint32_t index = 0; index < origins_.size(); ++index) {
      const bool computes =
          timeline_.gpu_work[index].kind == GpuWork::Kind::kKernel && found_.of[index].kind != Kind::kCommunication;
      if (computes && origins_[index].*owner != kNone) members.emplace_back(origins_[index].*owner, index);
    }
    std::ranges::sort(members);
    for (auto first = members.begin(); first != members.end();) {
      const auto last = std::find_if(first, members.end(), [&](Member other) { return other.first != first->first; });
      visit(Group(first, last));
      first = last;
    }
  }

  bool has_arithmetic(Group group) const {
    return std::ranges::any_of(group, [&](Member member) { return found_.of[member.second].is_arithmetic(); });
  }

  // For an op that is known to multiply, and whose kernels' names do not say which of them does.
  void take_longest_as(Kind kind, Group group) {
    if (has_arithmetic(group)) return;
    Workload& load = found_.of[std::ranges::max(group, {}, [&](Member m) { return duration(m.second); }).second];
    load.kind = kind;
    load.knows_flops = false;
  }

  // Calls `take(load, origin, share)` for the kernels that do the arithmetic or, if none does, for all, by their time.
  template <class Take>
  void share_out(Group group, Take take) {
    const bool only_arithmetic = has_arithmetic(group);
    const auto weight = [&](Member member) {
      return !only_arithmetic || found_.of[member.second].is_arithmetic() ? duration(member.second) : 0.0;
    };
    double total = 0;
    for (const Member& member : group) total += weight(member);
    for (const Member& member : group) take(found_.of[member.second], origins_[member.second], weight(member) / total);
  }

  void spread(Group group, std::optional<double> flops, double model_flops, std::optional<double> bytes) {
    share_out(group, [&](Workload& load, const Origin& origin, double share) {
      if (flops && load.is_arithmetic()) {
        load.flops = static_cast<float>(*flops * share);
        load.model_flops = origin.is_recomputed ? 0 : static_cast<float>(model_flops * share);
        load.knows_flops = true;
      }
      if (bytes && load.kind != Kind::kUnknown) {
        load.bytes = static_cast<float>(*bytes * share);
        load.knows_bytes = true;
      }
    });
  }

  void weigh_op(const trace::Op& op, Group group) {
    const OpCost& cost = costs_.of(op);
    const Arithmetic arithmetic = vocabulary_.host(op.name).arithmetic;
    if (arithmetic != Arithmetic::kNone) {
      const Kind kind = arithmetic == Arithmetic::kAttention ? Kind::kAttention : Kind::kGemm;
      take_longest_as(kind, group);
      for (const Member& member : group) {
        if (found_.of[member.second].is_arithmetic()) found_.of[member.second].kind = kind;
      }
    } else if (cost.flops && has_arithmetic(group)) {
      found_.other_gemm_flops += *cost.flops;
    }
    for (const Member& member : group) found_.of[member.second].dtype = cost.dtype;
    spread(group, cost.flops, cost.model_flops.value_or(0), cost.bytes);
  }

  void weigh_fused(const trace::Op& range, Group group) {
    const FusedOp op = parse_fused_op(timeline_.names[range.name]).value_or(FusedOp{});
    const bool is_gemm = op.name.ends_with("mm");
    if (is_gemm || op.model_flops > 0) {
      take_longest_as(op.kind == "attention" ? Kind::kAttention : Kind::kGemm, group);
    }
    const bool lacks_op = std::ranges::any_of(group, [&](Member member) {
      return found_.of[member.second].kind == Kind::kGemm && !found_.of[member.second].knows_flops;
    });
    if (lacks_op && op.kind != "attention") found_.other_gemm_flops += op.flops.value_or(0);
    // The op around it is then a whole block's, whose input may be wider than the GEMM's operands.
    const Dtype dtype = op.name == "fp8_mm" ? Dtype::kFp8 : Dtype::kUnknown;
    for (const Member& member : lacks_op ? group : Group()) found_.of[member.second].dtype = dtype;
    spread(group, op.flops, op.model_flops.value_or(op.flops.value_or(0)), op.bytes);
  }

  // If the trace lacks a GEMM's launch, its FLOPs are estimated from other kernels of the same name.
  void estimate_lost_launches() {
    struct Namesakes {
      double time = 0;
      double flops = 0;
      double model_flops = 0;
      Dtype dtype = Dtype::kUnknown;
    };
    std::unordered_map<trace::NameId, Namesakes> by_name;
    for (std::uint32_t index = 0; index < origins_.size(); ++index) {
      const Workload& load = found_.of[index];
      if (!load.is_arithmetic() || !load.knows_flops) continue;
      Namesakes& sum = by_name[timeline_.gpu_work[index].name];
      sum = {sum.time + duration(index), sum.flops + load.flops, sum.model_flops + load.model_flops, load.dtype};
    }
    for (std::uint32_t index = 0; index < origins_.size(); ++index) {
      Workload& load = found_.of[index];
      if (load.knows_flops || !load.is_arithmetic() || origins_[index].is_known) continue;
      const auto namesakes = by_name.find(timeline_.gpu_work[index].name);
      if (namesakes == by_name.end()) continue;
      const double share = duration(index) / namesakes->second.time;
      load.flops = static_cast<float>(namesakes->second.flops * share);
      load.model_flops = static_cast<float>(namesakes->second.model_flops * share);
      load.dtype = namesakes->second.dtype;
      load.knows_flops = true;
    }
  }

  void sum_unknown(const Steps& steps) {
    for (const std::uint32_t index : steps.work) {
      const Workload& load = found_.of[index];
      if (!load.is_arithmetic()) continue;
      const double time = duration(index);
      found_.arithmetic_time += time;
      if (load.knows_flops) continue;
      found_.unknown_time += time;
      const std::uint32_t op = origins_[index].op;
      if (op == kNone || vocabulary_.host(timeline_.ops[op].name).arithmetic == Arithmetic::kNone) {
        if (load.kind == Kind::kGemm) found_.gemms_without_op += time;
      } else if (costs_.of(timeline_.ops[op]).elements == 0) {
        found_.time_without_shapes += time;
      }
      if (found_.longest_unknown == kNone || time > duration(found_.longest_unknown)) found_.longest_unknown = index;
    }
  }

  void sum_unknown_kernels(const Steps& steps) {
    IntervalSet arithmetic;
    for (const std::uint32_t index : steps.work) {
      if (found_.of[index].is_arithmetic()) arithmetic.append(timeline_.gpu_work[index]);
    }
    std::unordered_map<trace::NameId, double> by_name;
    double most = 0;
    for (const std::uint32_t index : steps.work) {
      if (found_.of[index].kind != Kind::kUnknown) continue;
      const GpuWork& work = timeline_.gpu_work[index];
      const double filled = std::min(study_.hardware.blocks_per_sm(timeline_.details(work)).value_or(1), 1.0);
      found_.unknown_kernel_time += duration(index);
      found_.room_for_flops += filled * static_cast<double>(work.duration() - arithmetic.length_within(work));
      const double time = by_name[work.name] += duration(index);
      if (time > most) found_.longest_unknown_kernel = index;
      most = std::max(most, time);
    }
  }

  const Study& study_;
  const trace::Timeline& timeline_;
  const Vocabulary& vocabulary_;
  const OpCosts& costs_;
  const std::vector<Origin>& origins_;
  Workloads found_;
};

}  // namespace

Workloads weigh(const Study& study) { return Weigher(study).weigh(); }

}  // namespace mfuse::analysis
