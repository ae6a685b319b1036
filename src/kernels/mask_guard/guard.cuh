// What the check of an attention mask and the repair share.
//
// The host chooses an attention kernel from what a mask held when it last looked. Looking again would wait for the GPU,
// and a write through a raw pointer or by a CUDA graph leaves no trace on the host. So the choice is only a guess:
// check.cu tests it against the mask in every call, and where it was wrong, repair.cu computes the attention again.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/sm90/attention/dropout.cuh"
#include "kernels/support/pdl.cuh"
#include "kernels/support/reduce.cuh"

namespace mfuse::kernels::mask_guard {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kPack = 8;

// What one block of the check has found.
struct alignas(16) Finding {
  float gap;  // the least by which hidden keys lie below their row's highest visible one; -infinity for a wrong form
  float query_square, key_square;  // the largest squared norms
};
constexpr int kMaxFindings = MFUSE_MASK_FINDINGS * sizeof(float) / sizeof(Finding);

// batch x heads x positions x width
struct Tensor4 {
  Tensor4(const mfuse_tensor& tensor, const std::int64_t (&shape)[4], const char* name, bool is_mask = false)
      : operand((is_mask ? mask_rows_of : rows_of)(tensor, Shape(shape), name)),
        heads(static_cast<int>(shape[1])),
        positions(static_cast<int>(shape[2])),
        width(static_cast<int>(shape[3])),
        rows(static_cast<int>(shape[0] * shape[1] * shape[2])),
        is_packed(operand.aligned && width % kPack == 0) {}

  struct RowIndex {
    int batch, head, position;
  };

  explicit constexpr operator bool() const { return static_cast<bool>(operand); }
  [[nodiscard]] constexpr RowIndex index_of(int index) const {
    return {index / positions / heads, index / positions % heads, index % positions};
  }
  // An axis of one entry has a stride of 0, and so broadcasts.
  [[nodiscard]] constexpr char* row(RowIndex at) const {
    return operand.data + (at.batch * operand.stride[0]) + (at.head * operand.stride[1]) +
           (positions == 1 ? 0 : at.position * operand.stride[2]);
  }
  [[nodiscard]] __device__ float at(const char* row, int column) const {
    return load_any<1>(operand.dtype, row, column)[0];
  }

  Operand operand;
  int heads, positions, width, rows;
  bool is_packed;
};

__device__ inline float dot(const Tensor4& left, const char* left_row, const Tensor4& right, const char* right_row) {
  float sum = 0;
  if (left.is_packed && right.is_packed) {
    for (int column = 0; column < left.width; column += kPack) {
      const auto first = load_any<kPack>(left.operand.dtype, left_row, column);
      const auto second = load_any<kPack>(right.operand.dtype, right_row, column);
#pragma unroll
      for (int i = 0; i < kPack; ++i) sum += first[i] * second[i];
    }
    return sum;
  }
  for (int column = 0; column < left.width; ++column) sum += left.at(left_row, column) * right.at(right_row, column);
  return sum;
}

struct Problem {
  explicit Problem(const mfuse_mask_guard_args& a)
      : query(a.query, a.shape, "query"),
        key(a.key, {a.shape[0], a.key_heads, a.keys, a.shape[3]}, "key"),
        mask(a.mask, {a.mask_batch, a.mask_heads, a.shape[2], a.keys}, "mask", true),
        bias(a.bias, {a.mask_batch, a.mask_heads, a.shape[2], a.keys}, "bias"),
        sinks(a.sinks, {a.shape[0], a.shape[1], a.shape[2], 1}, "sinks"),
        findings(reinterpret_cast<Finding*>(a.findings)),
        finding_count(std::min({kMaxFindings, 2 * sm_count(), ceil_div(query.rows, kWarp)})),
        scale(static_cast<float>(a.scale)),
        cap(static_cast<float>(a.cap)),
        fill(static_cast<float>(a.fill)),
        mask_shows(a.mask_shows != 0),
        bounds_scores(a.bounds_scores != 0),
        blind_is_zero(a.blind_is_zero != 0) {
    require(query && key && (mask || bias), "query, key, and a mask or a bias are required");
    require(query.rows > 0 && key.rows > 0 && query.width > 0, "query and key must not be empty");
    require(query.heads % key.heads == 0, "key_heads must divide the number of heads");
    require(a.keys <= 1 << 24, "there must be at most 2^24 keys");  // they are counted in fp32
    require(a.mask_batch == 1 || a.mask_batch == a.shape[0], "mask_batch must be 1 or the batch");
    require(a.mask_heads == 1 || a.mask_heads == a.shape[1], "mask_heads must be 1 or the number of heads");
    require(findings != nullptr && reinterpret_cast<std::uintptr_t>(findings) % sizeof(Finding) == 0,
            "findings is required, and must be 16-byte aligned");
    require(scale > 0 && cap >= 0, "scale must be positive, and cap not negative");
  }

  [[nodiscard]] __device__ bool hides(Tensor4::RowIndex at, int column) const {
    return mask && (mask.row(at)[column] != 0) != mask_shows;
  }

  [[nodiscard]] __device__ float sink(Tensor4::RowIndex at) const {
    return sinks ? sinks.at(sinks.row(at), 0) : -kInfinity;
  }

  Tensor4 query, key, mask, bias, sinks;
  Finding* findings;
  int finding_count;
  float scale, cap, fill;
  bool mask_shows, bounds_scores, blind_is_zero;
};

}  // namespace mfuse::kernels::mask_guard
