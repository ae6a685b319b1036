// Runs the user's command as if mfuse were not there: with the same streams, signals and exit status.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <string>
#include <vector>

namespace mfuse::run {

struct Ending {
  int status = 0;  // As a shell gives it.
  int signal = 0;  // The one that ended the command, if any.
  bool has_started = true;
};

// From its making on, signals wait to be passed on, and no longer end this process or those that it forks.
class Supervisor {
 public:
  Supervisor();

  // Returns when the command has ended.
  Ending run(const std::vector<std::string>& command) const;

  // Whether this child ended well. A signal that arrives meanwhile kills it.
  bool wait_for(pid_t child) const;

  // Ends this process in the same way.
  [[noreturn]] static void end_as(const Ending& ending);

 private:
  sigset_t awaited_{};
  sigset_t inherited_mask_{};
  bool ignored_children_ = false;
};

// What a program prints, if it ends well. Otherwise nothing.
std::string output_of(const std::vector<std::string>& command);

}  // namespace mfuse::run
