// Reads a mask once, a warp to a row, and tests it against the form that the attention call has assumed.
#include "kernels/mask_guard/guard.cuh"

namespace mfuse::kernels::mask_guard {
namespace {

constexpr int kWarps = 16;
constexpr int kBools = kFullPack<Dtype::kBool>;
constexpr int kLoadsInFlight = 8;
constexpr float kHidden = -9000;  // -10000, a common choice, is -9984 in bf16

struct Params : Problem {
  explicit Params(const mfuse_mask_guard_args& a)
      : Problem(a),
        spans(reinterpret_cast<int2*>(a.spans)),
        form(static_cast<int>(a.form)),
        window_left(static_cast<int>(a.window > 0 ? std::min(a.window, a.shape[2] + a.keys) - 1 : a.shape[2] + a.keys)),
        window_right(a.causal != 0 ? 0 : window_left) {
    require(form >= MFUSE_MASK_BAND && form <= MFUSE_MASK_BIAS, "form is not one of MFUSE_MASK_*");
    require(reinterpret_cast<std::uintptr_t>(spans) % sizeof(int2) == 0, "spans must be 8-byte aligned");
  }

  int2* spans;
  int form;
  int window_left, window_right;  // how many keys a query sees on either side of itself
};

// What a row of the mask holds: first one thread's part of it, and after add_up the whole row.
struct MaskRow {
  // `visible` has a bit for each key from `column` on.
  __device__ __forceinline__ void see(int column, std::uint32_t visible) {
    if (visible == 0) return;
    count += __popc(visible);
    first = min(first, column + __ffs(static_cast<int>(visible)) - 1);
    end = column + kWarp - __clz(static_cast<int>(visible));
  }

  __device__ __forceinline__ void add_up(Team<>& warp) {
    count = static_cast<int>(warp.sum(static_cast<float>(count)));
    first = count == 0 ? 0 : static_cast<int>(-warp.max(-static_cast<float>(first)));
    end = static_cast<int>(warp.max(static_cast<float>(end)));
  }

  int count = 0, first = std::numeric_limits<int>::max(), end = 0;
  float top_visible = -kInfinity, top_hidden = -kInfinity;  // of what is added to the scores
  bool is_odd = false;                                      // a key that keeps some weight is filled or biased
};

// The multiplication moves the lowest bit of each byte into the top byte.
__device__ __forceinline__ std::uint32_t bits_of(std::uint32_t four_bools) { return (four_bools * 0x01020408U) >> 24; }

// The mask must not push the queries and keys, which are read next, out of the L2 cache.
__device__ __forceinline__ Stored<Dtype::kBool, kBools> load_once(const char* bools) {
#ifdef __CUDA_ARCH__
  const uint4 words = __ldcs(reinterpret_cast<const uint4*>(bools));
  return {words.x, words.y, words.z, words.w};
#else
  return load<Dtype::kBool, kBools>(bools, 0);
#endif
}

// The usual mask, at the speed of memory.
__device__ __forceinline__ MaskRow scan_bools(const Params& p, const char* row, Team<>& warp) {
  MaskRow stats;
  const int keys = p.mask.width;
  const int lane = threadIdx.x;
  const std::uint32_t flip = p.mask_shows ? 0 : (1U << kBools) - 1;
  const auto see_one = [&](int column) { stats.see(column, (row[column] != 0) == p.mask_shows ? 1 : 0); };
  // A row may start and end anywhere in a pack.
  const int first_pack = min(keys, static_cast<int>(-reinterpret_cast<std::uintptr_t>(row) % kBools));
  const int packs_end = keys - ((keys - first_pack) % kBools);
  if (lane < first_pack) see_one(lane);
  for (int start = first_pack + (lane * kBools); start < packs_end; start += kLoadsInFlight * kWarp * kBools) {
    Stored<Dtype::kBool, kBools> packs[kLoadsInFlight]{};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int column = start + (i * kWarp * kBools);
      if (column < packs_end) packs[i] = load_once(row + column);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int column = start + (i * kWarp * kBools);
      std::uint32_t bits = 0;
#pragma unroll
      for (int word = 0; word < kBools / 4; ++word) bits |= bits_of(packs[i].words[word]) << (4 * word);
      if (column < packs_end) stats.see(column, bits ^ flip);
    }
  }
  if (packs_end + lane < keys) see_one(packs_end + lane);
  stats.add_up(warp);
  if (stats.count > 0) stats.top_visible = 0;
  if (stats.count < keys) stats.top_hidden = p.fill;
  return stats;
}

template <int kCount>
__device__ __forceinline__ MaskRow scan(const Params& p, Tensor4::RowIndex at, Team<>& warp) {
  MaskRow stats;
#pragma unroll 4
  for (int column = threadIdx.x * kCount; column < p.mask.width; column += kWarp * kCount) {
    const auto bias = p.bias ? load_any<kCount>(p.bias.operand.dtype, p.bias.row(at), column) : Floats<kCount>{};
    std::uint32_t visible = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_filled = p.hides(at, column + i);
      const float added = bias[i] + (is_filled ? p.fill : 0);
      if (added <= kHidden) {
        stats.top_hidden = fmaxf(stats.top_hidden, added);
      } else {
        visible |= 1U << i;
        stats.top_visible = fmaxf(stats.top_visible, added);
        stats.is_odd |= is_filled || (added != 0 && p.form != MFUSE_MASK_BIAS);
      }
    }
    stats.see(column, visible);
  }
  stats.add_up(warp);
  stats.top_visible = warp.max(stats.top_visible);
  stats.top_hidden = warp.max(stats.top_hidden);
  stats.is_odd = warp.max(stats.is_odd ? 1 : 0) != 0;
  return stats;
}

__device__ __forceinline__ MaskRow stats_of(const Params& p, Tensor4::RowIndex at, Team<>& warp) {
  if (!p.bias && p.fill <= kHidden) return scan_bools(p, p.mask.row(at), warp);
  return p.bias && p.bias.is_packed ? scan<kPack>(p, at, warp) : scan<1>(p, at, warp);
}

// `span` is what the first head sees.
__device__ __forceinline__ bool has_form(const Params& p, const MaskRow& row, int query, int2 span) {
  if (row.is_odd) return false;
  if (p.form >= MFUSE_MASK_BOOLEAN) return true;
  if (row.count != row.end - row.first || row.first != span.x || row.end != span.y) return false;
  const int first = std::max(query - p.window_left, 0);
  const int end = std::min(query + p.window_right + 1, p.mask.width);
  if (row.count == 0) return p.form == MFUSE_MASK_SPANS || end <= first;
  return p.form == MFUSE_MASK_SPANS ? row.first >= first && row.end <= end : row.first == first && row.end == end;
}

// Of the queries that this row of the mask is for.
__device__ __noinline__ float lowest_sink(const Params& p, Tensor4::RowIndex at) {
  const int batches = p.query.rows / p.query.positions / p.query.heads;
  const bool is_shared = p.mask.rows == p.mask.heads * p.mask.positions;
  float lowest = kInfinity;
  for (int index = threadIdx.x; index < (is_shared ? batches : 1) * p.query.heads; index += kWarp) {
    lowest = fminf(lowest, p.sink({at.batch + (index / p.query.heads), index % p.query.heads, at.position}));
  }
  return -Team<>().max(-lowest);
}

__device__ __forceinline__ float gap_of(const Params& p, const MaskRow& row, Tensor4::RowIndex at) {
  if (row.count == 0 && p.sinks) {  // the sink takes all the weight, if it lies high enough
    const float lowest = lowest_sink(p, at);
    return lowest > row.top_hidden ? lowest - row.top_hidden : -kInfinity;
  }
  if (row.count == 0) return p.blind_is_zero && row.top_hidden == -kInfinity ? kInfinity : -kInfinity;
  // A bias that hides is handed on as it is.
  return p.form == MFUSE_MASK_BIAS && !p.mask ? kInfinity : row.top_visible - row.top_hidden;
}

__device__ float largest_square(const Tensor4& tensor) {
  float largest = 0;
  const int threads = gridDim.x * kWarps * kWarp;
  for (int index = (((blockIdx.x * kWarps) + threadIdx.y) * kWarp) + threadIdx.x; index < tensor.rows;
       index += threads) {
    const char* row = tensor.row(tensor.index_of(index));
    largest = fmaxf(largest, dot(tensor, row, tensor, row));
  }
  return largest;
}

__global__ void __launch_bounds__(kWarps* kWarp, 2) mask_check(const __grid_constant__ Params p) {
  pdl_wait();
  Team<> warp;
  Finding found{kInfinity, 0, 0};
  const int queries = p.mask.positions;
  for (int index = (blockIdx.x * kWarps) + threadIdx.y; index < p.mask.rows / p.mask.heads;
       index += gridDim.x * kWarps) {
    int2 span{};
    for (int head = 0; head < p.mask.heads; ++head) {
      const Tensor4::RowIndex at{index / queries, head, index % queries};
      const MaskRow row = stats_of(p, at, warp);
      if (head == 0) span = {row.first, row.end};
      found.gap = fminf(found.gap, has_form(p, row, at.position, span) ? gap_of(p, row, at) : -kInfinity);
    }
    if (p.spans != nullptr && threadIdx.x == 0) p.spans[index] = span;
  }
  if (p.bounds_scores) {
    found.query_square = warp.max(largest_square(p.query));
    found.key_square = warp.max(largest_square(p.key));
  }

  __shared__ Finding by_warp[kWarps];
  if (threadIdx.x == 0) by_warp[threadIdx.y] = found;
  __syncthreads();
  if (threadIdx.x != 0 || threadIdx.y != 0) return;
  for (const Finding& other : by_warp) {
    found = {fminf(found.gap, other.gap), fmaxf(found.query_square, other.query_square),
             fmaxf(found.key_square, other.key_square)};
  }
  p.findings[blockIdx.x] = found;
}

}  // namespace
}  // namespace mfuse::kernels::mask_guard

mfuse_status mfuse_mask_check(const mfuse_mask_guard_args* args, void* stream) {
  using namespace mfuse::kernels;
  return guarded(args, [&](const auto& checked) {
    const mask_guard::Params params(checked);
    launch_with_pdl(mask_guard::mask_check, {dim3(params.finding_count), dim3(kWarp, mask_guard::kWarps), stream},
                    params);
  });
}
