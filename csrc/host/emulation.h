// Enough of CUDA for g++ to build the .cu files, so that tests can run them with no GPU.
//
// It is as hostile as the PTX manual allows. Shared memory starts as NaN; an asynchronous copy
// spoils its target at once and lands only when waited for; and each warp runs as far ahead of the
// others as the barriers let it. UFFC_HOST is the architecture that it stands in for, such as 75.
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
void __trap();

struct uint4 {
  uint32_t x, y, z, w;
};

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }

enum cudaError_t { cudaSuccess };
struct cudaFuncAttributes {
  int ptxVersion = UFFC_HOST;
};
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int*) { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) { return cudaSuccess; }

namespace uffc {

constexpr bool kTuring = UFFC_HOST < 80;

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

char* block_memory(int bytes);
template <int Bytes>
char* shared_memory() { return block_memory(Bytes); }
void copy_async(void* to, const void* from, bool valid);
void commit_copies();
void land_copies(int pending);
template <int Pending>
void wait_for_copies() { land_copies(Pending); }
uint4 load_chunk(const void* from, bool valid);
void store_chunk(void* to, uint4 chunk);
void load_matrices(uint32_t (&r)[4], const void* row);
void load_matrices_transposed(uint32_t (&r)[4], const void* row);
template <class Element>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Element);
void mma_shallow(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b);
uint32_t or_of_group(uint32_t bits);

inline uint32_t to_tf32(float x) {
  return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & 0xffffe000;
}

void run_grid(dim3 grid, int threads, const std::function<void()>& kernel);

template <class Argument>
void launch(void (*kernel)(Argument), dim3 grid, int threads, void*, const Argument& argument) {
  run_grid(grid, threads, [&] { kernel(argument); });
}

}  // namespace uffc
