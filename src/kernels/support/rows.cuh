// Device side of the row kernels. A kernel is written once, as passes over a row, against either of two walkers:
//
//   walker.each_row(statistics, [&](float2 saved) {
//     auto x = walker.keep([&](auto columns) { return walker.read(kInput, columns); });
//     walker.each_segment([&](auto columns) { ... x(columns) ... });
//   });
//
// StagedRows copies rows to shared memory several steps ahead, and `keep` holds values in registers. StreamedRows takes
// rows of any width, and `keep` computes them again in each pass.
#pragma once

#include <cuda_pipeline.h>

#include "kernels/support/reduce.cuh"
#include "kernels/support/row_plan.cuh"

namespace mfuse::kernels {

extern __shared__ uint4 row_stages[];

template <int kPack, int kInputs>
class RowWalker : public Team {
 public:
  __device__ explicit RowWalker(const RowPlan<kInputs>& plan)
      : Team(plan.team), plan_(plan), row_((blockIdx.x * plan.teams) + (threadIdx.x / plan.team)),
        first_column_(static_cast<int>(threadIdx.x % plan.team) * kPack) {}

  [[nodiscard]] __device__ std::uint32_t row() const { return row_; }
  [[nodiscard]] __device__ bool has(int input) const { return static_cast<bool>(plan_.inputs[input]); }

  __device__ void write(const Operand& output, const Columns<kPack>& columns, const Fragment& fragment) const {
    columns.write(output, output.flat_row(row_), fragment);
  }

  __device__ void save(float2* statistics, float2 value) const {
    if (statistics != nullptr && first_column_ == 0 && row_ < plan_.shape.rows) statistics[row_] = value;
  }

 protected:
  [[nodiscard]] __device__ std::uint32_t row_step() const { return gridDim.x * plan_.teams; }

  [[nodiscard]] __device__ Columns<kPack> columns_of(std::uint32_t row, int segment_start = 0) const {
    return {segment_start + first_column_, plan_.team * kPack, row < plan_.shape.rows ? plan_.shape.width : 0};
  }

  // Teams past the last row still run the body, with no columns, as they share barriers with the others.
  template <class Body>
  __device__ __forceinline__ void walk(const float2* statistics, Body body) {
    const auto saved_for = [&](std::uint32_t row) {
      return statistics != nullptr && row < plan_.shape.rows ? statistics[row] : float2{0, 0};
    };
    float2 saved = saved_for(row_);
    for (std::uint32_t first = blockIdx.x * plan_.teams; first < plan_.shape.rows; first += row_step()) {
      const float2 next = saved_for(row_ + row_step());
      body(saved);
      saved = next;
      row_ += row_step();
    }
  }

  const RowPlan<kInputs>& plan_;
  std::uint32_t row_;
  int first_column_;
};

template <int kPack, int kInputs>
class StagedRows : public RowWalker<kPack, kInputs> {
  using Base = RowWalker<kPack, kInputs>;
  using Base::plan_, Base::row_;
  using Cols = Columns<kPack>;

 public:
  // The first rows start to arrive while the kernel reads its per-column vectors.
  __device__ explicit StagedRows(const RowPlan<kInputs>& plan) : Base(plan) {
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage) fetch(stage, row_ + (stage * this->row_step()));
  }

  template <class Body>
  __device__ __forceinline__ void each_row(const float2* statistics, Body body) {
    this->walk(statistics, [&](float2 saved) {
      __pipeline_wait_prior(plan_.stages - 1);
      body(saved);
      fetch(stage_, row_ + (plan_.stages * this->row_step()));
      stage_ = stage_ + 1 == plan_.stages ? 0 : stage_ + 1;
    });
  }

  template <class Body>
  __device__ __forceinline__ void each_segment(Body body) const {
    body(this->columns_of(row_));
  }

  template <class Compute>
  __device__ __forceinline__ auto keep(Compute compute) const {
    return [value = compute(this->columns_of(row_))](const Cols&) { return value; };
  }

  // Elements past the end of the row read as 0.
  [[nodiscard]] __device__ __forceinline__ Fragment read(int input, const Cols& columns) const {
    Fragment fragment;
    Cols::with_type(plan_.inputs[input].dtype, [&](auto type) { fragment = read_as<type()>(input, columns); });
    return fragment;
  }

  [[nodiscard]] __device__ __forceinline__ Fragment read_mask(int input, const Cols& columns) const {
    return read_as<Dtype::kBool>(input, columns);
  }

  // Sums of each column over this block's rows, into row blockIdx.x of `partials`.
  class ColumnSums {
   public:
    __device__ ColumnSums(const StagedRows& walker, float* partials) : walker_(walker), partials_(partials) {}

    template <class Term>
    __device__ __forceinline__ void add(const Cols& /*columns*/, Term term) {
      if (partials_ != nullptr) each_element([&](int i) { sums_[i] += term(i); });
    }

    __device__ __forceinline__ void finish() {
      if (partials_ == nullptr) return;
      const auto& plan = walker_.plan_;
      const Cols columns = walker_.columns_of(0);
      const int padded_width = plan.team * kFragment;
      auto* per_team = reinterpret_cast<float*>(row_stages);
      __syncthreads();
#pragma unroll
      for (int pack = 0; pack < Cols::kPacks; ++pack) {
        store<Dtype::kFloat32>(per_team, (threadIdx.x / plan.team * padded_width) + columns.of(pack),
                               Cols::get(sums_, pack));
      }
      __syncthreads();
      for (unsigned column = threadIdx.x; column < static_cast<unsigned>(plan.shape.width); column += blockDim.x) {
        float sum = 0;
        for (int team = 0; team < plan.teams; ++team) sum += per_team[(team * padded_width) + column];
        partials_[(blockIdx.x * plan.shape.width) + column] = sum;
      }
    }

   private:
    const StagedRows& walker_;
    float* partials_;
    Fragment sums_{};
  };

 private:
  // A thread reads only the slots that it filled itself, so the stages need no barrier.
  template <Dtype kType>
  [[nodiscard]] __device__ Stored<kType, kPack>* slot(int stage, int input, int pack) const {
    char* base = reinterpret_cast<char*>(row_stages) + (stage * plan_.stage_bytes) + plan_.stage_offset[input];
    return reinterpret_cast<Stored<kType, kPack>*>(base) + threadIdx.x + (pack * kRowBlock);
  }

  template <Dtype kType>
  [[nodiscard]] __device__ __forceinline__ Fragment read_as(int input, const Cols& columns) const {
    Fragment fragment;
#pragma unroll
    for (int pack = 0; pack < Cols::kPacks; ++pack) {
      Stored<kType, kPack> stored{};
      if (columns.has(pack)) stored = *slot<kType>(stage_, input, pack);
      Cols::put(fragment, pack, decode(stored));
    }
    return fragment;
  }

  __device__ __forceinline__ void fetch(int stage, std::uint32_t row) const {
    const Cols columns = this->columns_of(row);
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const Operand& operand = plan_.inputs[input];
      if (!operand) continue;
      const char* source = operand.row(plan_.shape, row);
      Cols::template with_type<true>(operand.dtype, [&](auto type) {
        if (operand.aligned) {
#pragma unroll
          for (int pack = 0; pack < Cols::kPacks; ++pack) {
            if (!columns.has(pack)) continue;
            __pipeline_memcpy_async(slot<type()>(stage, input, pack), source + (columns.of(pack) * bytes_of(type())),
                                    sizeof(Stored<type(), kPack>));
          }
          return;
        }
#pragma unroll 1
        for (int pack = 0; pack < Cols::kPacks && columns.has(pack); ++pack) {
          *slot<type()>(stage, input, pack) = columns.template load_unaligned<type()>(source, pack);
        }
      });
    }
    __pipeline_commit();
  }

  int stage_ = 0;
};

template <int kPack, int kInputs>
class StreamedRows : public RowWalker<kPack, kInputs> {
  using Base = RowWalker<kPack, kInputs>;
  using Base::plan_, Base::row_;
  using Cols = Columns<kPack>;

 public:
  __device__ explicit StreamedRows(const RowPlan<kInputs>& plan) : Base(plan) {}

  template <class Body>
  __device__ __forceinline__ void each_row(const float2* statistics, Body body) {
    this->walk(statistics, body);
  }

  template <class Body>
  __device__ __forceinline__ void each_segment(Body body) const {
    for (int start = 0; start < plan_.shape.width; start += kSegment) body(this->columns_of(row_, start));
  }

  template <class Compute>
  __device__ __forceinline__ Compute keep(Compute compute) const {
    return compute;
  }

  [[nodiscard]] __device__ __forceinline__ Fragment read(int input, const Cols& columns) const {
    return columns.read(plan_.inputs[input], plan_.inputs[input].row(plan_.shape, row_));
  }

  [[nodiscard]] __device__ __forceinline__ Fragment read_mask(int input, const Cols& columns) const {
    return read(input, columns);
  }

  // A block has one team here, and each thread alone touches its columns of the block's partial sums.
  class ColumnSums {
   public:
    __device__ ColumnSums(const StreamedRows& walker, float* partials) : walker_(walker), partials_(partials) {}

    template <class Term>
    __device__ __forceinline__ void add(const Cols& columns, Term term) {
      if (partials_ == nullptr) return;
      const int width = walker_.plan_.shape.width;
      float* row = partials_ + (std::int64_t{blockIdx.x} * width);
      const Operand so_far{.data = walker_.row_ == blockIdx.x ? nullptr : reinterpret_cast<char*>(row),
                           .dtype = Dtype::kFloat32,
                           .aligned = width % kPack == 0};
      Fragment sums = columns.read_vector(so_far, 0);
      each_element([&](int i) { sums[i] += term(i); });
      if (so_far.aligned) {
#pragma unroll
        for (int pack = 0; pack < Cols::kPacks; ++pack) {
          if (columns.has(pack)) store<Dtype::kFloat32>(row, columns.of(pack), Cols::get(sums, pack));
        }
        return;
      }
      each_element([&](int i) {
        const int column = columns.of(i / kPack) + (i % kPack);
        if (column < columns.end) row[column] = sums[i];
      });
    }

    __device__ void finish() {}

   private:
    const StreamedRows& walker_;
    float* partials_;
  };
};

template <int kPack, bool kStaged, int kInputs>
using Rows = std::conditional_t<kStaged, StagedRows<kPack, kInputs>, StreamedRows<kPack, kInputs>>;

}  // namespace mfuse::kernels
