// Reading and writing a channels-last image, a vector register of channels at a time.
#pragma once
#include <immintrin.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

namespace uffc {

#ifdef __AVX512F__
constexpr int kLanes = 16;
using SignBits = uint16_t;
#else
constexpr int kLanes = 8;
using SignBits = uint8_t;
#endif

constexpr int kVectors = kLanes / 4;  // across a product's sums, which take most of the registers

using Lanes = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr int kCacheLine = 64;  // bytes

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Visit, int... I>
[[gnu::always_inline]] inline void each_of(Visit& visit, std::integer_sequence<int, I...>) {
  (visit(I), ...);
}

// visit(i) for every i below Count, with no loop, so that arrays indexed by i stay in registers.
template <int Count, class Visit>
[[gnu::always_inline]] inline void unrolled(Visit visit) {
  each_of(visit, std::make_integer_sequence<int, Count>{});
}

// Any address will do: one that is not ours is ignored. GCC would drop a function that had nothing
// but its own `__builtin_prefetch`.
inline void fetch(uintptr_t address) { asm volatile("prefetcht1 %a0" : : "p"(address)); }

template <class Value>
inline Value read(uintptr_t address) {
  Value value;
  std::memcpy(&value, reinterpret_cast<const void*>(address), sizeof value);
  return value;
}

template <class Value>
inline void write(uintptr_t address, Value value) {
  std::memcpy(reinterpret_cast<void*>(address), &value, sizeof value);
}

#ifdef __AVX512F__
inline void stream(uintptr_t at, Lanes v) { _mm512_stream_ps(reinterpret_cast<float*>(at), v); }
inline Words widened(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
inline Halves narrowed(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
inline SignBits signs_of(Lanes v) { return _mm512_cmp_ps_mask(v, Lanes{}, _CMP_NLE_UQ); }
inline Lanes where_set(SignBits bits, Lanes v) { return _mm512_maskz_mov_ps(bits, v); }
#else
inline void stream(uintptr_t at, Lanes v) { _mm256_stream_ps(reinterpret_cast<float*>(at), v); }
inline Words widened(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Halves narrowed(Words x) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)),
                                 _mm256_extracti128_si256(__m256i(x), 1)));
}
inline SignBits signs_of(Lanes v) {
  return _mm256_movemask_ps(_mm256_cmp_ps(v, Lanes{}, _CMP_NLE_UQ));
}
inline Lanes where_set(SignBits bits, Lanes v) {
  return (Words{1, 2, 4, 8, 16, 32, 64, 128} & bits) != 0 ? v : Lanes{};
}
#endif

template <class Pick, int... I>
inline Words words_of(Pick pick, std::integer_sequence<int, I...>) {
  return Words{uint32_t(pick(I))...};
}

// Lane i is `pick(i)`.
template <class Pick>
inline Words words_of(Pick pick) {
  return words_of(pick, std::make_integer_sequence<int, kLanes>{});
}

// Lane i of the result is lane `pick(i)` of a and b, side by side.
template <class Pick>
inline Lanes shuffled(Lanes a, Lanes b, Pick pick) {
  return __builtin_shuffle(a, b, words_of(pick));
}

// The first or the second `half` of the lanes of a and b, taken in turns.
inline Lanes interleaved(Lanes a, Lanes b, int half) {
  return shuffled(a, b, [=](int i) { return (half * kLanes + i) / 2 + i % 2 * kLanes; });
}

// It keeps a NaN.
inline Lanes relu(Lanes v) { return v < 0 ? Lanes{} : v; }

// Float32 or bfloat16 pixels, `pitch` elements apart. Addresses are integers, so that nothing here
// needs PyTorch's headers.
struct Image {
  uintptr_t address = 0;  // 0 for none
  bool bfloat16 = false;
  int64_t pitch = 0;

  explicit operator bool() const { return address; }

  // Calls `visit` with a copy whose type the compiler knows, so that it is asked only once.
  template <class Visit>
  void visit_as_type(Visit visit) const {
    bfloat16 ? visit(Image{address, true, pitch}) : visit(Image{address, false, pitch});
  }

  uintptr_t at(int64_t pixel, int channel) const {
    return address + (bfloat16 ? 2 : 4) * (pixel * pitch + channel);
  }

  Lanes load(int64_t pixel, int channel) const {
    if (!bfloat16) return read<Lanes>(at(pixel, channel));
    return Lanes(widened(read<Halves>(at(pixel, channel))) << 16);
  }

  void prefetch(int64_t pixel, int channel) const { fetch(at(pixel, channel)); }

  void store(int64_t pixel, int channel, Lanes v) const {
    if (!bfloat16) return write(at(pixel, channel), v);
    const Words bits = Words(v), to_nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    write(at(pixel, channel), narrowed(v == v ? to_nearest_even >> 16 : Words{} + 0x7fc0));
  }
};

// An output, and what is done to a result before it is stored there. kernels/problem.py has the
// order, and the layout of the sign bits.
struct Destination {
  Image out, bias, addend;
  bool has_relu = false;
  Image residual, gate;
  uintptr_t gate_bits = 0, signs = 0;

  // Count vectors at once share the questions of what there is to do.
  template <int Count>
  [[gnu::flatten]] void store(int64_t pixel, int channel, const Lanes* values) const {
    Lanes v[Count];
    auto each = [](auto visit) { unrolled<Count>([&](int i) { visit(i, i * kLanes); }); };
    auto add = [&](Image image, int64_t from) {
      if (image)
        image.visit_as_type([&](Image typed) {
          each([&](int i, int c) { v[i] += typed.load(from, channel + c); });
        });
    };
    const int64_t byte = (pixel * out.pitch + channel) / 8;
    each([&](int i, int) { v[i] = values[i]; });
    add(bias, 0);
    add(addend, pixel);
    if (has_relu) each([&](int i, int) { v[i] = relu(v[i]); });
    add(residual, pixel);
    if (signs) each([&, at = signs + byte](int i, int c) { write(at + c / 8, signs_of(v[i])); });
    if (gate)
      each([&](int i, int c) { v[i] = where_set(signs_of(gate.load(pixel, channel + c)), v[i]); });
    if (gate_bits)
      each([&](int i, int c) { v[i] = where_set(read<SignBits>(gate_bits + byte + c / 8), v[i]); });
    out.visit_as_type(
        [&](Image typed) { each([&](int i, int c) { typed.store(pixel, channel + c, v[i]); }); });
  }

  void store(int64_t pixel, int channel, Lanes v) const { store<1>(pixel, channel, &v); }

  void store(int64_t pixel, int channel, const Lanes* values, int count) const {
    if (count == kVectors) return store<kVectors>(pixel, channel, values);
    for (int i = 0; i < count; ++i) store(pixel, channel + i * kLanes, values[i]);
  }

  void prefetch(int64_t pixel, int channel, int count) const {
    for (const Image* image : {&out, &addend, &residual, &gate}) {
      if (!*image) continue;
      const uintptr_t end = image->at(pixel, channel + count * kLanes);
      for (uintptr_t line = image->at(pixel, channel); line < end; line += kCacheLine) fetch(line);
    }
  }
};

// Calls `visit(pixel, first channel)` for every vector of an image.
template <class Visit>
inline void each_vector(int64_t pixels, int channels, int threads, Visit visit) {
#pragma omp parallel for num_threads(threads) firstprivate(visit)
  for (int64_t pixel = 0; pixel < pixels; ++pixel)
    for (int c = 0; c < channels; c += kLanes) visit(pixel, c);
}

}  // namespace uffc
