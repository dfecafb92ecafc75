// Reading and writing a channels-last image, a vector register of channels at a time.
#pragma once
#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace uffc {

#ifdef __AVX512F__
constexpr int kLanes = 16;
using SignBits = uint16_t;
#else
constexpr int kLanes = 8;
using SignBits = uint8_t;
#endif

using Lanes = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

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
inline Words widened(Halves x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
inline Halves narrowed(Words x) { return Halves(_mm512_cvtepi32_epi16(__m512i(x))); }
inline SignBits signs_of(Lanes v) { return _mm512_cmp_ps_mask(v, Lanes{}, _CMP_NLE_UQ); }
inline Lanes where_set(SignBits bits, Lanes v) { return _mm512_maskz_mov_ps(bits, v); }
#else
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

// It keeps a NaN.
inline Lanes relu(Lanes v) { return v < 0 ? Lanes{} : v; }

// Float32 or bfloat16 pixels, `pitch` elements apart. Addresses are integers, so that nothing here
// needs PyTorch's headers.
struct Image {
  uintptr_t address = 0;  // 0 for none
  bool bfloat16 = false;
  int64_t pitch = 0;

  explicit operator bool() const { return address; }

  Lanes load(int64_t pixel, int channel) const {
    const int64_t at = pixel * pitch + channel;
    if (!bfloat16) return read<Lanes>(address + 4 * at);
    return Lanes(widened(read<Halves>(address + 2 * at)) << 16);
  }

  void prefetch(int64_t pixel, int channel) const {
    const int64_t at = pixel * pitch + channel;
    __builtin_prefetch(reinterpret_cast<const void*>(address + (bfloat16 ? 2 : 4) * at), 0, 2);
  }

  void store(int64_t pixel, int channel, Lanes v) const {
    const int64_t at = pixel * pitch + channel;
    if (!bfloat16) return write(address + 4 * at, v);
    const Words bits = Words(v), to_nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    write(address + 2 * at, narrowed(v == v ? to_nearest_even >> 16 : Words{} + 0x7fc0));
  }
};

// An output, and what is done to a result before it is stored there. kernels/problem.py has the
// order, and the layout of the sign bits.
struct Destination {
  Image out, bias, addend;
  bool has_relu = false;
  Image residual, gate;
  uintptr_t gate_bits = 0, signs = 0;

  void store(int64_t pixel, int channel, Lanes v) const {
    const int64_t byte = (pixel * out.pitch + channel) / 8;
    if (bias) v += bias.load(0, channel);
    if (addend) v += addend.load(pixel, channel);
    if (has_relu) v = relu(v);
    if (residual) v += residual.load(pixel, channel);
    if (signs) write(signs + byte, signs_of(v));
    if (gate) v = where_set(signs_of(gate.load(pixel, channel)), v);
    if (gate_bits) v = where_set(read<SignBits>(gate_bits + byte), v);
    out.store(pixel, channel, v);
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
