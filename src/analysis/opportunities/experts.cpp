// A layer of experts: two or three grouped GEMMs, between the sort of the router's choices and each token's sum.
#include <cstdlib>
#include <optional>

#include "analysis/opportunities/fused_costs.h"
#include "analysis/opportunities/patterns.h"

namespace mfuse::analysis {
namespace {

using Index = Claims::Index;

constexpr Index kReach = 32;  // From a GEMM to the next, to the sort or to the sum.

bool is_grouped_gemm(const Call& call) {
  return call.name == "_grouped_mm" && call.gemm != nullptr && call.gemm->m > 0;
}

// The nearest call that passes `test`, with only free memory-bound calls before it.
template <class Test>
std::optional<Index> nearest(const Claims& claims, Index from, Index direction, Test test) {
  for (Index index = from + direction; claims.is_free(index) && std::abs(index - from) <= kReach; index += direction) {
    if (test(claims.at(index))) return index;
    if (claims.at(index).is_anchor()) break;
  }
  return std::nullopt;
}

void claim_layer(Claims& claims, Index up) {
  const OpCost& first = *claims.at(up).gemm;
  const auto has_same_rows = [&](const Call& call) { return is_grouped_gemm(call) && call.gemm->m == first.m; };
  std::optional<Index> down = nearest(claims, up, 1, has_same_rows);
  if (down && claims.at(*down).gemm->k == first.k && claims.at(*down).gemm->n == first.n) {
    down = nearest(claims, *down, 1, has_same_rows).value_or(*down);  // The gate has a GEMM of its own.
  }
  if (!down) return;
  const OpCost& last = *claims.at(*down).gemm;
  if (last.k != first.n && 2 * last.k != first.n) return;

  const std::optional<Index> sort = nearest(claims, up, -1, [&](const Call& call) {
    return is_any(call.name, {"sort", "argsort"}) && call.arguments->elements == first.m;
  });
  std::optional<Index> sum = nearest(claims, *down, 1, [&](const Call& call) {
    return is_any(call.name, {"sum", "index_add", "scatter_add"}) && call.arguments->elements == last.m * last.n;
  });
  if (sum && claims.is_free(*sum + 1) && claims.at(*sum + 1).name == "to") ++*sum;
  // Without both ends, what moves the rows runs as written.
  const bool is_routed = sort && sum;
  Region& region = claims.open(Fusion::kExperts, up, is_routed ? *sort : up, is_routed ? *sum : *down);
  region.first_gemm = &claims.at(up);
  region.elements = first.m;
  // Each pass sums a token's rows. The backward pass also reads the rows for the gradients of their weights.
  region.forward_bytes = is_routed ? last.n * last.width : 0;
  region.backward_bytes = is_routed ? (first.k + last.n) * last.width : 0;
}

}  // namespace

void claim_experts(Claims& claims, const Hardware& hardware) {
  for (Index index = 0; index < claims.size(); ++index) {
    const Call& call = claims.at(index);
    if (claims.is_free(index) && is_grouped_gemm(call) && runs_our_experts(*call.gemm, hardware)) {
      claim_layer(claims, index);
    }
  }
}

}  // namespace mfuse::analysis
