// The runs of calls that one of mfuse's fused ops would replace. They are found by ops and shapes, never by modules.
#pragma once

#include <cstddef>
#include <vector>

#include "analysis/opportunities/calls.h"
#include "analysis/result.h"

namespace mfuse::analysis {

inline constexpr std::size_t kLongestChain = 16;  // Of the ops' names that an opportunity lists.

struct Region {
  Fusion kind = Fusion::kAttention;
  const Call* main = nullptr;  // Its layer and source line are the region's.
  std::vector<const Call*> calls;
  std::vector<const Call*> gemms;  // Neighbours that stay, while their casts and bias gradients go.

  // What the fused op moves. 0 elements where the trace has no shapes.
  double elements = 0;
  double forward_bytes = 0;  // For each element, as is the next.
  double backward_bytes = 0;

  // Of attention, the loss and experts. Of the delta rule: the one that applies the state to a chunk's keys.
  const Call* first_gemm = nullptr;
  const OpCost* producer = nullptr;  // Of an activation and of the loss: the GEMM whose epilogue might do the work.
  bool is_causal = false;
  bool has_dropout = false;
  bool has_sinks = false;
};

// The regions found so far. Each forward call belongs to one at most, so the first pattern to claim it keeps it.
class Claims {
 public:
  using Index = std::ptrdiff_t;

  explicit Claims(const Calls& calls) : calls_(calls), is_taken_(calls.forward.size()) {}

  Index size() const { return static_cast<Index>(calls_.forward.size()); }
  const Call& at(Index index) const { return calls_.forward[static_cast<std::size_t>(index)]; }
  bool is_free(Index index) const {
    return index >= 0 && index < size() && !is_taken_[static_cast<std::size_t>(index)];
  }

  void take(Index first, Index last, Region& region) {
    for (Index index = first; index <= last; ++index) {
      if (!is_free(index)) continue;
      is_taken_[static_cast<std::size_t>(index)] = true;
      region.calls.push_back(&at(index));
    }
  }

  // The reference lasts until the next region is opened.
  Region& open(Fusion kind, Index main, Index first, Index last) {
    Region& region = regions.emplace_back(Region{.kind = kind, .main = &at(main)});
    take(first, last, region);
    return region;
  }

  std::vector<Region> regions;

 private:
  const Calls& calls_;
  std::vector<bool> is_taken_;
};

}  // namespace mfuse::analysis
