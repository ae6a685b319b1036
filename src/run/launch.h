// `mfuse run`, from its options to its exit status. docs/run.md is its manual.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace mfuse::run {

struct Request {
  std::vector<std::string> command;
  bool fuses = false;
  bool has_counters = true;
  bool watches = true;
  int warmup = 3;
  int steps = 4;  // That are timed.
  std::optional<std::string> model;
  std::optional<std::string> precision;  // As mfuse.fuse takes it.
  std::optional<std::filesystem::path> out;
  std::optional<double> peak_tflops;
};

// Ends this process as the command ends. `python` is one that has the mfuse package.
[[noreturn]] void launch(const Request& request, const std::filesystem::path& python);

}  // namespace mfuse::run
