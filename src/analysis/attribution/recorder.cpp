#include "analysis/attribution/recorder.h"

#include "common/errors.h"
#include "common/format.h"
#include "common/json.h"
#include "common/text.h"

namespace mfuse::analysis {
namespace {

constexpr double kVersion = 1;

std::optional<double> amount(std::string_view text) {
  const std::optional<double> number = parse_number(text);
  return number && *number >= 0 && *number < 1e30 ? number : std::nullopt;
}

std::optional<double> share(const json::Value& object, std::string_view key) {
  const std::optional<double> number = json::number(object, key);
  return number && *number >= 0 && *number <= 1 ? number : std::nullopt;
}

void read_mask(const json::Value& entry, Recording& recording) {
  const json::Value* modules = json::member(entry, "modules");
  const std::optional<double> visible = share(entry, "visible_share");
  if (modules == nullptr || !modules->IsArray() || !visible) return;
  const double window = json::number(entry, "window").value_or(0);
  for (const json::Value& path : modules->GetArray()) {
    if (!path.IsString()) continue;
    recording.masks[path.GetString()] = {.visible_share = *visible, .window = window >= 1 ? window : 0};
  }
}

}  // namespace

const Mask* Recording::mask_in(std::string_view path) const {
  while (!masks.empty()) {
    if (const auto found = masks.find(path); found != masks.end()) return &found->second;
    if (path.empty()) break;
    const std::size_t dot = path.rfind('.');
    path = path.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  return nullptr;
}

std::optional<std::string_view> module_path(std::string_view annotation) {
  constexpr std::string_view kMark = "module: ";
  if (!annotation.starts_with(kMark) || annotation.size() == kMark.size()) return std::nullopt;
  return annotation.substr(kMark.size());
}

std::optional<FusedOp> parse_fused_op(std::string_view annotation) {
  if (!annotation.starts_with("mfuse::")) return std::nullopt;
  FusedOp op;
  constexpr std::string_view kModule = " module=";
  if (const std::size_t mark = annotation.find(kModule); mark != std::string_view::npos) {
    op.module = annotation.substr(mark + kModule.size());
    annotation = annotation.substr(0, mark);
  }
  op.name = annotation.substr(0, annotation.find(' '));
  for (const std::string_view field : split(annotation, ' ')) {
    const std::string_view value = field.substr(field.find('=') + 1);
    if (field == "backward") op.is_backward = true;
    if (field.starts_with("kind=")) op.kind = value;
    if (field.starts_with("flops=")) op.flops = amount(value);
    if (field.starts_with("model_flops=")) op.model_flops = amount(value);
    if (field.starts_with("bytes=")) op.bytes = amount(value);
  }
  return op;
}

Recording parse_recording(std::string_view json) {
  if (json.empty()) return {};
  const rapidjson::Document root = json::parse(json, "the key \"mfuse\"");
  if (const double version = json::number(root, "version").value_or(kVersion); version > kVersion) {
    throw InputError(
        formatted("it has version {} of mfuse's recording format, and this mfuse reads version {}: "
                  "upgrade mfuse",
                  version, kVersion));
  }
  Recording recording;
  if (const json::Value* counters = json::member(root, "counters")) {
    recording.why_no_counters = json::string(*counters, "unavailable").value_or("");
  }
  if (const std::optional<double> step = json::number(root, "unprofiled_step_us"); step && *step > 0) {
    recording.unprofiled_step_us = step;
  }
  recording.labelled_share = share(root, "labelled_share").value_or(1);
  if (const json::Value* masks = json::member(root, "masks"); masks != nullptr && masks->IsArray()) {
    for (const json::Value& entry : masks->GetArray()) read_mask(entry, recording);
  }
  return recording;
}

}  // namespace mfuse::analysis
