// The caller's tensors, checked and put into the form that kernels address.
#pragma once

#include <cstdint>

#include "mfuse/kernels.h"

namespace mfuse::kernels {

enum class Dtype : std::uint8_t {
  kFloat32 = MFUSE_FLOAT32,
  kFloat16 = MFUSE_FLOAT16,
  kBfloat16 = MFUSE_BFLOAT16,
  kBool = MFUSE_BOOL,
};

constexpr int bytes_of(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return 4;
  return dtype == Dtype::kBool ? 1 : 2;
}

template <class T>
constexpr T ceil_div(T dividend, T divisor) {
  return (dividend + divisor - 1) / divisor;
}

struct Shape {
  explicit Shape(const std::int64_t (&shape)[4]);
  [[nodiscard]] bool empty() const { return rows == 0 || width == 0; }

  std::uint32_t sizes[3]{};
  std::uint32_t rows = 0;
  int width = 0;
};

struct Operand {
  char* data = nullptr;
  std::int64_t stride[3]{};  // bytes
  Dtype dtype = Dtype::kFloat16;
  bool flat = true;     // row r starts r * stride[2] after data
  bool aligned = true;  // rows start and end on the boundaries of the widest access

  explicit constexpr operator bool() const { return data != nullptr; }
  [[nodiscard]] constexpr char* flat_row(std::uint32_t row) const { return data + (row * stride[2]); }
  [[nodiscard]] constexpr char* row(const Shape& shape, std::uint32_t row) const {
    if (flat) return flat_row(row);
    const std::uint32_t rest = row / shape.sizes[2];
    const std::uint32_t outer = rest / shape.sizes[1];
    return data + (outer * stride[0]) + ((rest - (outer * shape.sizes[1])) * stride[1]) +
           ((row - (rest * shape.sizes[2])) * stride[2]);
  }
};

// Each throws std::invalid_argument naming the tensor. An absent tensor gives an operand that tests false.
Dtype float_dtype(std::int64_t code, const char* name);
Operand rows_of(const mfuse_tensor& tensor, const Shape& shape, const char* name);
Operand flat_rows_of(const mfuse_tensor& tensor, const Shape& shape, const char* name);
Operand mask_rows_of(const mfuse_tensor& tensor, const Shape& shape, const char* name);
Operand vector_of(const mfuse_tensor& tensor, const Shape& shape, const char* name);

}  // namespace mfuse::kernels
