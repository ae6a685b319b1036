#include "analysis/opportunities/patterns.h"

#include <algorithm>
#include <map>
#include <optional>

#include "kernels/limits_and_rates.h"

namespace mfuse::analysis {
namespace {

using Role = Call::Role;
using Index = Claims::Index;

constexpr Index kReach = 32;  // No pattern is longer, which also keeps the search linear.

bool has_role(const Call& call, std::initializer_list<Role> roles) {
  return std::ranges::find(roles, call.role) != roles.end();
}

double elements(const Call& call) { return call.arguments->elements; }
double output_elements(const OpCost& gemm) { return gemm.batch * gemm.m * gemm.n; }

// Both operands are whole activations, as in a residual add or a gate. Without shapes that is taken to be so.
bool joins_equals(const Call& call) { return call.arguments->second_elements == elements(call); }

class Matcher : Claims {
 public:
  explicit Matcher(const Calls& calls) : Claims(calls), calls_(calls) {}

  std::vector<Region> match(const Hardware& hardware) && {
    claim_experts(*this, hardware);
    claim_delta_rules(*this);
    each(Role::kSoftmax, &Matcher::match_attention);
    each(Role::kAttention, &Matcher::match_masked_sdpa);
    each(Role::kLoss, &Matcher::match_loss);
    each(Role::kSoftmax, &Matcher::match_softmax);
    each(Role::kDropout, &Matcher::match_dropout_add);
    each(Role::kNorm, &Matcher::match_norm_call);
    each(Role::kElementwise, &Matcher::match_norm_formula);
    each(Role::kActivation, &Matcher::match_mlp);
    each(Role::kAttention, &Matcher::match_rope);
    each(Role::kBatchedGemm, &Matcher::match_rope);
    claim_leftovers(*this);
    adopt_gemms();
    adopt_compiled_backward();
    return std::move(regions);
  }

 private:
  using Claims::is_free;
  bool is_free(Index index, std::initializer_list<Role> roles) const {
    return is_free(index) && has_role(at(index), roles);
  }

  void each(Role role, void (Matcher::*match)(Index)) {
    for (Index index = 0; index < size(); ++index) {
      if (at(index).role == role && (at(index).is_anchor() || is_free(index))) (this->*match)(index);
    }
  }

  std::optional<Index> anchor(Index from, Index direction) const {
    for (Index index = from + direction; index >= 0 && index < size() && std::abs(index - from) <= kReach;
         index += direction) {
      if (at(index).is_anchor()) return index;
    }
    return std::nullopt;
  }

  // The furthest index from `from` up to which all calls are free and fit.
  template <class Fits>
  Index extend(Index from, Index direction, Fits fits) const {
    Index last = from;
    while (std::abs(last - from) < kReach && is_free(last + direction) && fits(at(last + direction))) last += direction;
    return last;
  }

  bool any_in(Index first, Index last, bool (*test)(const Call&)) const {
    return std::any_of(&at(first), &at(last) + 1, test);
  }

  // Bytes of an element in the GEMM that comes next to it: under autocast, the fused op casts as it writes.
  double gemm_width(Index from, Index direction, double otherwise) const {
    const std::optional<Index> next = anchor(from, direction);
    return next && at(*next).gemm != nullptr ? std::min<double>(at(*next).gemm->width, otherwise) : otherwise;
  }

  static void moves(Region& region, double count, double forward, double backward) {
    region.elements = count;
    region.forward_bytes = forward;
    region.backward_bytes = backward;
  }

  void match_attention(Index softmax) {
    const Index scores = anchor(softmax, -1).value_or(-1);
    const Index mixing = anchor(softmax, 1).value_or(-1);
    if (!is_free(scores, {Role::kBatchedGemm}) || !is_free(mixing, {Role::kBatchedGemm})) return;
    const OpCost& first = *at(scores).gemm;
    const OpCost& second = *at(mixing).gemm;
    if (output_elements(first) != second.batch * second.m * second.k || first.k > limits::kAttentionMaxHeadSize) return;
    const auto is_move = [](const Call& call) { return call.role == Role::kMove; };
    Region& region = open(Fusion::kAttention, softmax, extend(scores, -1, is_move), extend(mixing, 1, is_move));
    region.first_gemm = &at(scores);
    region.is_causal = any_in(scores + 1, softmax, [](const Call& call) { return call.arguments->has_square_operand; });
    region.has_dropout = any_in(softmax, mixing, [](const Call& call) {
      return call.role == Role::kDropout || (call.is_compiled && contains_any(call.name, {"dropout"}));
    });
    region.has_sinks = at(softmax).arguments->last_dim == first.n + 1 && first.n > 0;
    // What is left of the copies: joining the three gradients.
    moves(region, first.batch * first.m * first.k, 0, 6.0 * first.width);
  }

  // Unless the recorder saw the mask, it is taken to be causal.
  void match_masked_sdpa(Index sdpa) {
    if (at(sdpa).masked == nullptr) return;
    const OpCost& scores = at(sdpa).masked->scores;
    Region& region = open(Fusion::kAttention, sdpa, sdpa, sdpa);
    region.is_causal = true;
    region.has_dropout = at(sdpa).masked->has_dropout;
    moves(region, scores.batch * scores.m * scores.k, 0, 0);
  }

  void match_loss(Index loss) {
    const Index head = anchor(loss, -1).value_or(-1);
    if (!is_free(head, {Role::kGemm})) return;
    const OpCost& gemm = *at(head).gemm;
    const double logits = output_elements(gemm);
    // Shifting the labels drops a position, and a vocabulary may be padded.
    if (elements(at(loss)) > logits || elements(at(loss)) < 0.9 * logits) return;
    const Index last = extend(loss, 1, [](const Call& call) { return call.role == Role::kLoss; });
    Region& region = open(Fusion::kLoss, loss, head, last);
    region.first_gemm = &at(head);
    moves(region, logits, gemm.width, gemm.width);  // The gradient overwrites the logits.
    region.producer = &gemm;
  }

  void match_softmax(Index softmax) {
    const double count = elements(at(softmax));
    const auto fits = [&](const Call& call) {
      return has_role(call, {Role::kMove, Role::kElementwise, Role::kMask, Role::kDropout}) && elements(call) == count;
    };
    const Index first = extend(softmax, -1, fits);
    const Index last = extend(softmax, 1, fits);
    if (first == last || at(softmax).is_compiled) return;
    const double width = at(first).arguments->width;
    moves(open(Fusion::kSoftmax, softmax, first, last), count, 2 * width, 3 * width);
  }

  bool is_residual_add(Index index) const {
    return is_free(index) && at(index).name == "add" && joins_equals(at(index));
  }

  void match_dropout_add(Index dropout) {
    if (!is_residual_add(dropout + 1) || elements(at(dropout + 1)) != elements(at(dropout))) return;
    const double branch = at(dropout).arguments->width;
    const double residual = std::max<double>(branch, at(dropout + 1).arguments->width);
    moves(open(Fusion::kDropoutAdd, dropout + 1, dropout, dropout + 1), elements(at(dropout)), branch + 2 * residual,
          residual + branch);
  }

  // With one vector for each sample, as the adaptive norms and gated residuals of diffusion Transformers have.
  bool modulates(Index index, std::string_view name, const OpCost& hidden) const {
    if (!is_free(index) || at(index).name != name || elements(at(index)) != hidden.elements) return false;
    const double vectors = at(index).arguments->second_elements;
    return hidden.rank == 3 && vectors >= hidden.last_dim && vectors < hidden.elements;
  }

  void open_norm(Index main, Index first, Index last) {
    const OpCost& input = *at(first).arguments;
    const double width = input.width;
    const Index scale =
        1 + extend(last, 1, [&](const Call& call) { return call.name == "add" && elements(call) < input.elements; });
    if (modulates(scale, "mul", input) && modulates(scale + 1, "add", input)) last = scale + 1;
    const double output = gemm_width(last, 1, width);
    const bool adds = is_residual_add(first - 1) && elements(at(first - 1)) == input.elements;
    // The backward pass also adds the residual stream's gradient, unless this is a norm of each head.
    const double backward = output + (input.rank > 3 ? 2 : 3) * width;
    const bool gates = adds && modulates(first - 2, "mul", input);
    moves(open(Fusion::kNorm, main, first - (adds ? 1 : 0) - (gates ? 1 : 0), last), input.elements,
          width + output + (adds ? output + width : 0), backward + (adds ? output : 0) + (gates ? output : 0));
  }

  void match_norm_call(Index norm) {
    const auto is_cast = [&](const Call& call) { return call.name == "to" && elements(call) == elements(at(norm)); };
    open_norm(norm, extend(norm, -1, is_cast), extend(norm, 1, is_cast));
  }

  // Such as: to, pow, mean, add, rsqrt, mul, to, mul.
  void match_norm_formula(Index root) {
    if (!is_any(at(root).name, {"rsqrt", "sqrt"})) return;
    const Index mean = extend(root, -1, [](const Call& call) { return call.name == "add"; }) - 1;
    if (!is_free(mean, {Role::kReduction})) return;
    const Index first = extend(mean, -1, [&](const Call& call) {
      const bool is_step = call.role == Role::kReduction || is_any(call.name, {"to", "pow", "square", "mul", "sub"});
      return is_step && elements(call) == elements(at(mean));
    });
    const Index last = extend(root, 1, [&](const Call& call) {
      const OpCost& operands = *call.arguments;
      const bool scales = operands.second_elements <= operands.last_dim ||
                          operands.second_elements * operands.last_dim == operands.elements;
      return is_any(call.name, {"to", "type_as"}) || (is_any(call.name, {"mul", "div", "add", "sub"}) && scales);
    });
    open_norm(root, first, last);
  }

  void match_mlp(Index activation) {
    const std::optional<Index> gemm = anchor(activation, -1);
    if (!gemm || at(*gemm).role != Role::kGemm) return;
    const double count = elements(at(activation));
    const double made = output_elements(*at(*gemm).gemm);
    if (count != made && 2 * count != made) return;
    const auto fits = [&](const Call& call) {
      return has_role(call, {Role::kMove, Role::kElementwise, Role::kActivation}) &&
             (elements(call) == count || elements(call) == made);
    };
    const Index first = extend(activation, -1, fits);
    const Index last = extend(activation, 1, fits);
    const auto is_gate = [&](Index index) {
      return is_free(index) && at(index).name == "mul" && joins_equals(at(index)) && elements(at(index)) == count;
    };
    const bool is_formula = !is_any(at(activation).name, {"gelu", "silu", "relu"});
    if (is_formula && first == last) return;
    // The other half of a gate is often projected after the activation.
    const bool gates_later = last + 1 < size() && at(last + 1).role == Role::kGemm && is_gate(last + 2);
    const bool is_gated = gates_later || count != made || (!is_formula && is_gate(activation + 1));
    Region& region = open(Fusion::kMlp, gates_later ? last + 2 : last, first, last);
    if (gates_later) take(last + 2, last + 2, region);
    const double width = at(*gemm).gemm->width;
    moves(region, count, (is_gated ? 3 : 2) * width, (is_gated ? 5 : 3) * width);
    region.producer = at(*gemm).gemm;
  }

  // Between the projections and attention: multiplications by a table, and halves that are joined again.
  void match_rope(Index attention) {
    Index last = attention - 1;
    while (last >= 0 && attention - last < kReach && !is_free(last) && at(last).role == Role::kMove) --last;
    const Index first = extend(
        last + 1, -1, [](const Call& call) { return has_role(call, {Role::kMove, Role::kElementwise, Role::kJoin}); });
    double count = 0;
    int multiplications = 0;
    std::optional<Index> main;
    for (Index index = first; index <= last; ++index) {
      const Call& call = at(index);
      const bool is_complex = call.name == "mul" && call.arguments->width == 8 && !joins_equals(call);
      multiplications += call.name == "mul" ? 1 : 0;
      if (!is_complex && (call.role != Role::kJoin || index == first || at(index - 1).role == Role::kJoin)) continue;
      count += elements(call) * (is_complex ? 2 : 1);
      main = index;
    }
    if (!main || multiplications < 2) return;
    Region& region = open(Fusion::kRope, *main, first, last);
    if (is_free(attention, {Role::kAttention})) region.gemms.push_back(&at(attention));
    const double width = gemm_width(first, -1, 4);
    moves(region, count, 2 * width, 2 * width);
  }

  // A fused block takes 16-bit inputs from its norm, and writes its weights' gradients in their own type.
  void adopt_gemms() {
    std::map<Index, Region*> norms;
    for (Region& region : regions) {
      if (region.kind != Fusion::kNorm || region.main->arguments->rank > 3) continue;
      const Index norm = region.calls.back() - calls_.forward.data();
      norms.emplace(norm, &region);
    }
    for (Index index = 0; index < size(); ++index) {
      if (!is_free(index, {Role::kGemm}) || at(index).gemm->k == 0) continue;
      const auto later = norms.lower_bound(index);
      if (later == norms.begin()) continue;
      const auto& [norm, region] = *std::prev(later);
      if (index - norm <= 2 * kReach) region->gemms.push_back(&at(index));
    }
  }

  // In a compiled backward pass, whatever touches a tensor of the scores' or the logits' size is theirs.
  void adopt_compiled_backward() {
    std::map<std::pair<double, double>, std::vector<Region*>> by_size;
    for (Region& region : regions) {
      if (!region.main->is_compiled || region.elements == 0) continue;
      by_size[{output_elements(*region.first_gemm->gemm), region.first_gemm->gemm->n}].push_back(&region);
    }
    std::size_t turn = 0;
    for (const Call& call : calls_.compiled_backward) {
      std::vector<std::pair<double, double>> sizes{{elements(call), call.arguments->last_dim}};
      if (const OpCost* gemm = call.gemm) {
        sizes = {{output_elements(*gemm), gemm->n},
                 {gemm->batch * gemm->m * gemm->k, gemm->k},
                 {gemm->batch * gemm->m * gemm->k, gemm->m},
                 {gemm->batch * gemm->k * gemm->n, gemm->n}};
      }
      const auto size = std::ranges::find_if(sizes, [&](const auto& each) { return by_size.contains(each); });
      if (size == sizes.end()) continue;
      const std::vector<Region*>& alike = by_size[*size];
      alike[turn++ % alike.size()]->calls.push_back(&call);
    }
  }

  const Calls& calls_;
};

}  // namespace

std::vector<Region> find_regions(const Calls& calls, const Hardware& hardware) {
  return Matcher(calls).match(hardware);
}

}  // namespace mfuse::analysis
