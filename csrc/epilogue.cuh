// What is done to a product's sums as they are stored. A thread holds channels two by two.
#pragma once
#include "problem.h"
#include "ptx.cuh"

namespace uffc {

template <class Element>
struct alignas(2 * sizeof(Element)) Pair {
  Element first, second;
};

// Channel n of the row that starts at element `row`, and the next channel or else 0.
template <class Element>
UFFC_DEVICE Pair<float> load_pair(const Problem& p, uintptr_t address, int64_t row, int n) {
  const Element* from = reinterpret_cast<const Element*>(address) + row + n;
  if (p.n % 2) return {float(from[0]), n + 1 < p.n ? float(from[1]) : 0.f};
  const Pair<Element> pair = *reinterpret_cast<const Pair<Element>*>(from);
  return {float(pair.first), float(pair.second)};
}

// Stores the sums `a` and `b` of channels n and n + 1 at position m, and returns their sign bits.
template <class Element>
UFFC_DEVICE uint32_t finish_pair(const Problem& p, int m, int n, float a, float b) {
  const int64_t row = int64_t{m} * p.n;
  auto add = [&](Pair<float> term) { a += term.first, b += term.second; };
  auto signs = [](Pair<float> x) { return uint32_t{!(x.first <= 0)} | uint32_t{!(x.second <= 0)} << 1; };

  if (p.bias) add(p.wide_bias ? load_pair<float>(p, p.bias, 0, n) : load_pair<Element>(p, p.bias, 0, n));
  if (p.addend) add(load_pair<Element>(p, p.addend, int64_t{m} * p.addend_pitch, n));
  if (p.relu) a = a < 0 ? 0.f : a, b = b < 0 ? 0.f : b;  // it keeps a NaN
  if (p.residual) add(load_pair<Element>(p, p.residual, row, n));

  uint32_t open = 3;
  if (p.gate) open = signs(load_pair<Element>(p, p.gate, row, n));
  if (p.gate_bits) open = reinterpret_cast<const uint8_t*>(p.gate_bits)[(row + n) / 8] >> n % 8;
  const Pair<Element> result{Element(open & 1 ? a : 0.f), Element(open & 2 ? b : 0.f)};

  Element* out = reinterpret_cast<Element*>(p.out) + row + n;
  if (p.n % 2 == 0) {
    *reinterpret_cast<Pair<Element>*>(out) = result;
  } else {
    out[0] = result.first;
    if (n + 1 < p.n) out[1] = result.second;
  }
  return signs({float(result.first), float(result.second)});
}

}  // namespace uffc
