// QK-norm: RMSNorm of each head and its RoPE, in either order, in one pass. A team of threads takes a token: it reads
// the token's cos and sin once, and loops over the heads. The backward pass recomputes the RMS.
#include <algorithm>
#include <bit>

#include "kernels/support/column_sums.cuh"
#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"
#include "kernels/support/reduce.cuh"
#include "mfuse/heads.h"

namespace mfuse::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kPack = 4;
constexpr int kOwned = 2 * kPack;
constexpr int kHeadsInFlight = 4;

using Values = Floats<kOwned>;

struct Params {
  Operand x, weight, cos, sin, out_grad, result;
  float* partials;
  Divisor positions;
  std::uint32_t tokens;
  int heads, width, rotary_width;
  float eps, weight_offset, per_column;
  bool clockwise, table_per_pair;
};

template <Dtype kType>
struct Halves {
  Stored<kType, kPack> first, second;
};

__device__ __forceinline__ Values joined(const Floats<kPack>& first, const Floats<kPack>& second) {
  Values values;
#pragma unroll
  for (int i = 0; i < kOwned; ++i) values[i] = i < kPack ? first[i % kPack] : second[i % kPack];
  return values;
}

template <Dtype kType>
__device__ __forceinline__ Values decode(const Halves<kType>& halves) {
  return joined(kernels::decode(halves.first), kernels::decode(halves.second));
}

__device__ __forceinline__ Values filled(float value) {
  Values values;
#pragma unroll
  for (int i = 0; i < kOwned; ++i) values[i] = value;
  return values;
}

__device__ __forceinline__ Values operator*(Values a, const Values& b) {
#pragma unroll
  for (int i = 0; i < kOwned; ++i) a[i] *= b[i];
  return a;
}

// This thread's columns: a pack from each half of the rotated ones, or from each half of the others. A team is a power
// of two, so it may have spare threads. They repeat the first thread's loads, add nothing to sums and write nothing.
struct Columns {
  __device__ explicit Columns(const Params& p) : is_spare(static_cast<int>(threadIdx.x) * kOwned >= p.width) {
    const int offset = is_spare ? 0 : static_cast<int>(threadIdx.x) * kPack;
    rotates = offset < p.rotary_width / 2;
    const int left = rotates ? offset : offset + (p.rotary_width / 2);
    const int right = left + ((rotates ? p.rotary_width : p.width - p.rotary_width) / 2);
    // This reverses a half-split rotation. Negating sin would make the loads of x wait for the table's.
    first = p.clockwise ? right : left;
    second = p.clockwise ? left : right;
  }

  [[nodiscard]] __device__ float dot(const Values& a, const Values& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) sum += a[i] * b[i];
    return is_spare ? 0 : sum;
  }

  [[nodiscard]] __device__ Values weight(const Params& p) const {
    if (!p.weight) return filled(1);
    Values values = joined(load_any<kPack>(p.weight.dtype, p.weight.data, first),
                           load_any<kPack>(p.weight.dtype, p.weight.data, second));
    values += filled(p.weight_offset);
    return values;
  }

  bool is_spare, rotates;
  int first, second;
};

// This thread's columns of one token. Teams past the last token repeat it and write nothing: they share warps.
class Token {
 public:
  __device__ Token(const Params& p, const Columns& columns, std::uint32_t index)
      : writes(index < p.tokens && !columns.is_spare),
        batch_(min(index, p.tokens - 1)),
        position_(p.positions.divmod(batch_)),
        first_(columns.first),
        second_(columns.second) {}

  template <bool kInterleaved>
  [[nodiscard]] __device__ Values table(const Operand& operand, bool per_pair) const {
    if (kInterleaved && per_pair) {
      const auto first = load_any<kPack / 2>(operand.dtype, row(operand, 0), first_ / 2);
      const auto second = load_any<kPack / 2>(operand.dtype, row(operand, 0), second_ / 2);
      return {first[0], first[0], first[1], first[1], second[0], second[0], second[1], second[1]};
    }
    const int pair = min(first_, second_);
    return joined(load_any<kPack>(operand.dtype, row(operand, 0), per_pair ? pair : first_),
                  load_any<kPack>(operand.dtype, row(operand, 0), per_pair ? pair : second_));
  }

  template <Dtype kType>
  [[nodiscard]] __device__ Halves<kType> read(const Operand& operand, int head) const {
    return {load<kType, kPack>(row(operand, head), first_), load<kType, kPack>(row(operand, head), second_)};
  }

  template <Dtype kType>
  __device__ void write(const Operand& operand, int head, const Values& values) const {
    store<kType, kPack>(row(operand, head), first_, {values[0], values[1], values[2], values[3]});
    store<kType, kPack>(row(operand, head), second_, {values[4], values[5], values[6], values[7]});
  }

  bool writes;

 private:
  [[nodiscard]] __device__ char* row(const Operand& operand, int head) const {
    return operand.data + (batch_ * operand.stride[0]) + (head * operand.stride[1]) + (position_ * operand.stride[2]);
  }

  std::uint32_t batch_, position_;
  int first_, second_;
};

// Each element becomes itself * cos + its partner * crossing.
template <bool kInterleaved>
class Rotation {
 public:
  __device__ Rotation(const Params& p, const Columns& columns, const Token& token) : cos_(filled(1)) {
    if (!columns.rotates) return;
    cos_ = token.table<kInterleaved>(p.cos, p.table_per_pair);
    sin_ = token.table<kInterleaved>(p.sin, p.table_per_pair);
    if (kInterleaved && p.clockwise) sin_ = sin_ * filled(-1);
  }

  // From now on it rotates x * weight.
  __device__ void absorb(const Values& weight) {
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      cos_[i] *= weight[i];
      sin_[i] *= weight[partner(i)];
    }
  }

  [[nodiscard]] __device__ Values of(const Values& x) const {
    Values out;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) out[i] = (x[i] * cos_[i]) + (x[partner(i)] * crossing(i));
    return out;
  }

  [[nodiscard]] __device__ Values transpose_of(const Values& grad) const {
    Values out;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) out[i] = (grad[i] * cos_[i]) + (grad[partner(i)] * crossing(partner(i)));
    return out;
  }

 private:
  static constexpr int partner(int i) { return kInterleaved ? i ^ 1 : i ^ kPack; }
  [[nodiscard]] __device__ float crossing(int i) const { return i < partner(i) ? -sin_[i] : sin_[i]; }

  Values cos_, sin_{};
};

__device__ __forceinline__ float scale_for(const Params& p, float squares) {
#ifdef __CUDA_ARCH__
  return rsqrtf((squares * p.per_column) + p.eps);
#else
  return 1 / std::sqrt((squares * p.per_column) + p.eps);
#endif
}

// A norm that comes last keeps its weight in registers of its own.
template <Dtype kType, bool kInterleaved, bool kRotatesFirst>
__global__ void __launch_bounds__(kThreads, kRotatesFirst ? 3 : 4)
    normed_rope_forward(const __grid_constant__ Params p) {
  pdl_wait();
  const Columns columns(p);
  const Token token(p, columns, (blockIdx.x * blockDim.y) + threadIdx.y);
  const Values weight = columns.weight(p);
  Rotation<kInterleaved> rotation(p, columns, token);
  if constexpr (!kRotatesFirst) rotation.absorb(weight);
  Team<> team;
  for (int first = 0; first < p.heads; first += kHeadsInFlight) {
    Halves<kType> loaded[kHeadsInFlight];
#pragma unroll
    for (int iter = 0; iter < kHeadsInFlight; ++iter)
      loaded[iter] = token.read<kType>(p.x, min(first + iter, p.heads - 1));
#pragma unroll
    for (int iter = 0; iter < kHeadsInFlight; ++iter) {
      const Values x = kRotatesFirst ? rotation.of(decode(loaded[iter])) : decode(loaded[iter]);
      const float scale = scale_for(p, team.sum(columns.dot(x, x)));
      const Values out = (kRotatesFirst ? x * weight : rotation.of(x)) * filled(scale);
      if (token.writes && first + iter < p.heads) token.write<kType>(p.result, first + iter, out);
    }
  }
}

__device__ __forceinline__ void store_block_sums(const Params& p, const Columns& columns, const Values& sums) {
  __shared__ float by_team[kThreads * kOwned];
  if (!columns.is_spare) {
    float* own = by_team + (threadIdx.y * p.width);
#pragma unroll
    for (int i = 0; i < kOwned; ++i) own[(i < kPack ? columns.first : columns.second) + (i % kPack)] = sums[i];
  }
  __syncthreads();
  const auto end = static_cast<int>(blockDim.y) * p.width;
  for (auto column = static_cast<int>((threadIdx.y * blockDim.x) + threadIdx.x); column < p.width; column += kThreads) {
    float total = 0;
    for (int at = column; at < end; at += p.width) total += by_team[at];
    p.partials[(blockIdx.x * p.width) + column] = total;
  }
}

template <Dtype kType, bool kInterleaved, bool kRotatesFirst>
__global__ void __launch_bounds__(kThreads, 2) normed_rope_backward(const __grid_constant__ Params p) {
  pdl_wait();
  const Columns columns(p);
  const Values weight = columns.weight(p);
  Values weight_grad{};
  Team<> team;
  for (std::uint32_t start = blockIdx.x * blockDim.y; start < p.tokens; start += gridDim.x * blockDim.y) {
    const Token token(p, columns, start + threadIdx.y);
    const Rotation<kInterleaved> rotation(p, columns, token);
    for (int first = 0; first < p.heads; first += kHeadsInFlight) {
      Halves<kType> loaded_x[kHeadsInFlight];
      Halves<kType> loaded_grad[kHeadsInFlight];
#pragma unroll
      for (int iter = 0; iter < kHeadsInFlight; ++iter) {
        loaded_x[iter] = token.read<kType>(p.x, min(first + iter, p.heads - 1));
        loaded_grad[iter] = token.read<kType>(p.out_grad, min(first + iter, p.heads - 1));
      }
#pragma unroll
      for (int iter = 0; iter < kHeadsInFlight; ++iter) {
        // The norm's input, and the gradient of its output.
        const Values x = kRotatesFirst ? rotation.of(decode(loaded_x[iter])) : decode(loaded_x[iter]);
        const Values out_grad =
            kRotatesFirst ? decode(loaded_grad[iter]) : rotation.transpose_of(decode(loaded_grad[iter]));
        Values grad = out_grad * weight;
        const float2 sums = team.sum({columns.dot(x, x), columns.dot(x, grad)});
        if (!token.writes || first + iter >= p.heads) continue;
        const float scale = scale_for(p, sums.x);
        const float along_row = sums.y * p.per_column * scale;
#pragma unroll
        for (int i = 0; i < kOwned; ++i) {
          const float normed = x[i] * scale;
          weight_grad[i] += out_grad[i] * normed;
          grad[i] = (grad[i] - (normed * along_row)) * scale;
        }
        token.write<kType>(p.result, first + iter, kRotatesFirst ? rotation.transpose_of(grad) : grad);
      }
    }
  }
  if (p.partials != nullptr) store_block_sums(p, columns, weight_grad);
}

template <Dtype kType, bool kInterleaved>
auto kernel_for(bool rotates_first, bool backward) {
  if (rotates_first) {
    return backward ? normed_rope_backward<kType, kInterleaved, true> : normed_rope_forward<kType, kInterleaved, true>;
  }
  return backward ? normed_rope_backward<kType, kInterleaved, false> : normed_rope_forward<kType, kInterleaved, false>;
}

template <Dtype kType>
auto kernel_for(const mfuse_qk_norm_args& args, bool backward) {
  return args.interleaved != 0 ? kernel_for<kType, true>(args.rotates_first != 0, backward)
                               : kernel_for<kType, false>(args.rotates_first != 0, backward);
}

void run(const mfuse_qk_norm_args& args, bool backward, void* stream) {
  const Shape shape(args.shape);
  require(shape.width % kOwned == 0 && shape.width <= MFUSE_WIDEST_NORMED_HEAD,
          "the head size must be a multiple of 8, up to 512");
  require(args.rotary_width > 0 && args.rotary_width <= shape.width,
          "rotary_width must be positive and at most the head size");
  require((args.table_width == args.rotary_width || args.table_width * 2 == args.rotary_width) &&
              args.table_width % kOwned == 0,
          "table_width must be rotary_width or half of it, and a multiple of 8");
  require(args.eps >= 0, "eps must not be negative");
  const Operand weight_grad = backward ? vector_of(args.weight_grad, shape, "weight_grad") : Operand{};
  if (shape.empty()) {
    PartialSums({weight_grad}, args.workspace, 0, shape.width).add_up(stream);
    return;
  }
  const Shape table_shape({args.shape[0], args.shape[1], args.shape[2], args.table_width});
  Params p{.x = rows_of(args.x, shape, "x"),
           .weight = vector_of(args.weight, shape, "weight"),
           .cos = rows_of(args.cos, table_shape, "cos"),
           .sin = rows_of(args.sin, table_shape, "sin"),
           .out_grad = backward ? rows_of(args.out_grad, shape, "out_grad") : rows_of(args.x, shape, "x"),
           .result = backward ? rows_of(args.x_grad, shape, "x_grad") : rows_of(args.out, shape, "out"),
           .partials = nullptr,
           .positions = shape.inner,
           .tokens = shape.sizes[0] * shape.sizes[2],
           .heads = static_cast<int>(shape.sizes[1]),
           .width = shape.width,
           .rotary_width = static_cast<int>(args.rotary_width),
           .eps = static_cast<float>(args.eps),
           .weight_offset = static_cast<float>(args.weight_offset),
           .per_column = 1.0F / static_cast<float>(shape.width),
           .clockwise = args.clockwise != 0,
           .table_per_pair = args.table_width != args.rotary_width};
  for (const Operand& operand : {p.x, p.cos, p.sin, p.out_grad, p.result}) {
    require(operand && operand.aligned, "a tensor is missing, or its rows are not 16-byte aligned");
  }
  require(p.weight.aligned, "weight is not 16-byte aligned");
  require(bytes_of(p.x.dtype) == 2 && p.out_grad.dtype == p.x.dtype && p.result.dtype == p.x.dtype,
          "x, out and their gradients must have one 16-bit type");
  require(p.heads == 1 || (p.cos.stride[1] == 0 && p.sin.stride[1] == 0), "cos and sin must be the same for all heads");

  const unsigned team = std::bit_ceil<unsigned>(shape.width / kOwned);
  const dim3 block(team, kThreads / team);
  const unsigned blocks = ceil_div(p.tokens, block.y);
  const auto kernel = p.x.dtype == Dtype::kFloat16 ? kernel_for<Dtype::kFloat16>(args, backward)
                                                   : kernel_for<Dtype::kBfloat16>(args, backward);
  if (!backward) {
    launch_with_pdl(kernel, {.grid = blocks, .block = block, .stream = stream}, p);
    return;
  }
  const int rows = std::min(static_cast<int>(blocks), PartialSums::max_rows(shape.width));
  const PartialSums sums({weight_grad}, args.workspace, rows, shape.width);
  p.partials = sums.partials[0];
  launch_with_pdl(kernel, {.grid = static_cast<unsigned>(rows), .block = block, .stream = stream}, p);
  sums.add_up(stream);
}

mfuse_qk_norm_args with_whole_head_rotated(const mfuse_normed_rope_args& args) {
  return {.shape = {args.shape[0], args.shape[1], args.shape[2], args.shape[3]},
          .x = args.x,
          .weight = args.weight,
          .cos = args.cos,
          .sin = args.sin,
          .out = args.out,
          .out_grad = args.out_grad,
          .x_grad = args.x_grad,
          .weight_grad = args.weight_grad,
          .workspace = args.workspace,
          .eps = args.eps,
          .weight_offset = args.weight_offset,
          .rotary_width = args.shape[3],
          .table_width = args.shape[3]};
}

}  // namespace
}  // namespace mfuse::kernels

mfuse_status mfuse_qk_norm_forward(const mfuse_qk_norm_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, false, stream); });
}

mfuse_status mfuse_qk_norm_backward(const mfuse_qk_norm_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::run(checked, true, stream); });
}

mfuse_status mfuse_normed_rope_forward(const mfuse_normed_rope_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { run(with_whole_head_rotated(checked), false, stream); });
}

mfuse_status mfuse_normed_rope_backward(const mfuse_normed_rope_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) { run(with_whole_head_rotated(checked), true, stream); });
}
