// The real 2-D Fourier transform of a small plane, straight from one channels-last layout to the
// other. Each axis is a product with tables of cosines and sines, on the even and odd halves of a
// line. That costs the same at any length, a prime's too, and a vector holds many channels.
#pragma once
#include <cmath>
#include <vector>

#include "image.h"
#include "scratch.h"

namespace uffc {

// A line of `length` values, as the frequencies or positions from 0 to length / 2 see it.
class Axis {
 public:
  using Half = std::vector<Lanes>;
  const int length, half = length / 2 + 1;

  explicit Axis(int n) : length(n), cosines_(half * padded_), sines_(half * padded_) {
    std::vector<float> cosine(n), sine(n);
    for (int i = 0; i < n; ++i) {
      cosine[i] = std::cos(2 * M_PI * i / n);
      sine[i] = is_paired(i) ? std::sin(2 * M_PI * i / n) : 0;
    }
    for (int j = 0; j < half; ++j) {
      for (int k = 0; k < half; ++k) {
        cosines_[j * padded_ + k] = cosine[j * k % n];
        sines_[j * padded_ + k] = sine[j * k % n];
      }
    }
  }

  // Whether j has a mirror image, length - j, other than itself.
  bool is_paired(int j) const { return j != 0 && 2 * j != length; }

  // Sums over the line with cosines and with sines, and the room to make them in.
  struct Sums {
    Half even, odd, cosine, sine;
  };
  Sums new_sums() const { return {Half(half), Half(half), Half(padded_), Half(padded_)}; }

  // From `even` and `odd`.
  void sum(Sums& sums) const {
    multiply(cosines_, sums.even, sums.cosine);
    multiply(sines_, sums.odd, sums.sine);
  }

  // From the whole line, whose values are `load(j)`.
  template <class Load>
  void sum(Sums& sums, Load load) const {
    for (int j = 0; j < half; ++j) {
      const Lanes value = load(j), mirrored = is_paired(j) ? load(length - j) : Lanes{};
      sums.even[j] = value + mirrored;
      sums.odd[j] = value - mirrored;
    }
    sum(sums);
  }

  // The complex transform with e^(sign i angle), from the sums of the real and imaginary parts.
  template <class Store>
  void combine(const Sums& real, const Sums& imaginary, float sign, Store store) const {
    for (int k = 0; k < half; ++k) {
      const Lanes to_real = sign * imaginary.sine[k], to_imaginary = sign * real.sine[k];
      store(k, real.cosine[k] - to_real, imaginary.cosine[k] + to_imaginary);
      if (is_paired(k))
        store(length - k, real.cosine[k] + to_real, imaginary.cosine[k] - to_imaginary);
    }
  }

 private:
  static constexpr int kBlock = 9;  // sums in registers. 17 and 33, the usual halves, waste little
  const int padded_ = (half + kBlock - 1) / kBlock * kBlock;
  std::vector<float> cosines_, sines_;

  void multiply(const std::vector<float>& table, const Half& in, Half& out) const {
    for (int first = 0; first < half; first += kBlock) {
      Lanes totals[kBlock] = {};
      for (int j = 0; j < half; ++j) {
#pragma GCC unroll 9
        for (int k = 0; k < kBlock; ++k) totals[k] += table[j * padded_ + first + k] * in[j];
      }
#pragma GCC unroll 9
      for (int k = 0; k < kBlock; ++k) out[first + k] = totals[k];
    }
  }
};

struct Planes {
  int batch, height, width, channels;
  float scale, paired;  // `paired` also multiplies the columns that stand for a conjugate pair

  int64_t pixel(int64_t image, int row, int column) const {
    return (image * height + row) * width + column;
  }
  int64_t bin(int64_t image, int row, int column) const {
    return (image * height + row) * (width / 2 + 1) + column;
  }
};

// One vector of an image's channels, between the two axes. It stays in its thread's cache.
class Halfway {
 public:
  struct Complex {
    Lanes real, imaginary;
  };
  // The spare row keeps the columns out of one another's sets in the cache.
  Halfway(int rows, int columns)
      : pitch_(rows + 1), values_(first_scratch.take<Complex>(pitch_ * columns)) {}
  Complex& operator()(int row, int column) const { return values_[column * pitch_ + row]; }

 private:
  const int pitch_;
  Complex* const values_;
};

[[gnu::flatten]] inline void to_spectrum(Planes p, Image x, Image spectrum, int threads) {
  const Axis down(p.height), across(p.width);
#pragma omp parallel num_threads(threads) firstprivate(p, x, spectrum)
  {
    auto along = across.new_sums(), real = down.new_sums(), imaginary = down.new_sums();
    const Halfway halfway(p.height, across.half);
#pragma omp for collapse(2) nowait
    for (int image = 0; image < p.batch; ++image) {
      for (int c = 0; c < p.channels; c += kLanes) {
        for (int row = 0; row < p.height; ++row) {
          across.sum(along, [&](int column) {
            x.prefetch(p.pixel(image, row + 1, column), c);
            return x.load(p.pixel(image, row, column), c);
          });
          for (int column = 0; column < across.half; ++column) {
            const float scale = p.scale * (across.is_paired(column) ? p.paired : 1);
            halfway(row, column) = {scale * along.cosine[column], -scale * along.sine[column]};
          }
        }
        for (int column = 0; column < across.half; ++column) {
          auto fetching = [&](int row, int half, Lanes value) {
            spectrum.prefetch(p.bin(image, row, column), 2 * c + half * kLanes);
            return value;
          };
          down.sum(real, [&](int row) { return fetching(row, 0, halfway(row, column).real); });
          down.sum(imaginary,
                   [&](int row) { return fetching(row, 1, halfway(row, column).imaginary); });
          down.combine(real, imaginary, -1, [&](int row, Lanes re, Lanes im) {
            unrolled<2>([&](int half) {
              const int channel = 2 * c + half * kLanes;
              spectrum.store(p.bin(image, row, column), channel, interleaved(re, im, half));
            });
          });
        }
      }
    }
  }
}

// It ignores the part of `spectrum` that is not Hermitian. Any `addend` is added to the image.
[[gnu::flatten]] inline void from_spectrum(Planes p, Image spectrum, Image addend, Image out,
                                           int threads) {
  const Axis down(p.height), across(p.width);
#pragma omp parallel num_threads(threads) firstprivate(p, spectrum, addend, out)
  {
    auto along = across.new_sums(), real = down.new_sums(), imaginary = down.new_sums();
    const Halfway halfway(p.height, across.half);
#pragma omp for collapse(2) nowait
    for (int image = 0; image < p.batch; ++image) {
      for (int c = 0; c < p.channels; c += kLanes) {
        for (int column = 0; column < across.half; ++column) {
          auto part = [&](int row, int which) {
            const int64_t bin = p.bin(image, row, column);
            spectrum.prefetch(bin + 1, 2 * c + which * kLanes);
            return shuffled(spectrum.load(bin, 2 * c), spectrum.load(bin, 2 * c + kLanes),
                            [&](int i) { return 2 * i + which; });
          };
          down.sum(real, [&](int row) { return part(row, 0); });
          down.sum(imaginary, [&](int row) { return part(row, 1); });
          const float scale = p.scale * (across.is_paired(column) ? 2 * p.paired : 1);
          down.combine(real, imaginary, 1, [&](int row, Lanes re, Lanes im) {
            halfway(row, column) = {scale * re, scale * im};
          });
        }
        for (int row = 0; row < p.height; ++row) {
          for (int column = 0; column < across.half; ++column) {
            along.even[column] = halfway(row, column).real;
            along.odd[column] = halfway(row, column).imaginary;
          }
          across.sum(along);
          auto store = [&](int column, Lanes value) {
            const int64_t pixel = p.pixel(image, row, column);
            out.prefetch(pixel + p.width, c);
            if (addend) addend.prefetch(pixel + p.width, c);
            out.store(pixel, c, addend ? value + addend.load(pixel, c) : value);
          };
          for (int j = 0; j < across.half; ++j) {
            store(j, along.cosine[j] - along.sine[j]);
            if (across.is_paired(j)) store(p.width - j, along.cosine[j] + along.sine[j]);
          }
        }
      }
    }
  }
}

}  // namespace uffc
