// BatchNorm, a ReLU and a residual over [pixels, channels]: one reduction and one pass each way.
#pragma once
#include <algorithm>
#include <utility>

#include "image.h"

namespace uffc {

// A BatchNorm whose statistics are known, and its ReLU. The first three are one pixel each.
struct Norm {
  Image mean, scale, bias;
  float leak;

  Lanes centred(Lanes x, int c) const { return x - mean.load(0, c); }
  Lanes before_relu(Lanes centred, int c) const {
    return centred * scale.load(0, c) + bias.load(0, c);
  }
  // What a shut ReLU lets through of `v`. With no leak that is 0, even of an infinity.
  Lanes leaked(Lanes v) const { return leak == 0 ? Lanes{} : leak * v; }
  Lanes behind_relu(Lanes grad, Lanes centred, int c) const {
    return before_relu(centred, c) <= 0 ? leaked(grad) : grad;
  }
};

// Pixels are summed in runs of `length`, whose results are rows 2i and 2i + 1 of `partials`. The
// runs do not depend on the threads, so neither do the sums.
struct Reduction {
  int64_t pixels;
  int channels, length;
  Image partials;

  template <class Reduce>
  void each_run(int threads, Reduce reduce) const {
#pragma omp parallel for num_threads(threads) firstprivate(reduce)
    for (int64_t run = 0; run < (pixels + length - 1) / length; ++run) {
      for (int c = 0; c < channels; c += kLanes) {
        const auto [first, second] = reduce(run * length, std::min(pixels, (run + 1) * length), c);
        partials.store(2 * run, c, first);
        partials.store(2 * run + 1, c, second);
      }
    }
  }
};

// Each run's mean, and its squared deviations from that.
inline void partial_moments(Reduction reduction, Image x, int threads) {
  reduction.each_run(threads, [x](int64_t begin, int64_t end, int c) {
    Lanes mean{}, squares{};
    for (int64_t pixel = begin; pixel < end; ++pixel) mean += x.load(pixel, c);
    mean /= float(end - begin);
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const Lanes deviation = x.load(pixel, c) - mean;
      squares += deviation * deviation;
    }
    return std::pair{mean, squares};
  });
}

// Each run's sum of the gradient behind the ReLU times the centred input, and of that gradient.
inline void partial_sums(Reduction reduction, Image grad, Image x, Norm norm, int threads) {
  reduction.each_run(threads, [grad, x, norm](int64_t begin, int64_t end, int c) {
    Lanes along_x{}, total{};
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const Lanes centred = norm.centred(x.load(pixel, c), c);
      const Lanes gated = norm.behind_relu(grad.load(pixel, c), centred, c);
      along_x += gated * centred;
      total += gated;
    }
    return std::pair{along_x, total};
  });
}

inline void norm_relu(int64_t pixels, int channels, Image x, Norm norm, Image residual, Image out,
                      int threads) {
  each_vector(pixels, channels, threads, [=](int64_t pixel, int c) {
    Lanes v = norm.before_relu(norm.centred(x.load(pixel, c), c), c);
    v = v < 0 ? norm.leaked(v) : v;
    out.store(pixel, c, residual ? v + residual.load(pixel, c) : v);
  });
}

// The two pixels of any `through` are what flows back through the variance, for each unit of the
// centred input, and through the mean.
inline void norm_relu_backward(int64_t pixels, int channels, Image grad, Image x, Norm norm,
                               Image through, Image out, int threads) {
  each_vector(pixels, channels, threads, [=](int64_t pixel, int c) {
    const Lanes centred = norm.centred(x.load(pixel, c), c);
    Lanes v = norm.behind_relu(grad.load(pixel, c), centred, c);
    if (through) v -= centred * through.load(0, c) + through.load(1, c);
    out.store(pixel, c, v * norm.scale.load(0, c));
  });
}

}  // namespace uffc
