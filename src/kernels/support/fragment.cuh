// Fragments: the sixteen columns of a row that one thread owns, as packs spread so that a warp's accesses coalesce.
#pragma once

#include "kernels/support/pack.cuh"

namespace mfuse::kernels {

constexpr int kFragment = 16;
using Fragment = Floats<kFragment>;

template <class Body>
__device__ __forceinline__ void each_element(Body body) {
#pragma unroll
  for (int i = 0; i < kFragment; ++i) body(i);
}

// The slow path for unaligned rows and ragged ends: a byte at a time, and out of line to keep the fast path small.
// NOLINTNEXTLINE(misc-use-anonymous-namespace): each translation unit needs its own device copy.
static __device__ __noinline__ uint4 load_bytes(const char* from, int count) {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const std::uint64_t byte = std::uint64_t{static_cast<std::uint8_t>(from[i])} << (i % 8 * 8);
    low |= i < 8 ? byte : 0;
    high |= i < 8 ? 0 : byte;
  }
  return {static_cast<unsigned>(low), static_cast<unsigned>(low >> 32), static_cast<unsigned>(high),
          static_cast<unsigned>(high >> 32)};
}

// NOLINTNEXTLINE(misc-use-anonymous-namespace)
static __device__ __noinline__ void store_bytes(char* to, uint4 bytes, int count) {
  const std::uint64_t low = bytes.x | (std::uint64_t{bytes.y} << 32);
  const std::uint64_t high = bytes.z | (std::uint64_t{bytes.w} << 32);
#pragma unroll 1
  for (int i = 0; i < count; ++i) to[i] = static_cast<char>((i < 8 ? low : high) >> (i % 8 * 8));
}

// Which columns a thread owns. kPack is 8 when no operand is fp32, and 4 otherwise: no access then exceeds 16 bytes.
template <int kPack>
struct Columns {
  static constexpr int kPacks = kFragment / kPack;

  int first;
  int step;
  int end;  // the row's width; 0 for a thread without a row

  [[nodiscard]] __device__ int of(int pack) const { return first + (pack * step); }
  [[nodiscard]] __device__ bool has(int pack) const { return of(pack) < end; }
  [[nodiscard]] __device__ int count(int pack) const { return min(kPack, end - of(pack)); }

  // Sets the elements past the end of the row.
  __device__ __forceinline__ void pad(Fragment& fragment, float value) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int inside = end - of(pack);
      if (inside >= kPack) continue;
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        if (i >= inside) fragment[(pack * kPack) + i] = value;
      }
    }
  }

  __device__ static void put(Fragment& fragment, int pack, const Floats<kPack>& values) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) fragment[(pack * kPack) + i] = values[i];
  }

  __device__ static Floats<kPack> get(const Fragment& fragment, int pack) {
    Floats<kPack> values;
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = fragment[(pack * kPack) + i];
    return values;
  }

  // Like with_dtype, for the types that can occur at this pack size.
  template <bool kAllowBool = false, class Body>
  __device__ __forceinline__ static void with_type(Dtype dtype, Body body) {
    if (dtype == Dtype::kBfloat16) return body(DtypeTag<Dtype::kBfloat16>{});
    if constexpr (kPack == 4) {
      if (dtype == Dtype::kFloat32) return body(DtypeTag<Dtype::kFloat32>{});
    }
    if constexpr (kAllowBool) {
      if (dtype == Dtype::kBool) return body(DtypeTag<Dtype::kBool>{});
    }
    body(DtypeTag<Dtype::kFloat16>{});
  }

  template <Dtype kType>
  __device__ __forceinline__ Stored<kType, kPack> load_unaligned(const char* row, int pack) const {
    const uint4 bytes = load_bytes(row + (std::int64_t{of(pack)} * bytes_of(kType)), count(pack) * bytes_of(kType));
    Stored<kType, kPack> stored;
    memcpy(&stored, &bytes, sizeof(stored));
    return stored;
  }

  // Elements past the end of the row read as 0.
  __device__ __forceinline__ Fragment read(const Operand& operand, const char* row) const {
    Fragment fragment{};
    with_type<true>(operand.dtype, [&](auto type) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (!has(pack)) continue;
        put(fragment, pack,
            decode(operand.aligned ? load<type(), kPack>(row, of(pack)) : load_unaligned<type()>(row, pack)));
      }
    });
    return fragment;
  }

  // A per-column vector, of any type whatever the pack size. `absent` stands in where there is none.
  [[nodiscard]] __device__ __forceinline__ Fragment read_vector(const Operand& vector, float absent) const {
    Fragment fragment;
    each_element([&](int i) { fragment[i] = absent; });
    if (!vector) return fragment;
    with_dtype(vector.dtype, [&](auto type) {
      if (vector.aligned && end % kPack == 0) {
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          if (has(pack)) put(fragment, pack, decode(load<type(), kPack>(vector.data, of(pack))));
        }
      } else {
        each_element([&](int i) {
          const int column = of(i / kPack) + (i % kPack);
          if (column < end) fragment[i] = decode(load<type(), 1>(vector.data, column))[0];
        });
      }
    });
    return fragment;
  }

  __device__ __forceinline__ void write(const Operand& operand, char* row, const Fragment& fragment) const {
    with_type(operand.dtype, [&](auto type) {
      if (operand.aligned) {
#pragma unroll
        for (int pack = 0; pack < kPacks; ++pack) {
          if (has(pack)) store<type()>(row, of(pack), get(fragment, pack));
        }
        return;
      }
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        if (!has(pack)) continue;
        const auto stored = encode<type()>(get(fragment, pack));
        uint4 bytes{};
        memcpy(&bytes, &stored, sizeof(stored));
        store_bytes(row + (std::int64_t{of(pack)} * bytes_of(type())), bytes, count(pack) * bytes_of(type()));
      }
    });
  }
};

// What a later pass would read back had the fragment been stored as `dtype`.
__device__ __forceinline__ void round_to(Dtype dtype, Fragment& fragment) {
  with_dtype(dtype, [&](auto type) { fragment = decode(encode<type()>(fragment)); });
}

}  // namespace mfuse::kernels
