// The one description of a launch, shared by the bindings and both kernels.
#pragma once
#include <cstdint>

namespace uffc {

enum class Type { bfloat16, float16, tf32, float32 };

// A same-size convolution over channels-last [batch, height, width, channels].
// Addresses are integers, so that nothing here needs PyTorch's headers.
struct Problem {
  uintptr_t x = 0;         // [positions, k]; for the adjoint, the extended gradient
  uintptr_t other = 0;     // packed weights [n, taps, k], or the gradient [positions, grad_pitch]
  uintptr_t out = 0;       // [positions, n], or float32 partial sums [splits, n, taps, true_k]
  uintptr_t position = 0;  // float32 [height, width]; optional
  uintptr_t weight = 0;    // float32 [n, taps, true_k + 1], whose last channel weighs `position`
  // The epilogue, as kernels/problem.py defines it. Each part is optional, and in the output's type.
  uintptr_t bias = 0;  // [n], or float32 if `wide_bias`
  uintptr_t addend = 0, residual = 0, gate = 0;
  uintptr_t gate_bits = 0, signs = 0;
  int addend_pitch = 0;
  int batch = 0, height = 0, width = 0;
  int roll = 0;
  int pad = 0;  // 0 for a 1x1 kernel; for a 3x3 one, its dilation
  int n = 0;
  int k = 0, true_k = 0;  // rows are padded from true_k to k, a multiple of 16 bytes
  int grad_pitch = 0;
  int splits = 1;
  bool relu = false, wide_bias = false, zero_padded = false, adjoint = false, large_tiles = false;
};

void gather_product(const Problem& problem, Type type, void* stream);
void weight_product(const Problem& problem, Type type, void* stream);
// What the code that the current card runs was written for: 75, 80... It is older than the card
// where the driver compiled PTX. Throws if this build has no code for the card.
int architecture();
// Throws unless the CUDA status is success.
void check(int status);

}  // namespace uffc
