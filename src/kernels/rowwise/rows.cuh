// Device side of the row kernels. A kernel is written once, as passes over a row, and runs under any Walk:
//
//   rows.each_row(statistics, [&](float2 saved) {
//     auto x = rows.keep([&](Pack pack) { return read<kInput>(rows, pack); });
//     rows.each_pack([&](Pack pack) { ... x(pack) ... });
//   });
//
// `keep` holds values in registers, or, when rows are streamed, computes them again in each pass.
#pragma once

#include <cuda_pipeline.h>

#include <utility>

#include "kernels/rowwise/row_plan.cuh"
#include "kernels/support/reduce.cuh"

namespace mfuse::kernels {

extern __shared__ uint4 row_stages[];

// One of a thread's packs in the current row. A team's packs interleave, so that a warp's accesses coalesce.
struct Pack {
  int index;
  int column;
};

template <class V, Dtype... kInputTypes>
class Rows : public Team<V::kWalk == Walk::kStaged> {
  static constexpr int kInputs = sizeof...(kInputTypes);
  static constexpr int kPack = V::kPack;
  static constexpr int kPacks = V::kPacks;
  static constexpr Walk kWalk = V::kWalk;
  static constexpr std::array<Dtype, kInputs> kTypes{kInputTypes...};
  template <int kInput>
  static constexpr Dtype kTypeOf = kTypes[kInput];

 public:
  using Values = Floats<kPack>;

  // Fixed at compile time, so that reaching a slot takes no arithmetic.
  static constexpr auto kStagedEnds = [] {
    int end = 0;
    return std::array<int, kInputs>{(end += V::kWidest * bytes_of(kInputTypes))...};
  }();

  __device__ explicit Rows(const RowPlan<kInputs>& plan)
      : plan_(plan),
        row_((blockIdx.x * plan.teams) + threadIdx.y),
        first_column_(static_cast<int>(threadIdx.x) * kPack) {
    // The first rows start to arrive while the kernel sets itself up.
    if constexpr (kWalk == Walk::kHeld) {
      row_ = plan.row_at(row_);
      hold();
    }
    if constexpr (kWalk == Walk::kStaged) {
      stage_ = reinterpret_cast<char*>(row_stages);
      to_next_stage_ = (plan.stages - 1) * plan.stage_bytes;
#pragma unroll 1
      for (int stage = 0; stage < plan.stages; ++stage) refill(row_ + (stage * row_step()));
    }
  }

  template <class Body>
  __device__ __forceinline__ static void each_element(Body body) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) body(i);
  }

  [[nodiscard]] __device__ std::uint32_t row() const { return row_; }
  [[nodiscard]] __device__ bool has(int input) const { return static_cast<bool>(plan_.inputs[input]); }

  [[nodiscard]] __device__ __forceinline__ char* start_of(const Operand& operand, std::uint32_t row) const {
    if constexpr (V::kBySample) {
      return operand.flat_row(row) + (blockIdx.y * operand.stride[1]);
    } else {
      return operand.row(plan_.shape, row);
    }
  }

  // Teams past the last row still run the body, with no packs, as they share barriers with the others.
  template <class Body>
  __device__ __forceinline__ void each_row(const float2* statistics, Body body) {
    const auto saved_for = [&](std::uint32_t row) {
      return statistics != nullptr && row < plan_.shape.rows ? statistics[row] : float2{0, 0};
    };
    float2 saved = saved_for(row_);
    if constexpr (kWalk == Walk::kHeld) {
      body(saved);
    } else {
      for (std::uint32_t first = blockIdx.x * plan_.teams; first < plan_.shape.rows; first += row_step()) {
        const float2 next = saved_for(row_ + row_step());
        if constexpr (kWalk == Walk::kStaged) plan_.stages == 2 ? __pipeline_wait_prior(1) : __pipeline_wait_prior(0);
        body(saved);
        if constexpr (kWalk == Walk::kStaged) refill(row_ + (plan_.stages * row_step()));
        saved = next;
        row_ += row_step();
      }
    }
  }

  template <class Body>
  __device__ __forceinline__ void each_pack(Body body) const {
    each_pack_of(row_, body);
  }

  template <class Value>
  struct Kept {
    Value values[kPacks];
    __device__ const Value& operator()(Pack pack) const { return values[pack.index]; }
  };

  template <class Compute>
  __device__ __forceinline__ auto keep(Compute compute) const {
    if constexpr (kWalk == Walk::kStreamed) {
      return compute;
    } else {
      Kept<decltype(compute(Pack{}))> kept;
      each_pack([&](Pack pack) { kept.values[pack.index] = compute(pack); });
      return kept;
    }
  }

  template <int kInput>
  [[nodiscard]] __device__ __forceinline__ Values input(Pack pack) const {
    constexpr Dtype kType = kTypeOf<kInput>;
    if constexpr (kWalk == Walk::kStaged) return decode(*slot<kInput>(pack));
    Stored<kType, kPack> stored;
    if constexpr (kWalk == Walk::kHeld) {
      memcpy(&stored, &held_[kInput][pack.index], sizeof(stored));
    } else {
      const Operand& operand = plan_.inputs[kInput];
      stored = load<kType, kPack>(operand, start_of(operand, row_), pack.column);
    }
    return decode(stored);
  }

  // A per-column vector, of any floating type.
  [[nodiscard]] __device__ __forceinline__ static Values vector(const Operand& operand, Pack pack) {
    return load_any<kPack>(operand.dtype, operand.data, pack.column);
  }

  __device__ void save(float2* statistics, float2 value) const {
    if (statistics != nullptr && first_column_ == 0 && row_ < plan_.shape.rows) statistics[row_] = value;
  }

  // Sums of each column over this block's rows, into row blockIdx.x of `partials`, unless that is null.
  class ColumnSums {
   public:
    __device__ ColumnSums(const Rows& rows, float* partials) : rows_(rows), partials_(partials) {}

    template <class Term>
    __device__ __forceinline__ void add(Pack pack, Term term) {
      if constexpr (kWalk == Walk::kStaged) {  // adding costs less than asking whether the sums are wanted
        each_element([&](int i) { sums_[pack.index][i] += term(i); });
      } else if (partials_ != nullptr) {  // the block is one team, so each thread alone touches its columns
        Values sums{};
        if (rows_.row_ != blockIdx.x) sums = decode(load<Dtype::kFloat32, kPack>(own_row(), pack.column));
        each_element([&](int i) { sums[i] += term(i); });
        store<Dtype::kFloat32>(own_row(), pack.column, sums);
      }
    }

    // Every thread of the block must call it, after the last row.
    __device__ __forceinline__ void finish() {
      if (kWalk != Walk::kStaged || partials_ == nullptr) return;
      const auto& plan = rows_.plan_;
      const int width = plan.shape.width;
      const auto store_sums = [&](float* row) {
        rows_.each_pack_of(0, [&](Pack pack) { store<Dtype::kFloat32>(row, pack.column, sums_[pack.index]); });
      };
      // Pairs of teams add up through shared memory, until the first team has the block's sums.
      auto* scratch = reinterpret_cast<float*>(row_stages);
      const auto team = static_cast<int>(threadIdx.y);
      for (int left = plan.teams; left > 1; left = (left + 1) / 2) {
        const int kept = (left + 1) / 2;
        __syncthreads();
        if (team >= kept && team < left) store_sums(scratch + ((team - kept) * width));
        __syncthreads();
        if (team >= left - kept) continue;
        rows_.each_pack_of(0, [&](Pack pack) {
          sums_[pack.index] += decode(load<Dtype::kFloat32, kPack>(scratch + (team * width), pack.column));
        });
      }
      if (team == 0) store_sums(own_row());
    }

   private:
    [[nodiscard]] __device__ float* own_row() const {
      return partials_ + (std::int64_t{blockIdx.x} * rows_.plan_.shape.width);
    }

    const Rows& rows_;
    float* partials_;
    Values sums_[kPacks]{};
  };

 private:
  __device__ static int thread() { return static_cast<int>((threadIdx.y * blockDim.x) + threadIdx.x); }
  [[nodiscard]] __device__ std::uint32_t row_step() const { return gridDim.x * plan_.teams; }

  template <class Body>
  __device__ __forceinline__ void each_pack_of(std::uint32_t row, Body body) const {
    const int end = row < plan_.shape.rows ? plan_.shape.width : 0;
    const int step = plan_.team * kPack;
    if constexpr (kWalk == Walk::kStreamed) {
#pragma unroll 2
      for (int column = first_column_; column < end; column += step) body(Pack{0, column});
    } else {
#pragma unroll
      for (int index = 0; index < kPacks; ++index) {
        if (first_column_ + (index * step) < end) body(Pack{index, first_column_ + (index * step)});
      }
    }
  }

  // Calls body(input, start of its row) for the inputs that are present.
  template <class Body>
  __device__ __forceinline__ void each_input(std::uint32_t row, Body body) const {
    [&]<int... kInput>(std::integer_sequence<int, kInput...>) {
      ((has(kInput) ? body(std::integral_constant<int, kInput>{}, start_of(plan_.inputs[kInput], row)) : void()), ...);
    }(std::make_integer_sequence<int, kInputs>{});
  }

  __device__ __forceinline__ void hold() {
    each_input(row_, [&](auto input, const char* source) {
      each_pack([&](Pack pack) {
        const auto stored = load<kTypeOf<input()>, kPack>(plan_.inputs[input()], source, pack.column);
        memcpy(&held_[input()][pack.index], &stored, sizeof(stored));
      });
    });
  }

  // A thread reads only the slots that it filled itself, so the stages need no barrier.
  template <int kInput>
  [[nodiscard]] __device__ auto* slot(Pack pack) const {
    constexpr int kEnd = kStagedEnds[kInput];
    auto* end = reinterpret_cast<Stored<kTypeOf<kInput>, kPack>*>(stage_ + kEnd);
    return end + thread() + ((pack.index - kPacks) * V::kThreads);
  }

  // Starts copying `row` into the current stage, and switches to the other.
  __device__ __forceinline__ void refill(std::uint32_t row) {
    each_input(row, [&](auto input, const char* source) {
      each_pack_of(row, [&](Pack pack) {
        auto* destination = slot<input()>(pack);
        __pipeline_memcpy_async(destination, source + (pack.column * bytes_of(kTypeOf<input()>)), sizeof(*destination));
      });
    });
    __pipeline_commit();
    stage_ += to_next_stage_;
    to_next_stage_ = -to_next_stage_;
  }

  const RowPlan<kInputs>& plan_;
  std::uint32_t row_;
  int first_column_;
  char* stage_ = nullptr;
  int to_next_stage_ = 0;
  uint4 held_[kInputs][kPacks];
};

template <int kInput, class AnyRows>
__device__ __forceinline__ auto read(const AnyRows& rows, Pack pack) {
  return rows.template input<kInput>(pack);
}

template <Dtype kType, class AnyRows>
__device__ __forceinline__ void write(const AnyRows& rows, const Operand& output, Pack pack,
                                      const typename AnyRows::Values& values) {
  with_known<kType>(output.dtype, [&](auto type) { store<type()>(output.flat_row(rows.row()), pack.column, values); });
}

// For an output whose rows need not be evenly spaced: `row` is from Rows::start_of.
template <Dtype kType, int kPack>
__device__ __forceinline__ void store_pack(const Operand& output, char* row, Pack pack, const Floats<kPack>& values) {
  with_known<kType>(output.dtype, [&](auto type) { store<type()>(row, pack.column, values); });
}

}  // namespace mfuse::kernels
