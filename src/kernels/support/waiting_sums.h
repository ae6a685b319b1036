// Lets the column sums of several calls be added up by one launch, after the last of them.
#pragma once

#include <vector>

#include "kernels/support/column_sums.cuh"

namespace mfuse::kernels {

class WaitingSums {
 public:
  WaitingSums() = default;
  WaitingSums(const WaitingSums&) = delete;
  WaitingSums& operator=(const WaitingSums&) = delete;
  WaitingSums(WaitingSums&&) = delete;
  WaitingSums& operator=(WaitingSums&&) = delete;
  ~WaitingSums() { collect(false); }

  // While this is on, PartialSums::add_up on this thread leaves its work here.
  void collect(bool on);
  void add_up(void* stream) const;

 private:
  std::vector<PartialSums> waiting_;
};

}  // namespace mfuse::kernels
