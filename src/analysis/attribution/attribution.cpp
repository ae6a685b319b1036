#include "analysis/attribution/attribution.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "analysis/attribution/recorder.h"

namespace mfuse::analysis {
namespace {

using trace::kNone;
using trace::ThreadId;

// A value, and the start of the event that set it: of several, the latest is the innermost.
template <class T>
struct Mark {
  T value;
  Nanoseconds since = -1;
};

// What holds inside an event. Each starts from its parent's.
struct Scope {
  Mark<std::uint32_t> module{kNone};
  Mark<Phase> phase{Phase::kNone};
  trace::NameId source = trace::kNoName;

  std::uint32_t fused = kNone;
  bool fused_has_flops = false;
  bool fused_is_backward = false;

  std::uint32_t op = kNone;
  std::uint32_t call = kNone;
  std::uint32_t arithmetic = kNone;  // The enclosing convolution or attention.
  std::uint32_t node = kNone;        // An index into Sweep::nodes_.
  bool is_recomputed = false;
};

// Walks events that are in order of thread and start, and keeps the scopes of those that are open. Ops, annotations
// and Python calls each get their own, because one kind does not nest in another: an annotation starts inside the call
// to `__enter__`, and outlives it.
template <class Event>
class Nest {
 public:
  explicit Nest(const std::deque<Event>& events) : next_(events.begin()), end_(events.end()) {}

  // `enter(event, index, scope)` is called for each event that has started by then. Time must not go back.
  template <class Enter>
  const Scope& at(ThreadId thread, Interval moment, Enter enter) {
    for (; next_ != end_ && std::tie(next_->thread, next_->start) <= std::tie(thread, moment.start); ++next_) {
      Scope scope = leave_until(next_->thread, *next_);
      // An asynchronous range must not keep its parent open.
      const Nanoseconds end = open_.empty() ? next_->end : std::min(next_->end, open_.back().first);
      enter(*next_, index_++, scope);
      open_.emplace_back(end, scope);
    }
    return leave_until(thread, moment);
  }

 private:
  const Scope& leave_until(ThreadId thread, Interval moment) {
    static const Scope kOutermost;
    if (thread != thread_) open_.clear();
    thread_ = thread;
    while (!open_.empty() && open_.back().first <= moment.start && open_.back().first < moment.end) open_.pop_back();
    return open_.empty() ? kOutermost : open_.back().second;
  }

  typename std::deque<Event>::const_iterator next_;
  typename std::deque<Event>::const_iterator end_;
  std::uint32_t index_ = 0;
  ThreadId thread_ = 0;
  std::vector<std::pair<Nanoseconds, Scope>> open_;
};

// A forward op that may have made a node of the autograd graph.
struct Forward {
  std::uint32_t sequence_number = 0;
  ThreadId thread = 0;
  Nanoseconds start = 0;
  Origin origin;

  auto key() const { return std::tuple(bool{origin.is_recomputed}, sequence_number, start); }
};

struct Node {
  std::uint32_t op = 0;
  bool is_nested = false;  // In another, as those of a reentrant checkpoint's recomputed graph are.
};

// A moment on the host whose origin is wanted.
struct Probe {
  Nanoseconds start = 0;
  ThreadId thread = 0;
  std::uint32_t work = kNone;  // None for a sync.
  std::uint32_t call = kNone;  // None for work that names its op but has no launch.
  std::uint32_t node = kNone;
};

class Sweep {
 public:
  Sweep(const trace::Timeline& timeline, const Vocabulary& vocabulary)
      : timeline_(timeline),
        vocabulary_(vocabulary),
        ops_(timeline.ops),
        annotations_(timeline.annotations),
        frames_(timeline.python_calls),
        launches_kernels_(timeline.threads.size()) {
    found_.modules.has_paths = std::ranges::any_of(timeline.annotations, [&](const trace::Op& range) {
      return module_path(timeline.names[range.name]).has_value();
    });
  }

  Attribution run() && {
    std::vector<Probe> probes = make_probes();
    for (Probe& probe : probes) visit(probe);
    // Forward ops that launch nothing may come after the last probe.
    ops_at(kNone, {});
    std::ranges::sort(forwards_, {}, &Forward::key);
    const std::vector<std::uint32_t> forward_of = link_nodes();
    for (const Probe& probe : probes) {
      if (probe.work != kNone && probe.node != kNone && forward_of[probe.node] != kNone) {
        inherit(forwards_[forward_of[probe.node]].origin, nodes_[probe.node], found_.origins[probe.work]);
      }
    }
    std::ranges::sort(found_.syncs, {}, &Sync::end);
    collect_ranges();
    return std::move(found_);
  }

 private:
  std::vector<Probe> make_probes() {
    std::vector<Probe> probes;
    probes.reserve(timeline_.gpu_work.size());
    found_.origins.resize(timeline_.gpu_work.size());
    found_.launched.reserve(timeline_.gpu_work.size());
    std::unordered_multimap<std::uint32_t, std::uint32_t> lost_launches;
    std::uint32_t index = 0;
    for (const trace::GpuWork& work : timeline_.gpu_work) {
      found_.launched.push_back(work.start);
      if (work.launch != kNone) {
        const trace::ApiCall& call = timeline_.calls[work.launch];
        probes.push_back({call.start, call.thread, index, work.launch});
        if (work.kind == trace::GpuWork::Kind::kKernel) launches_kernels_[call.thread] = true;
      } else if (work.external_id != kNone && work.external_id != 0) {
        lost_launches.emplace(work.external_id, index);
      }
      ++index;
    }
    for (const trace::Op& op : timeline_.ops) {
      if (lost_launches.empty()) break;
      const auto [first, last] = lost_launches.equal_range(op.external_id);
      for (auto entry = first; entry != last; ++entry) probes.push_back({op.start, op.thread, entry->second});
      lost_launches.erase(first, last);
    }
    index = 0;
    for (const trace::ApiCall& call : timeline_.calls) {
      if (vocabulary_.host(call.name).waits_for_gpu && launches_kernels_[call.thread]) {
        probes.push_back({call.start, call.thread, kNone, index});
      }
      ++index;
    }
    std::ranges::sort(probes, {}, [](const Probe& probe) { return std::pair(probe.thread, probe.start); });
    return probes;
  }

  void visit(Probe& probe) {
    const Interval moment{probe.start, probe.call == kNone ? probe.start : timeline_.calls[probe.call].end};
    const Scope& ops = ops_at(probe.thread, moment);
    bool is_placed = false;
    const Origin origin = origin_at(probe.thread, moment, ops, is_placed);
    if (probe.work == kNone) {
      // A copy to pageable memory does its waiting before the call that synchronises, so the whole op counts.
      const Nanoseconds start = ops.op != kNone && ops.call != kNone ? timeline_.ops[ops.op].start : moment.start;
      found_.syncs.push_back({{start, moment.end}, origin});
      return;
    }
    found_.origins[probe.work] = origin;
    found_.launched[probe.work] = moment.start;
    if (!is_placed) probe.node = ops.node;
  }

  // `is_placed` tells that a module or phase was entered inside the backward node, so that its forward op has no say.
  Origin origin_at(ThreadId thread, Interval moment, const Scope& ops, bool& is_placed) {
    const Scope& ranges = annotations_.at(thread, moment, [&](auto&&... event) { enter_annotation(event...); });
    const Scope& frames = frames_.at(thread, moment, [&](auto&&... event) { enter_frame(event...); });
    const Mark<std::uint32_t> module = ranges.module.value != kNone ? ranges.module : frames.module;
    const Mark<Phase> phase = std::ranges::max({ops.phase, ranges.phase, frames.phase}, {}, &Mark<Phase>::since);

    Origin origin{.op = ops.op, .call = ops.call, .fused = ranges.fused, .module = module.value};
    origin.source = frames.source != trace::kNoName ? frames.source : ops.source;
    origin.phase = phase.since >= module.since ? phase.value : Phase::kNone;
    origin.is_known = true;
    origin.in_backward = ops.node != kNone || ranges.fused_is_backward;
    origin.is_recomputed = ops.is_recomputed;
    if (!origin.in_backward && origin.module == kNone && origin.phase == Phase::kNone && ops.call != kNone &&
        vocabulary_.host(timeline_.ops[ops.call].name).is_clipping_op) {
      origin.phase = Phase::kClipping;
    }
    is_placed = ops.node != kNone && std::max(module.since, phase.since) >= timeline_.ops[nodes_[ops.node].op].start &&
                origin.phase != Phase::kLoss;
    return origin;
  }

  const Scope& ops_at(ThreadId thread, Interval moment) {
    return ops_.at(thread, moment, [&](auto&&... event) { enter_op(event...); });
  }

  void enter_op(const trace::Op& op, std::uint32_t index, Scope& scope) {
    const HostMeaning& meaning = vocabulary_.host(op.name);
    if (meaning.phase != Phase::kNone) scope.phase = {meaning.phase, op.start};
    if (const trace::NameId stack = timeline_.details(op).call_stack; stack != trace::kNoName) scope.source = stack;

    // A name alone decides only for ops without a number: a custom function may itself be called "ScaleBackward".
    const bool is_node =
        meaning.is_engine || op.forward_thread > 0 || (meaning.is_backward_node && op.sequence_number == kNone);
    const bool is_engines_own = scope.node != kNone && nodes_[scope.node].op == scope.op &&
                                vocabulary_.host(timeline_.ops[scope.op].name).is_engine && !meaning.is_engine;
    if (is_node && !is_engines_own) {
      nodes_.push_back({index, scope.node != kNone});
      scope.node = static_cast<std::uint32_t>(nodes_.size() - 1);
      scope.call = kNone;
      scope.is_recomputed = false;
    }
    if (meaning.is_call && scope.call == kNone) scope.call = index;

    // SDPA's op has the layout and the causal flag in one place for all the backends below it.
    const bool is_attention_backend = meaning.arithmetic == Arithmetic::kAttention && scope.arithmetic != kNone;
    if (meaning.arithmetic > Arithmetic::kGemm && !is_attention_backend) scope.arithmetic = index;
    scope.op = meaning.is_backend && scope.arithmetic != kNone ? scope.arithmetic : index;

    if (!is_node && op.sequence_number != kNone) note_forward(op, scope);
  }

  void note_forward(const trace::Op& op, Scope& scope) {
    // An op gets a number only while gradients are on, which in the backward pass means recomputation.
    if (scope.node != kNone) scope.is_recomputed = true;
    bool is_placed = false;
    const Forward forward{op.sequence_number, op.thread, op.start, origin_at(op.thread, op, scope, is_placed)};
    if (forward.origin.module != kNone) found_.modules.note_op(forward.origin.module, op);
    // Ops show the next free number until one of them takes it.
    if (!forwards_.empty() && forwards_.back().thread == op.thread &&
        forwards_.back().sequence_number == op.sequence_number) {
      forwards_.pop_back();
    }
    forwards_.push_back(forward);
  }

  void enter_annotation(const trace::Op& range, std::uint32_t index, Scope& scope) {
    const std::string_view name = timeline_.names[range.name];
    const Phase phase = vocabulary_.host(range.name).phase;
    if (phase != Phase::kNone) scope.phase = {phase, range.start};
    if (const auto path = module_path(name)) enter_module(*path, range.start, scope);
    const std::optional<FusedOp> fused = parse_fused_op(name);
    if (!fused) return;
    if (!fused->module.empty()) enter_module(fused->module, range.start, scope);
    if (fused->kind == "loss") scope.phase = {Phase::kLoss, range.start};
    if (fused->kind == "optimizer") scope.phase = {Phase::kOptimizer, range.start};
    scope.fused_is_backward |= fused->is_backward;
    if (!scope.fused_has_flops && (scope.fused == kNone || fused->flops || fused->bytes)) {
      scope.fused = index;
      scope.fused_has_flops = fused->flops.has_value();
    }
  }

  void enter_frame(const trace::PythonCall& frame, std::uint32_t /*index*/, Scope& scope) {
    if (frame.is_module) {
      const std::string_view name = timeline_.names[frame.name];
      if (!found_.modules.has_paths) enter_module(trimmed_class(name), frame.start, scope);
      return;
    }
    const HostMeaning& meaning = vocabulary_.host(frame.name);
    if (meaning.phase != Phase::kNone) scope.phase = {meaning.phase, frame.start};
    if (meaning.is_user_code) scope.source = frame.name;
  }

  static std::string_view trimmed_class(std::string_view frame) {
    constexpr std::string_view kMark = "nn.Module: ";
    return frame.starts_with(kMark) ? frame.substr(kMark.size()) : frame;
  }

  void enter_module(std::string_view name, Nanoseconds start, Scope& scope) {
    scope.module = {found_.modules.note_call(name, scope.module.value, start), start};
  }

  // The index in `forwards_` of each node's forward op.
  std::vector<std::uint32_t> link_nodes() const {
    std::vector<std::uint32_t> forward_of(nodes_.size(), kNone);
    for (std::size_t index = 0; index < nodes_.size(); ++index) {
      const trace::Op& op = timeline_.ops[nodes_[index].op];
      if (op.sequence_number != kNone) {
        forward_of[index] = find_forward(nodes_[index], op);
      } else if (index > 0 && timeline_.ops[nodes_[index - 1].op].thread == op.thread &&
                 vocabulary_.host(op.name).accumulates_gradient) {
        forward_of[index] = forward_of[index - 1];  // Autograd runs it as soon as the gradient has been made.
      }
    }
    return forward_of;
  }

  std::uint32_t find_forward(const Node& node, const trace::Op& op) const {
    // Each thread counts for itself. Where several run forward passes, the profiler's arrows tell which is meant.
    const auto link = std::ranges::lower_bound(timeline_.backward_links, node.op, {}, &trace::BackwardLink::backward);
    const bool has_link = link != timeline_.backward_links.end() && link->backward <= node.op + 1;
    constexpr int kMostThreads = 64;

    const std::uint32_t number = op.sequence_number - (vocabulary_.host(op.name).wraps_node ? 1 : 0);
    const auto wanted = std::tuple(node.is_nested, number, op.start);
    auto later = std::ranges::upper_bound(forwards_, wanted, {}, &Forward::key);
    std::uint32_t found = kNone;
    for (int tries = 0; tries < kMostThreads && later != forwards_.begin(); ++tries) {
      const Forward& forward = *--later;
      if (forward.sequence_number != number || forward.origin.is_recomputed != node.is_nested) break;
      const auto index = static_cast<std::uint32_t>(later - forwards_.begin());
      if (!has_link || timeline_.ops[link->forward].thread == forward.thread) return index;
      if (found == kNone) found = index;
    }
    return found;
  }

  void inherit(const Origin& forward, const Node& node, Origin& origin) const {
    origin.module = forward.module;
    if (origin.phase != Phase::kLoss) origin.phase = forward.phase;
    if (forward.source != trace::kNoName) origin.source = forward.source;
    const bool accumulates = vocabulary_.host(timeline_.ops[node.op].name).accumulates_gradient;
    if (forward.call != kNone && !origin.is_recomputed && !accumulates) {
      origin.call = forward.call;
      origin.has_forward = true;
    }
  }

  void collect_ranges() {
    std::vector<Interval> waits;
    const auto note_wait = [&](const auto& event) {
      if (launches_kernels_[event.thread] && vocabulary_.host(event.name).phase == Phase::kInput) {
        waits.push_back(event);
      }
    };
    std::ranges::for_each(timeline_.python_calls, note_wait);
    // Older profilers wrote annotations as ops.
    for (const auto* events : {&timeline_.annotations, &timeline_.ops}) {
      for (const trace::Op& event : *events) {
        note_wait(event);
        const HostMeaning& meaning = vocabulary_.host(event.name);
        if (meaning.is_host_collective) found_.host_collectives.push_back(&event);
        found_.optimizer_is_adam |= meaning.is_adam;
        found_.loads_in_workers |= meaning.is_worker_loader;
      }
    }
    for (const trace::ApiCall& call : timeline_.calls) {
      if (call.duration() > kLongCall && launches_kernels_[call.thread] &&
          !vocabulary_.host(call.name).launches_graph) {
        found_.long_calls.push_back(&call);
      }
    }
    std::ranges::sort(found_.long_calls, {}, &trace::ApiCall::start);
    found_.input_waits = IntervalSet(std::move(waits));
    std::ranges::sort(found_.host_collectives, {}, &trace::Op::start);
  }

  const trace::Timeline& timeline_;
  const Vocabulary& vocabulary_;
  Nest<trace::Op> ops_;
  Nest<trace::Op> annotations_;
  Nest<trace::PythonCall> frames_;
  std::vector<bool> launches_kernels_;
  std::deque<Forward> forwards_;
  std::deque<Node> nodes_;
  Attribution found_;
};

}  // namespace

Attribution attribute(const trace::Timeline& timeline, const Vocabulary& vocabulary) {
  return Sweep(timeline, vocabulary).run();
}

}  // namespace mfuse::analysis
