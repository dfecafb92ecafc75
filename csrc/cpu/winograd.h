// Winograd's transforms, and the products between them. The matrices, and which pixels a tile
// covers, come from Python: nothing here knows of padding, dilation or the roll.
//
// Only the first operand of a product is ever stored whole. A thread transforms a panel of the
// second, multiplies, and transforms the sums back while they are still in its cache.
#pragma once
#include <array>

#include "weights.h"

namespace uffc {

constexpr int kPoints = 36;

// From Side values to the points 0, a, -a, b, -b and infinity; or, transposed, back from them.
// Opposite points differ only in the sign of their odd terms, and the first and the last point each
// have terms of one parity.
template <int Side>
struct Transform {
  std::array<std::array<float, Side>, 6> matrix;

  [[gnu::always_inline]] void forward(const Lanes (&values)[Side], Lanes (&points)[6]) const {
    auto half = [&](int point, int parity) {
      Lanes total = matrix[point][parity] * values[parity];
      unrolled<Side>([&](int i) {
        if (i > parity && i % 2 == parity) total += matrix[point][i] * values[i];
      });
      return total;
    };
    points[0] = half(0, 0);
    unrolled<2>([&](int pair) {
      const Lanes even = half(2 * pair + 1, 0), odd = half(2 * pair + 1, 1);
      points[2 * pair + 1] = even + odd;
      points[2 * pair + 2] = even - odd;
    });
    points[5] = half(5, (Side - 1) % 2);
  }

  [[gnu::always_inline]] void backward(const Lanes (&points)[6], Lanes (&values)[Side]) const {
    const Lanes a[] = {points[1] + points[2], points[1] - points[2]};
    const Lanes b[] = {points[3] + points[4], points[3] - points[4]};
    unrolled<Side>([&](int i) {
      values[i] = matrix[1][i] * a[i % 2] + matrix[3][i] * b[i % 2];
      if (i % 2 == 0) values[i] += matrix[0][i] * points[0];
      if (i % 2 == (Side - 1) % 2) values[i] += matrix[5][i] * points[5];
    });
  }

  // Both take a tile from `load(k)` and give one to `store(k, value)`, with k counting row by row.
  template <class Load, class Store>
  void to_points(Load load, Store store) const {
    both_axes<Side, 6>([this](auto& in, auto& out) { forward(in, out); }, load, store);
  }
  template <class Load, class Store>
  void from_points(Load load, Store store) const {
    both_axes<6, Side>([this](auto& in, auto& out) { backward(in, out); }, load, store);
  }

 private:
  template <int From, int To, class Along, class Load, class Store>
  static void both_axes(Along along, Load load, Store store) {
    Lanes halfway[To][From];
    unrolled<From>([&](int column) {
      Lanes in[From], out[To];
      unrolled<From>([&](int row) { in[row] = load(row * From + column); });
      along(in, out);
      unrolled<To>([&](int row) { halfway[row][column] = out[row]; });
    });
    unrolled<To>([&](int row) {
      Lanes out[To];
      along(halfway[row], out);
      unrolled<To>([&](int column) { store(row * To + column, out[column]); });
    });
  }
};

// Some tiles of Side x Side pixels, numbered by image, then row, then column.
template <int Side>
struct Run {
  int64_t first;
  int count, height, width;
  // For each tile along an axis, the rows or columns that it covers; -1 where there is none.
  std::vector<std::array<int, Side>> rows, columns;
  Transform<Side> transform;

  int64_t image(int i) const { return (first + i) / (rows.size() * columns.size()); }

  // The pixels of the run's tile i, counted through the batch; -1 where there is none.
  std::array<int64_t, Side * Side> pixels(int i) const {
    const int64_t tile = first + i, top = image(i) * height;
    std::array<int64_t, Side * Side> found;
    int k = 0;
    for (int row : rows[tile / columns.size() % rows.size()])
      for (int column : columns[tile % columns.size()])
        found[k++] = (row | column) < 0 ? -1 : (top + row) * width + column;
    return found;
  }
};

// 36 float32 matrices. Strides are in bytes.
struct Points {
  uintptr_t address;
  int rows, columns;
  int64_t point_stride, row_stride, column_stride;

  uintptr_t at(int point, int row, int column) const {
    return address + point * point_stride + row * row_stride + column * column_stride;
  }
};

// 36 panels, or their sums. A spare line keeps them out of one another's sets in the cache.
struct Panels {
  Line* lines;
  int length;

  Panels(Scratch& room, int length)
      : lines(room.take<Line>(kPoints * (length + 1))), length(length) {}
  Line* operator[](int point) const { return lines + point * (length + 1); }
};

// An image as an operand: its tiles are the rows, and its channels the columns.
template <int Side>
struct TiledImage {
  Run<Side> run;
  Image x;

  // Tile i's `vectors` from channel `c` on, to `store(point, vector, value)`.
  template <class Store>
  [[gnu::flatten]] void transform(int i, int c, int vectors, Store store) const {
    const auto pixels = run.pixels(i);
    const Transform<Side> matrix = run.transform;
    x.visit_as_type([&](Image image) {
      for (int v = 0; v < vectors; ++v) {
        matrix.to_points(
            [&](int k) {
              if (pixels[k] < 0) return Lanes{};
              if (k % Side >= Side - 4)
                image.prefetch(pixels[k] + 4, c + v * kLanes);  // next tile's
              return image.load(pixels[k], c + v * kLanes);
            },
            [&](int point, Lanes value) { store(point, v, value); });
      }
    });
  }

  void fill(Panels panels, int c, int vectors) const {
    for (int i = 0; i < run.count; ++i)
      transform(i, c, vectors, [=](int point, int v, Lanes value) { panels[point][i][v] = value; });
  }
};

// 3x3 weights as the second operand.
struct Filters {
  Weights weights;
  Transform<3> transform;

  [[gnu::flatten]] void fill(Panels panels, int c, int vectors) const {
    const Filters own = *this;
    for (int term = 0; term < panels.length; term += kLanes) {
      Square squares[kVectors][9];
      for (int v = 0; v < vectors; ++v) {
        for (int tap = 0; tap < 9; ++tap)
          own.weights.load(tap, term, c + v * kLanes, squares[v][tap]);
      }
      for (int i = 0; i < kLanes; ++i) {
        for (int v = 0; v < vectors; ++v) {
          for (int tap = 0; tap < 9; ++tap)
            own.weights.prefetch(tap, term + kLanes, c + v * kLanes, i);
          own.transform.to_points([&](int tap) { return squares[v][tap][i]; },
                                  [&](int k, Lanes value) { panels[k][term + i][v] = value; });
        }
      }
    }
  }
};

// Where a product's rows go, each as a tile of `run`. `shared` is added to every image.
template <int Side>
struct TiledOutput {
  static constexpr bool kOverlaps = Side == 6;
  Run<Side> run;
  Image shared;
  Destination to;

  // From row `row` of `sums`, to tile i.
  [[gnu::flatten]] void store(int i, int c, int vectors, Panels sums, int row) const {
    const auto pixels = run.pixels(i);
    const Transform<Side> matrix = run.transform;
    Line tile[Side * Side];
    for (int k = 0; k < Side * Side; ++k) to.prefetch(pixels[k] + (Side == 3 ? 9 : 4), c, vectors);
    for (int v = 0; v < vectors; ++v)
      matrix.from_points([&](int point) { return sums[point][row][v]; },
                         [&](int k, Lanes value) { tile[k][v] = value; });
    const int64_t before = run.image(i) * run.height * run.width;
    for (int k = 0; k < Side * Side; ++k) {
      if (pixels[k] < 0) continue;
      if (shared)
        for (int v = 0; v < vectors; ++v)
          tile[k][v] += shared.load(pixels[k] - before, c + v * kLanes);
      to.store(pixels[k], c, tile[k].vectors, vectors);
    }
  }
};

// `out` is too large for the cache, so it is written past it.
template <int Side>
void to_points(const TiledImage<Side>& image, Points out, int threads) {
#pragma omp parallel num_threads(threads)
  {
#pragma omp for schedule(dynamic, 8) nowait
    for (int i = 0; i < out.rows; ++i) {
      image.transform(i, 0, out.columns / kLanes, [out, i](int point, int v, Lanes value) {
        stream(out.at(point, i, v * kLanes), value);
      });
    }
    _mm_sfence();
  }
}

// `count` rows of `first` from `row` on, times `panels`, to `sums`.
inline void multiply_points(Points first, int row, int count, Panels panels, int vectors,
                            Panels sums) {
  const int groups = ceil_div(count, kRows);
  const int64_t panel_bytes = panels.length * sizeof(Line);
  const int64_t pace = std::min<int64_t>(kCacheLine, ceil_div(sizeof(Line), groups));
  for (int point = 0; point < kPoints; ++point) {
    for (int group = 0; group < groups; ++group) {
      const bool is_last = group == groups - 1;
      uintptr_t starts[2 * kRows];
      for (int r = 0; r < kRows; ++r) {
        starts[r] = first.at(point, row + std::min(group * kRows + r, count - 1), 0);
        starts[kRows + r] =
            first.at(point + is_last, row + (is_last ? 0 : group + 1) * kRows + r, 0);
      }
      const Ahead next{
          reinterpret_cast<uintptr_t>(panels[point + 1]) + group * panel_bytes / groups, pace};
      multiply<Floats>({starts, 1, first.columns, first.column_stride}, panels[point], vectors,
                       sums[point] + group * kRows, false, next);
    }
  }
}

// The 36 products of `first` with `channels` of `second`, transformed back into `output`. Where its
// tiles overlap the threads divide only the channels, so every sum has one order.
template <class Second, class Output>
void multiply_into(Points first, const Second& second, int channels, const Output& output,
                   int threads) {
  constexpr int kMostRows = 48;  // whose sums stay in a core's own cache
  int width = kPanel;
  while (Output::kOverlaps && width > kLanes && ceil_div(channels, width) < threads) width /= 2;
  const int shares = Output::kOverlaps ? 1 : ceil_div(threads, ceil_div(channels, width));
  const int share = ceil_div(first.rows, shares * kRows) * kRows;
  const int block = ceil_div(share, ceil_div(share, kMostRows) * kRows) * kRows;
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic)
  for (int begin = 0; begin < first.rows; begin += share) {
    for (int c = 0; c < channels; c += width) {
      const Panels panels(first_scratch, first.columns), sums(second_scratch, block);
      const int vectors = std::min(width, channels - c) / kLanes;
      const int end = std::min(first.rows, begin + share);
      second.fill(panels, c, vectors);
      for (int row = begin; row < end; row += block) {
        const int count = std::min(block, end - row);
        multiply_points(first, row, count, panels, vectors, sums);
        for (int i = 0; i < count; ++i) output.store(row + i, c, vectors, sums, i);
      }
    }
  }
}

}  // namespace uffc
