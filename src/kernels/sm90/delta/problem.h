// One call of the gated delta rule, checked and in the form that the kernels address. chunk.cuh has the algorithm.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/support/operand.h"
#include "mfuse/delta_rule.h"

namespace mfuse::kernels::delta {

constexpr int kChunk = 64;                                 // tokens
constexpr int kKeyColumns = MFUSE_DELTA_MOST_KEY_COLUMNS;  // TMA fills narrower heads with zeros
constexpr int kSlice = 64;                                 // value columns, which the recurrence never mixes

// batch x positions x heads x columns
struct TokenTensor : Operand {
  [[nodiscard]] constexpr char* at(int batch, int position, int head) const {
    return data + (batch * stride[0]) + (position * stride[1]) + (head * stride[2]);
  }
};

// A run of tokens with a state of its own. Its chunks start at its first token, and have consecutive slots.
struct Sequence {
  [[nodiscard]] constexpr int chunks() const { return ceil_div(end - first, kChunk); }
  int batch, first, end, first_slot;
};

struct Sizes {
  // `documents` is 0 without boundaries.
  Sizes(const std::int64_t (&shape)[4], std::int64_t documents);
  int batch, positions, heads, value_size;
  int sequences, slices;
  int slots;  // for chunks, in each head. The host does not know the documents' lengths, so some may stay unused
};

struct Problem : Sizes {
  // Throws std::invalid_argument naming what is wrong.
  Problem(const mfuse_delta_rule_args& args, bool is_backward);

  // Each document skips one slot, which makes room for its last chunk with no prefix sum.
  [[nodiscard]] constexpr Sequence sequence(int index) const {
    if (boundaries == nullptr) return {index, 0, positions, index * (slots / batch)};
    const int first = std::clamp(boundaries[index], 0, positions);
    return {0, first, std::clamp(boundaries[index + 1], first, positions), (first / kChunk) + index};
  }

  // The sequence whose slots include this one, or end before it.
  [[nodiscard]] constexpr Sequence sequence_at(int slot) const {
    if (boundaries == nullptr) return sequence(slot / (slots / batch));
    int low = 0;
    for (int high = sequences; high - low > 1;) {
      const int middle = (low + high) / 2;
      (sequence(middle).first_slot <= slot ? low : high) = middle;
    }
    return sequence(low);
  }

  [[nodiscard]] constexpr std::int64_t state_index(int sequence, int head, int key, int value) const {
    return (((((std::int64_t{sequence} * heads) + head) * key_size) + key) * value_size) + value;
  }

  int key_heads, key_size, group_size;
  TokenTensor q, k, v, g, beta, out, dout, dq, dk, dv, dg, dbeta;
  const float *initial, *dfinal;
  float *final, *dinitial;
  const std::int32_t* boundaries;
  void *chunks, *workspace;
  float scale;
  bool unit_keys;
};

// The beta with which a rounded key does to the state what its unit vector would. That matters only above 1, where
// each token reflects the state, and a repeated key adds up the error of its length. A key that is further off than
// rounding can take it was so small that the norm's epsilon has shortened it.
constexpr float beta_for_unit_key(float beta, float squared_length) {
  constexpr float kMostRounding = 1.0F / 256;
  const bool is_unit = squared_length > 1 - kMostRounding && squared_length < 1 + kMostRounding;
  return beta > 1 && is_unit ? beta * (2 - squared_length) : beta;
}

// What the C API calls. The emulator has plain loops under the same names.
std::int64_t workspace_bytes(const Sizes& sizes, bool is_backward);
void forward(const Problem& problem, void* stream);
void backward(const Problem& problem, void* stream);

}  // namespace mfuse::kernels::delta
