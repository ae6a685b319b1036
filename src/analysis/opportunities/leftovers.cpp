// The memory-bound chains that no pattern has claimed in a Transformer's blocks, which fuse hands to Inductor.
#include <algorithm>

#include "analysis/opportunities/patterns.h"

namespace mfuse::analysis {
namespace {

using Index = Claims::Index;
using Role = Call::Role;

constexpr double kLeastSize = 0.25;  // Of the chain's largest tensor. Joining a smaller op saves no pass over memory.

// What python/mfuse/fusion/regions/steps.py lets Inductor take. Softmax and dropout have kernels of ours.
bool is_compilable(const Call& call) {
  if (call.is_anchor() || call.is_compiled || call.arguments->elements == 0) return false;
  if (call.role != Role::kOther) {
    return call.role != Role::kSoftmax && call.role != Role::kDropout && call.role != Role::kLoss;
  }
  return is_any(call.name, {"unflatten", "exp", "log", "sin", "cos", "abs", "clamp", "addcmul", "lerp", "softplus",
                            "pad", "flip", "roll", "repeat", "gather", "index", "index_select"});
}

struct Chain {
  Index first = 0;
  Index last = 0;
  Index largest = 0;
  int passes = 0;
};

std::vector<Chain> find_chains(const Claims& claims) {
  const auto elements = [&](Index index) { return claims.at(index).arguments->elements; };
  const auto bytes = [&](Index index) { return elements(index) * claims.at(index).arguments->width; };
  std::vector<Chain> chains;
  for (Index first = 0, end = 0; first < claims.size(); first = ++end) {
    Chain chain{.first = first, .largest = first};
    for (; claims.is_free(end) && is_compilable(claims.at(end)); ++end) {
      if (bytes(end) > bytes(chain.largest)) chain.largest = end;
    }
    chain.last = end - 1;
    for (Index index = first; index < end; ++index) {
      chain.passes += elements(index) >= kLeastSize * elements(chain.largest) ? 1 : 0;
    }
    if (chain.passes > 1) chains.push_back(chain);
  }
  return chains;
}

bool has_attention(const Claims& claims) {
  for (Index index = 0; index < claims.size(); ++index) {
    if (claims.at(index).role == Role::kAttention) return true;
  }
  return std::ranges::any_of(claims.regions, [](const Region& region) {
    return region.kind == Fusion::kAttention || region.kind == Fusion::kLinearAttention;
  });
}

}  // namespace

void claim_leftovers(Claims& claims) {
  if (!has_attention(claims)) return;
  for (const Chain& chain : find_chains(claims)) {
    if (!claims.at(chain.largest).is_in_block) continue;
    const OpCost& largest = *claims.at(chain.largest).arguments;
    Region& region = claims.open(Fusion::kCompiled, chain.largest, chain.first, chain.last);
    // One kernel reads and writes it. Its gradient's kernel also reads the input again, unless it only moves values.
    const bool computes = std::ranges::any_of(region.calls, [](const Call* call) {
      return call->has_forward && call->role != Role::kMove && call->role != Role::kJoin;
    });
    region.elements = largest.elements;
    region.forward_bytes = std::ranges::any_of(region.calls, &Call::has_forward) ? 2 * largest.width : 0;
    region.backward_bytes = (computes ? 3 : 2) * largest.width;
  }
}

}  // namespace mfuse::analysis
