// Direct convolutions, with no padded copy. Which pixel each tap reads comes from Python: nothing
// here knows of padding, stride, dilation or transposition.
#pragma once
#include <omp.h>

#include "weights.h"

namespace uffc {

// Some rows or columns of the output, which have the same taps along that axis.
struct Band {
  std::vector<int> taps;     // as offsets among a filter's
  std::vector<int> targets;  // the rows or columns
  std::vector<int> sources;  // [targets, taps]: what each reads; -1 for zeros
};

// The outputs where two bands cross, numbered by image, then row, then column.
class Crossing {
 public:
  Crossing(const Band& rows, const Band& columns, int batch, std::array<int, 2> source_size,
           std::array<int, 2> target_size)
      : rows_(rows), columns_(columns), batch_(batch), from_(source_size), to_(target_size) {}

  int64_t pixels() const { return int64_t{batch_} * height() * width(); }
  int taps() const { return rows_.taps.size() * columns_.taps.size(); }

  struct Tap {
    int down, across, in_filter;
  };
  Tap tap(int i) const {
    const int down = i / columns_.taps.size(), across = i % columns_.taps.size();
    return {down, across, rows_.taps[down] + columns_.taps[across]};
  }

  struct Place {
    int64_t image;
    int row, column;
  };
  Place place(int64_t i) const {
    return {i / width() / height(), int(i / width() % height()), int(i % width())};
  }
  void advance(Place& at) const {
    if (++at.column < width()) return;
    at.column = 0;
    if (++at.row == height()) at = {at.image + 1, 0, 0};
  }

  int64_t target(Place at) const {
    return (at.image * to_[0] + rows_.targets[at.row]) * to_[1] + columns_.targets[at.column];
  }
  // Negative for zeros.
  int64_t source(Place at, Tap tap) const {
    const int row = rows_.sources[at.row * rows_.taps.size() + tap.down];
    const int column = columns_.sources[at.column * columns_.taps.size() + tap.across];
    return (row | column) < 0 ? -1 : (at.image * from_[0] + row) * from_[1] + column;
  }

 private:
  int height() const { return rows_.targets.size(); }
  int width() const { return columns_.targets.size(); }

  Band rows_, columns_;
  int batch_;
  std::array<int, 2> from_, to_;
};

constexpr int kSteps = 512;  // of a panel at once, so that it stays in a core's own cache
alignas(kCacheLine) inline const float kZeros[kSteps] = {};

// One thread's work at a time: some outputs of a crossing, for some channels.
struct Piece {
  const Crossing* crossing;
  int64_t first;
  int pixels, first_channel, end_channel;
};

// Many pixels repay the packing of a panel, and all panels on one thread share the reading of them.
inline std::vector<Piece> pieces_of(const std::vector<Crossing>& crossings, int channels,
                                    int threads) {
  constexpr int kMostPixels = 528, kPiecesEach = 4;
  std::vector<Piece> pieces;
  for (const Crossing& crossing : crossings) {
    const int64_t pixels = crossing.pixels(), panels = ceil_div(channels, kPanel);
    const int64_t blocks = std::max(ceil_div(pixels, kMostPixels), ceil_div(threads, panels));
    const int64_t length = ceil_div(pixels, blocks * kRows) * kRows;
    const int width = blocks >= kPiecesEach * threads ? channels : kPanel;
    for (int64_t first = 0; first < pixels; first += length)
      for (int c = 0; c < channels; c += width)
        pieces.push_back({&crossing, first, int(std::min(length, pixels - first)), c,
                          std::min(c + width, channels)});
  }
  return pieces;
}

template <class Terms>
class Convolution {
 public:
  Convolution(Image x, int depth, Weights weights, Destination to)
      : x_(x), depth_(depth), weights_(weights), to_(to) {}

  // `next_channel` is a guess at where this thread's next piece starts.
  void compute(const Piece& piece, int next_channel) {
    const int groups = ceil_div(piece.pixels, kRows);
    Line *panel = first_scratch.take<Line>(kSteps + kLanes),
         *sums = second_scratch.take<Line>(groups * kRows);
    if (!planned_ || planned_->crossing != piece.crossing || planned_->first != piece.first)
      plan(piece, groups);
    planned_ = &piece;
    for (int c = piece.first_channel; c < piece.end_channel; c += kPanel) {
      const int vectors = std::min(kPanel, piece.end_channel - c) / kLanes;
      for (const Part& part : parts_) {
        for (int t = 0; t < part.taps; ++t) {
          const int tap = piece.crossing->tap(part.first_tap + t).in_filter;
          weights_.pack<Terms>(tap, part.first_term, part.terms, c, vectors,
                               panel + t * part.terms / Terms::kTerms);
        }
        Rows rows{&starts_[part.first_start], part.taps, part.terms / Terms::kTerms};
        const bool is_first = &part == &parts_.front(), is_last = &part == &parts_.back();
        const int next = c + kPanel < piece.end_channel ? c + kPanel : next_channel;
        Fetcher coming = is_last ? fetcher(*piece.crossing, parts_.front(), next)
                                 : fetcher(*piece.crossing, (&part)[1], c);
        coming.spread_over(groups);
        for (int group = 0; group < groups; ++group, rows.starts += rows.segments * kRows) {
          coming.fetch_some();
          const int64_t* targets = &targets_[group * kRows];
          const int count = is_last ? std::min(kRows, piece.pixels - group * kRows) : 0;
          Line* own = is_first && is_last ? sums : sums + group * kRows;
          for (int r = 0; r < count; ++r) to_.prefetch(targets[r], c, vectors);
          multiply<Terms>(rows, panel, vectors, own, !is_first);
          for (int r = 0; r < count; ++r) to_.store(targets[r], c, own[r].vectors, vectors);
        }
      }
    }
  }

 private:
  // As much of each sum as a panel holds: several whole taps, or some terms of one.
  struct Part {
    int first_tap, taps, first_term, terms;
    size_t first_start;
  };

  void plan(const Piece& piece, int groups) {
    constexpr int kMostTerms = kSteps * Terms::kTerms;
    const Crossing& crossing = *piece.crossing;
    const int taps = crossing.taps(), taps_each = std::max(1, kMostTerms / depth_);
    const int terms_each = ceil_div(depth_, ceil_div(depth_, kMostTerms) * kLanes) * kLanes;
    parts_.clear();
    size_t starts = 0;
    for (int tap = 0; tap < std::max(taps, 1); tap += taps_each) {
      for (int term = 0; term < depth_; term += terms_each) {
        const int count = std::min(taps_each, taps - tap);
        parts_.push_back({tap, count, term, std::min(terms_each, depth_ - term), starts});
        starts += groups * count * kRows;
      }
    }
    starts_.assign(starts + kRows, reinterpret_cast<uintptr_t>(kZeros));
    for (const Part& part : parts_) {
      for (int t = 0; t < part.taps; ++t) {
        const auto tap = crossing.tap(part.first_tap + t);
        auto at = crossing.place(piece.first);
        for (unsigned i = 0; i < piece.pixels; ++i, crossing.advance(at)) {
          const size_t entry = part.first_start + (i / kRows * part.taps + t) * kRows + i % kRows;
          if (const int64_t pixel = crossing.source(at, tap); pixel >= 0)
            starts_[entry] = x_.at(pixel, part.first_term);
        }
      }
    }
    targets_.resize(piece.pixels);
    auto at = crossing.place(piece.first);
    for (int i = 0; i < piece.pixels; ++i, crossing.advance(at)) targets_[i] = crossing.target(at);
  }

  Fetcher fetcher(const Crossing& crossing, const Part& part, int c) const {
    if (!part.taps) return {};
    const int first = crossing.tap(part.first_tap).in_filter;
    const int last = crossing.tap(part.first_tap + part.taps - 1).in_filter;
    return weights_.fetcher(first, last, part.first_term, part.terms, c, kPanel);
  }

  const Image x_;
  const int depth_;
  const Weights weights_;
  const Destination to_;
  const Piece* planned_ = nullptr;
  std::vector<Part> parts_;
  std::vector<uintptr_t> starts_;  // of the rows, for each part
  std::vector<int64_t> targets_;
};

// Each tap reads `depth` values of `x`, which may run on into the next pixels.
inline void convolve(const std::vector<Crossing>& crossings, Image x, int depth, Weights weights,
                     int channels, Destination to, int threads) {
  const std::vector<Piece> pieces = pieces_of(crossings, channels, threads);
  in_type_of(x, [&](auto terms) {
#pragma omp parallel num_threads(threads)
    {
      Convolution<decltype(terms)> convolution(x, depth, weights, to);
#pragma omp for schedule(dynamic) nowait
      for (size_t i = 0; i < pieces.size(); ++i)
        convolution.compute(pieces[i],
                            pieces[std::min(i + threads, pieces.size() - 1)].first_channel);
    }
  });
}

// Packs `vectors` from channel `c` of some `pixels` of `x`, which are a sum's terms, to
// `out(step)`.
template <class Terms, class Out>
[[gnu::flatten]] void pack_pixels(Image x, const int64_t* pixels, int steps, int c, int vectors,
                                  Out out) {
  for (int step = 0; step < steps; ++step, pixels += Terms::kTerms) {
    for (int v = 0; v < vectors; ++v) {
      Lanes terms[Terms::kTerms];
      unrolled<Terms::kTerms>([&](int i) {
        terms[i] = pixels[i] < 0 ? Lanes{} : x.load(pixels[i], c + v * kLanes);
        x.prefetch(pixels[i] + 16, c + v * kLanes);
      });
      out(step)[v] = Terms::packed(terms);
    }
  }
}

template <class Terms>
void correlate_in(const Crossing& crossing, Image x, int inputs, Image grad, int outputs, Image out,
                  int threads) {
  constexpr int kStrip = 48;  // outputs that lie together: whole groups, and whole vectors
  constexpr int kStrips = 4;  // that one packing of a panel serves
  const int strips = ceil_div(outputs, kStrip), taps = crossing.taps();
  const int64_t rounds = ceil_div(crossing.pixels(), kSteps * Terms::kTerms);
  const int steps = ceil_div(crossing.pixels(), rounds * Terms::kTerms);
  Lanes* shared = second_scratch.take<Lanes>(int64_t{strips} * steps * kStrip / kLanes);
  auto step_of = [=](int strip, int step) {
    return shared + (int64_t{strip} * steps + step) * (kStrip / kLanes);
  };
#pragma omp parallel num_threads(threads) firstprivate(x, grad, out)
  for (int64_t round = 0; round < rounds; ++round) {
    Line* panel = first_scratch.take<Line>(steps);
    int64_t pixels[kSteps * Terms::kTerms];
    auto list = [&](auto pixel_at) {
      const int64_t first = round * steps * Terms::kTerms;
      auto at = crossing.place(first);
      for (int i = 0; i < steps * Terms::kTerms; ++i, crossing.advance(at))
        pixels[i] = first + i < crossing.pixels() ? pixel_at(at) : -1;
    };
    list([&](auto at) { return crossing.target(at); });
#pragma omp for
    for (int strip = 0; strip < strips; ++strip) {
      const int vectors = std::min(kStrip, outputs - strip * kStrip) / kLanes;
      pack_pixels<Terms>(grad, pixels, steps, strip * kStrip, vectors,
                         [&](int step) { return step_of(strip, step); });
    }
#pragma omp for collapse(3) schedule(dynamic)
    for (int first = 0; first < outputs; first += kStrips * kStrip) {
      for (int c = 0; c < inputs; c += kPanel) {
        for (int t = 0; t < taps; ++t) {
          const int vectors = std::min(kPanel, inputs - c) / kLanes;
          list([&, tap = crossing.tap(t)](auto at) { return crossing.source(at, tap); });
          pack_pixels<Terms>(x, pixels, steps, c, vectors,
                             [&](int step) { return panel[step].vectors; });
          for (int n = first; n < std::min(outputs, first + kStrips * kStrip); n += kRows) {
            const int count = std::min(kRows, outputs - n);
            uintptr_t starts[kRows];
            for (int r = 0; r < kRows; ++r) {
              const int output = n + std::min(r, count - 1);
              starts[r] = reinterpret_cast<uintptr_t>(step_of(n / kStrip, 0)) + output % kStrip * 4;
              for (int v = 0; v < vectors; ++v) out.prefetch(output * taps + t, c + v * kLanes);
            }
            Line sums[kRows];
            multiply<Terms>({starts, 1, steps, 4 * kStrip}, panel, vectors, sums, false);
            for (int r = 0; r < count; ++r) {
              for (int v = 0; v < vectors; ++v) {
                const int pixel = (n + r) * taps + t, channel = c + v * kLanes;
                out.store(pixel, channel,
                          round ? out.load(pixel, channel) + sums[r][v] : sums[r][v]);
              }
            }
          }
        }
      }
    }
  }
}

// The weights' gradient, to the pixels [outputs, taps] of `out`. The threads divide the weights, so
// every sum has one order.
inline void correlate(const Crossing& crossing, Image x, int inputs, Image grad, int outputs,
                      Image out, int threads) {
  in_type_of(x, [&](auto terms) {
    correlate_in<decltype(terms)>(crossing, x, inputs, grad, outputs, out, threads);
  });
}

}  // namespace uffc
