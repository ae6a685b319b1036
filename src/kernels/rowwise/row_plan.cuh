// Host side of the row kernels (norm, softmax): which variant runs, and how threads and rows are laid out.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <initializer_list>

#include "kernels/support/column_sums.cuh"
#include "kernels/support/device.cuh"
#include "kernels/support/pack.cuh"

namespace mfuse::kernels {

enum class Walk : std::uint8_t {
  kHeld,      // a block takes its rows into registers and ends; many small blocks hide each other's waits
  kStaged,    // a persistent block sums columns in registers, and prefetches rows into shared memory with cp.async
  kStreamed,  // rows of any width, read again in each pass
};

constexpr int max_threads(Walk walk) { return walk == Walk::kStaged ? 512 : 1024; }

// The types of a kernel's three roles, such as branch, residual stream and output. kAny is the slow variant that takes
// every type and alignment, an element at a time.
template <Dtype kFirstType, Dtype kSecondType, Dtype kThirdType>
struct Types {
  static constexpr Dtype kFirst = kFirstType;
  static constexpr Dtype kSecond = kSecondType;
  static constexpr Dtype kThird = kThirdType;
  static constexpr bool kIsFast = kFirst != Dtype::kAny;
  // No access exceeds 16 bytes, so that each of a warp's covers whole sectors.
  static constexpr int kPack = kIsFast ? 16 / std::max({bytes_of(kFirst), bytes_of(kSecond), bytes_of(kThird)}) : 1;
};
using AnyTypes = Types<Dtype::kAny, Dtype::kAny, Dtype::kAny>;

using Role = std::initializer_list<Operand>;

// Calls body(Types) for the first fast variant that the operands fit, else body(AnyTypes). `others` need only align.
template <class Body>
void with_types(int width, Role first, Role second, Role third, Role others, Body body) {
  const auto fits = [](Role role, Dtype dtype) {
    return std::ranges::all_of(role,
                               [&](const Operand& each) { return !each || (each.dtype == dtype && each.aligned); });
  };
  const auto attempt = [&]<Dtype kFirst, Dtype kSecond, Dtype kThird>(Types<kFirst, kSecond, kThird> types) {
    const bool fit = width % types.kPack == 0 && fits(first, kFirst) && fits(second, kSecond) && fits(third, kThird);
    if (fit) body(types);
    return fit;
  };
  constexpr Dtype kFull = Dtype::kFloat32;
  const auto attempt_half = [&]<Dtype kHalf>(DtypeTag<kHalf>) {
    return attempt(Types<kHalf, kHalf, kHalf>{}) || attempt(Types<kHalf, kFull, kHalf>{}) ||
           attempt(Types<kHalf, kHalf, kFull>{}) || attempt(Types<kHalf, kFull, kFull>{});
  };
  if (!std::ranges::all_of(others, &Operand::aligned) ||
      !(attempt_half(DtypeTag<Dtype::kBfloat16>{}) || attempt_half(DtypeTag<Dtype::kFloat16>{}) ||
        attempt(Types<kFull, kFull, kFull>{}))) {
    body(AnyTypes{});
  }
}

// A variant of a row kernel. A thread takes kPacks packs of a row; when streaming, that many at a time.
template <Walk kHow, class TypesOfRoles, int kPacksPerThread>
struct Variant : TypesOfRoles {
  static constexpr Walk kWalk = kHow;
  static constexpr int kPacks = kPacksPerThread;
  static constexpr int kThreads = max_threads(kHow);
  static constexpr int kWidest = kThreads * kPacks * TypesOfRoles::kPack;
  static constexpr bool kBySample = false;
};

// The same with a row of blocks for each sample, along blockIdx.y. The plan's rows are then those of one sample.
template <class V>
struct BySample : V {
  static constexpr bool kBySample = true;
};

// Calls body(Variant): rows in registers if they fit, else streamed.
template <int kPacks, class TypesOfRoles, class Body>
void held_or_streamed(TypesOfRoles /*types*/, int width, Body body) {
  using Held = Variant<Walk::kHeld, TypesOfRoles, TypesOfRoles::kIsFast ? kPacks : 8>;
  if (width <= Held::kWidest) return body(Held{});
  body(Variant<Walk::kStreamed, AnyTypes, 8>{});
}

// Each block of a kernel that sums columns needs a row of the workspace, which limits their number.
enum class SumsColumns : std::uint8_t { kNo, kYes };

template <int kInputs>
struct RowPlan {
  // A kernel with a staged variant says where each input ends in a stage: Rows::kStagedEnds.
  template <class V>
  RowPlan(V /*variant*/, const Shape& all, const std::array<Operand, kInputs>& read,
          SumsColumns sums_columns = SumsColumns::kNo, const std::array<int, kInputs>& staged_ends = {})
      : shape(all) {
    std::ranges::copy(read, inputs);
    const int needed = std::min(ceil_div(shape.width, V::kPack * V::kPacks), V::kThreads);
    team = ceil_div(needed, kWarp) * kWarp;
    if constexpr (V::kWalk != Walk::kStreamed) {
      if (needed < kWarp) team = static_cast<int>(std::bit_ceil(static_cast<unsigned>(needed)));
      teams = std::max(1, 128 / team);
    }
    if constexpr (V::kWalk == Walk::kStaged) plan_stages(V::kThreads, staged_ends);
    blocks = ceil_div<unsigned>(shape.rows, teams);
    if constexpr (V::kWalk == Walk::kStaged) {
      blocks = std::min<unsigned>(blocks, sm_count());
    } else if (sums_columns == SumsColumns::kYes) {
      blocks = std::min<unsigned>(blocks, PartialSums::max_rows(shape.width));
    }
  }

  // About 50 KB in flight to each SM saturate HBM. More only lengthen its queues, which serve SMs unevenly, so that
  // some finish long after the others.
  void plan_stages(int max_threads, const std::array<int, kInputs>& staged_ends) {
    constexpr int kBytesInFlight = 48 << 10;
    constexpr int kMinThreads = 256;  // that can issue the instructions in time
    int row_bytes = 0;
    for (int i = 0; i < kInputs; ++i) {
      if (!inputs[i]) continue;
      row_bytes += shape.width * bytes_of(inputs[i].dtype);
      stage_bytes = staged_ends[i];
    }
    const auto teams_for = [&](int bytes) {
      const int threads = std::max(kMinThreads, ceil_div(bytes, row_bytes) * team);
      return std::clamp(ceil_div(ceil_div(threads, kWarp) * kWarp, team), 1, max_threads / team);
    };
    stages = std::min(2, shared_memory_limit() / stage_bytes);
    require(stages > 0, "the device has too little shared memory");
    teams = teams_for(kBytesInFlight / 2);
    // Where two stages would be too much, three teams or more hide each other's waits with one.
    if (teams * row_bytes > kBytesInFlight * 3 / 4 && teams_for(kBytesInFlight) >= 3) stages = 1;
    if (stages == 1) teams = teams_for(kBytesInFlight);
  }

  // A large mask or bias that heads share falls out of L2 before the next head needs it. Visiting each of its rows for
  // all those heads together reads it once.
  void visit_sharing_rows_together(const Operand& shared) {
    constexpr std::int64_t kStaysCached = 2 << 20;
    if (!shared || shape.sizes[2] * shared.stride[2] <= kStaysCached || shared.flat || shared.stride[1] != 0) return;
    sharers = Divisor(shape.sizes[1] * (shared.stride[0] == 0 ? shape.sizes[0] : 1));
  }

  [[nodiscard]] constexpr std::uint32_t row_at(std::uint32_t position) const {
    if (sharers.value == 1 || position >= shape.rows) return position;
    const std::uint32_t sharer = sharers.divmod(position);
    const std::uint32_t inner = shape.inner.divmod(position);
    return (((position * sharers.value) + sharer) * shape.sizes[2]) + inner;
  }

  [[nodiscard]] Launch on(void* stream) const {
    return {.grid = blocks,
            .block = dim3(team, teams),
            .stream = stream,
            .shared_bytes = static_cast<std::size_t>(stages) * stage_bytes};
  }

  Shape shape;
  Operand inputs[kInputs];
  int team = 0;   // threads that share a row
  int teams = 1;  // rows that a block works on at once
  unsigned blocks = 0;
  Divisor sharers;
  int stage_bytes = 0;
  int stages = 0;
};

}  // namespace mfuse::kernels
