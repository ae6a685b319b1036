#include "run/child.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <system_error>
#include <thread>

#include "common/text.h"

namespace mfuse::run {
namespace {

using namespace std::chrono_literals;

constexpr std::array kPassedOn = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGABRT};
constexpr int kCannotRun = 126;  // A shell's statuses, as are the next two.
constexpr int kNotFound = 127;
constexpr int kSignalBase = 128;
constexpr auto kWitnessPatience = 100ms;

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

// A terminal, Slurm and systemd signal every process of a job. Passing such a signal on would deliver it twice, and
// the second could interrupt the checkpoint that the first has started. A bystander dies of just those signals.
class Witness {
 public:
  Witness() { start(); }
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;

  ~Witness() {
    if (pid_ <= 0) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  bool also_got(int number) {
    for (auto waited = 0ms; pid_ > 0 && waited < kWitnessPatience; waited += 2ms) {
      if (int status = 0; waitpid(pid_, &status, WNOHANG) == pid_) {
        start();
        return WIFSIGNALED(status) && WTERMSIG(status) == number;
      }
      std::this_thread::sleep_for(2ms);
    }
    return false;
  }

 private:
  void start() {
    pid_ = fork();
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    allow_no_core_dump();
    for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
    for (const int number : kPassedOn) take_by_default(number);
    exec({"sleep", "2147483647"});  // Another program, so that signalling mfuse by its name does not reach it.
    _exit(1);
  }

  pid_t pid_ = -1;
};

}  // namespace

Supervisor::Supervisor() : ignored_children_(std::signal(SIGCHLD, SIG_DFL) == SIG_IGN) {
  sigemptyset(&awaited_);
  sigaddset(&awaited_, SIGCHLD);
  for (const int number : kPassedOn) sigaddset(&awaited_, number);
  sigset_t blocked = awaited_;
  sigaddset(&blocked, SIGPIPE);
  sigprocmask(SIG_BLOCK, &blocked, &inherited_mask_);
}

Ending Supervisor::run(const std::vector<std::string>& command) const {
  std::array<int, 2> exec_error{};
  if (pipe2(exec_error.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category(), "pipe");
  const pid_t child = fork();
  if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start the command");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);  // The one signal that cannot be passed on.
    if (ignored_children_) std::signal(SIGCHLD, SIG_IGN);
    sigprocmask(SIG_SETMASK, &inherited_mask_, nullptr);
    exec(command);
    const int cause = errno;
    _exit(write(exec_error[1], &cause, sizeof cause) < 0 ? 1 : kCannotRun);
  }
  close(exec_error[1]);
  int cause = 0;
  const bool has_failed = read(exec_error[0], &cause, sizeof cause) > 0;
  close(exec_error[0]);
  if (has_failed) {
    std::fputs(
        fmt::format("mfuse run: cannot start {}: {}\n", printable(command.front()), std::strerror(cause)).c_str(),
        stderr);
    return {.status = cause == ENOENT ? kNotFound : kCannotRun, .has_started = false};
  }

  Witness witness;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) != child) {
    const int number = sigwaitinfo(&awaited_, nullptr);
    if (number > 0 && number != SIGCHLD && !witness.also_got(number)) kill(child, number);
  }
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
