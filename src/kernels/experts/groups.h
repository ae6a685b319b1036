// Which rows belong to which expert, and the checks that all the experts' calls share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string>

#include "kernels/support/operand.h"
#include "kernels/support/status.h"
#include "mfuse/experts.h"

namespace mfuse::kernels::experts {

struct RowRange {
  int first, end;
};

class Groups {
 public:
  Groups(const std::int32_t* ends, std::int64_t experts, std::int64_t rows)
      : ends_(ends), experts_(static_cast<int>(experts)), rows_(static_cast<int>(rows)) {
    require(experts > 0 && experts <= MFUSE_MOST_EXPERTS, "experts must be from 1 to MFUSE_MOST_EXPERTS");
    require(rows <= MFUSE_MOST_EXPERT_ROWS, "there are more rows than MFUSE_MOST_EXPERT_ROWS");
    require(ends != nullptr, "ends is required");
  }

  [[nodiscard]] constexpr int count() const { return experts_; }
  [[nodiscard]] constexpr int rows() const { return rows_; }
  [[nodiscard]] constexpr int last_end() const { return end_of(experts_ - 1); }

  [[nodiscard]] constexpr RowRange rows_of(int expert) const {
    const int first = expert == 0 ? 0 : end_of(expert - 1);
    return {first, std::max(first, end_of(expert))};
  }

  // `row` lies before last_end().
  [[nodiscard]] constexpr int expert_of(int row) const {
    int low = 0;
    for (int high = experts_ - 1; low < high;) {
      const int middle = (low + high) / 2;
      row < end_of(middle) ? high = middle : low = middle + 1;
    }
    return low;
  }

 private:
  // The host cannot check the ends without waiting for the GPU, and no wrong one may lead outside a matrix.
  [[nodiscard]] constexpr int end_of(int expert) const { return std::max(0, std::min(ends_[expert], rows_)); }

  const std::int32_t* ends_;
  int experts_, rows_;
};

inline void require_of(const char* name, bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(std::string(name) + message);
}

// Rows of `width` columns, which start and end on 16-byte boundaries. stride[1] leads to the next expert's matrix.
inline Operand aligned_matrix(const mfuse_tensor& tensor, std::int64_t width, const char* name, bool required = true) {
  require_of(name, tensor.data != nullptr || !required, " is required");
  if (tensor.data == nullptr) return {};
  Operand matrix{.data = static_cast<char*>(tensor.data), .dtype = float_dtype(tensor.dtype, name)};
  const std::int64_t element = bytes_of(matrix.dtype);
  matrix.stride[1] = tensor.stride[1] * element;
  matrix.stride[2] = tensor.stride[2] * element;
  const auto offsets = reinterpret_cast<std::intptr_t>(tensor.data) | (width * element) | matrix.stride[2];
  require_of(name,
             offsets % 16 == 0 && tensor.stride[2] >= width && matrix.stride[2] <= std::numeric_limits<int>::max(),
             " must have ascending rows that start and end on 16-byte boundaries");
  return matrix;
}

// The same, in the 16-bit type `dtype`.
inline Operand half_matrix(const mfuse_tensor& tensor, std::int64_t dtype, std::int64_t width, const char* name,
                           bool required = true) {
  const Operand matrix = aligned_matrix(tensor, width, name, required);
  require_of(name, !matrix || (tensor.dtype == dtype && bytes_of(matrix.dtype) == 2),
             " must be float16 or bfloat16, like the others");
  return matrix;
}

}  // namespace mfuse::kernels::experts
