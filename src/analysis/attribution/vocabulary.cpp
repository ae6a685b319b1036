#include "analysis/attribution/vocabulary.h"

#include <algorithm>
#include <array>
#include <string>

#include "common/text.h"

namespace mfuse::analysis {
namespace {

constexpr std::string_view kAten = "aten::";

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](std::string_view start) { return text.starts_with(start); });
}

// "function" of "file(line): function". Empty for any other name.
std::string_view function_of(std::string_view frame) {
  const std::size_t mark = frame.find("): ");
  return mark == std::string_view::npos ? std::string_view() : frame.substr(mark + 3);
}

bool is_user_frame(std::string_view frame) {
  return !function_of(frame).empty() && !starts_with_any(frame, {"<built-in", "<frozen", "torch/", "torch\\"}) &&
         !starts_with_any(frame, {"mfuse/", "triton/", "contextlib.py", "threading.py", "<mfuse"}) &&
         !contains_any(frame, {"-packages/torch/", "-packages\\torch\\", "-packages/mfuse/", "torchinductor"});
}

Phase phase_of_frame(std::string_view frame) {
  const std::string function = lowercase(function_of(frame));
  if (function == "__next__" && contains_any(frame, {"dataloader.py(", "data_loader.py("})) return Phase::kInput;
  if (is_any(function, {"get_batch", "next_batch", "load_batch"})) return Phase::kInput;
  if (contains_any(function, {"clip_grad"})) return Phase::kClipping;
  if (contains_any(function, {"loss", "cross_entropy"})) return Phase::kLoss;
  return Phase::kNone;
}

Phase phase_of(std::string_view name) {
  if (!function_of(name).empty()) return phase_of_frame(name);
  if (name.starts_with(kAten)) {
    if (contains_any(name, {"_loss", "cross_entropy", "kl_div"})) return Phase::kLoss;
    return contains_any(name, {"_amp_", "_fused_adam", "_fused_sgd"}) ? Phase::kOptimizer : Phase::kNone;
  }
  if (starts_with_any(name, {"Optimizer.step#", "Optimizer.zero_grad#"})) return Phase::kOptimizer;
  if (starts_with_any(name, {"c10d::", "_c10d_functional::", "symm_mem::", "record_param_comms", "gloo:", "mpi:"})) {
    return Phase::kCommunication;
  }
  if (starts_with_any(name, {"<", "nn.Module: ", "module: ", "mfuse::"})) return Phase::kNone;
  const bool loads = contains_any(lowercase(name), {"dataloader", "data_load", "data load", "load_data", "get_batch"});
  return loads ? Phase::kInput : Phase::kNone;
}

Arithmetic arithmetic_of(std::string_view name) {
  if (is_any(name, {"flash_attn::_flash_attn_forward", "flash_attn::_flash_attn_backward"})) {
    return Arithmetic::kAttention;
  }
  if (is_any(name, {"_C::cutlass_scaled_mm", "_C::cutlass_scaled_mm_azp", "sgl_kernel::fp8_scaled_mm",
                    "sgl_kernel::int8_scaled_mm", "sgl_kernel::fp8_blockwise_scaled_mm"})) {
    return Arithmetic::kGemm;
  }
  if (!name.starts_with(kAten)) return Arithmetic::kNone;
  const std::string_view op = bare_op_name(name);
  if (is_any(op, {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "_addmm_activation", "_scaled_mm",
                  "_scaled_mm_v2", "_int_mm", "_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"})) {
    return Arithmetic::kGemm;
  }
  if (is_any(op, {"convolution", "_convolution", "convolution_backward", "cudnn_convolution_backward"})) {
    return Arithmetic::kConvolution;
  }
  const bool attends = (op.starts_with("_scaled_dot_product_") && !contains_any(op, {"_math"})) ||
                       starts_with_any(op, {"_flash_attention_", "_efficient_attention_"});
  return attends ? Arithmetic::kAttention : Arithmetic::kNone;
}

HostMeaning read_host_name(std::string_view name) {
  HostMeaning meaning{.phase = phase_of(name), .arithmetic = arithmetic_of(name)};
  const bool is_aten = name.starts_with(kAten);
  meaning.is_backend = is_aten && contains_any(name, {"conv", "attention"});
  meaning.is_call = is_aten || name.starts_with("triton_");
  meaning.is_engine = name.starts_with("autograd::engine::evaluate_function");
  meaning.accumulates_gradient = name.ends_with("::AccumulateGrad");
  const std::string_view unnumbered = name.substr(0, name.find_last_not_of("0123456789") + 1);
  meaning.wraps_node = name.ends_with("torch::autograd::CopySlices");
  meaning.is_backward_node = meaning.is_engine || meaning.accumulates_gradient || unnumbered.ends_with("Backward");
  meaning.is_clipping_op = is_any(name, {"aten::_foreach_norm", "aten::_foreach_mul_"});
  meaning.is_user_code = is_user_frame(name);
  meaning.is_host_collective = starts_with_any(name, {"gloo:", "mpi:"});
  meaning.is_adam = starts_with_any(name, {"Optimizer.step#Adam.", "Optimizer.step#AdamW."});
  meaning.is_muon = name.starts_with("Optimizer.step#Muon.");
  meaning.is_worker_loader = name.starts_with("enumerate(DataLoader)#_MultiProcessing");
  meaning.only_waits = name.starts_with("cu") &&
                       (contains_any(name, {"Synchronize"}) || is_any(name, {"cudaMemcpy", "cudaMemcpyWithStream"}));
  meaning.waits_for_gpu = meaning.only_waits || name == "cudaFree";
  meaning.launches_graph = starts_with_any(name, {"cudaGraphLaunch", "cuGraphLaunch"});
  return meaning;
}

}  // namespace

bool contains_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts, [&](std::string_view part) { return text.find(part) != std::string_view::npos; });
}

bool is_any(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

std::string_view phase_name(Phase phase) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"", "input", "loss", "clipping", "optimizer", "communication"});
  return kNames.at(static_cast<std::size_t>(phase));
}

const HostMeaning& Vocabulary::host(trace::NameId name) const {
  std::optional<HostMeaning>& known = host_[name];
  if (!known) known = read_host_name(names_[name]);
  return *known;
}

Purpose Vocabulary::purpose(trace::NameId op) const {
  std::optional<Purpose>& known = purposes_[op];
  if (!known) known = purpose_of_op(names_[op]);
  return *known;
}

const GpuMeaning& Vocabulary::gpu(trace::NameId name) const {
  std::optional<GpuMeaning>& known = gpu_[name];
  if (!known) known = read_gpu_name(names_[name]);
  return *known;
}

std::string_view bare_op_name(std::string_view name) {
  if (!name.starts_with(kAten)) return name;
  name.remove_prefix(kAten.size());
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

std::string_view user_frame(std::string_view stack) {
  for (const std::string_view frame : split(stack, ';')) {
    if (is_user_frame(trimmed(frame))) return trimmed(frame);
  }
  return {};
}

std::string_view collective_kind(std::string_view name) {
  std::string letters = lowercase(name);
  std::erase(letters, '_');
  if (contains_any(letters, {"allreduce", "crossdevicereduce"})) return "all_reduce";
  if (contains_any(letters, {"allgather"})) return "all_gather";
  if (contains_any(letters, {"reducescatter"})) return "reduce_scatter";
  if (contains_any(letters, {"alltoall", "dispatch", "combine"})) return "all_to_all";
  if (contains_any(letters, {"broadcast"})) return "broadcast";
  if (contains_any(letters, {"send", "recv", "ptop"})) return "send_recv";
  for (const std::string_view kind : {"barrier", "reduce", "gather", "scatter"}) {
    if (contains_any(letters, {kind})) return kind;
  }
  return {};
}

int element_bytes(std::string_view type) {
  if (type.starts_with("c10::")) type.remove_prefix(5);
  const std::string name = lowercase(type);
  if (is_any(name, {"bfloat16", "half", "short int", "short"})) return 2;
  if (is_any(name, {"float", "int", "unsigned int"})) return 4;
  if (is_any(name, {"double", "long int", "long", "long long", "__int64", "complex<float>", "complexfloat"})) return 8;
  if (starts_with_any(name, {"float8", "float4"}) ||
      is_any(name, {"bool", "unsigned char", "signed char", "byte", "char"})) {
    return 1;
  }
  return 0;
}

}  // namespace mfuse::analysis
