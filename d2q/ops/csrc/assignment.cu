// Assignment on the GPU: one block per problem, so a training step needs no host synchronization.
#include "assignment.h"
#include "launch.cuh"

namespace d2q::gpu {
namespace {

constexpr int kThreadsPerProblem = 512;
constexpr int kSharedColumns = 1152;  // fits the 48 KB of shared memory per block of every GPU

struct BlockGroup {
  __device__ static int rank() { return threadIdx.x; }
  __device__ static constexpr int size() { return kThreadsPerProblem; }
  __device__ static void sync() { __syncthreads(); }

  // Calls alternate between T = double and int. Each has its own buffer, so the barrier in one call also
  // keeps the other's buffer from being overwritten while it is read.
  template <class T>
  __device__ static T reduce_min(T value) {
    __shared__ T warp_minima[kThreadsPerProblem / kWarpSize];
    for (int step = kWarpSize / 2; step > 0; step /= 2)
      value = clamp_max(__shfl_xor_sync(kFullWarpMask, value, step), value);
    if (rank() % kWarpSize == 0) warp_minima[rank() / kWarpSize] = value;
    __syncthreads();
    for (const T other : warp_minima) value = clamp_max(other, value);
    return value;
  }
};

__global__ void __launch_bounds__(kThreadsPerProblem) assign_groups(AssignmentArgs args) {
  __shared__ double shared_workspace[kSharedColumns * kAssignmentDoubles];
  assign_group(BlockGroup{}, args, blockIdx.x, shared_workspace, kSharedColumns);
}

}  // namespace

void assign(const AssignmentArgs& args, void* stream) {
  launch(assign_groups, args, int64_t{args.batch} * args.groups * kThreadsPerProblem, stream,
         kThreadsPerProblem);
}

}  // namespace d2q::gpu
