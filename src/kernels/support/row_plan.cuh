// Host side of the row kernels (norm, softmax): how threads, rows and shared memory are laid out.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>
#include <type_traits>

#include "kernels/support/device.cuh"
#include "kernels/support/fragment.cuh"

namespace mfuse::kernels {

constexpr int kRowBlock = 512;
constexpr int kSegment = kRowBlock * kFragment;  // the widest row that registers can hold

template <int kInputs>
struct RowPlan {
  RowPlan(const Shape& all, const std::array<Operand, kInputs>& read, std::initializer_list<Operand> written)
      : shape(all) {
    const int needed = ceil_div(std::min(shape.width, kSegment), kFragment);
    team = needed <= kWarp ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed)))
                           : ceil_div(needed, kWarp) * kWarp;
    teams = kRowBlock / team;

    const auto is_float32 = [](const Operand& operand) { return operand && operand.dtype == Dtype::kFloat32; };
    short_packs = std::ranges::any_of(read, is_float32) || std::ranges::any_of(written, is_float32);
    for (int i = 0; i < kInputs; ++i) {
      inputs[i] = read[i];
      stage_offset[i] = stage_bytes;
      if (read[i]) stage_bytes += kSegment * bytes_of(read[i].dtype);
    }
    // Covering the latency of device memory takes about this much in flight while one more stage is being used.
    constexpr int kBytesInFlight = 64 * 1024;
    if (shape.width <= kSegment) {
      stages = std::min(1 + ceil_div(kBytesInFlight, stage_bytes), shared_memory_limit() / stage_bytes);
    }
    if (stages == 0) {
      team = kRowBlock;
      teams = 1;
    }
    blocks = std::min<unsigned>(multiprocessor_count(), ceil_div<unsigned>(shape.rows, teams));
  }

  // Calls body(pack size, staged?) with both as types.
  template <class Body>
  void dispatch(Body body) const {
    const auto with_pack = [&](auto pack) { stages > 0 ? body(pack, std::true_type{}) : body(pack, std::false_type{}); };
    short_packs ? with_pack(std::integral_constant<int, 4>{}) : with_pack(std::integral_constant<int, 8>{});
  }

  [[nodiscard]] Launch on(void* stream) const {
    return {.grid = blocks,
            .block = static_cast<unsigned>(team * teams),
            .stream = stream,
            .shared_bytes = static_cast<std::size_t>(stages) * stage_bytes};
  }

  Shape shape;
  Operand inputs[kInputs];
  int team = 0;   // threads that share a row
  int teams = 0;  // rows that a block works on at once
  unsigned blocks = 0;
  bool short_packs = false;
  int stage_offset[kInputs]{};
  int stage_bytes = 0;
  int stages = 0;  // 0: the rows are too wide to stage, and are read again for each pass
};

}  // namespace mfuse::kernels
