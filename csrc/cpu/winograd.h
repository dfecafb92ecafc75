// Winograd's transforms. The matrices, and which pixels a tile covers, come from Python: nothing
// here knows of padding, dilation or the roll.
#pragma once
#include <omp.h>

#include <algorithm>
#include <array>
#include <vector>

#include "image.h"

namespace uffc {

template <int Rows, int Columns>
using Matrix = std::array<std::array<float, Columns>, Rows>;

// The addresses of 36 float32 matrices [tiles, channels].
using Points = std::array<uintptr_t, 36>;

// Thirty-six streams are more than the CPU follows by itself.
inline uintptr_t fetching_ahead(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address + 192));
  return address;
}

// Some tiles of Side x Side pixels, numbered by image, then row, then column.
template <int Side>
struct Run {
  int64_t first, count;
  int height, width, channels;
  // For each tile along an axis, the rows or columns that it covers; -1 where there is none.
  std::vector<std::array<int, Side>> rows, columns;

  int64_t image(int64_t i) const { return (first + i) / (rows.size() * columns.size()); }

  // The pixels of the run's tile i, counted through the batch; -1 where there is none.
  std::array<int64_t, Side * Side> pixels(int64_t i) const {
    const int64_t tile = first + i, top = image(i) * height;
    std::array<int64_t, Side * Side> found;
    int k = 0;
    for (int row : rows[tile / columns.size() % rows.size()])
      for (int column : columns[tile % columns.size()])
        found[k++] = (row | column) < 0 ? -1 : (top + row) * width + column;
    return found;
  }

  int64_t bytes_before(int64_t i, int channel) const { return 4 * (i * channels + channel); }
};

// `matrix` along both axes of a tile. Values come from `load(k)` and go to `store(k, value)`, with
// k counting row by row.
template <int Rows, int Side, class Load, class Store>
inline void both_axes(const Matrix<Rows, Side>& matrix, Load load, Store store) {
  auto dot = [&](int row, const Lanes(&values)[Side]) {
    Lanes total = matrix[row][0] * values[0];
#pragma GCC unroll 6
    for (int i = 1; i < Side; ++i) total += matrix[row][i] * values[i];
    return total;
  };
  Lanes halfway[Rows][Side];
  for (int column = 0; column < Side; ++column) {
    Lanes values[Side];
#pragma GCC unroll 6
    for (int row = 0; row < Side; ++row) values[row] = load(row * Side + column);
#pragma GCC unroll 6
    for (int row = 0; row < Rows; ++row) halfway[row][column] = dot(row, values);
  }
  for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 6
    for (int column = 0; column < Rows; ++column)
      store(row * Rows + column, dot(column, halfway[row]));
  }
}

// From inputs (Side 6), output gradients (4) or weights (3) to a product's operand.
template <int Side>
void to_points(const Run<Side>& run, Matrix<6, Side> matrix, Image x, Points out, int threads) {
#pragma omp parallel for num_threads(threads) firstprivate(matrix, x, out)
  for (int64_t i = 0; i < run.count; ++i) {
    const auto pixels = run.pixels(i);
    for (int c = 0; c < run.channels; c += kLanes) {
      const int64_t at = run.bytes_before(i, c);
      both_axes<6, Side>(
          matrix,
          [&](int k) {
            if (pixels[k] < 0) return Lanes{};
            if (k % Side >= Side - 4) x.prefetch(pixels[k] + 4, c);  // the next tile's
            return x.load(pixels[k], c);
          },
          [&](int k, Lanes v) { write(fetching_ahead(out[k] + at), v); });
    }
  }
}

// From a product to outputs (Side 4) or a weight gradient (3). `shared` is added to every image.
template <int Side>
void from_points(const Run<Side>& run, Matrix<Side, 6> matrix, Points sums, Image shared,
                 Destination to, int threads) {
#pragma omp parallel for num_threads(threads) firstprivate(matrix, sums, shared, to)
  for (int64_t i = 0; i < run.count; ++i) {
    const auto pixels = run.pixels(i);
    const int64_t before = run.image(i) * run.height * run.width;
    for (int c = 0; c < run.channels; c += kLanes) {
      const int64_t at = run.bytes_before(i, c);
      both_axes<Side, 6>(
          matrix, [&](int k) { return read<Lanes>(fetching_ahead(sums[k] + at)); },
          [&](int k, Lanes v) {
            if (pixels[k] < 0) return;
            to.store(pixels[k], c, shared ? v + shared.load(pixels[k] - before, c) : v);
          });
    }
  }
}

// Adds a product's share of an input's gradient to `total`. Tiles overlap, so threads divide the
// channels, and every sum has one order.
inline void add_from_points(const Run<6>& run, Matrix<6, 6> matrix, Points sums, Image total,
                            int threads) {
  constexpr int kLine = 16;  // channels in a cache line
  const int lines = run.channels / kLine;
#pragma omp parallel num_threads(std::min(threads, lines)) firstprivate(matrix, sums, total)
  {
    auto boundary = [&](int thread) { return lines * thread / omp_get_num_threads() * kLine; };
    const int begin = boundary(omp_get_thread_num()), end = boundary(omp_get_thread_num() + 1);
    for (int64_t i = 0; i < run.count; ++i) {
      const auto pixels = run.pixels(i);
      for (int c = begin; c < end; c += kLanes) {
        const int64_t at = run.bytes_before(i, c);
        both_axes<6, 6>(
            matrix, [&](int k) { return read<Lanes>(fetching_ahead(sums[k] + at)); },
            [&](int k, Lanes v) {
              if (pixels[k] >= 0) total.store(pixels[k], c, total.load(pixels[k], c) + v);
            });
      }
    }
  }
}

}  // namespace uffc
