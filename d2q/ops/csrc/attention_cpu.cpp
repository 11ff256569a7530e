// Deformable attention on the CPU. Sampling locations are vectorized over a query's samples, and value reads
// over a head's channels. Each thread works on a packed copy of one head, which stays in its cache.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cmath>
#include <vector>

#include "kernels.h"
#include "sampling.h"
#include "simd.h"

namespace d2q::cpu {
namespace {

// e^x for x <= 0, to fp32's precision: a power of two times a short series.
D2Q_INLINE Vector<float> compute_exp(Vector<float> x) {
  using T = Vector<float>;
  x = x < splat<T>(-80) ? splat<T>(-80) : x;
  const auto exponent = convert<IntOf<T>>(x * 1.44269504f - 0.5f);
  const T remainder = x - convert<T>(exponent) * 0.693359375f + convert<T>(exponent) * 2.12194440e-4f;
  T series = splat<T>(1);
  for (int term = 7; term > 0; --term) series = 1.0f + series * remainder * (1.0f / term);
  return series * reinterpret_cast<T>((exponent + 127) << 23);
}

D2Q_INLINE Vector<double> compute_exp(Vector<double> x) {
  for (int lane = 0; lane < lane_count<Vector<double>>; ++lane) x[lane] = std::exp(x[lane]);
  return x;
}

// One thread's view of one head of one image. kVectors is the number of SIMD vectors per token, or 0 if
// it is only known at run time.
template <class Storage, int kVectors>
class Head {
  using Real = std::conditional_t<std::is_same_v<Storage, double>, double, float>;
  using T = Vector<Real>;
  using Index = IntOf<T>;
  static constexpr int kLanes = lane_count<T>;

  // Up to kLanes samples of one query.
  struct SampleBlock {
    Index level, width, height, first_token, tokens[4];
    T frame[6], dx, dy, attention, weights[4], dots[4];
    int count;
  };

  const AttentionArgs& args;
  const int sample_count = args.levels * args.points;
  const int dynamic_vector_count = ceil_div(args.channels, kLanes);
  std::vector<SampleBlock> blocks = std::vector<SampleBlock>(ceil_div(sample_count, kLanes));
  std::vector<T> values = std::vector<T>(size_t(args.tokens) * get_vector_count()),
                 row = std::vector<T>(get_vector_count());
  int image = -1, head = -1;

  int get_vector_count() const { return kVectors ? kVectors : dynamic_vector_count; }
  int64_t get_token_offset(int token) const {
    return ((int64_t{image} * args.tokens + token) * args.heads + head) * args.channels;
  }
  int64_t get_query_head_index(int query) const {
    return (int64_t{image} * args.queries + query) * args.heads + head;
  }

  D2Q_INLINE void load_channels(const Storage* __restrict__ from, T* to) const {
    Real* __restrict__ scalars = reinterpret_cast<Real*>(to);
    for (int c = 0, count = args.channels; c < count; ++c) scalars[c] = from[c];
  }

  D2Q_INLINE void store_channels(const T* from, Storage* __restrict__ to) const {
    const Real* __restrict__ scalars = reinterpret_cast<const Real*>(from);
    for (int c = 0, count = args.channels; c < count; ++c) to[c] = scalars[c];
  }

  // The stride between a head's rows is too large for the hardware prefetcher.
  static D2Q_INLINE void prefetch(const Storage* row, int stride, int length) {
    for (int i = 0; i < length; i += 64 / sizeof(Storage)) __builtin_prefetch(row + 8 * stride + i);
  }

  // Fills `blocks` with the query's softmax and the tokens and weights of each sample's corners.
  D2Q_INLINE void locate_samples(int query) {
    const Storage* sample =
        static_cast<const Storage*>(args.samples) + get_query_head_index(query) * sample_count * 3;
    const Real* frames = static_cast<const Real*>(args.frames) + image * args.frames_batch_stride +
                         int64_t{query} * args.levels * 6;
    prefetch(sample, args.heads * sample_count * 3, sample_count * 3);
    prefetch(static_cast<Storage*>(args.output) + get_query_head_index(query) * args.channels,
             args.heads * args.channels, args.channels);
    T lane_maxima = splat<T>(-INFINITY), total{};
    for (SampleBlock& block : blocks) {
      block.count == kLanes ? read_samples(block, kLanes, sample) : read_samples(block, block.count, sample);
      sample += 3 * kLanes;
      lane_maxima = clamp_min(block.attention, lane_maxima);
      for (int level = block.level[0]; level <= block.level[kLanes - 1]; ++level) {
        const auto on_level = block.level == splat<Index>(level);
        for (int i = 0; i < 6; ++i)
          block.frame[i] = on_level ? splat<T>(frames[level * 6 + i]) : block.frame[i];
      }
    }
    const Real max_logit = max_lane(lane_maxima);
    for (SampleBlock& block : blocks) total += block.attention = compute_exp(block.attention - max_logit);
    const Real normalizer = 1 / sum_lanes(total);
    for (SampleBlock& block : blocks) {
      block.attention *= normalizer;
      const Bilinear<T> bilinear(block.frame, block.dx, block.dy, block.width, block.height);
      for (int corner = 0; corner < 4; ++corner) {
        block.tokens[corner] = (block.first_token + bilinear.pixel(corner)) * get_vector_count();
        block.weights[corner] = block.attention * bilinear.weight(corner);
      }
    }
  }

  // Staged in arrays, so that a constant count compiles to a few shuffles instead of one insert per element.
  static D2Q_INLINE void read_samples(SampleBlock& block, int count, const Storage* __restrict__ sample) {
    Real dx[kLanes] = {}, dy[kLanes] = {}, logits[kLanes];
    for (Real& logit : logits) logit = -INFINITY;
#pragma omp simd
    for (int lane = 0; lane < count; ++lane) {
      dx[lane] = sample[3 * lane], dy[lane] = sample[3 * lane + 1], logits[lane] = sample[3 * lane + 2];
    }
    std::memcpy(&block.dx, dx, sizeof(T)), std::memcpy(&block.dy, dy, sizeof(T));
    std::memcpy(&block.attention, logits, sizeof(T));
  }

 public:
  explicit Head(const AttentionArgs& arguments) : args(arguments) {
    for (int i = 0; i < int(blocks.size()) * kLanes; ++i) {
      SampleBlock& block = blocks[i / kLanes];
      const int lane = i % kLanes, level = clamp_max(i / args.points, args.levels - 1);
      block.level[lane] = level, block.first_token[lane] = args.first_token[level];
      block.width[lane] = args.width[level], block.height[lane] = args.height[level];
      block.count += i < sample_count;
    }
  }

  void load_head(int64_t image_and_head) {
    if (image_and_head == int64_t{image} * args.heads + head) return;
    image = image_and_head / args.heads, head = image_and_head % args.heads;
    for (int token = 0; token < args.tokens; ++token) {
      const Storage* value = static_cast<const Storage*>(args.values) + get_token_offset(token);
      prefetch(value, args.heads * args.channels, args.channels);
      load_channels(value, &values[size_t(token) * get_vector_count()]);
    }
  }

  void forward(int query) {
    locate_samples(query);
    constexpr int kVectorsPerPass = kVectors ? kVectors : 1;
    for (int first = 0; first < get_vector_count(); first += kVectorsPerPass) {
      T sums[4][kVectorsPerPass] = {};  // a sum per corner keeps the additions independent
      for (const SampleBlock& block : blocks) {
        for (int lane = 0; lane < block.count; ++lane) {
          D2Q_UNROLL
          for (int corner = 0; corner < 4; ++corner) {
            const T* value = &values[block.tokens[corner][lane] + first];
            for (int v = 0; v < kVectorsPerPass; ++v)
              sums[corner][v] += block.weights[corner][lane] * value[v];
          }
        }
      }
      for (int v = 0; v < kVectorsPerPass; ++v)
        row[first + v] = sums[0][v] + sums[1][v] + sums[2][v] + sums[3][v];
    }
    store_channels(row.data(),
                   static_cast<Storage*>(args.output) + get_query_head_index(query) * args.channels);
  }

  void backward() {
    std::vector<T> gradients(values.size());
    for (int query = 0; query < args.queries; ++query) {
      locate_samples(query);
      load_channels(static_cast<const Storage*>(args.output) + get_query_head_index(query) * args.channels,
                    row.data());
      for (SampleBlock& block : blocks) scatter_gradients(block, row.data(), gradients.data());
      write_sample_gradients(static_cast<Storage*>(args.samples_gradient) +
                             get_query_head_index(query) * sample_count * 3);
    }
    for (int token = 0; token < args.tokens; ++token) {
      store_channels(&gradients[size_t(token) * get_vector_count()],
                     static_cast<Storage*>(args.values_gradient) + get_token_offset(token));
    }
  }

 private:
  D2Q_INLINE void scatter_gradients(SampleBlock& block, const T* __restrict__ output_gradient,
                                    T* __restrict__ gradients) const {
    const T* __restrict__ packed = values.data();
    for (int lane = 0; lane < block.count; ++lane) {
      D2Q_UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        const auto token = block.tokens[corner][lane];
        const Real weight = block.weights[corner][lane];
        T products{};
        for (int v = 0; v < get_vector_count(); ++v) {
          products += packed[token + v] * output_gradient[v];
          gradients[token + v] += weight * output_gradient[v];
        }
        reinterpret_cast<Real*>(&block.dots[corner])[lane] = sum_lanes(products);
      }
    }
  }

  D2Q_INLINE void write_sample_gradients(Storage* __restrict__ gradients) {
    T weighted{};
    for (const SampleBlock& block : blocks) {
      for (int corner = 0; corner < 4; ++corner) weighted += block.weights[corner] * block.dots[corner];
    }
    const Real mean = sum_lanes(weighted);
    for (const SampleBlock& block : blocks) {
      const Bilinear<T> bilinear(block.frame, block.dx, block.dy, block.width, block.height);
      T grad_dx, grad_dy;
      const T grad_logit =
          block.attention * (bilinear.backward(block.frame, block.dots, grad_dx, grad_dy) - mean);
      grad_dx *= block.attention, grad_dy *= block.attention;
      for (int lane = 0; lane < block.count; ++lane, gradients += 3) {
        gradients[0] = grad_dx[lane], gradients[1] = grad_dy[lane], gradients[2] = grad_logit[lane];
      }
    }
  }
};

// Calls run(pointer) with a null pointer to the Head type that matches the arguments.
template <class Storage, class Run>
void dispatch_vector_count(const AttentionArgs& args, Run run) {
  switch (ceil_div(args.channels * sizeof(float), kVectorBytes)) {
    case 1: return run(static_cast<Head<Storage, 1>*>(nullptr));
    case 2: return run(static_cast<Head<Storage, 2>*>(nullptr));
    default: return run(static_cast<Head<Storage, 0>*>(nullptr));
  }
}

template <class Run>
void dispatch_head_type(const AttentionArgs& args, Run run) {
  switch (args.dtype) {
    case Dtype::f64: return run(static_cast<Head<double, 0>*>(nullptr));
    case Dtype::f32: return dispatch_vector_count<float>(args, run);
    case Dtype::f16: return run(static_cast<Head<torch::headeronly::Half, 0>*>(nullptr));
    case Dtype::bf16: return dispatch_vector_count<torch::headeronly::BFloat16>(args, run);
  }
}

}  // namespace

void attention_forward(const AttentionArgs& args, void*) {
  dispatch_head_type(args, [&](auto* type) {
    parallel_for(0, int64_t{args.batch} * args.heads * args.queries, 256, [&](int64_t begin, int64_t end) {
      std::remove_pointer_t<decltype(type)> head(args);
      for (int64_t i = begin; i < end; ++i) {
        head.load_head(i / args.queries);
        head.forward(i % args.queries);
      }
    });
  });
}

// A head belongs to one thread, so there are no atomics and the result does not depend on the thread count.
void attention_backward(const AttentionArgs& args, void*) {
  dispatch_head_type(args, [&](auto* type) {
    parallel_for(0, args.batch * args.heads, 1, [&](int64_t begin, int64_t end) {
      std::remove_pointer_t<decltype(type)> head(args);
      for (int64_t i = begin; i < end; ++i) {
        head.load_head(i);
        head.backward();
      }
    });
  });
}

}  // namespace d2q::cpu
