// Forks a process that cannot outlive this one.
#pragma once

#include <sys/prctl.h>
#include <sys/types.h>
#include <unistd.h>

#include <csignal>

namespace mfuse::run {

// Returns what fork() does. The child is killed when this process ends, even by SIGKILL, which cannot be passed on.
inline pid_t bound_fork() {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);  // The kernel sends no signal for a death before the request.
  }
  return child;
}

}  // namespace mfuse::run
