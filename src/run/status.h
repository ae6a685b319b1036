// What the ranks say of their progress and their measurements. python/mfuse/run/session.py writes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace mfuse::run {

enum class Stage : std::uint8_t { kBefore, kAfter, kDone };

// The steps before fusing, or after.
struct Phase {
  std::optional<std::string> trace;
  bool is_stand_in = false;       // The trace is of an early step.
  std::optional<double> step_us;  // Without a profiler, and for inputs of the size that they had before fusing.
  bool sizes_vary = false;
  std::optional<double> batch;
  std::optional<double> peak_bytes;
  std::optional<double> resident_bytes;  // At the end of an optimizer step. The gradients are part of it.
  std::optional<double> gradient_bytes;
  std::optional<double> capacity_bytes;  // What this process holds, and what is free.
};

// Counts of the model's repeated blocks.
struct Coverage {
  std::optional<int> blocks;
  std::optional<int> captured;
  std::optional<int> replayed;
};

// Relative differences from the unfused model on one batch.
struct Gap {
  std::optional<double> gap;    // The fused model's.
  std::optional<double> noise;  // What rounding alone can make.
};

struct Comparison {
  std::optional<std::string> dtype;
  Gap loss;
  Gap gradients;
  std::optional<bool> agrees;
  std::optional<std::string> problem;  // Why none was made.
};

struct Status {
  int rank = 0;
  int world_size = 1;
  Stage stage = Stage::kBefore;
  bool has_exited = false;  // Before its measurements were over.
  int steps = 0;
  int steps_needed = 0;
  std::optional<std::string> model;
  std::optional<std::string> variable;  // The script's name for the model, and next for a torch.optim.AdamW.
  std::optional<std::string> adamw;
  std::optional<std::string> outcome;  // "kept", "slower", "failed", "refused" or "unfinished".
  std::string reason;
  std::optional<std::string> precision;            // That was given to mfuse.fuse.
  std::optional<int> fused_after;                  // A step's number.
  std::vector<std::pair<std::string, int>> fused;  // Counts by kind.
  Coverage coverage;
  std::optional<int> skipped;  // Counts of explain's records, as are the next two.
  std::optional<int> graph_breaks;
  std::optional<int> not_replayed;
  std::optional<Comparison> comparison;
  std::vector<std::string> notes;
  Phase before;
  Phase after;
};

// By rank. A file that cannot be read is passed over, and one of a later version is an InputError.
std::vector<Status> read_statuses(const std::filesystem::path& training_folder);

}  // namespace mfuse::run
