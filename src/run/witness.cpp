#include "run/witness.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <iterator>

#include "run/bound_fork.h"

namespace mfuse::run {
namespace {

using namespace std::chrono_literals;

constexpr auto kPatience = 100ms;
constexpr auto kNoLimit = -1ms;
constexpr int kReady = 0;  // The first report, which is no signal's number.

// So that signalling mfuse by its name or its command line does not reach this process.
void drop_the_name() {
  prctl(PR_SET_NAME, "signal-witness");
  std::ifstream command_line("/proc/self/cmdline");
  const auto length = std::distance(std::istreambuf_iterator<char>(command_line), {});
  std::fill_n(program_invocation_name, length, '\0');
}

void report(int reports, int number) {
  if (write(reports, &number, sizeof number) < 0) _exit(1);
}

[[noreturn]] void report_signals(int reports) {
  drop_the_name();
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (stream != reports) close(stream);
  }
  report(reports, kReady);
  sigset_t all;
  sigfillset(&all);
  while (true) {
    if (const int number = sigwaitinfo(&all, nullptr); number > 0) report(reports, number);
  }
}

}  // namespace

Witness::Witness() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  pid_ = bound_fork();
  if (pid_ == 0) report_signals(ends[1]);
  close(ends[1]);
  reports_ = ends[0];
  take_report(kNoLimit);
}

Witness::~Witness() {
  if (reports_ >= 0) close(reports_);
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

bool Witness::also_got(int number) {
  while (!seen_.contains(number)) {
    if (!take_report(kPatience)) return false;
  }
  seen_.erase(seen_.find(number));
  return true;
}

void Witness::forget() {
  while (take_report(0ms)) {
  }
  seen_.clear();
}

bool Witness::take_report(std::chrono::milliseconds patience) {
  pollfd readable{.fd = reports_, .events = POLLIN, .revents = 0};
  int number = 0;
  if (poll(&readable, 1, static_cast<int>(patience.count())) <= 0) return false;
  if (read(reports_, &number, sizeof number) != sizeof number) return false;
  seen_.insert(number);
  return true;
}

}  // namespace mfuse::run
