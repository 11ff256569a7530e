// Deformable attention on the GPU. A thread reads eight channels at a time, with 16-byte loads.
//
// The backward pass uses no atomic additions. One atomic exchange inserts each sample into the linked list
// of its grid cell. Each token then traverses the lists of its four adjacent cells and accumulates its
// gradient in registers.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

#include "kernels.h"
#include "launch.cuh"
#include "sampling.h"

namespace d2q::gpu {
namespace {

template <class Storage>
using RealOf = std::conditional_t<std::is_same_v<Storage, double>, double, float>;

template <class Storage>
struct alignas(16) Chunk {
  Storage channels[kChannelChunk];
};

template <class Real>
struct alignas(16) ListNode {
  Real fraction_x, fraction_y, attention;
  int previous;  // the previous sample in the cell's list, or -1
};

template <class Storage>
__device__ __forceinline__ void add_scaled(RealOf<Storage> (&sums)[kChannelChunk], RealOf<Storage> weight,
                                           const Chunk<Storage> chunk) {
  D2Q_UNROLL
  for (int c = 0; c < kChannelChunk; ++c) sums[c] += weight * RealOf<Storage>(chunk.channels[c]);
}

template <class Storage>
__device__ __forceinline__ void store_chunk(const RealOf<Storage> (&sums)[kChannelChunk], void* chunks,
                                            int64_t index) {
  Chunk<Storage> chunk;
  D2Q_UNROLL
  for (int c = 0; c < kChannelChunk; ++c) chunk.channels[c] = Storage(sums[c]);
  static_cast<Chunk<Storage>*>(chunks)[index] = chunk;
}

// One head of one query, at `query_head_index` in [batch, queries, heads].
template <class Storage>
struct QueryHead {
  using Real = RealOf<Storage>;
  const Storage* samples;
  const Real* frames;
  const Chunk<Storage>* values;
  int image, head, token_stride;
  Real max_logit, normalizer;

  __device__ __forceinline__ QueryHead(const AttentionArgs& args, int query_head_index) {
    const int count = args.levels * args.points, chunks = args.channels / kChannelChunk;
    const int query = query_head_index / args.heads % args.queries;
    image = query_head_index / args.heads / args.queries, head = query_head_index % args.heads,
    token_stride = args.heads * chunks;
    samples = static_cast<const Storage*>(args.samples) + int64_t{query_head_index} * count * 3;
    frames =
        static_cast<const Real*>(args.frames) + image * args.frames_batch_stride + query * args.levels * 6;
    values = static_cast<const Chunk<Storage>*>(args.values) + int64_t{image} * args.tokens * token_stride +
             head * chunks;
    max_logit = -INFINITY;
    for (int s = 0; s < count; ++s) max_logit = clamp_min(Real(samples[3 * s + 2]), max_logit);
    Real total = 0;
    for (int s = 0; s < count; ++s) total += std::exp(Real(samples[3 * s + 2]) - max_logit);
    normalizer = 1 / total;
  }

  __device__ __forceinline__ Real compute_attention(int s) const {
    return std::exp(Real(samples[3 * s + 2]) - max_logit) * normalizer;
  }

  __device__ __forceinline__ Bilinear<Real> locate_sample(const AttentionArgs& args, int level, int s,
                                                          Real (&frame)[6]) const {
    D2Q_UNROLL
    for (int i = 0; i < 6; ++i) frame[i] = frames[level * 6 + i];
    return {frame, Real(samples[3 * s]), Real(samples[3 * s + 1]), args.width[level], args.height[level]};
  }

  __device__ __forceinline__ Chunk<Storage> read_chunk(int token, int chunk) const {
    return values[token * token_stride + chunk];
  }
};

template <class Storage>
__global__ void attention_forward_kernel(AttentionArgs args) {
  using Real = RealOf<Storage>;
  const int chunks = args.channels / kChannelChunk, i = get_thread_index();
  if (i / chunks >= args.batch * args.queries * args.heads) return;
  const QueryHead<Storage> query(args, i / chunks);
  Real sums[kChannelChunk] = {}, frame[6];
  for (int level = 0, s = 0; level < args.levels; ++level) {
    for (int point = 0; point < args.points; ++point, ++s) {
      const Bilinear<Real> bilinear = query.locate_sample(args, level, s, frame);
      const Real attention = query.compute_attention(s);
      D2Q_UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        add_scaled(sums, attention * bilinear.weight(corner),
                   query.read_chunk(args.first_token[level] + bilinear.pixel(corner), i % chunks));
      }
    }
  }
  store_chunk<Storage>(sums, args.output, i);
}

// Four adjacent threads process one head of one query: they split its channels, and write round-robin.
constexpr int kThreadsPerQueryHead = 4;

template <class Real>
__device__ __forceinline__ Real sum_over_query_head(Real value) {
  D2Q_UNROLL
  for (int step = 1; step < kThreadsPerQueryHead; step *= 2)
    value += __shfl_xor_sync(kFullWarpMask, value, step);
  return value;
}

template <class Storage>
__global__ void sample_gradient_kernel(AttentionArgs args) {
  using Real = RealOf<Storage>;
  const int chunks = args.channels / kChannelChunk, count = args.levels * args.points;
  const int query_head_count = args.batch * args.queries * args.heads,
            lane = get_thread_index() % kThreadsPerQueryHead;
  const bool is_padding =
      get_thread_index() / kThreadsPerQueryHead >= query_head_count;  // must join the shuffles
  const int query_head_index = is_padding ? 0 : get_thread_index() / kThreadsPerQueryHead;
  const QueryHead<Storage> query(args, query_head_index);
  const auto* output_gradient =
      static_cast<const Chunk<Storage>*>(args.output) + int64_t{query_head_index} * chunks;
  Storage* gradients = static_cast<Storage*>(args.samples_gradient) + int64_t{query_head_index} * count * 3;
  ListNode<Real>* list_nodes =
      static_cast<ListNode<Real>*>(args.list_nodes) + int64_t{query_head_index} * count;
  int* cell_list_heads = args.cell_list_heads + int64_t{query.image * args.heads + query.head} * args.cells;
  Real mean = 0, frame[6], attention_gradients[kMaxSamples / kThreadsPerQueryHead];
  for (int level = 0, s = 0; level < args.levels; ++level) {
    for (int point = 0; point < args.points; ++point, ++s) {
      const Bilinear<Real> bilinear = query.locate_sample(args, level, s, frame);
      Real dots[4] = {}, grad_dx, grad_dy;
      for (int chunk = lane; chunk < chunks; chunk += kThreadsPerQueryHead) {
        const Chunk<Storage> gradient = output_gradient[chunk];
        D2Q_UNROLL
        for (int corner = 0; corner < 4; ++corner) {
          const Chunk<Storage> value =
              query.read_chunk(args.first_token[level] + bilinear.pixel(corner), chunk);
          D2Q_UNROLL
          for (int c = 0; c < kChannelChunk; ++c)
            dots[corner] += Real(value.channels[c]) * Real(gradient.channels[c]);
        }
      }
      const Real attention = query.compute_attention(s),
                 dot = sum_over_query_head(bilinear.backward(frame, dots, grad_dx, grad_dy));
      grad_dx = sum_over_query_head(grad_dx), grad_dy = sum_over_query_head(grad_dy);
      mean += attention * dot;
      if (is_padding || s % kThreadsPerQueryHead != lane) continue;
      attention_gradients[s / kThreadsPerQueryHead] = dot;
      gradients[3 * s] = Storage(attention * grad_dx), gradients[3 * s + 1] = Storage(attention * grad_dy);
      if (bilinear.intersects_map()) {
        int* last = cell_list_heads + args.first_cell[level] + bilinear.row * (args.width[level] + 1) +
                    bilinear.column;
        list_nodes[s] = {bilinear.fraction_x, bilinear.fraction_y, attention,
                         atomicExch(last, query_head_index * count + s)};
      }
    }
  }
  for (int s = lane; s < count && !is_padding; s += kThreadsPerQueryHead) {
    gradients[3 * s + 2] =
        Storage(query.compute_attention(s) * (attention_gradients[s / kThreadsPerQueryHead] - mean));
  }
}

template <class Storage>
__global__ void value_gradient_kernel(AttentionArgs args) {
  using Real = RealOf<Storage>;
  const int chunks = args.channels / kChannelChunk, count = args.levels * args.points;
  // Reverse token order: the coarse levels have the longest lists, and should start first.
  const int i = args.batch * args.tokens * args.heads * chunks - 1 - get_thread_index();
  if (i < 0) return;
  const int chunk = i % chunks, head = i / chunks % args.heads, image = i / chunks / args.heads % args.batch;
  const int token = i / chunks / args.heads / args.batch;
  int level = args.levels - 1;
  while (token < args.first_token[level]) --level;
  const int width = args.width[level], pixel = token - args.first_token[level];
  const int* cell = args.cell_list_heads + int64_t{image * args.heads + head} * args.cells +
                    args.first_cell[level] + pixel / width * (width + 1) + pixel % width;
  // The token is the bottom right pixel of the first of these cells, and the top left pixel of the last.
  int samples[4] = {cell[0], cell[1], cell[width + 1], cell[width + 2]};
  Real sums[kChannelChunk] = {};
  while ((samples[0] & samples[1] & samples[2] & samples[3]) >= 0) {
    D2Q_UNROLL
    for (int cell_index = 0; cell_index < 4; ++cell_index) {
      if (samples[cell_index] < 0) continue;
      const ListNode<Real> node = static_cast<const ListNode<Real>*>(args.list_nodes)[samples[cell_index]];
      const Real weight = (cell_index % 2 ? 1 - node.fraction_x : node.fraction_x) *
                          (cell_index / 2 ? 1 - node.fraction_y : node.fraction_y);
      add_scaled(
          sums, node.attention * weight,
          static_cast<const Chunk<Storage>*>(args.output)[samples[cell_index] / count * chunks + chunk]);
      samples[cell_index] = node.previous;
    }
  }
  store_chunk<Storage>(sums, args.values_gradient,
                       ((int64_t{image} * args.tokens + token) * args.heads + head) * chunks + chunk);
}

template <class Run>
void dispatch_dtype(Dtype dtype, Run run) {
  switch (dtype) {
    case Dtype::f64: return run(double{});
    case Dtype::f32: return run(float{});
    case Dtype::f16: return run(__half{});
    case Dtype::bf16: return run(__nv_bfloat16{});
  }
}

}  // namespace

void attention_forward(const AttentionArgs& args, void* stream) {
  const int64_t threads = int64_t{args.batch} * args.queries * args.heads * (args.channels / kChannelChunk);
  dispatch_dtype(args.dtype, [&](auto storage) {
    launch(attention_forward_kernel<decltype(storage)>, args, threads, stream);
  });
}

void attention_backward(const AttentionArgs& args, void* stream) {
  const int64_t heads = int64_t{args.batch} * args.heads;
  check_cuda_status(cudaMemsetAsync(args.cell_list_heads, 0xff, heads * args.cells * sizeof(int),
                                    static_cast<cudaStream_t>(stream)));
  dispatch_dtype(args.dtype, [&](auto storage) {
    launch(sample_gradient_kernel<decltype(storage)>, args, heads * args.queries * kThreadsPerQueryHead,
           stream);
    launch(value_gradient_kernel<decltype(storage)>, args,
           heads * args.tokens * (args.channels / kChannelChunk), stream);
  });
}

}  // namespace d2q::gpu
