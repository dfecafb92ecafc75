// Enough of CUDA for g++ to build the .cu files, so that tests can run them with no GPU.
//
// It is as hostile as the PTX manual allows. Shared memory starts as NaN; an asynchronous copy
// spoils its target at once and lands only when waited for; and each warp runs as far ahead of the
// others as the barriers let it.
#pragma once
#include <cstdint>
#include <cstring>
#include <functional>

#define UFFC_DEVICE inline
#define __global__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
extern dim3 threadIdx, blockIdx;
void __syncthreads();

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }

enum cudaError_t { cudaSuccess };
struct cudaFuncAttributes {};
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) { return cudaSuccess; }

namespace uffc {

using Half = _Float16;

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  explicit BFloat16(float x) {
    const uint32_t wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

char* shared_memory();
void copy_async(void* to, const void* from, bool valid);
void commit_copies();
void land_copies(int pending);
template <int Pending>
void wait_for_copies() { land_copies(Pending); }
void load_matrices(uint32_t (&r)[4], const void* row);
void load_matrices_transposed(uint32_t (&r)[4], const void* row);
template <class Element>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Element);

inline uint32_t to_tf32(float x) {
  return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & 0xffffe000;
}

void run_grid(dim3 grid, int threads, int shared_bytes, const std::function<void()>& kernel);

template <class Argument>
void launch(void (*kernel)(Argument), dim3 grid, int threads, int shared_bytes, void*,
            const Argument& argument) {
  run_grid(grid, threads, shared_bytes, [&] { kernel(argument); });
}

}  // namespace uffc
