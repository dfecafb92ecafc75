// The weights' gradient for one tap: output channels by input channels, summed over a run of
// positions. Runs go to separate partial sums, so there are no atomics and results repeat exactly.
#include "tiles.cuh"

namespace uffc {
namespace {

constexpr int kTile = 128;
constexpr int kOperandBytes = 8192;  // [positions, kTile channels], in one step

// The XOR keeps the rows that one instruction reads on different banks: eight rows of 16 bytes
// for `ldmatrix`, four of 32 bytes for float32.
template <class Element>
UFFC_DEVICE int swizzled(int row, int chunk) {
  const int twist = sizeof(Element) == 2 ? row & 7 : (row & 3) * 2;
  return row * kTile * int{sizeof(Element)} + ((chunk ^ twist) << 4);
}

// A 16-channel fragment, starting at position `row`. Registers 1 and 2 change places between the
// two operands of `mma`.
template <class Element, bool Second>
UFFC_DEVICE void load_fragment(uint32_t (&r)[4], const char* operand, int row, int channel) {
  const int lane = threadIdx.x & 31;
  if constexpr (sizeof(Element) == 2) {
    const int odd = lane >> 3 & 1, high = lane >> 4;
    load_matrices_transposed(
        r, operand + swizzled<Element>(row + (Second ? odd : high) * 8 + (lane & 7),
                                       channel / 8 + (Second ? high : odd)));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int c = channel + (Second ? i / 2 : i % 2) * 8 + (lane >> 2);
      const int at = swizzled<Element>(row + (Second ? i % 2 : i / 2) * 4 + (lane & 3), c / 4);
      r[i] = *reinterpret_cast<const uint32_t*>(operand + at + c % 4 * 4);
    }
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads, A::blocks_per_processor) weight_kernel(Problem p) {
  using Element = typename A::Element;
  constexpr int kChunk = 16 / sizeof(Element), kChunks = kTile / kChunk;
  constexpr int kRun = kOperandBytes / kTile / sizeof(Element), kHalf = kRun / 2;
  const Axis rows{p.height, p.roll, p.pad}, columns{p.width, 0, p.pad};
  const int taps = p.pad ? 9 : 1, positions = p.batch * p.height * p.width;
  const int across = (p.true_k + kTile - 1) / kTile, tap = blockIdx.x % taps;
  const int tile_k = blockIdx.x / taps % across * kTile, tile_n = blockIdx.x / taps / across * kTile;
  const int steps = (positions + p.splits * kRun - 1) / (p.splits * kRun);
  const int thread = threadIdx.x, warp_n = (thread >> 7) * 64, warp_k = (thread >> 5 & 3) * 32;
  float total[4][4][4] = {};

  // Each thread fetches one chunk of every kHalf-th position, and follows it by carries.
  const int chunk = thread % kChunks, load_row = thread / kChunks;
  const int more_rows = kHalf / p.width % p.height, more_columns = kHalf % p.width;
  int m = blockIdx.y * steps * kRun + load_row, row = m / p.width % p.height, column = m % p.width;
  auto plan = [&](Copy(&copies)[4]) {
    const Element* x = reinterpret_cast<const Element*>(p.x);
    const Element* grad = reinterpret_cast<const Element*>(p.other);
    const int n = tile_n + chunk * kChunk, k = tile_k + chunk * kChunk;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = swizzled<Element>(load_row + half * kHalf, chunk);
      const int source = m + (rows.source(row, tap / 3 - 1) - row) * p.width +
                         columns.source(column, tap % 3 - 1) - column;
      const bool has_grad = m < positions && n < p.grad_pitch, has_x = m < positions && k < p.k;
      copies[2 * half] = {at, grad + (has_grad ? int64_t{m} * p.grad_pitch + n : 0), has_grad};
      copies[2 * half + 1] = {kOperandBytes + at, x + (has_x ? int64_t{source} * p.k + k : 0), has_x};
      m += kHalf, row += more_rows, column += more_columns;
      if (column >= p.width) column -= p.width, ++row;
      if (row >= p.height) row -= p.height;
    }
  };

  auto multiply = [&](const char* stage) {
#pragma unroll(A::exact || kTuring ? 1 : 2)  // unrolled, three products or loads in flight spill
    for (int half = 0; half < 2; ++half) {
      uint32_t b[2][4];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        load_fragment<Element, true>(b[j], stage + kOperandBytes, half * kHalf, warp_k + j * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t a[4];
        load_fragment<Element, false>(a, stage, half * kHalf, warp_n + i * 16);
#pragma unroll
        for (int j = 0; j < 4; j += 2) multiply_pair<A>(total[i][j], total[i][j + 1], a, b[j / 2]);
      }
    }
  };
  pipeline<2 * kOperandBytes, 4>(steps, plan, multiply);

  float* partials = reinterpret_cast<float*>(p.out);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int n = tile_n + warp_n + i * 8 + (thread >> 2 & 7);
    const int64_t start = ((int64_t{blockIdx.y} * p.n + n) * taps + tap) * p.true_k;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int k = tile_k + warp_k + j / 2 * 8 + 2 * (thread & 3) + j % 2;
      if (n < p.n && k < p.true_k) partials[start + k] = total[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
  }
}

}  // namespace

void weight_product(const Problem& p, Type type, void* stream) {
  const dim3 grid((p.pad ? 9 : 1) * ceil_div(p.n, kTile) * ceil_div(p.true_k, kTile), p.splits);
  dispatch(type, [&](auto arithmetic) {
    launch(weight_kernel<decltype(arithmetic)>, grid, kThreads, stream, p);
  });
}

}  // namespace uffc
