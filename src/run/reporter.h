// The process that follows a run's folder. Being one of its own, it can fail or run out of memory and harm nothing.
#pragma once

#include <sys/types.h>

#include <filesystem>

#include "analysis/analyze.h"
#include "run/child.h"

namespace mfuse::run {

class Reporter {
 public:
  Reporter(const std::filesystem::path& run_folder, const analysis::Options& options);

  // Returns when all has been said and written.
  void finish(const Ending& ending, const Supervisor& supervisor) const;

 private:
  pid_t pid_ = -1;
  int pipe_ = -1;  // Takes the command's ending.
};

}  // namespace mfuse::run
