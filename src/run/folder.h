// A run's folder, which the script's processes and this one share. python/mfuse/run/status.py is the other side.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace mfuse::run {

inline constexpr std::string_view kRanks = ".ranks";          // Holds each rank's status.
inline constexpr std::string_view kTorchMark = ".torch";      // Some process has imported PyTorch.
inline constexpr std::string_view kElsewhere = ".elsewhere";  // Names the folder of the job's first rank.

// A new folder in `parent`, which no other run has. It is an InputError if none can be made.
std::filesystem::path make_run_folder(const std::filesystem::path& parent);

// A command may train several times. Nothing if training `number`, counted from 1, has not begun.
std::optional<std::filesystem::path> training_folder(const std::filesystem::path& run_folder, int number);

// Removes what only served the processes, and the folder too if nothing else is in it.
void tidy_up(const std::filesystem::path& run_folder);

// The path as the user would type it here.
std::string shown(const std::filesystem::path& path);

}  // namespace mfuse::run
