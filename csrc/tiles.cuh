// What both kernels share: the index arithmetic, the pipeline and the warp's product.
#pragma once
#include "problem.h"
#include "ptx.cuh"

namespace uffc {

constexpr int kThreads = 256;  // eight warps, two down a tile and four across
constexpr int kStages = 3;     // of at most 16 KB, so two blocks fit the 100 KB of an sm_86

// Float32 without tf32's rounding is three tf32 products.
template <class E, bool Exact = false>
struct Arithmetic {
  using Element = E;
  static constexpr bool exact = Exact;
  static constexpr int blocks_per_processor = sizeof(E) == 2 ? 2 : 1;
};

template <class Launch>
void dispatch(Type type, Launch launch) {
  switch (type) {
    case Type::bfloat16: return launch(Arithmetic<BFloat16>{});
    case Type::float16: return launch(Arithmetic<Half>{});
    case Type::tf32: return launch(Arithmetic<float>{});
    case Type::float32: return launch(Arithmetic<float, true>{});
  }
}

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// One axis of the convolution; kernels/indexing.py explains the extended gradient.
struct Axis {
  int size, roll, pad;

  UFFC_DEVICE int rolled(int i) const { return i + roll >= size ? i + roll - size : i + roll; }

  // The input that output i reads with the tap on `side` (-1, 0 or 1).
  UFFC_DEVICE int source(int i, int side) const {
    int j = rolled(i) + side * pad;
    j = j < 0 ? -j : j >= size ? 2 * size - 2 - j : j;
    return j < roll ? j - roll + size : j - roll;
  }

  // The entry of the extended gradient that reaches input i through that tap; -1 if none.
  UFFC_DEVICE int reader(int i, int side) const {
    const int j = rolled(i), depth = side < 0 ? j : size - 1 - j, direct = j - side * pad;
    if (side != 0 && depth >= 1 && depth <= pad) return size + depth - 1 + (side > 0 ? pad : 0);
    return direct >= 0 && direct < size ? direct : -1;
  }
};

// Runs `multiply(stage)` for each step while `load(stage)` fetches the steps after it.
template <class Load, class Multiply>
UFFC_DEVICE void pipeline(int steps, int stage_bytes, Load load, Multiply multiply) {
  char* const shared = shared_memory();
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) load(shared + step * stage_bytes);
    commit_copies();
  }
  int reading = 0, writing = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this step has landed for all, and all have left the stage to be refilled
    if (step + kStages - 1 < steps) load(shared + writing * stage_bytes);
    commit_copies();
    multiply(shared + reading * stage_bytes);
    writing = reading;
    reading = reading + 1 == kStages ? 0 : reading + 1;
  }
}

// Two 16x8 tiles, side by side: `b` holds the first one's two registers, then the second's.
template <class A>
UFFC_DEVICE void multiply_pair(float (&left)[4], float (&right)[4], const uint32_t (&a)[4],
                               const uint32_t (&b)[4]) {
  using Element = typename A::Element;
  if constexpr (sizeof(Element) == 2) {
    mma(left, a, b[0], b[1], Element{});
    mma(right, a, b[2], b[3], Element{});
  } else {
    uint32_t a_high[4], b_high[4], a_low[4], b_low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a_high[i] = to_tf32(__uint_as_float(a[i]));
      b_high[i] = to_tf32(__uint_as_float(b[i]));
      a_low[i] = __float_as_uint(__uint_as_float(a[i]) - __uint_as_float(a_high[i]));
      b_low[i] = __float_as_uint(__uint_as_float(b[i]) - __uint_as_float(b_high[i]));
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float(&c)[4] = side ? right : left;
      if constexpr (A::exact) {
        // Summed outside the tensor core, whose additions round towards zero.
        float part[4] = {};
        mma(part, a_low, b_high[2 * side], b_high[2 * side + 1], 0.f);
        mma(part, a_high, b_low[2 * side], b_low[2 * side + 1], 0.f);
        mma(part, a_high, b_high[2 * side], b_high[2 * side + 1], 0.f);
#pragma unroll
        for (int i = 0; i < 4; ++i) c[i] += part[i];
      } else {
        mma(c, a_high, b_high[2 * side], b_high[2 * side + 1], 0.f);
      }
    }
  }
}

}  // namespace uffc
