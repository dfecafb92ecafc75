// Reading filters in the order that a product's panel needs, whichever order they are stored in.
#pragma once
#include "product.h"

namespace uffc {

using Square = Lanes[kLanes];

// Exchanges the lanes of a square with its vectors: inside fours first, and then whole fours, since
// those are the shuffles that a CPU does quickly.
inline void transpose(Square& square) {
  constexpr int kFours = kLanes / 4;
  auto replace_each = [&](auto made) {
    Square next;
    unrolled<kLanes>([&](int i) { next[i] = made(i); });
    unrolled<kLanes>([&](int i) { square[i] = next[i]; });
  };
  unrolled<2>([&](int) {
    replace_each([&](int i) {
      const int a = i / 4 * 4 + i % 4 / 2;
      auto pick = [=](int lane) {
        return lane / 4 * 4 + i % 2 * 2 + lane % 4 / 2 + lane % 2 * kLanes;
      };
      return shuffled(square[a], square[a + 2], pick);
    });
  });
  unrolled<kFours / 2>([&](int) {
    replace_each([&](int i) {
      const int a = i / 4 % (kFours / 2) * 8 + i % 4, odd = i / 4 / (kFours / 2);
      auto pick = [=](int lane) { return (lane / 4 * 2 + odd) * 4 + lane % 4; };
      return shuffled(square[a], square[a + 4], pick);
    });
  });
}

// Stretches of memory, evenly spaced, to be fetched a few lines at a time while a product runs.
class Fetcher {
 public:
  Fetcher() = default;
  Fetcher(uintptr_t first, int64_t bytes, int64_t pitch, int count)
      : start_(first), bytes_(bytes), pitch_(pitch), left_(count) {}

  // Sets the pace, so that all has been fetched after that many `calls`.
  void spread_over(int calls) { each_ = ceil_div(left_ * ceil_div(bytes_, kCacheLine), calls); }

  void fetch_some() {
    for (int i = 0; i < each_ && left_; ++i) {
      fetch(start_ + done_);
      done_ += kCacheLine;
      if (done_ < bytes_) continue;
      start_ += pitch_;
      done_ = 0;
      --left_;
    }
  }

 private:
  uintptr_t start_ = 0;
  int64_t bytes_ = 0, pitch_ = 0, done_ = 0;
  int left_ = 0, each_ = 0;
};

// Filters as the pixels [first axis, taps] of an image. A product's outputs are either that first
// axis, and then it sums over the channels, or else the channels.
struct Weights {
  Image image;
  int taps;
  bool outputs_first;

  // kLanes terms from `term` on, each for kLanes outputs from `output` on.
  void load(int tap, int term, int output, Square& square) const {
    const int64_t first = outputs_first ? output : term;
    const int channel = outputs_first ? term : output;
    image.visit_as_type([&](Image typed) {
      unrolled<kLanes>([&](int i) { square[i] = typed.load((first + i) * taps + tap, channel); });
    });
    if (outputs_first) transpose(square);
  }

  // The i-th of the vectors that `load` reads.
  void prefetch(int tap, int term, int output, int i) const {
    image.prefetch(int64_t{(outputs_first ? output : term) + i} * taps + tap,
                   outputs_first ? term : output);
  }

  // `terms` of one tap from `first_term` on, for `vectors` from `output` on. It may write up to
  // kLanes lines more.
  template <class Terms>
  [[gnu::flatten]] void pack(int tap, int first_term, int terms, int output, int vectors,
                             Line* panel) const {
    const Weights own = *this;  // which no store can change
    const bool has_pairs = Terms::kTerms == 2 && image.bfloat16 && outputs_first;
    const int paired = has_pairs ? terms / (2 * kLanes) * 2 * kLanes : 0;
    for (int v = 0; v < vectors; ++v) {
      for (int term = 0; term < paired; term += 2 * kLanes) {
        Square square;
        unrolled<kLanes>([&](int i) {
          const int64_t pixel = int64_t{output + v * kLanes + i} * own.taps + tap;
          square[i] = read<Lanes>(own.image.at(pixel, first_term + term));
        });
        transpose(square);
        unrolled<kLanes>([&](int i) { panel[term / 2 + i][v] = square[i]; });
      }
      for (int term = paired; term < terms; term += kLanes) {
        Square square;
        own.load(tap, first_term + term, output + v * kLanes, square);
        unrolled<kLanes / Terms::kTerms>([&](int i) {
          panel[term / Terms::kTerms + i][v] = Terms::packed(square + i * Terms::kTerms);
        });
      }
    }
  }

  // For some `terms` of the taps from `first_tap` to `last_tap`, and some `outputs`.
  Fetcher fetcher(int first_tap, int last_tap, int term, int terms, int output, int outputs) const {
    auto at = [&](int64_t first, int tap, int channel) {
      return image.at(first * taps + tap, channel);
    };
    if (outputs_first) {
      const uintptr_t start = at(output, first_tap, term);
      return {start, int64_t(at(output, last_tap, term + terms) - start),
              int64_t(at(1, 0, 0) - at(0, 0, 0)), outputs};
    }
    const uintptr_t start = at(term, first_tap, output);
    const int64_t bytes = at(term, first_tap, output + outputs) - start;
    if (first_tap == last_tap) return {start, bytes, int64_t(at(1, 0, 0) - at(0, 0, 0)), terms};
    return {start, bytes, int64_t(at(0, 1, 0) - at(0, 0, 0)), terms * taps};
  }
};

}  // namespace uffc
