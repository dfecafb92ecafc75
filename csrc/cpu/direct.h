// A direct convolution, or its input's gradient, with no padded copy.
#pragma once
#include "crossing.h"
#include "weights.h"

namespace uffc {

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

}  // namespace uffc
