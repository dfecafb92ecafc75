// The matrix product inside every convolution: six rows of one operand, wherever they lie, times a
// panel of the other, summed in registers (Goto and van de Geijn, ACM TOMS 2008).
#pragma once
#include <algorithm>
#include <vector>

#include "image.h"
#include "scratch.h"

namespace uffc {

constexpr int kRows = 6;
constexpr int kPanel = kVectors * kLanes;
constexpr int kSteps = 512;  // of a direct product's panel, so that it stays in a core's own cache

// One step of a panel, or one row of sums.
struct Line {
  Lanes vectors[kVectors];
  Lanes& operator[](int v) { return vectors[v]; }
  const Lanes& operator[](int v) const { return vectors[v]; }
};

// What the four bytes of a lane hold, and so how many terms of a sum one step takes.
struct Floats {
  static constexpr int kTerms = 1;
  static Lanes packed(const Lanes* terms) { return terms[0]; }
  static void add_product(Lanes& sum, Lanes a, Lanes b) { sum += a * b; }
};

#ifdef __AVX512F__
// Only some CPUs with AVX-512 have these instructions. The caller knows which.
struct Bfloat16Pairs {
  static constexpr int kTerms = 2;
  static Lanes packed(const Lanes* terms) {
    const Words interleave = words_of([](int i) { return i | (kLanes + i) << 16; });
    const __m512bh both = _mm512_cvtne2ps_pbh(terms[1], terms[0]);
    return Lanes(_mm512_permutexvar_epi16(__m512i(interleave), __m512i(both)));
  }
  static void add_product(Lanes& sum, Lanes a, Lanes b) {
    sum = _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};
#endif

// Calls `work` with the kind of terms that multiplies `x` in its own type.
template <class Work>
void in_type_of(const Image& x, Work work) {
#ifdef __AVX512F__
  if (x.bfloat16) return work(Bfloat16Pairs{});
#endif
  work(Floats{});
}

// Rows of the first operand, in groups of kRows. Each is `segments` stretches of `steps`.
struct Rows {
  const uintptr_t* starts;  // [groups, segments, kRows], and then kRows more to fetch ahead
  int segments, steps;
  int64_t stride = 4;  // bytes from step to step
};

// Memory that will be needed soon: a product fetches `pace` bytes of it with each step.
struct Ahead {
  uintptr_t address = 0;
  int64_t pace = 0;
};

// `rows` is never copied: reading it in wider pieces than it was written in would wait for every
// earlier store, and those of the last group's results are still on their way to memory.
template <class Terms, int Vectors, bool Contiguous>
[[gnu::flatten, gnu::noinline]] void multiply_group(const Rows& rows, const Line* panel, Line* sums,
                                                    bool adds, Ahead ahead) {
  Lanes totals[kRows][Vectors];
  unrolled<kRows>([&](int r) {
    unrolled<Vectors>([&](int v) { totals[r][v] = adds ? sums[r][v] : Lanes{}; });
  });
  const int64_t stride = Contiguous ? 4 : rows.stride, length = rows.steps * stride;
  const uintptr_t* const end = rows.starts + rows.segments * kRows;
  for (const uintptr_t* segment = rows.starts; segment < end; segment += kRows) {
    uintptr_t starts[kRows];
    unrolled<kRows>([&](int r) { starts[r] = segment[r]; });
    for (int64_t at = 0; at < length; at += stride, ++panel, ahead.address += ahead.pace) {
      if (!Contiguous)
        fetch(starts[0] + at + kCacheLine);
      else if (at % kCacheLine == 0)
        unrolled<kRows>([&](int r) { fetch(segment[kRows + r] + at); });
      fetch(ahead.address);
      Lanes b[Vectors];
      unrolled<Vectors>([&](int v) { b[v] = (*panel)[v]; });
      unrolled<kRows>([&](int r) {
        const Lanes a = Lanes(Words{} + read<uint32_t>(starts[r] + at));
        unrolled<Vectors>([&](int v) { Terms::add_product(totals[r][v], a, b[v]); });
      });
    }
  }
  unrolled<kRows>([&](int r) { unrolled<Vectors>([&](int v) { sums[r][v] = totals[r][v]; }); });
}

// The first group of `rows` times the first `vectors` of `panel`, to kRows of `sums`.
template <class Terms, int Most = kVectors>
void multiply(const Rows& rows, const Line* panel, int vectors, Line* sums, bool adds,
              Ahead ahead = {}) {
  if constexpr (Most > 1)
    if (vectors < Most) return multiply<Terms, Most - 1>(rows, panel, vectors, sums, adds, ahead);
  if (!ahead.address) ahead.address = reinterpret_cast<uintptr_t>(sums);
  const auto way =
      rows.stride == 4 ? multiply_group<Terms, Most, true> : multiply_group<Terms, Most, false>;
  way(rows, panel, sums, adds, ahead);
}

}  // namespace uffc
