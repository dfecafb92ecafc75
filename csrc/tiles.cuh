// What both kernels share: the index arithmetic, the pipeline and the warp's product.
#pragma once
#include <stdexcept>
#include <type_traits>

#include "problem.h"
#include "ptx.cuh"

namespace uffc {

constexpr int kThreads = 256;  // eight warps

// Float32 without tf32's rounding is three tf32 products.
template <class E, bool Exact = false>
struct Arithmetic {
  using Element = E;
  static constexpr bool exact = Exact;
  static constexpr int blocks_per_processor = sizeof(E) == 2 ? 2 : 1;
};

template <class Launch>
void dispatch(Type type, Launch launch) {
  if (type != Type::float16 && architecture() < 80)
    throw std::runtime_error("the CUDA kernels for sm_75 multiply only in float16");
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

  // The same with zero padding; -1 if it reads none.
  UFFC_DEVICE int source_or_none(int i, int side) const {
    const int j = i + side * pad;
    return j >= 0 && j < size ? j : -1;
  }

  // The entry of the extended gradient that reaches input i through that tap; -1 if none.
  UFFC_DEVICE int reader(int i, int side) const {
    const int j = rolled(i), depth = side < 0 ? j : size - 1 - j, direct = j - side * pad;
    if (side != 0 && depth >= 1 && depth <= pad) return size + depth - 1 + (side > 0 ? pad : 0);
    return direct >= 0 && direct < size ? direct : -1;
  }
};

// 16 bytes of global memory, or 16 zeros, and their place in a stage of shared memory.
struct Copy {
  int at;
  const void* from;
  bool valid;
};

// Three stages of at most 16 KB, so that two blocks fit the 100 KB of an sm_86.
template <int StageBytes, int Copies, class Plan, class Multiply>
UFFC_DEVICE void asynchronous_pipeline(int steps, Plan plan, Multiply multiply) {
  constexpr int kStages = 3;
  char* const shared = shared_memory<kStages * StageBytes>();
  auto fetch = [&](int stage) {
    Copy copies[Copies];
    plan(copies);
#pragma unroll
    for (int i = 0; i < Copies; ++i)
      copy_async(shared + stage * StageBytes + copies[i].at, copies[i].from, copies[i].valid);
  };
#pragma unroll
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) fetch(step);
    commit_copies();
  }
  int reading = 0, writing = kStages - 1;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // this step has landed for all, and all have left the stage to be refilled
    if (step + kStages - 1 < steps) fetch(writing);
    commit_copies();
    multiply(shared + reading * StageBytes);
    writing = reading;
    reading = reading + 1 == kStages ? 0 : reading + 1;
  }
}

// Two stages, so that two blocks fit the 64 KB of an sm_75. The next step's loads are issued before
// this step's products, and nothing waits for them until they are stored, after those.
template <int StageBytes, int Copies, class Plan, class Multiply>
UFFC_DEVICE void register_pipeline(int steps, Plan plan, Multiply multiply) {
  char* const shared = shared_memory<2 * StageBytes>();
  Copy copies[Copies];
  uint4 chunks[Copies];
  auto fetch = [&] {
    plan(copies);
#pragma unroll
    for (int i = 0; i < Copies; ++i) chunks[i] = load_chunk(copies[i].from, copies[i].valid);
  };
  fetch();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    // All left this stage before the last barrier: it was read two steps ago.
    char* const stage = shared + step % 2 * StageBytes;
#pragma unroll
    for (int i = 0; i < Copies; ++i) store_chunk(stage + copies[i].at, chunks[i]);
    __syncthreads();
    if (step + 1 < steps) fetch();
    multiply(stage);
  }
}

// Runs `multiply(stage)` for each step while the steps after it are fetched. Each call of
// `plan(copies)` names this thread's share of one more step.
template <int StageBytes, int Copies, class Plan, class Multiply>
UFFC_DEVICE void pipeline(int steps, Plan plan, Multiply multiply) {
  if constexpr (kTuring) {
    register_pipeline<StageBytes, Copies>(steps, plan, multiply);
  } else {
    asynchronous_pipeline<StageBytes, Copies>(steps, plan, multiply);
  }
}

// Two 16x8 tiles, side by side: `b` holds the first one's two registers, then the second's.
template <class A>
UFFC_DEVICE void multiply_pair(float (&left)[4], float (&right)[4], const uint32_t (&a)[4],
                               const uint32_t (&b)[4]) {
  using Element = typename A::Element;
  if constexpr (kTuring && !std::is_same_v<Element, Half>) {
    __trap();  // `dispatch` refuses these, but every variant must define the same kernels
  } else if constexpr (kTuring) {
    // A fragment of depth 16 is two of depth 8, one after the other.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mma_shallow(left, a[2 * half], a[2 * half + 1], b[half]);
      mma_shallow(right, a[2 * half], a[2 * half + 1], b[2 + half]);
    }
  } else if constexpr (sizeof(Element) == 2) {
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
