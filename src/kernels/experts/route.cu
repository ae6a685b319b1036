// Sorts the rows by expert: a stable counting sort in three launches, whose result does not depend on their timing.
//
// The choices are cut into chunks. A histogram counts each chunk's ids, a prefix sum over the chunks says how many of
// an expert's rows come from earlier ones, and then a warp walks through each chunk and hands out the rows in order.
#include "kernels/experts/groups.h"
#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"

namespace mfuse::kernels::experts {
namespace {

constexpr int kMostBuckets = MFUSE_MOST_EXPERTS + 1;  // the last is for other ranks' experts
constexpr int kLeastChunk = 256;
constexpr int kMostChunks = 512;
constexpr int kThreads = 128;

int chunks_for(std::int64_t rows) {
  return static_cast<int>(std::clamp<std::int64_t>(ceil_div<std::int64_t>(rows, kLeastChunk), 1, kMostChunks));
}

struct Params {
  [[nodiscard]] __device__ int bucket_of(std::uint32_t choice) const {
    const std::int64_t id = args.ids[choice];
    return id >= 0 && id < experts ? static_cast<int>(id) : experts;
  }

  // A bucket has a count for each chunk, and then its total.
  [[nodiscard]] __device__ int* counts_of(int bucket) const { return args.workspace + (bucket * (chunks + 1)); }

  [[nodiscard]] __device__ std::uint32_t chunk_start(std::uint32_t chunk) const {
    return min(chunk * chunk_length, rows);
  }

  mfuse_route_args args;
  Operand weights;
  Divisor top_k;
  std::uint32_t rows, chunk_length;
  int experts, chunks;
};

__device__ __forceinline__ int inclusive_sum(int value, int lane) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kFullMask, value, distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}

__global__ void __launch_bounds__(kThreads) route_histogram(const __grid_constant__ Params p) {
  __shared__ int counts[kMostBuckets];
  const int thread = static_cast<int>(threadIdx.x);
  for (int bucket = thread; bucket <= p.experts; bucket += kThreads) counts[bucket] = 0;
  __syncthreads();
  pdl_wait();
  const std::uint32_t end = p.chunk_start(blockIdx.x + 1);
  for (std::uint32_t choice = p.chunk_start(blockIdx.x) + thread; choice < end; choice += kThreads) {
    atomicAdd(&counts[p.bucket_of(choice)], 1);
  }
  __syncthreads();
  for (int bucket = thread; bucket <= p.experts; bucket += kThreads) p.counts_of(bucket)[blockIdx.x] = counts[bucket];
}

// A warp for each bucket, in which a lane takes a few adjacent chunks.
__global__ void __launch_bounds__(kWarp) route_prefix_sums(const __grid_constant__ Params p) {
  constexpr int kOwn = kMostChunks / kWarp;
  pdl_wait();
  const int lane = static_cast<int>(threadIdx.x);
  int* counts = p.counts_of(static_cast<int>(blockIdx.x));
  int own[kOwn];
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    own[i] = (lane * kOwn) + i < p.chunks ? counts[(lane * kOwn) + i] : 0;
    sum += own[i];
  }
  int before = inclusive_sum(sum, lane) - sum;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if ((lane * kOwn) + i < p.chunks) counts[(lane * kOwn) + i] = before;
    before += own[i];
  }
  if (lane == kWarp - 1) counts[p.chunks] = before;
}

__global__ void __launch_bounds__(kWarp) route_scatter(const __grid_constant__ Params p) {
  __shared__ int next_row[kMostBuckets];
  pdl_wait();
  const int lane = static_cast<int>(threadIdx.x);

  // Find each bucket's first row for this chunk.
  for (int first = 0, earlier = 0; first <= p.experts; first += kWarp) {
    const int bucket = min(first + lane, p.experts);
    const bool exists = bucket == first + lane;
    const int total = exists ? p.counts_of(bucket)[p.chunks] : 0;
    const int in_earlier_chunks = p.counts_of(bucket)[blockIdx.x];
    const int end = earlier + inclusive_sum(total, lane);
    if (exists) next_row[bucket] = end - total + in_earlier_chunks;
    if (blockIdx.x == 0 && bucket < p.experts) p.args.ends[bucket] = end;
    earlier = __shfl_sync(kFullMask, end, kWarp - 1);
  }
  __syncthreads();

  const std::uint32_t end = p.chunk_start(blockIdx.x + 1);
  for (std::uint32_t first = p.chunk_start(blockIdx.x); first < end; first += kWarp) {
    const std::uint32_t choice = min(first + lane, end - 1);
    const bool exists = first + lane < end;
    std::uint32_t token = choice;
    const auto rank = static_cast<int>(p.top_k.divmod(token));
    const float weight = load_any<1>(p.weights.dtype, p.weights.flat_row(token), rank)[0];
    const int bucket = p.bucket_of(choice);

    // Lanes with the same bucket take adjacent rows, and the last of them moves the bucket on.
    const unsigned alike = __match_any_sync(kFullMask, exists ? bucket : -1);
    const int row = next_row[bucket] + __popc(alike & ((1U << lane) - 1));
    __syncthreads();
    if (exists) {
      if (alike >> lane == 1) next_row[bucket] = row + 1;
      p.args.slots[choice] = row;
      p.args.tokens[row] = static_cast<int>(token);
      p.args.row_weights[row] = bucket < p.experts ? weight : 0;
    }
    __syncthreads();
  }
}

void route(const mfuse_route_args& args, void* stream) {
  const Shape shape(args.shape);
  const Groups groups(args.ends, args.experts, std::int64_t{shape.rows} * shape.width);
  require(args.workspace != nullptr, "workspace is required");
  require(shape.empty() || (args.ids != nullptr && args.weights.data != nullptr && args.slots != nullptr &&
                            args.tokens != nullptr && args.row_weights != nullptr),
          "ids, weights, slots, tokens and row_weights are required");
  const int chunks = chunks_for(groups.rows());
  const auto rows = static_cast<std::uint32_t>(groups.rows());
  const Params params{.args = args,
                      .weights = flat_rows_of(args.weights, shape, "weights"),
                      .top_k = Divisor(std::max(shape.width, 1)),
                      .rows = rows,
                      .chunk_length = ceil_div<std::uint32_t>(rows, chunks),
                      .experts = groups.count(),
                      .chunks = chunks};
  const auto blocks = static_cast<unsigned>(chunks);
  const auto buckets = static_cast<unsigned>(groups.count() + 1);
  launch_with_pdl(route_histogram, {.grid = blocks, .block = kThreads, .stream = stream}, params);
  launch_with_pdl(route_prefix_sums, {.grid = buckets, .block = kWarp, .stream = stream}, params);
  launch_with_pdl(route_scatter, {.grid = blocks, .block = kWarp, .stream = stream}, params);
}

}  // namespace
}  // namespace mfuse::kernels::experts

mfuse_status mfuse_route(const mfuse_route_args* args, void* stream) {
  return mfuse::kernels::guarded(args, [&](const auto& checked) { mfuse::kernels::experts::route(checked, stream); });
}

int64_t mfuse_route_workspace_bytes(int64_t rows, int64_t experts) {
  using namespace mfuse::kernels;
  try {
    require(rows >= 0 && experts > 0 && experts <= MFUSE_MOST_EXPERTS, "rows or experts is out of range");
    return (experts + 1) * (experts::chunks_for(rows) + 1) * int64_t{sizeof(int32_t)};
  } catch (...) {
    status_of_current_exception();
    return -1;
  }
}
