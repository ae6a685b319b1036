#include "run/status.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "common/errors.h"
#include "common/json.h"
#include "run/folder.h"

namespace mfuse::run {
namespace {

constexpr int kVersion = 1;

std::optional<int> count(const json::Value& object, std::string_view key) {
  const json::Value* value = json::member(object, key);
  return value != nullptr && value->IsInt() ? std::optional(value->GetInt()) : std::nullopt;
}

bool flag(const json::Value& object, std::string_view key) {
  const json::Value* value = json::member(object, key);
  return value != nullptr && value->IsTrue();
}

Phase read_phase(const json::Value* phase) {
  if (phase == nullptr) return {};
  return {.trace = json::string(*phase, "trace"),
          .is_stand_in = flag(*phase, "is_stand_in"),
          .step_us = json::number(*phase, "step_us"),
          .sizes_vary = flag(*phase, "sizes_vary"),
          .batch = json::number(*phase, "batch"),
          .peak_bytes = json::number(*phase, "peak_bytes"),
          .resident_bytes = json::number(*phase, "resident_bytes"),
          .gradient_bytes = json::number(*phase, "gradient_bytes"),
          .capacity_bytes = json::number(*phase, "capacity_bytes")};
}

Coverage read_coverage(const json::Value* coverage) {
  if (coverage == nullptr) return {};
  return {count(*coverage, "blocks"), count(*coverage, "captured"), count(*coverage, "replayed")};
}

Gap read_gap(const json::Value* gap) {
  if (gap == nullptr) return {};
  return {json::number(*gap, "gap"), json::number(*gap, "noise")};
}

std::optional<Comparison> read_comparison(const json::Value* comparison) {
  if (comparison == nullptr || !comparison->IsObject()) return std::nullopt;
  const std::optional<std::string> problem = json::string(*comparison, "problem");
  return Comparison{.dtype = json::string(*comparison, "dtype"),
                    .loss = read_gap(json::member(*comparison, "loss")),
                    .gradients = read_gap(json::member(*comparison, "gradients")),
                    .agrees = problem ? std::nullopt : std::optional(flag(*comparison, "agrees")),
                    .problem = problem};
}

Status read_status(const json::Value& root, const std::filesystem::path& folder) {
  if (count(root, "version") != kVersion) {
    throw InputError("the script's Python has loaded another version of mfuse than this command's");
  }
  const std::optional<std::string> stage = json::string(root, "stage");
  Status status{.rank = count(root, "rank").value_or(0),
                .world_size = count(root, "world_size").value_or(1),
                .has_exited = flag(root, "has_exited"),
                .steps = count(root, "steps").value_or(0),
                .steps_needed = count(root, "steps_needed").value_or(0),
                .model = json::string(root, "model"),
                .variable = json::string(root, "variable"),
                .adamw = json::string(root, "adamw"),
                .outcome = json::string(root, "outcome"),
                .reason = json::string(root, "reason").value_or(""),
                .precision = json::string(root, "precision"),
                .fused_after = count(root, "fused_after"),
                .coverage = read_coverage(json::member(root, "coverage")),
                .skipped = count(root, "skipped"),
                .graph_breaks = count(root, "graph_breaks"),
                .not_replayed = count(root, "not_replayed"),
                .comparison = read_comparison(json::member(root, "comparison")),
                .before = read_phase(json::member(root, "before")),
                .after = read_phase(json::member(root, "after"))};
  if (stage == "after") status.stage = Stage::kAfter;
  if (stage == "done") status.stage = Stage::kDone;
  for (Phase* phase : {&status.before, &status.after}) {
    if (phase->trace) phase->trace = (folder / *phase->trace).string();
  }
  if (const json::Value* fused = json::member(root, "fused"); fused != nullptr && fused->IsObject()) {
    for (const auto& kind : fused->GetObject()) {
      if (kind.value.IsInt()) status.fused.emplace_back(kind.name.GetString(), kind.value.GetInt());
    }
  }
  if (const json::Value* notes = json::member(root, "notes"); notes != nullptr && notes->IsArray()) {
    for (const json::Value& note : notes->GetArray()) {
      if (note.IsString()) status.notes.emplace_back(note.GetString());
    }
  }
  return status;
}

}  // namespace

std::vector<Status> read_statuses(const std::filesystem::path& training_folder) {
  std::vector<Status> statuses;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(training_folder / kRanks, ignored)) {
    if (entry.path().extension() != ".json") continue;
    std::ostringstream text;
    if (!(text << std::ifstream(entry.path()).rdbuf())) continue;
    statuses.push_back(read_status(json::parse(text.str(), entry.path().string()), training_folder));
  }
  std::ranges::sort(statuses, {}, &Status::rank);
  return statuses;
}

}  // namespace mfuse::run
