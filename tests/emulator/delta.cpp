// The gated delta rule token by token, in place of the Hopper kernels and behind the same checks of the arguments. It
// tests what calls the kernels, and says nothing about the kernels themselves.
#include <cuda_runtime.h>

#include <cmath>
#include <valarray>
#include <vector>

#include "kernels/sm90/delta/problem.h"
#include "kernels/support/pack.cuh"

namespace mfuse::kernels::delta {
namespace {

using Row = std::valarray<float>;
using State = std::vector<Row>;  // a row for each key column

struct Head {
  [[nodiscard]] Row read(const TokenTensor& tensor, int position, int head, int columns) const {
    Row row(columns);
    for (int i = 0; i < columns; ++i) row[i] = load_any<1>(tensor.dtype, tensor.at(tokens.batch, position, head), i)[0];
    return row;
  }

  void write(const TokenTensor& tensor, int position, int head, const Row& row) const {
    for (std::size_t i = 0; i < row.size(); ++i) {
      with_dtype(tensor.dtype,
                 [&](auto type) { store<type()>(tensor.at(tokens.batch, position, head), i, Floats<1>{row[i]}); });
    }
  }

  [[nodiscard]] State read(const float* states) const {
    State state(problem.key_size, Row(problem.value_size));
    for (int key = 0; key < problem.key_size && states != nullptr; ++key)
      state[key] = Row(states + problem.state_index(sequence, index, key, 0), problem.value_size);
    return state;
  }

  void write(float* states, const State& state) const {
    for (int key = 0; key < problem.key_size && states != nullptr; ++key)
      std::ranges::copy(state[key], states + problem.state_index(sequence, index, key, 0));
  }

  const Problem& problem;
  int sequence, index;
  Sequence tokens = problem.sequence(sequence);
};

struct Token {
  Token(const Head& head, int position)
      : q(head.read(head.problem.q, position, head.index / head.problem.group_size, head.problem.key_size)),
        k(head.read(head.problem.k, position, head.index / head.problem.group_size, head.problem.key_size)),
        v(head.read(head.problem.v, position, head.index, head.problem.value_size)),
        decay(std::exp(head.read(head.problem.g, position, head.index, 1)[0])),
        beta(head.read(head.problem.beta, position, head.index, 1)[0]) {
    if (head.problem.unit_keys) beta = beta_for_unit_key(beta, (k * k).sum());
  }

  Row q, k, v;
  float decay, beta;
};

Row times(const Row& row, const State& state) {
  Row sum(state[0].size());
  for (std::size_t i = 0; i < row.size(); ++i) sum += row[i] * state[i];
  return sum;
}

Row error_of(const Token& token, const State& state) { return token.v - (token.decay * times(token.k, state)); }

State after(const Token& token, State state) {
  const Row update = token.beta * error_of(token, state);
  for (std::size_t i = 0; i < state.size(); ++i) state[i] = (token.decay * state[i]) + (token.k[i] * update);
  return state;
}

// Adds to `dq` and `dk`, which have a row for each position.
void backward_head(const Head& head, std::vector<Row>& dq, std::vector<Row>& dk) {
  const Problem& problem = head.problem;
  std::vector<State> states{head.read(problem.initial)};
  for (int at = head.tokens.first; at < head.tokens.end; ++at) states.push_back(after(Token(head, at), states.back()));
  State grad = head.read(problem.dfinal);
  for (int at = head.tokens.end - 1; at >= head.tokens.first; --at, states.pop_back()) {
    const Token token(head, at);
    const State& before = states[states.size() - 2];
    const Row dout = problem.scale * head.read(problem.dout, at, head.index, problem.value_size);
    for (int i = 0; i < problem.key_size; ++i) grad[i] += token.q[i] * dout;
    const Row error = error_of(token, before);
    const Row dupdate = times(token.k, grad);
    const Row dv = token.beta * dupdate;
    float dg = 0;
    for (int i = 0; i < problem.key_size; ++i) {
      dq[at][i] += (states.back()[i] * dout).sum();
      dk[at][i] += (token.beta * (grad[i] * error).sum()) - (token.decay * (before[i] * dv).sum());
      grad[i] = token.decay * (grad[i] - (token.k[i] * dv));
      dg += (grad[i] * before[i]).sum();
    }
    head.write(problem.dv, at, head.index, dv);
    head.write(problem.dg, at, head.index, Row{dg});
    head.write(problem.dbeta, at, head.index, Row{(dupdate * error).sum()});
  }
  head.write(problem.dinitial, grad);
}

}  // namespace

std::int64_t workspace_bytes(const Sizes& /*sizes*/, bool /*is_backward*/) { return 16; }

void forward(const Problem& problem, void* /*stream*/) {
  for (int index = 0; index < problem.sequences * problem.heads; ++index) {
    const Head head{problem, index / problem.heads, index % problem.heads};
    State state = head.read(problem.initial);
    for (int at = head.tokens.first; at < head.tokens.end; ++at) {
      const Token token(head, at);
      state = after(token, state);
      head.write(problem.out, at, head.index, problem.scale * times(token.q, state));
    }
    head.write(problem.final, state);
  }
}

void backward(const Problem& problem, void* /*stream*/) {
  for (int index = 0; index < problem.sequences * problem.key_heads; ++index) {
    const Head keys{problem, index / problem.key_heads, index % problem.key_heads};
    std::vector<Row> dq(problem.positions, Row(problem.key_size));
    std::vector<Row> dk = dq;
    for (int member = 0; member < problem.group_size; ++member)
      backward_head({problem, keys.sequence, (keys.index * problem.group_size) + member}, dq, dk);
    for (int at = keys.tokens.first; at < keys.tokens.end; ++at) {
      keys.write(problem.dq, at, keys.index, dq[at]);
      keys.write(problem.dk, at, keys.index, dk[at]);
    }
  }
}

}  // namespace mfuse::kernels::delta
