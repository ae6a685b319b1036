// Attention under any mask, a thread to a row. It runs only where the check has failed, so it is written to be plainly
// right; what must be fast is its return when the check has passed.
#include "kernels/mask_guard/guard.cuh"

namespace mfuse::kernels::mask_guard {
namespace {

constexpr int kThreads = kMaxFindings;
constexpr int kColumns = 64;           // that a thread sums at a time
constexpr float kNoWeight = 30;        // a logit this far below the largest is lost in fp32's rounding
constexpr float kBeyondScores = 1e30;  // the gap that needs no bound on the scores

using RowIndex = Tensor4::RowIndex;

struct SoftmaxStats {
  float row_max, inverse_sum;
  float delta;  // rowsum(P * dP)
};

struct Params : Problem {
  Params(const mfuse_mask_guard_args& a, bool is_backward)
      : Problem(a),
        value(a.value, {a.shape[0], a.value_heads, a.keys, a.value_size}, "value"),
        out(is_backward ? a.out_grad : a.out, {a.shape[0], a.shape[1], a.shape[2], a.value_size}, "out or out_grad"),
        query_grad(a.query_grad, a.shape, "query_grad"),
        key_grad(a.key_grad, {a.shape[0], a.key_heads, a.keys, a.shape[3]}, "key_grad"),
        value_grad(a.value_grad, {a.shape[0], a.value_heads, a.keys, a.value_size}, "value_grad"),
        row_stats(reinterpret_cast<SoftmaxStats*>(a.workspace)),
        sinks_grad(a.sinks_grad),
        alarm(a.alarm),
        dropout(a.dropout),
        zeroes_hidden(a.zeroes_hidden != 0) {
    require(value && out && alarm != nullptr, "value, out or out_grad, and alarm are required");
    require(value.heads > 0 && query.heads % value.heads == 0, "value_heads must divide the number of heads");
    require(!is_backward || row_stats != nullptr, "workspace is required");
  }

  Tensor4 value, out, query_grad, key_grad, value_grad;  // in the backward call, `out` is its gradient
  SoftmaxStats* row_stats;
  float* sinks_grad;
  std::int32_t* alarm;
  attention::Dropout dropout;
  bool zeroes_hidden;
};

__device__ __forceinline__ bool form_holds(const Params& p) {
  pdl_wait();
  Team<> block;
  const Finding own = static_cast<int>(threadIdx.x) < p.finding_count ? p.findings[threadIdx.x] : p.findings[0];
  const float gap = -block.max(-own.gap);
  if (gap >= kBeyondScores) return true;
  if (p.bounds_scores && gap > 0) {
    const float bound = p.scale * sqrtf(block.max(own.query_square)) * sqrtf(block.max(own.key_square));
    // With an infinite query or key, the results are not finite either way.
    if (gap > (2 * (p.cap > 0 ? fminf(bound, p.cap) : bound)) + kNoWeight || bound == kInfinity) return true;
  }
  *p.alarm = 1;
  return false;
}

__device__ RowIndex shared_by(const Params& p, const Tensor4& grouped, RowIndex query, int key) {
  return {query.batch, query.head / (p.query.heads / grouped.heads), key};
}

struct Logit {
  float value;
  float derivative;  // by q . k
  bool is_filled;
};

__device__ __noinline__ Logit logit_of(const Params& p, RowIndex query, int key) {
  const float bias = p.bias ? p.bias.at(p.bias.row(query), key) : 0;
  if (p.hides(query, key)) return {p.fill + bias, 0, true};
  const float score = p.scale * dot(p.query, p.query.row(query), p.key, p.key.row(shared_by(p, p.key, query, key)));
  if (p.cap == 0) return {score + bias, p.scale, false};
  const float capped = tanhf(score / p.cap);
  return {(p.cap * capped) + bias, p.scale * (1 - (capped * capped)), false};
}

__device__ SoftmaxStats stats_of(const Params& p, RowIndex query) {
  float row_max = p.sink(query);
  float sum = row_max == -kInfinity ? 0 : 1;
  for (int key = 0; key < p.key.positions; ++key) {
    const float logit = logit_of(p, query, key).value;
    if (logit == -kInfinity) continue;
    const float higher = fmaxf(row_max, logit);
    sum = (sum * expf(row_max - higher)) + expf(logit - higher);
    row_max = higher;
  }
  return sum == 0 && p.blind_is_zero ? SoftmaxStats{0, 0, 0} : SoftmaxStats{row_max, 1 / sum, 0};
}

__device__ float probability(const SoftmaxStats& row, const Logit& logit) {
  return expf(logit.value - row.row_max) * row.inverse_sum;
}

// What a probability is multiplied by on its way to the values.
__device__ __noinline__ float factor_of(const Params& p, RowIndex query, int key, const Logit& logit) {
  if (logit.is_filled && p.zeroes_hidden) return 0;
  if (p.dropout.seed == nullptr) return 1;
  const std::uint64_t seed = *p.dropout.seed;
  const int key_head = (query.batch * p.key.heads) + shared_by(p, p.key, query, key).head;
  const uint2 words = attention::Dropout::key_words(seed, key_head, key & ~1);
  float low = p.dropout.scale;
  float high = p.dropout.scale;
  p.dropout.apply(attention::Dropout::query_word(seed, (query.batch * p.query.heads) + query.head, query.position),
                  key % 2 == 0 ? words.x : words.y, low, high);
  return key / 8 % 2 == 0 ? low : high;
}

__device__ float weight_of(const Params& p, const SoftmaxStats& row, RowIndex query, int key, const Logit& logit) {
  const float factor = factor_of(p, query, key, logit);
  return factor == 0 ? 0 : factor * probability(row, logit);
}

__device__ float weight_grad(const Params& p, RowIndex query, int key) {
  return dot(p.out, p.out.row(query), p.value, p.value.row(shared_by(p, p.value, query, key)));
}

__device__ float score_grad(const Params& p, const SoftmaxStats& row, RowIndex query, int key) {
  const Logit logit = logit_of(p, query, key);
  const float share = logit.derivative == 0 ? 0 : logit.derivative * probability(row, logit);
  return share == 0 ? 0 : share * ((factor_of(p, query, key, logit) * weight_grad(p, query, key)) - row.delta);
}

struct Term {
  float weight;
  RowIndex source_row;
};

// A row of `target` becomes the weighted sum of `count` rows of `source`.
template <class TermOf>
__device__ void write_sum(const Tensor4& target, RowIndex at, const Tensor4& source, int count, TermOf term_of) {
  for (int start = 0; start < target.width; start += kColumns) {
    const int columns = min(int{kColumns}, target.width - start);
    float sums[kColumns]{};
    for (int index = 0; index < count; ++index) {
      const Term term = term_of(index);
      if (term.weight == 0) continue;
      for (int i = 0; i < columns; ++i) sums[i] += term.weight * source.at(source.row(term.source_row), start + i);
    }
    for (int i = 0; i < columns; ++i) {
      with_dtype(target.operand.dtype,
                 [&](auto type) { store<type()>(target.row(at), start + i, Floats<1>{sums[i]}); });
    }
  }
}

template <class Body>
__device__ void each_row(const Tensor4& tensor, Body body) {
  for (int index = (blockIdx.x * kThreads) + threadIdx.x; index < tensor.rows; index += gridDim.x * kThreads) {
    body(index, tensor.index_of(index));
  }
}

__global__ void __launch_bounds__(kThreads) attention_repair(const __grid_constant__ Params p) {
  if (form_holds(p)) return;
  each_row(p.query, [&](int /*index*/, RowIndex query) {
    const SoftmaxStats row = stats_of(p, query);
    write_sum(p.out, query, p.value, p.key.positions, [&](int key) {
      return Term{weight_of(p, row, query, key, logit_of(p, query, key)), shared_by(p, p.value, query, key)};
    });
  });
}

__global__ void __launch_bounds__(kThreads) attention_repair_queries(const __grid_constant__ Params p) {
  if (form_holds(p)) return;
  each_row(p.query, [&](int index, RowIndex query) {
    SoftmaxStats row = stats_of(p, query);
    for (int key = 0; key < p.key.positions; ++key) {
      const float weight = weight_of(p, row, query, key, logit_of(p, query, key));
      if (weight != 0) row.delta += weight * weight_grad(p, query, key);
    }
    p.row_stats[index] = row;
    if (p.sinks_grad != nullptr) p.sinks_grad[index] = -probability(row, {p.sink(query), 1, false}) * row.delta;
    if (!p.query_grad) return;
    write_sum(p.query_grad, query, p.key, p.key.positions,
              [&](int key) { return Term{score_grad(p, row, query, key), shared_by(p, p.key, query, key)}; });
  });
}

// The gradient of each key or value: a sum over the queries of its group of heads.
template <class Weight>
__device__ void write_grads(const Params& p, const Tensor4& target, const Tensor4& source, Weight weight) {
  if (!target) return;
  const int count = p.query.heads / target.heads * p.query.positions;
  each_row(target, [&](int /*index*/, RowIndex key) {
    const int first = ((key.batch * target.heads) + key.head) * count;
    write_sum(target, key, source, count, [&](int index) {
      const RowIndex query = p.query.index_of(first + index);
      return Term{weight(p.row_stats[first + index], query, key.position), query};
    });
  });
}

__global__ void __launch_bounds__(kThreads) attention_repair_keys(const __grid_constant__ Params p) {
  if (form_holds(p)) return;
  write_grads(p, p.key_grad, p.query,
              [&](const SoftmaxStats& row, RowIndex query, int key) { return score_grad(p, row, query, key); });
  write_grads(p, p.value_grad, p.out, [&](const SoftmaxStats& row, RowIndex query, int key) {
    return weight_of(p, row, query, key, logit_of(p, query, key));
  });
}

void run(const mfuse_mask_guard_args& args, void* stream, bool is_backward) {
  const Params params(args, is_backward);
  const int blocks = std::min(sm_count(), ceil_div(std::max(params.query.rows, params.key.rows), kThreads));
  const Launch how{dim3(blocks), dim3(kThreads), stream};
  launch_with_pdl(is_backward ? attention_repair_queries : attention_repair, how, params);
  if (is_backward) launch_with_pdl(attention_repair_keys, how, params);
}

}  // namespace
}  // namespace mfuse::kernels::mask_guard

mfuse_status mfuse_attention_repair_forward(const mfuse_mask_guard_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { mask_guard::run(checked, stream, false); });
}

mfuse_status mfuse_attention_repair_backward(const mfuse_mask_guard_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { mask_guard::run(checked, stream, true); });
}
