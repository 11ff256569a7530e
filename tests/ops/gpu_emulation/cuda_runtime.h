// The subset of CUDA that d2q's .cu files need, on a CPU. Each thread of a block is a coroutine that yields
// at barriers and shuffles. Threads are scheduled in random order, which exposes a missing barrier.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned count = 0) : x(count) {}
};
using cudaError_t = int;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = 0;
inline dim3 threadIdx, blockIdx, blockDim;

namespace emulation {

constexpr int kMaxThreads = 1024, kStackBytes = 1 << 16;

struct Barrier {
  unsigned waiting = 0, generation = 0;
};

inline ucontext_t scheduler, threads[kMaxThreads];
inline bool finished[kMaxThreads];
inline std::function<void()> kernel_body;
inline Barrier block_barrier, warp_barriers[kMaxThreads / 32];
inline long event_count;

inline void wait_at_barrier(Barrier& barrier, unsigned thread_count) {
  const unsigned generation = barrier.generation;
  ++event_count;
  if (++barrier.waiting == thread_count) barrier = {0, generation + 1};
  while (barrier.generation == generation) swapcontext(&threads[threadIdx.x], &scheduler);
}

inline void run_block() {
  static const std::unique_ptr<char[]> stacks(new char[kMaxThreads * kStackBytes]);
  static std::mt19937 rng;
  std::vector<unsigned> running(blockDim.x);
  std::iota(running.begin(), running.end(), 0);
  for (const unsigned i : running) {
    getcontext(&threads[i]);
    threads[i].uc_stack.ss_sp = &stacks[i * kStackBytes], threads[i].uc_stack.ss_size = kStackBytes;
    threads[i].uc_link = &scheduler, finished[i] = false;
    makecontext(&threads[i], [] { kernel_body(), finished[threadIdx.x] = true, ++event_count; }, 0);
  }
  while (!running.empty()) {
    const long previous_event_count = event_count;
    std::shuffle(running.begin(), running.end(), rng);
    for (const unsigned i : running) threadIdx = i, swapcontext(&scheduler, &threads[i]);
    if (event_count == previous_event_count) std::abort();  // deadlock: a thread never reaches a barrier
    running.erase(std::remove_if(running.begin(), running.end(), [](unsigned i) { return finished[i]; }),
                  running.end());
  }
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait_at_barrier(emulation::block_barrier, blockDim.x); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int step) {
  static T exchange_buffers[2][emulation::kMaxThreads];
  auto& barrier = emulation::warp_barriers[threadIdx.x / 32];
  T* slots = exchange_buffers[barrier.generation % 2];
  slots[threadIdx.x] = value;
  emulation::wait_at_barrier(barrier, 32);
  return slots[threadIdx.x ^ step];
}

inline int atomicExch(int* address, int value) {
  std::swap(*address, value);
  return value;
}

inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch"; }

inline cudaError_t cudaMemsetAsync(void* address, int byte, size_t count, cudaStream_t) {
  std::memset(address, byte, count);
  return cudaSuccess;
}

template <class Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t) {
  if (grid.x == 0 || block.x > emulation::kMaxThreads) return 1;
  emulation::kernel_body = [=] { kernel(*static_cast<Args*>(arguments[0])); };
  blockDim = block;
  for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) emulation::run_block();
  return cudaSuccess;
}
