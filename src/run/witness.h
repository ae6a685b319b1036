// Tells a signal that was sent to the whole job from one that was sent to this process alone.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <set>

namespace mfuse::run {

// A terminal, Slurm and systemd signal every process of a job. Passing such a signal on would deliver it twice, and
// the second could interrupt the checkpoint that the first has started. A bystander process gets just those signals.
// All signals must be blocked when one is made.
class Witness {
 public:
  Witness();  // Returns once the bystander is ready.
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  ~Witness();

  // Waits a moment for the bystander's report, and uses it up.
  bool also_got(int number);

  // Drops the reports that nothing has used up. Two signals may merge into one here, and stay two over there.
  void forget();

 private:
  bool take_report(std::chrono::milliseconds patience);

  pid_t pid_ = -1;
  int reports_ = -1;
  std::multiset<int> seen_;
};

}  // namespace mfuse::run
