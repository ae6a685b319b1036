// A GEMM's operands, checked. The emulator shares this file.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/support/operand.h"
#include "kernels/support/status.h"

namespace mfuse::kernels::sm90::gemm {

constexpr int kCounterBytes = 16;  // at the start of each workspace, for the TileScheduler
constexpr int kWarpgroupM = 64;    // rows of a tile that one consumer warpgroup computes
constexpr int kBlockN = 256;

// A second product, which goes into the same accumulator: it only makes K longer.
struct Lora {
  [[nodiscard]] int k() const { return up_start + rank; }

  Operand low_rank, adapter, up_adapter;
  int rank = 0, up_start = 0;
};

// a @ weight^T, and also a @ up_weight^T if that is present. M is shape.rows and N is shape.width. A weight is stored
// as N x K, or as K x N if `transposed`.
struct Problem {
  template <class Args>
  Problem(const Args& args, const mfuse_tensor& rows, const char* name, bool is_transposed)
      : shape(args.shape),
        a_shape({args.shape[0], args.shape[1], args.shape[2], args.depth}),
        transposed(is_transposed),
        workspace(static_cast<char*>(args.workspace)) {
    k = a_shape.width;
    a = flat_rows_of(rows, a_shape, name);
    if (shape.empty()) return;
    require(k > 0, "depth must be positive");
    require(workspace != nullptr && reinterpret_cast<std::uintptr_t>(workspace) % 16 == 0,
            "workspace is required, on a 16-byte boundary");
    checked(a, name, true);
  }

  [[nodiscard]] Operand weight_of(const mfuse_tensor& tensor, const char* name, bool required) const {
    return stored_as_a_weight(tensor, k, name, required);
  }

  // Call it once the weights are set. Without `rows` there are no adapters.
  void adapt(const mfuse_tensor& rows, const mfuse_tensor& adapter, const mfuse_tensor& up_adapter, std::int64_t rank,
             std::int64_t up_start) {
    if (rows.data == nullptr) return;
    require(rank > 0 && rank < kMostRank, "rank must be positive, and less than 2^20");
    require(up_start >= 0 && up_start <= rank && up_start % 8 == 0, "up_start must be a multiple of 8, up to rank");
    lora.rank = static_cast<int>(rank);
    lora.up_start = up_weight ? static_cast<int>(up_start) : 0;
    const Shape sizes({1, 1, shape.rows, lora.k()});
    lora.low_rank = checked(flat_rows_of(rows, sizes, "low_rank"), "low_rank", true);
    lora.adapter = stored_as_a_weight(adapter, lora.rank, "adapter", true);
    lora.up_adapter = stored_as_a_weight(up_adapter, lora.rank, "up_adapter", static_cast<bool>(up_weight));
  }

  [[nodiscard]] Operand result_of(const mfuse_tensor& tensor, const char* name, bool required) const {
    return checked(flat_rows_of(tensor, shape, name), name, required);
  }

  [[nodiscard]] Operand like_a(const mfuse_tensor& tensor, const char* name, bool required) const {
    return checked(flat_rows_of(tensor, a_shape, name), name, required);
  }

  Shape shape, a_shape;
  int k = 0;
  bool transposed;
  char* workspace;
  Operand a, weight, up_weight;
  Lora lora;

 private:
  static constexpr int kMostRank = 1 << 20;

  Operand stored_as_a_weight(const mfuse_tensor& tensor, int depth, const char* name, bool required) const {
    const Shape stored({1, 1, transposed ? depth : shape.width, transposed ? shape.width : depth});
    return checked(flat_rows_of(tensor, stored, name), name, required);
  }

  Operand checked(const Operand& operand, const char* name, bool required) const {
    const auto need = [&](bool condition, const char* message) {
      if (!condition) throw std::invalid_argument(std::string(name) + message);
    };
    if (shape.empty() || (!operand && !required)) return operand;
    need(static_cast<bool>(operand), " is required");
    need(bytes_of(operand.dtype) == 2 && operand.dtype == a.dtype, " must be float16 or bfloat16, like the others");
    need(operand.aligned && operand.stride[2] >= 0,
         " must have ascending rows that start and end on 16-byte boundaries");
    return operand;
  }
};

}  // namespace mfuse::kernels::sm90::gemm
