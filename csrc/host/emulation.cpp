// A fiber for each thread. Fragment layouts follow the PTX manual's sections on `ldmatrix` and on
// the matrix fragments of mma.m16n8k16 and mma.m16n8k8.
#include "emulation.h"

#include <ucontext.h>

#include <array>
#include <deque>
#include <memory>
#include <stdexcept>
#include <vector>

dim3 threadIdx, blockIdx;

namespace uffc {
namespace {

constexpr size_t kStackBytes = 1 << 16;

struct PendingCopy {
  void* to;
  const void* from;
};

enum class State { running, at_warp_instruction, at_barrier, finished };

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  State state;
  std::deque<std::vector<PendingCopy>> groups;  // the last one is still open
  // The operands of the warp instruction that it waits at.
  void (*instruction)(Thread* warp);
  uint32_t bits;
  uint32_t* matrices;
  const void* row;
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

ucontext_t scheduler;
Thread* current;
std::vector<char> shared;
const std::function<void()>* body;
const char* fault;

void suspend(State state) {
  current->state = state;
  swapcontext(&current->context, &scheduler);
}

void warp_instruction(void (*instruction)(Thread*)) {
  current->instruction = instruction;
  suspend(State::at_warp_instruction);
}

void require_aligned(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16) fault = "a 16-byte access is misaligned";
}

template <bool Transposed>
void ldmatrix(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) {
    require_aligned(warp[lane].row);
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t halves[2];
      for (int i = 0; i < 2; ++i) {
        const int group = lane / 4, place = lane % 4 * 2 + i;
        const void* row = warp[8 * matrix + (Transposed ? place : group)].row;
        memcpy(halves + i, static_cast<const char*>(row) + 2 * (Transposed ? group : place), 2);
      }
      memcpy(warp[lane].matrices + matrix, halves, 4);
    }
  }
}

// `Registers` of `b` a thread, and twice as many of `a`. Each covers 16 bytes of the depth.
template <class Element, int Registers>
void multiply(Thread* warp) {
  constexpr int kEach = 4 / sizeof(Element), kDepth = Registers * 4 * kEach;
  auto element = [](uint32_t bits, int i) {
    Element parts[kEach];
    if (kEach == 1) bits &= 0xffffe000;  // tf32 ignores the low bits
    memcpy(parts, &bits, 4);
    return float(parts[i]);
  };
  float a[16][kDepth], b[8][kDepth];
  for (int lane = 0; lane < 32; ++lane)
    for (int r = 0; r < Registers; ++r)
      for (int i = 0; i < kEach; ++i) {
        const int k = (4 * r + lane % 4) * kEach + i;
        a[lane / 4][k] = element(warp[lane].a[2 * r], i);
        a[lane / 4 + 8][k] = element(warp[lane].a[2 * r + 1], i);
        b[lane / 4][k] = element(warp[lane].b[r], i);
      }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) {
      double sum = warp[lane].c[i];
      for (int k = 0; k < kDepth; ++k) sum += double{a[lane / 4 + i / 2 * 8][k]} * b[lane % 4 * 2 + i % 2][k];
      warp[lane].c[i] = sum;
    }
}

void or_within_groups(Thread* warp) {
  for (int lane = 0; lane < 32; lane += 4) {
    Thread* group = warp + lane;
    const uint32_t all = group[0].bits | group[1].bits | group[2].bits | group[3].bits;
    for (int member = 0; member < 4; ++member) group[member].bits = all;
  }
}

// Runs one warp up to the next barrier, or to its end.
State run_warp(Thread* warp, int first) {
  while (true) {
    for (int lane = 0; lane < 32; ++lane) {
      current = warp + lane;
      threadIdx = dim3(first + lane);
      swapcontext(&scheduler, &current->context);
      if (current->state != warp->state || current->instruction != warp->instruction)
        throw std::runtime_error("a warp diverged at a barrier or a warp-wide instruction");
    }
    if (warp->state != State::at_warp_instruction) return warp->state;
    warp->instruction(warp);
  }
}

void run_block(std::vector<Thread>& threads) {
  shared = std::vector<char>();
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStackBytes};
    makecontext(&thread.context, [] { (*body)(), suspend(State::finished); }, 0);
    // AddressSanitizer would otherwise forget the fiber's red zones, slowly, at every switch.
    thread.context.uc_stack = {};
    thread.groups.assign(1, {});
    thread.instruction = nullptr;
  }
  for (State state = State::running; state != State::finished;) {
    state = run_warp(threads.data(), 0);
    for (size_t first = 32; first < threads.size(); first += 32)
      if (run_warp(&threads[first], first) != state)
        throw std::runtime_error("only some warps reached a barrier");
  }
}

}  // namespace

char* block_memory(int bytes) {
  if (shared.empty()) shared.assign(bytes, '\xff');
  return shared.data();
}

void copy_async(void* to, const void* from, bool valid) {
  require_aligned(to);
  require_aligned(from);
  memset(to, 0xff, 16);
  static const std::array<char, 16> zeros{};
  current->groups.back().push_back({to, valid ? from : zeros.data()});
}

void commit_copies() { current->groups.emplace_back(); }

void land_copies(int pending) {
  for (auto& groups = current->groups; groups.size() > size_t(pending) + 1; groups.pop_front())
    for (const PendingCopy& copy : groups.front()) memcpy(copy.to, copy.from, 16);
}

uint4 load_chunk(const void* from, bool valid) {
  require_aligned(from);
  uint4 chunk{};
  if (valid) memcpy(&chunk, from, 16);
  return chunk;
}

void store_chunk(void* to, uint4 chunk) {
  require_aligned(to);
  memcpy(to, &chunk, 16);
}

void load_matrices(uint32_t (&r)[4], const void* row) {
  current->matrices = r, current->row = row;
  warp_instruction(ldmatrix<false>);
}

void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
  current->matrices = r, current->row = row;
  warp_instruction(ldmatrix<true>);
}

template <class Element>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Element) {
  current->c = c, current->a = a, current->b[0] = b0, current->b[1] = b1;
  warp_instruction(multiply<Element, 2>);
}
template void mma(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t, BFloat16);
template void mma(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t, Half);
template void mma(float (&)[4], const uint32_t (&)[4], uint32_t, uint32_t, float);

void mma_shallow(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  const uint32_t a[] = {a0, a1};
  current->c = c, current->a = a, current->b[0] = b;
  warp_instruction(multiply<Half, 1>);
}

uint32_t or_of_group(uint32_t bits) {
  current->bits = bits;
  warp_instruction(or_within_groups);
  return current->bits;
}

void run_grid(dim3 grid, int count, const std::function<void()>& kernel) {
  static std::vector<Thread> threads;
  threads.resize(count);
  body = &kernel, fault = nullptr;
  for (unsigned y = 0; y < grid.y; ++y)
    for (unsigned x = 0; x < grid.x; ++x) {
      blockIdx = dim3(x, y);
      run_block(threads);
    }
  if (fault) throw std::runtime_error(fault);
}

}  // namespace uffc

void __syncthreads() { uffc::suspend(uffc::State::at_barrier); }

void __trap() { uffc::fault = "a kernel trapped"; }
