// Plain loops in place of the grouped GEMMs. They share the kernels' argument checks, gating and roundings, and touch
// the same elements.
#include "kernels/sm90/experts/problem.h"
#include "kernels/support/pack.cuh"

namespace mfuse::kernels::sm90::experts {
namespace {

float read(const Operand& matrix, int row, int column) {
  return matrix ? load_any<1>(matrix.dtype, matrix.flat_row(row), column)[0] : 0;
}

void write(const Operand& matrix, int row, int column, float value) {
  if (matrix) with_dtype(matrix.dtype, [&](auto type) { store<type(), 1>(matrix.flat_row(row), column, {value}); });
}

float rounded(const Problem& problem, float value) {
  with_dtype(problem.x.dtype, [&](auto type) { value = decode(encode<type()>(Floats<1>{value}))[0]; });
  return value;
}

Operand matrix_of(Operand stack, int expert) {
  stack.data += expert * stack.stride[1];
  return stack;
}

int source_of(const Problem& problem, int row) { return problem.tokens != nullptr ? problem.tokens[row] : row; }

struct Element {
  int expert, row, column;
};

template <class Body>
void for_each_element(const Problem& problem, Body body) {
  for (int expert = 0; expert < problem.groups.count(); ++expert) {
    const RowRange range = problem.groups.rows_of(expert);
    for (int row = range.first; row < range.end; ++row) {
      for (int column = 0; column < problem.shape.width; ++column) body(Element{expert, row, column});
    }
  }
}

float dot(const Problem& problem, const Operand& x, const Operand& stack, Element at) {
  float sum = 0;
  for (int i = 0; stack && i < problem.depth; ++i) {
    const Operand weight = matrix_of(stack, at.expert);
    sum += read(x, source_of(problem, at.row), i) *
           (problem.transposed ? read(weight, i, at.column) : read(weight, at.column, i));
  }
  return sum;
}

Hidden hidden_of(const Gating& gating, Form form, float gate, float up) {
  Hidden hidden{};
  const auto keep = [&](auto function) { hidden = function(gate, up); };
  form == Form::kPlain ? gating.apply<Form::kPlain>(keep) : gating.apply<Form::kDual>(keep);
  return hidden;
}

void up(const Up& p) {
  const bool is_interleaved = p.form == Form::kInterleaved;
  for_each_element(p, [&](Element at) {
    const auto project = [&](const Operand& weight, const Operand& bias, const Operand& saved, int column) {
      const float value = rounded(p, dot(p, p.x, weight, {at.expert, at.row, column}) + read(bias, at.expert, column));
      write(saved, at.row, column, value);
      return value;
    };
    const float gate = project(p.weight, p.bias, p.gate, is_interleaved ? 2 * at.column : at.column);
    const float up = is_interleaved ? project(p.weight, p.bias, p.gate, (2 * at.column) + 1)
                                    : project(p.second_weight, p.second_bias, p.up, at.column);
    write(p.hidden, at.row, at.column, hidden_of(p.gating, p.form, gate, up).value);
  });
}

void linear(const Linear& p) {
  for_each_element(p, [&](Element at) {
    const float sum = dot(p, p.x, p.weight, at) + dot(p, p.second_x, p.second_weight, at);
    write(p.out, at.row, at.column, sum + read(p.bias, at.expert, at.column));
  });
}

void hidden_grad(const HiddenGrad& p) {
  const bool is_interleaved = p.form == Form::kInterleaved;
  for_each_element(p, [&](Element at) {
    const int gate_column = is_interleaved ? 2 * at.column : at.column;
    const int up_column = is_interleaved ? gate_column + 1 : at.column;
    const float up = read(is_interleaved ? p.gate : p.up, at.row, up_column);
    const Hidden hidden = hidden_of(p.gating, p.form, read(p.gate, at.row, gate_column), up);
    const float grad = rounded(p, dot(p, p.x, p.weight, at));
    const float weight = p.row_weights != nullptr ? p.row_weights[at.row] : 1;
    write(p.gate_grad, at.row, gate_column, weight * grad * hidden.by_gate);
    write(is_interleaved ? p.gate_grad : p.up_grad, at.row, up_column, weight * grad * hidden.by_up);
    write(p.weighted_hidden, at.row, at.column, weight * hidden.value);
    if (p.partials == nullptr) return;
    float& sum = p.partials[(std::int64_t{at.column / MFUSE_EXPERTS_PARTIAL_COLUMNS} * p.shape.rows) + at.row];
    sum = (at.column % MFUSE_EXPERTS_PARTIAL_COLUMNS == 0 ? 0 : sum) + (grad * hidden.value);
  });
}

void weight_grad(const WeightGrad& p) {
  for (int expert = 0; expert < p.groups.count(); ++expert) {
    const RowRange range = p.groups.rows_of(expert);
    for (int output = 0; output < p.shape.width; ++output) {
      for (int input = 0; input < p.depth; ++input) {
        float sum = 0;
        for (int row = range.first; row < range.end; ++row) {
          sum += read(p.rows, row, output) * read(p.x, source_of(p, row), input);
        }
        write(matrix_of(p.grad, expert), p.transposed ? input : output, p.transposed ? output : input, sum);
      }
    }
  }
}

}  // namespace
}  // namespace mfuse::kernels::sm90::experts

using mfuse::kernels::guarded;
using namespace mfuse::kernels::sm90::experts;

mfuse_status mfuse_experts_up(const mfuse_experts_up_args* args, void* /*stream*/) {
  return guarded(args, [](const auto& checked) { up(Up(checked)); });
}

mfuse_status mfuse_experts_linear(const mfuse_experts_linear_args* args, void* /*stream*/) {
  return guarded(args, [](const auto& checked) { linear(Linear(checked)); });
}

mfuse_status mfuse_experts_hidden_grad(const mfuse_experts_hidden_grad_args* args, void* /*stream*/) {
  return guarded(args, [](const auto& checked) { hidden_grad(HiddenGrad(checked)); });
}

mfuse_status mfuse_experts_weight_grad(const mfuse_experts_weight_grad_args* args, void* /*stream*/) {
  return guarded(args, [](const auto& checked) { weight_grad(WeightGrad(checked)); });
}
