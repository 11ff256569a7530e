// Kernel launches that throw on CUDA errors.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

namespace d2q::gpu {

constexpr int kBlockSize = 128, kWarpSize = 32;
constexpr unsigned kFullWarpMask = 0xffffffffu;

inline void check_cuda_status(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// Runs at least `threads` threads of kernel(args), in blocks of `block`.
template <class Args>
void launch(void (*kernel)(Args), Args args, int64_t threads, void* stream, int block = kBlockSize) {
  if (threads == 0) return;
  void* arguments[] = {&args};
  const dim3 grid(static_cast<unsigned>((threads + block - 1) / block));
  check_cuda_status(
      cudaLaunchKernel(kernel, grid, dim3(block), arguments, 0, static_cast<cudaStream_t>(stream)));
}

__device__ inline int64_t get_thread_index() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace d2q::gpu
