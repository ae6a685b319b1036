// What mfuse.profile adds to a trace. docs/formats.md gives the format.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace mfuse::analysis {

// The PATH of an annotation "module: PATH".
std::optional<std::string_view> module_path(std::string_view annotation);

// An annotation "mfuse::OP kind=KIND flops=F model_flops=M bytes=B backward module=PATH".
struct FusedOp {
  std::string_view name;  // "mfuse::OP"
  std::string_view kind;
  std::string_view module;
  std::optional<double> flops;
  std::optional<double> model_flops;
  std::optional<double> bytes;
  bool is_backward = false;

  // A region that mfuse has handed to Inductor. Its kernels are not ours, and no pattern is left in it.
  bool is_compiled() const { return name == "mfuse::compiled"; }
};

std::optional<FusedOp> parse_fused_op(std::string_view annotation);

// What an attention mask leaves of the scores.
struct Mask {
  double visible_share = 1;
  double window = 0;  // Above 0 if it is a causal sliding window and nothing else.
};

// The top-level key "mfuse".
struct Recording {
  std::string why_no_counters;
  std::optional<double> unprofiled_step_us;
  double labelled_share = 1;
  std::map<std::string, Mask, std::less<>> masks;  // By the path of a module that is called with it.

  // That of the module, or of the nearest one around it that has one. Null if there is none.
  const Mask* mask_in(std::string_view path) const;
};

// A newer version is an InputError.
Recording parse_recording(std::string_view json);

}  // namespace mfuse::analysis
