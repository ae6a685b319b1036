// What the two passes of an FP8 cast read: a matrix, or an activation and its gradients. Each pass computes those anew,
// which moves fewer bytes than writing them in 16 bits would.
//
// A block has one tile. A thread takes 8 columns of 4 adjacent rows, once in each half of the tile.
#pragma once

#include "kernels/support/activations.cuh"
#include "kernels/support/pack.cuh"
#include "kernels/support/pdl.cuh"
#include "mfuse/fp8.h"

namespace mfuse::kernels::fp8 {

constexpr int kTile = MFUSE_FP8_TILE;
constexpr int kPack = 8;
constexpr int kRows = 4;
constexpr int kLanes = kTile / kPack;  // threads along each side of a tile
constexpr int kThreads = kLanes * kLanes;
constexpr int kSteps = kTile / (kLanes * kRows);

// A conversion saturates an infinity, which would hide an overflow. It keeps a NaN, and fmaxf ignores one.
__device__ __forceinline__ float infinity_as_nan(float value) { return fmaf(value, 0, value); }

struct Inputs {
  explicit Inputs(const mfuse_fp8_cast_args& args)
      : shape(args.shape),
        x(flat_rows_of(args.x, shape, "x")),
        up(flat_rows_of(args.up, shape, "up")),
        out_grad(flat_rows_of(args.out_grad, shape, "out_grad")),
        activation(args.is_activated != 0 ? args.activation : std::int64_t{MFUSE_RELU}),
        is_activated(args.is_activated != 0),
        column_tiles(ceil_div(shape.width, kTile)) {
    require(shape.width % MFUSE_FP8_MULTIPLE == 0, "the width must be a multiple of 16");
    require(shape.empty() || x, "x is required");
    require(x.aligned && up.aligned && out_grad.aligned, "rows must be on 16-byte boundaries");
    require(is_activated ? x.dtype != Dtype::kFloat32 : !up && !out_grad,
            "an activation takes 16-bit tensors, and nothing else takes up or out_grad");
    require((!up || up.dtype == x.dtype) && (!out_grad || out_grad.dtype == x.dtype),
            "the matrices must all have one type");
  }

  [[nodiscard]] Launch launch(void* stream) const {
    return {.grid = ceil_div<unsigned>(shape.rows, kTile) * column_tiles, .block = kThreads, .stream = stream};
  }

  Shape shape;
  Operand x, up, out_grad;
  Activation activation;
  bool is_activated;
  unsigned column_tiles;
};

struct TileCoord {
  __device__ TileCoord(const Inputs& inputs, unsigned tile)
      : row(tile / inputs.column_tiles * kTile), column(static_cast<int>(tile % inputs.column_tiles) * kTile) {}

  [[nodiscard]] __device__ int own_column() const { return column + static_cast<int>(threadIdx.x % kLanes * kPack); }
  [[nodiscard]] __device__ static unsigned own_group(int step) { return (step * kLanes) + (threadIdx.x / kLanes); }
  [[nodiscard]] __device__ std::uint32_t own_row(int step) const { return row + (own_group(step) * kRows); }

  std::uint32_t row;
  int column;
};

template <Dtype kType, bool kActivated = false, bool kGated = false, bool kBackward = false>
struct Source {
  static constexpr bool kIsActivated = kActivated;
  static constexpr int kMatrices = kBackward ? 2 + int{kGated} : 1;
  static constexpr int kForwardBlocks = kActivated || kType == Dtype::kFloat32 ? 3 : 4;
  static constexpr int kMinBlocks = kBackward ? 2 : kForwardBlocks;

  struct Loaded {
    Stored<kType, kPack> x, up, out_grad;
  };
  struct Values {
    Floats<kPack> of[kMatrices];
  };

  // Calls body(f), where f turns what was loaded of one row into its values.
  template <class Body>
  __device__ __forceinline__ static void with_formula(const Inputs& inputs, Body body) {
    if constexpr (kActivated) {
      with_activation<kType>(inputs.activation, [&](auto activate) {
        body([&](const Loaded& loaded) { return activated(loaded, activate); });
      });
    } else {
      body([](const Loaded& loaded) { return Values{{decode(loaded.x)}}; });
    }
  }

  // Rows past the end repeat the last one.
  __device__ __forceinline__ static void load_rows(const Inputs& inputs, std::uint32_t first, int column,
                                                   Loaded (&loaded)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const std::uint32_t row = min(first + i, inputs.shape.rows - 1);
      loaded[i].x = load<kType, kPack>(inputs.x.flat_row(row), column);
      if constexpr (kGated) loaded[i].up = load<kType, kPack>(inputs.up.flat_row(row), column);
      if constexpr (kBackward) loaded[i].out_grad = load<kType, kPack>(inputs.out_grad.flat_row(row), column);
    }
  }

 private:
  template <class Activate>
  __device__ __forceinline__ static Values activated(const Loaded& loaded, Activate activate) {
    const Floats<kPack> x = decode(loaded.x);
    const Floats<kPack> up = decode(loaded.up);
    const Floats<kPack> out_grad = decode(loaded.out_grad);
    Values values;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const ValueAndDerivative point = activate(x[i]);
      values.of[0][i] = kGated ? point.value * up[i] : point.value;
      if constexpr (kBackward) values.of[1][i] = out_grad[i] * (kGated ? point.derivative * up[i] : point.derivative);
      if constexpr (kBackward && kGated) values.of[2][i] = out_grad[i] * point.value;
    }
#pragma unroll
    for (Floats<kPack>& each : values.of) each = decode(encode<kType>(each));
    return values;
  }
};

// Calls body(source) with the Source that reads these inputs.
template <class Body>
void with_source(const Inputs& inputs, Body body) {
  with_dtype(inputs.x.dtype, [&](auto type) {
    constexpr Dtype kType = decltype(type)::value;
    if (!inputs.is_activated) return body(Source<kType>{});
    if constexpr (kType != Dtype::kFloat32) {
      if (!inputs.out_grad) return inputs.up ? body(Source<kType, true, true>{}) : body(Source<kType, true>{});
      return inputs.up ? body(Source<kType, true, true, true>{}) : body(Source<kType, true, false, true>{});
    }
  });
}

}  // namespace mfuse::kernels::fp8
