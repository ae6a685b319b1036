// Attention's dropout mask. A Philox call for every few scores would cost more than the softmax does, so Philox only
// gives each query and each pair of keys a random word. Multiplying two such words and folding the 64 bits in half
// gives that query's random numbers for both keys. Keys j and j + 8 form a pair, because one thread holds both in
// either pass.
#pragma once

#include <cmath>

#include "kernels/support/dropout.cuh"

namespace mfuse::kernels::attention {

class Dropout {
 public:
  static constexpr std::uint32_t kLevels = 1U << 14;  // so that draws and threshold compare alike as fp16 numbers

  explicit Dropout(const mfuse_dropout& dropout) : Dropout(kernels::Dropout(dropout), dropout.p) {}

  // `head` counts through the batch. Words are odd, since each trailing zero would cost the multiplication a bit.
  static __device__ __forceinline__ std::uint32_t query_word(std::uint64_t seed, std::uint32_t head, int query) {
    return philox(seed, head, query).x | 1U;
  }
  // For this even key and the next.
  static __device__ __forceinline__ uint2 key_words(std::uint64_t seed, std::uint32_t kv_head, int key) {
    const uint4 bits = philox(seed, kv_head, (static_cast<std::uint32_t>(key) & ~8U) | (1U << 31));
    return {bits.x | 1U, bits.y | 1U};
  }

  static __device__ __forceinline__ std::uint32_t key_word(std::uint64_t seed, std::uint32_t kv_head, int key) {
    const uint2 words = key_words(seed, kv_head, key & ~1);
    return key % 2 == 0 ? words.x : words.y;
  }

  // `low` and `high` are the probabilities of keys j and j + 8. Zeroes those that are dropped.
  __device__ __forceinline__ void apply(std::uint32_t query_word, std::uint32_t key_word, float& low,
                                        float& high) const {
    const std::uint64_t product = std::uint64_t{query_word} * key_word;
    const std::uint32_t draws = static_cast<std::uint32_t>(product ^ (product >> 32)) & twice(kLevels - 1);
#ifdef __CUDA_ARCH__
    asm("{.reg .pred low, high;\n"
        "setp.lt.f16x2 low|high, %2, %3;\n"
        "@low mul.f32 %0, %0, 0f00000000;\n"
        "@high mul.f32 %1, %1, 0f00000000;}"
        : "+f"(low), "+f"(high)
        : "r"(draws), "r"(thresholds_));
#else
    if ((draws & 0xFFFFU) < (thresholds_ & 0xFFFFU)) low *= 0;
    if (draws >> 16 < thresholds_ >> 16) high *= 0;
#endif
  }

  const std::uint64_t* seed;  // null without dropout
  float scale;                // of the probabilities that are kept

 private:
  Dropout(const kernels::Dropout& checked, double p)
      : seed(checked.seed), scale(checked.scale), thresholds_(twice(std::lround(p * kLevels))) {}
  static constexpr std::uint32_t twice(std::uint32_t half) { return half | (half << 16); }

  std::uint32_t thresholds_;
};

}  // namespace mfuse::kernels::attention
