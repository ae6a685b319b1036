// Attention as plain loops, in place of the Hopper kernels: the same checks of the arguments, the same dropout mask and
// the same roundings. It tests what calls the kernels, and says nothing about the kernels themselves.
#include <cuda_runtime.h>

#include <limits>
#include <numeric>
#include <vector>

#include "kernels/sm90/attention/passes.h"

namespace mfuse::kernels::attention {
namespace {

using Row = std::vector<float>;
using Matrix = std::vector<Row>;

Matrix read(const Problem& problem, const HeadTensor& tensor, int batch, int head, int rows, int columns) {
  Matrix matrix(rows, Row(columns));
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      matrix[row][column] = load_any<1>(problem.dtype, tensor.row(batch, head, row), column)[0];
    }
  }
  return matrix;
}

void write(const Problem& problem, char* target, const Row& row, float factor) {
  for (int column = 0; column < std::ssize(row); ++column) {
    with_dtype(problem.dtype, [&](auto type) { store<type()>(target, column, Floats<1>{row[column] * factor}); });
  }
}

float rounded(const Problem& problem, float value) {
  with_dtype(problem.dtype, [&](auto type) { value = decode(encode<type()>(Floats<1>{value}))[0]; });
  return value;
}

float dot(const Row& left, const Row& right) {
  return std::inner_product(left.begin(), left.end(), right.begin(), 0.0F);
}

void add(Row& sum, float factor, const Row& row) {
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += factor * row[i];
}

// With a cap, the tanh's value.
float score(const Problem& problem, const Row& query, const Row& key) {
  return problem.softcap_scale == 0 ? dot(query, key) : std::tanh(problem.softcap_scale * dot(query, key));
}

float after_dropout(const Problem& problem, int batch, int head, int query, int key, float p) {
  if (problem.dropout.seed == nullptr) return p;
  const std::uint64_t seed = *problem.dropout.seed;
  const uint2 words = Dropout::key_words(seed, (batch * problem.kv_heads) + (head / problem.group_size), key & ~1);
  float pair[2] = {p, p};
  problem.dropout.apply(Dropout::query_word(seed, (batch * problem.heads) + head, query),
                        key % 2 == 0 ? words.x : words.y, pair[0], pair[1]);
  return pair[key / 8 % 2];
}

void forward_head(const Problem& problem, int batch, int head) {
  const Matrix queries = read(problem, problem.query, batch, head, problem.queries, problem.head_dim);
  const Matrix keys = read(problem, problem.key, batch, head / problem.group_size, problem.keys, problem.head_dim);
  const Matrix values = read(problem, problem.value, batch, head / problem.group_size, problem.keys, problem.value_dim);
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  Row exponents(problem.keys);
  for (int query = 0; query < problem.queries; ++query) {
    const Span span = problem.span(batch, query);
    const float sink = problem.sink_log2(batch, head, query);
    float row_max = sink;
    for (int key = span.first; key < span.end; ++key) {
      exponents[key] = problem.scale_log2 * score(problem, queries[query], keys[key]);
      row_max = std::max(row_max, exponents[key]);
    }
    float row_sum = sink == -kInfinity ? 0 : std::exp2(sink - row_max);
    Row out(problem.value_dim);
    for (int key = span.first; key < span.end; ++key) {
      const float p = std::exp2(exponents[key] - row_max);
      row_sum += p;
      add(out, rounded(problem, after_dropout(problem, batch, head, query, key, p)), values[key]);
    }
    write(problem, problem.out.row(batch, head, query), out, span.empty() ? 0 : problem.dropout.scale / row_sum);
    problem.lse[problem.row_index(batch, head, query)] = row_sum == 0 ? kInfinity : row_max + std::log2(row_sum);
  }
}

void backward_key_head(const Problem& problem, int batch, int kv_head) {
  const Matrix keys = read(problem, problem.key, batch, kv_head, problem.keys, problem.head_dim);
  const Matrix values = read(problem, problem.value, batch, kv_head, problem.keys, problem.value_dim);
  Matrix dk(problem.keys, Row(problem.head_dim));
  Matrix dv(problem.keys, Row(problem.value_dim));
  const float kept = problem.dropout.scale == 0 ? 0 : 1 / problem.dropout.scale;
  const float factor = problem.scale * problem.dropout.scale;
  for (int head = kv_head * problem.group_size; head < (kv_head + 1) * problem.group_size; ++head) {
    const Matrix queries = read(problem, problem.query, batch, head, problem.queries, problem.head_dim);
    const Matrix outs = read(problem, problem.out, batch, head, problem.queries, problem.value_dim);
    const Matrix dout = read(problem, problem.dout, batch, head, problem.queries, problem.value_dim);
    for (int query = 0; query < problem.queries; ++query) {
      const Span span = problem.span(batch, query);
      const float lse = problem.lse[problem.row_index(batch, head, query)];
      const float delta = dot(outs[query], dout[query]) * kept;
      if (problem.sinks_grad != nullptr) {
        problem.sinks_grad[problem.row_index(batch, head, query)] =
            -std::exp2(problem.sink_log2(batch, head, query) - lse) * dot(outs[query], dout[query]);
      }
      Row dq(problem.head_dim);
      for (int key = span.first; key < span.end; ++key) {
        const float x = score(problem, queries[query], keys[key]);
        const float p = std::exp2((problem.scale_log2 * x) - lse);
        const float dropped = after_dropout(problem, batch, head, query, key, p);
        const float derivative = problem.softcap_scale == 0 ? 1 : 1 - (x * x);
        const float grad = rounded(problem, derivative * ((dropped * dot(dout[query], values[key])) - (p * delta)));
        add(dv[key], rounded(problem, dropped), dout[query]);
        add(dk[key], grad, queries[query]);
        add(dq, grad, keys[key]);
      }
      write(problem, problem.dq.row(batch, head, query), dq, factor);
    }
  }
  for (int key = 0; key < problem.keys; ++key) {
    write(problem, problem.dk.row(batch, kv_head, key), dk[key], factor);
    write(problem, problem.dv.row(batch, kv_head, key), dv[key], problem.dropout.scale);
  }
}

}  // namespace

std::int64_t backward_workspace_bytes(const Sizes& /*sizes*/) { return kForwardWorkspaceBytes; }

void forward(const Problem& problem, void* /*workspace*/, void* /*stream*/) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int head = 0; head < problem.heads; ++head) forward_head(problem, batch, head);
  }
}

void backward(const Problem& problem, void* /*workspace*/, void* /*stream*/) {
  for (int batch = 0; batch < problem.batch; ++batch) {
    for (int head = 0; head < problem.kv_heads; ++head) backward_key_head(problem, batch, head);
  }
}

}  // namespace mfuse::kernels::attention
