// Lays out the backward pass's workspace, and launches its kernels.
#include "kernels/sm90/attention/backward_workspace.cuh"
#include "kernels/sm90/attention/passes.h"

namespace mfuse::kernels::attention {
namespace {

// A block that sums dK and dV over a whole group of query heads needs no reduction. Two things speak against it.
int kv_parts_for(const Sizes& sizes) {
  const Variant variant = sizes.variant();
  // There may be too few KV tiles for the SMs. Under a causal mask the longest takes twice the mean, so each SM needs
  // two. Wide heads have other jobs to fill the gaps.
  const double tiles = static_cast<double>(sizes.batch) * sizes.kv_heads * ceil_div(sizes.keys, variant.backward_keys);
  const double enough = 0.9 * sm_count() * (variant.is_wide() ? 1 : 2) * (sizes.has_short_window ? 0.5 : 1);
  // And Q, dO and dQ of all those heads must stay in L2 until the next KV tile comes by. A miss costs more than the
  // reduction, unless the sequences are short.
  constexpr int kCachedColumns = 256;
  const int short_length = sizes.group_size * variant.head_dim > 2 * kCachedColumns ? 1024 : 2048;
  const bool must_fit = !variant.is_wide() && !sizes.has_short_window && sizes.queries >= short_length;
  const auto serves = [&](int parts) {
    const bool fits = !must_fit || sizes.group_size / parts * variant.head_dim <= kCachedColumns;
    return sizes.group_size % parts == 0 && tiles * parts >= enough && fits;
  };
  int parts = 1;
  while (parts < sizes.group_size && !serves(parts)) ++parts;
  return parts;
}

}  // namespace

BackwardWorkspace::BackwardWorkspace(const Sizes& sizes, void* workspace)
    : query_tiles(ceil_div(sizes.queries, sizes.variant().backward_queries)),
      kv_parts(kv_parts_for(sizes)),
      part_heads(sizes.group_size / kv_parts) {
  const Variant variant = sizes.variant();
  const std::int64_t tiles = std::int64_t{sizes.batch} * sizes.heads * query_tiles;
  const auto take = [&](auto*& part, std::int64_t part_bytes) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(workspace) + bytes;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the workspace is null when only its size is wanted
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(address);
    bytes += ceil_div<std::int64_t>(part_bytes, 128) * 128;
  };
  const auto take_parts = [&](HeadTensor& parts, int columns) {
    parts.row_stride = std::int64_t{2} * columns;
    parts.head_stride = parts.row_stride * sizes.keys;
    parts.batch_stride = parts.head_stride * sizes.kv_heads * kv_parts;
    take(parts.data, kv_parts > 1 ? parts.batch_stride * sizes.batch : 0);
  };
  take(tile_counter, sizeof(int));
  take(key_ranges, sizeof(KeyRange) * sizes.batch * query_tiles);
  take(semaphores, sizeof(int) * kBackwardConsumers * tiles);
  take(row_stats, sizeof(RowStats<16>) * (variant.backward_queries / 16) * tiles);
  take(dq_accum, variant.is_wide() ? 0 : sizeof(DqAccum) * kBackwardConsumers * tiles);
  take_parts(dk_parts, sizes.head_dim);
  take_parts(dv_parts, sizes.value_dim);
}

std::int64_t backward_workspace_bytes(const Sizes& sizes) { return BackwardWorkspace(sizes, nullptr).bytes; }

void backward(const Problem& problem, void* memory, void* stream) {
  const BackwardWorkspace workspace(problem, memory);
  Problem by_parts = problem;
  if (workspace.kv_parts > 1) {
    by_parts.dk = workspace.dk_parts;
    by_parts.dv = workspace.dv_parts;
  }
  preprocess_backward(problem, workspace, stream);
  (problem.variant().is_wide() ? launch_wide_backward : launch_backward)(by_parts, workspace, stream);
  if (workspace.kv_parts > 1) sum_kv_parts(problem, workspace, stream);
}

}  // namespace mfuse::kernels::attention
