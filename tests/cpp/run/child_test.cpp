// The supervisor's start on a machine so busy that each new process is late.
#include "run/child.h"

#include <gtest/gtest.h>
#include <poll.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <thread>

#include "run/bound_fork.h"

namespace mfuse::run {
namespace {

using namespace std::chrono_literals;

constexpr int kPatienceMs = 20'000;

void be_late() { std::this_thread::sleep_for(100ms); }

// What the job and its descendants print, with "LEFT BEHIND" at the end if one of them lives on.
std::string printed_by(const auto& job) {
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe(ends.data()), 0);
  const pid_t leader = fork();
  if (leader == 0) {
    setsid();
    dup2(ends[1], STDOUT_FILENO);
    pthread_atfork(be_late, nullptr, be_late);
    job();
    _exit(0);
  }
  close(ends[1]);
  std::string printed;
  pollfd readable{.fd = ends[0], .events = POLLIN, .revents = 0};
  for (char each = 0; poll(&readable, 1, kPatienceMs) > 0 && read(ends[0], &each, 1) == 1;) printed += each;
  if (readable.revents == 0) printed += "LEFT BEHIND";
  close(ends[0]);
  kill(-leader, SIGKILL);
  waitpid(leader, nullptr, 0);
  return printed;
}

std::string printed_under_a_supervisor(const std::string& script) {
  return printed_by([&] { Supervisor().run({"sh", "-c", script}); });
}

TEST(BoundFork, EndsAChildWhoseParentDiedBeforeItRan) {
  const auto fork_and_end = [] {
    if (bound_fork() == 0) pause();
  };
  EXPECT_EQ(printed_by(fork_and_end), "");
}

TEST(Supervisor, LeavesNothingBehindWhenKilledAsTheCommandStarts) {
  // A process that is forked beside the command would then exist, and not yet run.
  EXPECT_EQ(printed_under_a_supervisor("echo started; sleep 0.15; kill -KILL $PPID; exec sleep 100"), "started\n");
}

TEST(Supervisor, DoesNotRepeatASignalToTheJobAsTheCommandStarts) {
  EXPECT_EQ(printed_under_a_supervisor("trap 'echo got' USR1; kill -USR1 0; sleep 0.6"), "got\n");
}

}  // namespace
}  // namespace mfuse::run
