// What the names in a trace mean. PyTorch's and the runtime's spellings are here, and kernels' in kernel_names.cpp.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "analysis/attribution/kernel_names.h"
#include "trace/timeline/names.h"

namespace mfuse::analysis {

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts);
bool is_any(std::string_view text, std::initializer_list<std::string_view> choices);

// The parts of a step that are not the model's.
enum class Phase : std::uint8_t { kNone, kInput, kLoss, kClipping, kOptimizer, kCommunication };

std::string_view phase_name(Phase phase);

enum class Arithmetic : std::uint8_t { kNone, kGemm, kConvolution, kAttention };

// Of an op, an annotation or a Python call.
struct HostMeaning {
  Phase phase = Phase::kNone;
  Arithmetic arithmetic = Arithmetic::kNone;  // Set where the FLOPs follow from this op's shapes.
  bool is_backend : 1 = false;                // It carries out the convolution or attention that encloses it.
  bool is_call : 1 = false;                   // An ATen op or a compiled kernel, as opposed to a wrapper around some.
  bool is_engine : 1 = false;                 // Autograd's frame around a backward node.
  bool is_backward_node : 1 = false;
  bool wraps_node : 1 = false;  // That of a write to a view, which is made just after the writing op's own node.
  bool accumulates_gradient : 1 = false;
  bool is_clipping_op : 1 = false;
  bool is_user_code : 1 = false;
  bool is_host_collective : 1 = false;
  bool is_adam : 1 = false;
  bool is_muon : 1 = false;
  bool is_worker_loader : 1 = false;
  bool waits_for_gpu : 1 = false;  // Of a call to the runtime, as are the next.
  bool only_waits : 1 = false;     // It has no long work of its own, as cudaFree has.
  bool launches_graph : 1 = false;
};

// Reads each name once.
class Vocabulary {
 public:
  explicit Vocabulary(const trace::Names& names)
      : names_(names), host_(names.size()), purposes_(names.size()), gpu_(names.size()) {}

  const HostMeaning& host(trace::NameId name) const;
  Purpose purpose(trace::NameId op) const;
  const GpuMeaning& gpu(trace::NameId name) const;

 private:
  const trace::Names& names_;
  mutable std::vector<std::optional<HostMeaning>> host_;
  mutable std::vector<std::optional<Purpose>> purposes_;
  mutable std::vector<std::optional<GpuMeaning>> gpu_;
};

// "add" for "aten::add_".
std::string_view bare_op_name(std::string_view name);

// The innermost frame outside PyTorch of a stack "file(line): function;...". Empty if there is none.
std::string_view user_frame(std::string_view stack);

// One of Collective::kind's, from the name of a kernel, an op or a collective. Empty if it names none of them.
std::string_view collective_kind(std::string_view name);

// Bytes of an element of "c10::BFloat16" or "Float". 0 for what is no tensor's type.
int element_bytes(std::string_view type);

}  // namespace mfuse::analysis
