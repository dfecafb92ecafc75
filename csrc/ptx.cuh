// Everything that only a GPU can do, as thin wrappers. host/emulation.h has the CPU's versions.
#pragma once
#ifdef UFFC_HOST
#include "host/emulation.h"
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#define UFFC_DEVICE __device__ __forceinline__

namespace uffc {

// For device code alone: the host cannot tell which of a build's variants the driver will pick.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kTuring = true;
#else
constexpr bool kTuring = false;
#endif

using BFloat16 = __nv_bfloat16;
using Half = __half;

// Static, so that each variant of a kernel brings its own size and a launch need not know it.
template <int Bytes>
UFFC_DEVICE char* shared_memory() {
  __shared__ __align__(128) char bytes[Bytes];
  return bytes;
}

UFFC_DEVICE uint32_t shared_address(const void* p) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(p));
}

// 16 bytes from global to shared memory, or 16 zeros.
UFFC_DEVICE void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0)
               : "memory");
}

UFFC_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Pending>
UFFC_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// The same copy in two halves, through registers, for cards without `cp.async`.
UFFC_DEVICE uint4 load_chunk(const void* from, bool valid) {
  return valid ? __ldg(static_cast<const uint4*>(from)) : uint4{};
}

UFFC_DEVICE void store_chunk(void* to, uint4 chunk) { *static_cast<uint4*>(to) = chunk; }

// Four matrices of 8 rows of 16 bytes. Lanes 8i to 8i + 7 name the rows of matrix i.
UFFC_DEVICE void load_matrices(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

UFFC_DEVICE void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row))
               : "memory");
}

// c[16 x 8] += a[16 x 32 bytes] * b[32 bytes x 8]. The last argument selects the type.
#define UFFC_MMA(Element, instruction)                                                          \
  UFFC_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Element) { \
    asm volatile(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));               \
  }
UFFC_MMA(BFloat16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
UFFC_MMA(Half, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
UFFC_MMA(float, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")
#undef UFFC_MMA

// c[16 x 8] += a[16 x 8] * b[8 x 8] in float16, the deepest product that sm_75 has.
UFFC_DEVICE void mma_shallow(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
}

// The OR of `bits` over the four lanes that hold one row of a fragment.
UFFC_DEVICE uint32_t or_of_group(uint32_t bits) {
  bits |= __shfl_xor_sync(0xffffffff, bits, 1);
  return bits | __shfl_xor_sync(0xffffffff, bits, 2);
}

UFFC_DEVICE uint32_t to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

template <class Argument>
void launch(void (*kernel)(Argument), dim3 grid, int threads, void* stream, const Argument& argument) {
  kernel<<<grid, threads, 0, static_cast<cudaStream_t>(stream)>>>(argument);
}

}  // namespace uffc
#endif
