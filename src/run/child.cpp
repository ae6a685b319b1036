#include "run/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <utility>

#include "common/format.h"
#include "common/text.h"
#include "run/bound_fork.h"
#include "run/witness.h"

namespace mfuse::run {
namespace {

constexpr int kCannotRun = 126;  // A shell's statuses, as are the next two.
constexpr int kNotFound = 127;
constexpr int kSignalBase = 128;
constexpr timespec kQuiet{.tv_sec = 1, .tv_nsec = 0};

// Returns only if it fails, with the cause in errno.
void exec(std::vector<std::string> words) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  execvp(argv.front(), argv.data());
}

void allow_no_core_dump() {
  const rlimit none{};
  setrlimit(RLIMIT_CORE, &none);
  prctl(PR_SET_DUMPABLE, 0);
}

void take_by_default(int number) {
  sigset_t one;
  sigemptyset(&one);
  sigaddset(&one, number);
  std::signal(number, SIG_DFL);
  sigprocmask(SIG_UNBLOCK, &one, nullptr);
}

// And not raised by the kernel, or by this process's own doing.
bool is_from_another_process(const siginfo_t& signal) { return signal.si_code <= SI_USER && signal.si_pid != getpid(); }

bool is_for_the_command(const siginfo_t& signal) {
  return (signal.si_signo != SIGCHLD && signal.si_signo != SIGPIPE) || is_from_another_process(signal);
}

void pass_on(const siginfo_t& signal, pid_t child) {
  if (signal.si_code == SI_QUEUE) {
    sigqueue(child, signal.si_signo, signal.si_value);
  } else {
    kill(child, signal.si_signo);
  }
}

// Returns when this process is continued.
void stop_by(int number) {
  sigset_t before;
  sigpending(&before);
  if (sigismember(&before, SIGCONT) == 1) return;
  sigprocmask(SIG_BLOCK, nullptr, &before);
  std::raise(number);
  take_by_default(number);
  sigprocmask(SIG_SETMASK, &before, nullptr);
}

// Passes signals on until the child has ended, and gives its status from waitpid.
int relay_signals(pid_t child, const sigset_t& awaited, Witness& witness) {
  int stop_request = 0;
  bool is_stopped = false;
  while (true) {
    for (int status = 0; waitpid(child, &status, WNOHANG | WUNTRACED | WCONTINUED) == child;) {
      if (WIFEXITED(status) || WIFSIGNALED(status)) return status;
      is_stopped = WIFSTOPPED(status);
    }
    // A shell sees only this process, which must therefore stop when the command does, and only then.
    if (is_stopped && stop_request != 0) stop_by(std::exchange(stop_request, 0));

    siginfo_t signal{};
    const int number = sigtimedwait(&awaited, &signal, &kQuiet);
    if (number < 0 && errno == EAGAIN) witness.forget();
    if (number < 0 || !is_for_the_command(signal)) continue;
    if (!witness.also_got(number)) pass_on(signal, child);
    if (number == SIGTSTP || number == SIGTTIN || number == SIGTTOU) stop_request = number;
    if (number == SIGCONT) stop_request = 0;
  }
}

}  // namespace

Supervisor::Supervisor() : ignored_children_(std::signal(SIGCHLD, SIG_DFL) == SIG_IGN) {
  sigfillset(&awaited_);
  sigprocmask(SIG_BLOCK, &awaited_, &inherited_mask_);
}

Ending Supervisor::run(const std::vector<std::string>& command) const {
  // One way goes the word to start, and the other way the cause if that fails.
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "socketpair");
  }
  const auto [ours, theirs] = ends;
  const pid_t child = bound_fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start the command");
  char go = 0;
  if (child == 0) {
    if (read(theirs, &go, 1) != 1) _exit(kCannotRun);
    if (ignored_children_) std::signal(SIGCHLD, SIG_IGN);
    sigprocmask(SIG_SETMASK, &inherited_mask_, nullptr);
    exec(command);
    const int cause = errno;
    _exit(write(theirs, &cause, sizeof cause) < 0 ? 1 : kCannotRun);
  }
  close(theirs);
  // The witness comes after the command's process and before its code, which thus gets each signal exactly once.
  Witness witness;
  int cause = 0;
  const bool has_failed = send(ours, &go, 1, MSG_NOSIGNAL) == 1 && read(ours, &cause, sizeof cause) > 0;
  close(ours);
  if (has_failed) {
    std::fputs(formatted("mfuse run: cannot start {}: {}\n", printable(command.front()), std::strerror(cause)).c_str(),
               stderr);
    return {.status = cause == ENOENT ? kNotFound : kCannotRun, .has_started = false};
  }

  const int status = relay_signals(child, awaited_, witness);
  // What ended the command may have reached this process too, and is no reason to give up the report.
  const timespec now{};
  while (sigtimedwait(&awaited_, nullptr, &now) > 0) {
  }
  if (WIFSIGNALED(status)) return {.status = kSignalBase + WTERMSIG(status), .signal = WTERMSIG(status)};
  return {.status = WEXITSTATUS(status)};
}

bool Supervisor::wait_for(pid_t child) const {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const int number = sigwaitinfo(&awaited_, nullptr);
    if (number == SIGINT || number == SIGTERM || number == SIGQUIT) kill(child, SIGKILL);
  }
  return status == 0;
}

void Supervisor::end_as(const Ending& ending) {
  if (ending.signal != 0) {
    allow_no_core_dump();  // It would replace the command's.
    take_by_default(ending.signal);
    std::raise(ending.signal);
  }
  _exit(ending.status);
}

std::string output_of(const std::vector<std::string>& command) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return "";
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDOUT_FILENO);
    const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (const int stream : {STDIN_FILENO, STDERR_FILENO}) dup2(nothing, stream);
    exec(command);
    _exit(kNotFound);
  }
  close(ends[1]);
  std::string output;
  std::array<char, 4096> block{};
  for (ssize_t count = 0; (count = read(ends[0], block.data(), block.size())) > 0;) output.append(block.data(), count);
  close(ends[0]);
  int status = 0;
  if (child > 0) waitpid(child, &status, 0);
  return status == 0 ? output : "";
}

}  // namespace mfuse::run
