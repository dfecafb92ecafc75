// BatchNorm, a ReLU and a residual over [pixels, channels]: one reduction and one pass each way.
#pragma once
#include <algorithm>
#include <cmath>
#include <vector>

#include "image.h"

namespace uffc {

// A BatchNorm whose statistics are known, and its ReLU. Each image is one pixel.
struct Norm {
  Image weight, bias, mean, var;
  float eps, leak;
};

// What a `Norm` does to one vector of channels.
struct Normaliser {
  Lanes mean, inverse_deviation, scale, bias;
  float leak;

  Lanes before_relu(Lanes centred) const { return centred * scale + bias; }
  // What a shut ReLU lets through of `v`. With no leak that is 0, even of an infinity.
  Lanes leaked(Lanes v) const { return leak == 0 ? Lanes{} : leak * v; }
  Lanes behind_relu(Lanes grad, Lanes centred) const {
    return before_relu(centred) <= 0 ? leaked(grad) : grad;
  }
};

inline std::vector<Normaliser> normalisers(const Norm& norm, int channels) {
  std::vector<Normaliser> all;
  for (int c = 0; c < channels; c += kLanes) {
    Lanes inverse = norm.var.load(0, c) + norm.eps;
    for (int i = 0; i < kLanes; ++i) inverse[i] = 1 / std::sqrt(inverse[i]);
    all.push_back({norm.mean.load(0, c), inverse, norm.weight.load(0, c) * inverse,
                   norm.bias.load(0, c), norm.leak});
  }
  return all;
}

// Two numbers for each channel, from some pixels.
struct Partial {
  Lanes first, second;
  float pixels;
};

// `reduce(begin, end, channel)` of short runs of pixels, which stay in the cache meanwhile, and
// then `merge` of those in a tree. Neither depends on the threads, so the result does not.
template <class Reduce, class Merge>
std::vector<Partial> reduced(int64_t pixels, int channels, int threads, Reduce reduce,
                             Merge merge) {
  constexpr int kRun = 64, kRuns = 4;  // pixels; and runs that a thread merges as it goes
  const int vectors = channels / kLanes;
  const int64_t rows = ceil_div(pixels, kRun * kRuns);
  std::vector<Partial> partials(std::max<int64_t>(rows, 1) * vectors);
#pragma omp parallel for num_threads(threads) firstprivate(reduce)
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = row * kRun * kRuns, last = std::min(pixels, first + kRun * kRuns);
    for (int64_t begin = first; begin < last; begin += kRun) {
      for (int v = 0; v < vectors; ++v) {
        Partial& so_far = partials[row * vectors + v];
        const Partial found = reduce(begin, std::min(last, begin + kRun), v * kLanes);
        so_far = begin == first ? found : merge(so_far, found);
      }
    }
  }
  for (int64_t gap = 1; gap < rows; gap *= 2)
    for (int64_t row = 0; row + gap < rows; row += 2 * gap)
      for (int64_t i = row * vectors; i < (row + 1) * vectors; ++i)
        partials[i] = merge(partials[i], partials[i + gap * vectors]);
  partials.resize(vectors);
  return partials;
}

// Each channel's mean and population variance, with no large sums subtracted (Chan et al., 1979).
inline void moments(int64_t pixels, int channels, Image x, Image mean, Image var, int threads) {
  auto mean_and_squares = [x](int64_t begin, int64_t end, int c) {
    Partial run{{}, {}, float(end - begin)};
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      x.prefetch(pixel + end - begin, c);
      run.first += x.load(pixel, c);
    }
    run.first /= run.pixels;
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const Lanes deviation = x.load(pixel, c) - run.first;
      run.second += deviation * deviation;
    }
    return run;
  };
  auto merge = [](const Partial& a, const Partial& b) {
    const float both = a.pixels + b.pixels, share = b.pixels / both;
    const Lanes step = b.first - a.first;
    return Partial{a.first + step * share, a.second + b.second + step * step * (a.pixels * share),
                   both};
  };
  const auto found = reduced(pixels, channels, threads, mean_and_squares, merge);
  for (int c = 0; c < channels; c += kLanes) {
    mean.store(0, c, found[c / kLanes].first);
    var.store(0, c, found[c / kLanes].second / float(pixels));
  }
}

inline void norm_relu(int64_t pixels, int channels, Image x, Norm norm, Image residual, Image out,
                      int threads) {
  const auto all = normalisers(norm, channels);
  each_vector(pixels, channels, threads, [=, all = all.data()](int64_t pixel, int c) {
    const Normaliser& own = all[c / kLanes];
    Lanes v = own.before_relu(x.load(pixel, c) - own.mean);
    v = v < 0 ? own.leaked(v) : v;
    out.store(pixel, c, residual ? v + residual.load(pixel, c) : v);
  });
}

// With `batch_statistics`, the gradient also flows back through the mean and the variance.
inline void norm_relu_backward(int64_t pixels, int channels, Image grad, Image x, Norm norm,
                               bool batch_statistics, Image grad_x, Image grad_weight,
                               Image grad_bias, int threads) {
  const auto all = normalisers(norm, channels);
  auto along_x_and_total = [=, all = all.data()](int64_t begin, int64_t end, int c) {
    const Normaliser own = all[c / kLanes];
    Partial run{};
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      x.prefetch(pixel + end - begin, c);
      grad.prefetch(pixel + end - begin, c);
      const Lanes centred = x.load(pixel, c) - own.mean;
      const Lanes gated = own.behind_relu(grad.load(pixel, c), centred);
      run.first += gated * centred;
      run.second += gated;
    }
    return run;
  };
  auto add = [](const Partial& a, const Partial& b) {
    return Partial{a.first + b.first, a.second + b.second};
  };
  auto through = reduced(pixels, channels, threads, along_x_and_total, add);
  for (int c = 0; c < channels; c += kLanes) {
    const Lanes inverse = all[c / kLanes].inverse_deviation;
    Partial& sums = through[c / kLanes];
    grad_weight.store(0, c, sums.first * inverse);
    grad_bias.store(0, c, sums.second);
    sums = {sums.first * inverse * inverse / float(pixels), sums.second / float(pixels)};
  }
  each_vector(pixels, channels, threads,
              [=, all = all.data(), through = through.data()](int64_t pixel, int c) {
                const Normaliser& own = all[c / kLanes];
                const Lanes centred = x.load(pixel, c) - own.mean;
                Lanes v = own.behind_relu(grad.load(pixel, c), centred);
                if (batch_statistics)
                  v -= centred * through[c / kLanes].first + through[c / kLanes].second;
                grad_x.store(pixel, c, v * own.scale);
              });
}

}  // namespace uffc
