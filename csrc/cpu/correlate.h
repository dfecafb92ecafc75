// The weights' gradient of a direct convolution: a product whose terms are the pixels.
#pragma once
#include "crossing.h"
#include "product.h"

namespace uffc {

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
