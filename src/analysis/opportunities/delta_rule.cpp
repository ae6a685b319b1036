// The gated delta rule as a Python loop over chunks. Each turn subtracts what the state predicts from the chunk's
// values, which tells it from other linear attention.
#include <algorithm>

#include "analysis/opportunities/patterns.h"

namespace mfuse::analysis {
namespace {

using Index = Claims::Index;
using Role = Call::Role;

constexpr Index kHead = 24;  // The calls from the convolution to the rule, which make the heads and the gates.
constexpr Index kTail = 8;   // The calls after the last GEMM that update the state and lay out the result.

// The rule has no such call. Its gates and its convolution end in an activation.
bool is_outside(const Call& call) {
  if (call.is_anchor()) return call.role != Role::kBatchedGemm && !call.name.starts_with("linalg_solve_triangular");
  return call.role == Role::kActivation || call.role == Role::kSoftmax || call.name == "softplus" || call.is_compiled;
}

bool corrects_values(const Call& call, const Call& next) {
  if (call.role != Role::kBatchedGemm || next.name != "sub") return false;
  const double values = call.gemm->batch * call.gemm->m * call.gemm->n;
  return values > 0 && next.arguments->elements == values && next.arguments->second_elements == values;
}

// `first` itself if there is none.
Index convolution_before(const Claims& claims, Index first) {
  for (Index index = first - 1; index >= first - kHead && claims.is_free(index); --index) {
    if (claims.at(index).name == "conv1d") return index;
    if (claims.at(index).is_anchor()) break;
  }
  return first;
}

// Among the calls from `first` up to `end`.
void claim_rule(Claims& claims, Index first, Index end) {
  Index main = -1;
  Index last_gemm = -1;
  double chunks = 0;
  bool decays = false;
  for (Index index = first; index < end; ++index) {
    const Call& call = claims.at(index);
    decays |= call.name == "cumsum" && chunks == 0;
    if (call.role == Role::kBatchedGemm) last_gemm = index;
    if (index + 1 == end || !corrects_values(call, claims.at(index + 1))) continue;
    if (chunks++ == 0) main = index;
  }
  if (!decays || chunks < 2) return;
  Index last = last_gemm;
  while (last + 1 < std::min(end, last_gemm + kTail) &&
         (claims.at(last + 1).role == Role::kMove || claims.at(last + 1).name == "add")) {
    ++last;
  }
  const Index start = convolution_before(claims, first);
  Region& region = claims.open(Fusion::kLinearAttention, main, start, last);
  region.first_gemm = &claims.at(main);
  const OpCost& gemm = *claims.at(main).gemm;
  region.elements = chunks * gemm.batch * gemm.m * gemm.n;
  if (start == first) return;
  const OpCost& convolved = *claims.at(start).arguments;
  region.forward_bytes = 2 * convolved.width * convolved.elements / region.elements;
  region.backward_bytes = 1.5 * region.forward_bytes;
}

}  // namespace

void claim_delta_rules(Claims& claims) {
  for (Index first = 0, end = 0; first < claims.size(); first = ++end) {
    while (claims.is_free(end) && !is_outside(claims.at(end))) ++end;
    claim_rule(claims, first, end);
  }
}

}  // namespace mfuse::analysis
