// The CPU's vector type, as wide as the instruction set that the ops were built for.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <cstring>

#include "lanes.h"

namespace d2q {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class Real>
struct VectorType {
  typedef Real type __attribute__((vector_size(kVectorBytes)));
};
template <class Real>
using Vector = typename VectorType<Real>::type;

// Horizontal reduction: combines the upper and lower halves of the lanes until one lane is left.
template <class Real, int kBytes = kVectorBytes, class T, class Combine>
D2Q_INLINE Real reduce_lanes(T lanes, Combine combine) {
  if constexpr (kBytes == 2 * sizeof(Real)) {
    return combine(Real{lanes[0]}, Real{lanes[1]});
  } else {
    typedef Real Half __attribute__((vector_size(kBytes / 2)));
    Half halves[2];
    std::memcpy(halves, &lanes, kBytes);
    return reduce_lanes<Real, kBytes / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <class T>
D2Q_INLINE ScalarOf<T> sum_lanes(T lanes) {
  return reduce_lanes<ScalarOf<T>>(lanes, [](auto a, auto b) { return a + b; });
}

template <class T>
D2Q_INLINE ScalarOf<T> max_lane(T lanes) {
  return reduce_lanes<ScalarOf<T>>(lanes, [](auto a, auto b) { return clamp_min(a, b); });
}

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

using torch::stable::parallel_for;

}  // namespace d2q
