// The convolution and its input gradient as one implicit GEMM: positions by output channels,
// summed over taps and input channels. The roll and the reflection are in the loads' addresses,
// and the position map is one more step of the product.
#include "epilogue.cuh"
#include "tiles.cuh"

namespace uffc {
namespace {

constexpr int kPositions = 128;  // of a tile
constexpr int kRowBytes = 64;    // of each operand, in one step

// Rows are four 16-byte chunks. The XOR spreads any eight rows' chunk over all the banks.
UFFC_DEVICE int swizzled(int row, int chunk) {
  return row * kRowBytes + ((chunk ^ (row >> 1 & 3)) << 4);
}

// The register of a fragment that starts at `tap`: `value(tap)`, and the next too if it has room.
template <class Element, class Value>
UFFC_DEVICE uint32_t fragment(int tap, Value value) {
  if constexpr (sizeof(Element) == 4) {
    return __float_as_uint(value(tap));
  } else {
    const Pair<Element> pair{Element(value(tap)), Element(value(tap + 1))};
    uint32_t bits;
    memcpy(&bits, &pair, 4);
    return bits;
  }
}

// A warp takes 32 of the tile's channels, and so 64 or 32 of its positions.
template <class A, int Channels>
__global__ void __launch_bounds__(kThreads, A::blocks_per_processor) gather_kernel(Problem p) {
  using Element = typename A::Element;
  constexpr int kChunk = 16 / sizeof(Element), kStep = kRowBytes / sizeof(Element);
  constexpr int kLoads = kPositions / 64, kWeightLoads = Channels / 64;
  constexpr int kWarpsAcross = Channels / 32, kDown = kWarpsAcross, kAcross = 4;
  constexpr int kWeightsAt = kPositions * kRowBytes;
  const Axis rows{p.height, p.roll, p.pad}, columns{p.width, 0, p.pad};
  const int taps = p.pad ? 9 : 1, positions = p.batch * p.height * p.width;
  const int across = (p.n + Channels - 1) / Channels;
  const int tile_m = blockIdx.x / across * kPositions, tile_n = blockIdx.x % across * Channels;
  const int thread = threadIdx.x, lane = thread & 31, group = lane >> 2, member = lane & 3;
  const int warp = thread >> 5;
  const int warp_m = warp / kWarpsAcross * (16 * kDown), warp_n = warp % kWarpsAcross * 32;
  float total[kDown][kAcross][4] = {};

  if (p.position) {
    const float* position = reinterpret_cast<const float*>(p.position);
    const float* weight = reinterpret_cast<const float*>(p.weight);
    constexpr int kHalf = kStep / 4;  // taps in half a fragment
#pragma unroll 1
    for (int first = member * (kHalf / 4); first - member * (kHalf / 4) < taps; first += 2 * kHalf) {
      uint32_t b[kAcross / 2][4];
#pragma unroll
      for (int i = 0; i < 2 * kAcross; ++i) {
        const int n = tile_n + warp_n + i / 2 * 8 + group;
        b[i / 4][i % 4] = fragment<Element>(first + i % 2 * kHalf, [&](int tap) {
          return tap < taps && n < p.n ? weight[(n * taps + tap) * (p.true_k + 1) + p.true_k] : 0.f;
        });
      }
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        uint32_t a[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int m = tile_m + warp_m + i * 16 + j % 2 * 8 + group;
          const int row = m / p.width % p.height, column = m % p.width;
          a[j] = fragment<Element>(first + j / 2 * kHalf, [&](int tap) {
            if (tap >= taps) return 0.f;
            return position[rows.source(row, tap / 3 - 1) * p.width +
                            columns.source(column, tap % 3 - 1)];
          });
        }
#pragma unroll
        for (int j = 0; j < kAcross; j += 2) multiply_pair<A>(total[i][j], total[i][j + 1], a, b[j / 2]);
      }
    }
  }

  // Each thread fetches the same chunk of a few rows of each operand. Its source rows change
  // only with the tap.
  const int chunk = thread & 3, load_row = thread >> 2;
  int tap = 0, k = 0, source[kLoads];
  auto plan = [&](Copy(&copies)[kLoads + kWeightLoads]) {
    if (k == 0) {
      const int margin = p.adjoint ? 2 * p.pad : 0, down = tap / 3 - 1, along = tap % 3 - 1;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int m = tile_m + load_row + 64 * i, line = m / p.width, column = m % p.width;
        const int image = line / p.height, row = line % p.height;
        auto read = [&](const Axis& axis, int i, int side) {
          if (p.adjoint) return axis.reader(i, side);
          return p.zero_padded ? axis.source_or_none(i, side) : axis.source(i, side);
        };
        const int r = read(rows, row, down), c = read(columns, column, along);
        const bool valid = m < positions && r >= 0 && c >= 0;
        source[i] = valid ? (image * (p.height + margin) + r) * (p.width + margin) + c : -1;
      }
    }
    const Element* x = reinterpret_cast<const Element*>(p.x);
    const Element* packed = reinterpret_cast<const Element*>(p.other);
    const int channel = k + chunk * kChunk;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool has_x = channel < p.k && source[i] >= 0;
      copies[i] = {swizzled(load_row + 64 * i, chunk),
                   x + (has_x ? int64_t{source[i]} * p.k + channel : 0), has_x};
    }
#pragma unroll
    for (int i = 0; i < kWeightLoads; ++i) {
      const int n = tile_n + load_row + 64 * i;
      const bool has_weight = channel < p.k && n < p.n;
      copies[kLoads + i] = {kWeightsAt + swizzled(load_row + 64 * i, chunk),
                            packed + (has_weight ? (n * taps + tap) * p.k + channel : 0), has_weight};
    }
    k += kStep;
    if (k >= p.k) k = 0, ++tap;
  };

  auto multiply = [&](const char* stage) {
#pragma unroll(kTuring && Channels == 128 ? 1 : 2)  // unrolled beside the loads in flight, it spills
    for (int half = 0; half < 2; ++half) {
      uint32_t b[kAcross / 2][4];
#pragma unroll
      for (int j = 0; j < kAcross / 2; ++j) {
        const int row = warp_n + j * 16 + (lane & 7) + (lane >> 4) * 8;
        load_matrices(b[j], stage + kWeightsAt + swizzled(row, 2 * half + (lane >> 3 & 1)));
      }
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        uint32_t a[4];
        load_matrices(a, stage + swizzled(warp_m + i * 16 + (lane & 15), 2 * half + (lane >> 4)));
#pragma unroll
        for (int j = 0; j < kAcross; j += 2) multiply_pair<A>(total[i][j], total[i][j + 1], a, b[j / 2]);
      }
    }
  };
  const int steps = taps * ((p.k + kStep - 1) / kStep);
  pipeline<kWeightsAt + Channels * kRowBytes, kLoads + kWeightLoads>(steps, plan, multiply);

#pragma unroll
  for (int i = 0; i < 2 * kDown; ++i) {
    const int m = tile_m + warp_m + i * 8 + group;
    uint32_t signs = 0;  // of the warp's 32 channels
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const int channel = j * 8 + 2 * member, n = tile_n + warp_n + channel;
      const float* sums = total[i / 2][j] + i % 2 * 2;
      if (m < positions && n < p.n) signs |= finish_pair<Element>(p, m, n, sums[0], sums[1]) << channel;
    }
    if (p.signs) {
      signs = or_of_group(signs);
      const int n = tile_n + warp_n + 8 * member;
      if (m < positions && n < p.n)
        reinterpret_cast<uint8_t*>(p.signs)[(int64_t{m} * p.n + n) / 8] = signs >> 8 * member;
    }
  }
}

template <class A, int Channels>
void launch_gather(const Problem& p, void* stream) {
  const dim3 grid(ceil_div(p.batch * p.height * p.width, kPositions) * ceil_div(p.n, Channels));
  launch(gather_kernel<A, Channels>, grid, kThreads, stream, p);
}

}  // namespace

void gather_product(const Problem& p, Type type, void* stream) {
  dispatch(type, [&](auto arithmetic) {
    using A = decltype(arithmetic);
    p.large_tiles ? launch_gather<A, 128>(p, stream) : launch_gather<A, 64>(p, stream);
  });
}

int architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, gather_kernel<Arithmetic<Half>, 64>));
  return attributes.ptxVersion;
}

}  // namespace uffc
