// Log-probabilities of one chunk of logits, in two kernels that each pass over it once.
//
// summarize_rows: a block takes a row, as an online softmax. The label's term stays out of the sums until the end, so
// that a probability which rounds to 1 keeps its logarithm and its gradient.
// write_logits_grad: pointwise, given the row's summary.
#include <algorithm>
#include <climits>
#include <limits>

#include "kernels/support/math.cuh"
#include "kernels/support/pack.cuh"
#include "kernels/support/reduce.cuh"
#include "mfuse/log_probs.h"

namespace mfuse::kernels {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kPacksInFlight = 4;
constexpr int kMaxGridY = 65535;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
constexpr float kLeastLog = -1024;  // stands for -inf beside an exp that is 0, as for a class that a bias bans

struct Summary {
  float row_max, log_total, log_prob, entropy, mean, log_sum_of_squares;
};
static_assert(sizeof(Summary) == MFUSE_LOG_PROBS_SUMMARY * sizeof(float));

struct Rows {
  Operand logits;
  const std::int64_t* labels;
  int width, classes;
  float scale, cap;

  // -1 for a label out of range.
  [[nodiscard]] __device__ int target(unsigned row) const {
    const std::int64_t label = labels[row];
    return label >= 0 && label < classes ? static_cast<int>(label) : -1;
  }

  // Never contracted with a later subtraction: the row's maximum minus itself must be 0.
  template <bool kCapped>
  [[nodiscard]] __device__ __forceinline__ float score(float logit) const {
    return kCapped ? __fmul_rn(cap, tanhf(logit * scale)) : __fmul_rn(logit, scale);
  }
};

struct ForwardParams {
  Rows rows;
  Summary* summary;
  std::int64_t* top1;
};

struct BackwardParams {
  Rows rows;
  const Summary* summary;
  const float *log_prob_grad, *entropy_grad;
};

template <Dtype kType>
__device__ __forceinline__ float exp_for(float x) {
  return kType == Dtype::kFloat32 ? expf(x) : fast_exp(x);
}

// Calls use(first column, scores) for this thread's packs before `end`, in ascending order. The blocks of one column of
// the grid share a row.
template <Dtype kType, bool kCapped, class Use>
__device__ __forceinline__ void each_pack(const Rows& rows, const char* row, int end, Use use) {
  constexpr int kPack = kFullPack<kType>;
  const int stride = static_cast<int>(blockDim.x) * kPack;
  const int tile = stride * kPacksInFlight;
  for (int first = (static_cast<int>(blockIdx.y) * tile) + (static_cast<int>(threadIdx.x) * kPack); first < end;
       first += static_cast<int>(gridDim.y) * tile) {
    Stored<kType, kPack> loaded[kPacksInFlight]{};
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (first + (i * stride) < end) loaded[i] = load<kType, kPack>(row, first + (i * stride));
    }
#pragma unroll
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (first + (i * stride) >= end) continue;
      Floats<kPack> scores = decode(loaded[i]);
#pragma unroll
      for (int j = 0; j < kPack; ++j) scores[j] = rows.score<kCapped>(scores[j]);
      use(first + (i * stride), scores);
    }
  }
}

// Sums of e, e * d and e^2, where d = score - row_max and e = exp(d).
template <Dtype kType>
struct Sums {
  float row_max = std::numeric_limits<float>::lowest();
  float exps = 0, weighted = 0, squares = 0;

  __device__ __forceinline__ void raise_to(float new_max) {
    const float shift = row_max - new_max;
    const float factor = exp_for<kType>(shift);
    weighted = (weighted + (fmaxf(shift, kLeastLog) * exps)) * factor;
    exps *= factor;
    squares *= factor * factor;
    row_max = new_max;
  }

  __device__ __forceinline__ void add(float score) {
    const float exp = exp_for<kType>(score - row_max);
    exps += exp;
    weighted += exp * fmaxf(score - row_max, kLeastLog);
    squares += exp * exp;
  }

  __device__ __forceinline__ void add(const Sums& other) {
    exps += other.exps;
    weighted += other.weighted;
    squares += other.squares;
  }
};

// Of non-negative numbers. A team reduces floats, which hold half of one exactly.
__device__ __forceinline__ int least_in(Team<>& team, int value) {
  constexpr int kHalf = 16;
  const auto least = [&](int half) { return static_cast<int>(-team.max(-static_cast<float>(half))); };
  const int high = least(value >> kHalf);
  return (high << kHalf) + least(value >> kHalf == high ? value - (high << kHalf) : 1 << kHalf);
}

template <Dtype kType, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads) summarize_rows(const __grid_constant__ ForwardParams p) {
  constexpr int kPack = kFullPack<kType>;
  const Rows& rows = p.rows;
  const char* row = rows.logits.flat_row(blockIdx.x);
  const int target = rows.target(blockIdx.x);
  Sums<kType> sums;
  float score_sum = 0;
  int best_pack = 0;  // its first column
  each_pack<kType, kCapped>(rows, row, rows.classes, [&](int column, Floats<kPack> scores) {
    if (column + kPack > rows.classes) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        score_sum += column + i < rows.classes ? scores[i] : 0;
        scores[i] = column + i < rows.classes ? scores[i] : kMinusInfinity;
      }
    } else {
      score_sum += scores.total();
    }
    float new_max = sums.row_max;
#pragma unroll
    for (int i = 0; i < kPack; ++i) new_max = fmaxf(new_max, scores[i]);
    best_pack = new_max > sums.row_max ? column : best_pack;
    sums.raise_to(new_max);
    if (target >= column && target < column + kPack) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) scores[i] = column + i == target ? kMinusInfinity : scores[i];
    }
    Sums<kType> of_pack{.row_max = new_max};  // a short sum first loses fewer bits
#pragma unroll
    for (int i = 0; i < kPack; ++i) of_pack.add(scores[i]);
    sums.add(of_pack);
  });

  Team<> block;
  const float row_max = block.max(sums.row_max);
  best_pack = least_in(block, sums.row_max == row_max ? best_pack : INT_MAX);
  sums.raise_to(row_max);
  const float2 others = block.sum({sums.exps, sums.weighted});
  const float2 moments = block.sum({sums.squares, score_sum});
  if (threadIdx.x != 0) return;

  const auto score_at = [&](int column) { return rows.score<kCapped>(decode(load<kType, 1>(row, column))[0]); };
  int top1 = best_pack;
  while (top1 + 1 < min(best_pack + kPack, rows.classes) && score_at(top1) != row_max) ++top1;
  p.top1[blockIdx.x] = top1;

  const float target_score = target < 0 ? std::numeric_limits<float>::quiet_NaN() : score_at(target);
  Sums<kType> all{.row_max = row_max, .exps = others.x, .weighted = others.y, .squares = moments.x};
  all.add(target_score);
  const float log_total = target_score == row_max ? log1pf(others.x) : logf(all.exps);
  p.summary[blockIdx.x] = {.row_max = target < 0 ? target_score : row_max,
                           .log_total = log_total,
                           .log_prob = (target_score - row_max) - log_total,
                           .entropy = log_total - (all.weighted / all.exps),
                           .mean = target < 0 ? target_score : moments.y / static_cast<float>(rows.classes),
                           .log_sum_of_squares = logf(all.squares) - (2 * log_total)};
}

template <Dtype kType, bool kCapped>
__global__ void __launch_bounds__(kMaxThreads) write_logits_grad(const __grid_constant__ BackwardParams p) {
  constexpr int kPack = kFullPack<kType>;
  const Rows& rows = p.rows;
  char* row = rows.logits.flat_row(blockIdx.x);
  const int target = rows.target(blockIdx.x);
  const Summary summary = p.summary[blockIdx.x];
  const float log_prob_grad = p.log_prob_grad[blockIdx.x];
  const float entropy_grad = p.entropy_grad != nullptr ? p.entropy_grad[blockIdx.x] : 0;
  const auto of_entropy = [&](float log_prob) {
    return -entropy_grad * (fmaxf(log_prob, kLeastLog) + summary.entropy);
  };
  each_pack<kType, kCapped>(rows, row, rows.width, [&](int column, Floats<kPack> scores) {
    Floats<kPack> grad;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const float log_prob = (scores[i] - summary.row_max) - summary.log_total;
      grad[i] = exp_for<kType>(log_prob) * (of_entropy(log_prob) - log_prob_grad);
    }
    if (target >= column && target < column + kPack) {
      const float own =
          (expf(summary.log_prob) * of_entropy(summary.log_prob)) - (log_prob_grad * expm1f(summary.log_prob));
#pragma unroll
      for (int i = 0; i < kPack; ++i) grad[i] = column + i == target ? own : grad[i];
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      grad[i] *= kCapped ? rows.scale * ((rows.cap - scores[i]) * fast_reciprocal(rows.cap)) * (rows.cap + scores[i])
                         : rows.scale;
    }
    if (column + kPack > rows.classes) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) grad[i] = column + i < rows.classes ? grad[i] : 0;
    }
    store<kType>(row, column, grad);
  });
}

template <class Args>
Rows checked_rows(const Args& args, const Shape& shape) {
  require(args.classes > 0 && args.classes <= shape.width, "classes must be positive and at most the width");
  const Operand logits = flat_rows_of(args.logits, shape, "logits");
  require(logits && logits.aligned, "logits is required, with rows aligned and padded to 16 bytes");
  require(args.labels != nullptr && args.summary != nullptr, "labels and summary are required");
  return {.logits = logits,
          .labels = args.labels,
          .width = shape.width,
          .classes = static_cast<int>(args.classes),
          .scale = static_cast<float>(args.scale),
          .cap = static_cast<float>(args.cap)};
}

template <Dtype kType>
int threads_for(int width) {
  return std::min(ceil_div(width, kWarp * kFullPack<kType> * kPacksInFlight) * kWarp, kMaxThreads);
}

void run(const mfuse_log_probs_forward_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.rows == 0) return;
  const ForwardParams params{
      .rows = checked_rows(args, shape), .summary = reinterpret_cast<Summary*>(args.summary), .top1 = args.top1};
  require(args.top1 != nullptr, "top1 is required");
  with_dtype(params.rows.logits.dtype, [&](auto type) {
    launch(params.rows.cap != 0 ? summarize_rows<type(), true> : summarize_rows<type(), false>,
           {.grid = shape.rows, .block = static_cast<unsigned>(threads_for<type()>(shape.width)), .stream = stream},
           params);
  });
}

void run(const mfuse_log_probs_backward_args& args, void* stream) {
  const Shape shape(args.shape);
  if (shape.rows == 0) return;
  const BackwardParams params{.rows = checked_rows(args, shape),
                              .summary = reinterpret_cast<const Summary*>(args.summary),
                              .log_prob_grad = args.log_prob_grad,
                              .entropy_grad = args.entropy_grad};
  require(args.log_prob_grad != nullptr, "log_prob_grad is required");
  with_dtype(params.rows.logits.dtype, [&](auto type) {
    const int threads = threads_for<type()>(shape.width);
    const int tiles = std::min(ceil_div(shape.width, threads * kFullPack<type()> * kPacksInFlight), kMaxGridY);
    launch(params.rows.cap != 0 ? write_logits_grad<type(), true> : write_logits_grad<type(), false>,
           {.grid = dim3(shape.rows, static_cast<unsigned>(tiles)),
            .block = static_cast<unsigned>(threads),
            .stream = stream},
           params);
  });
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_log_probs_forward(const mfuse_log_probs_forward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}

mfuse_status mfuse_log_probs_backward(const mfuse_log_probs_backward_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, stream); });
}
