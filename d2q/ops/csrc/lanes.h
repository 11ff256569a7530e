// Lets one branch-free algorithm run on a scalar (a GPU thread) or on a SIMD vector (a CPU core).
// Comparisons give masks, `mask ? a : b` selects, and `&` and `|` combine masks, for both kinds.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define D2Q_INLINE __host__ __device__ __forceinline__
#define D2Q_UNROLL _Pragma("unroll")
#else
#define D2Q_INLINE inline __attribute__((always_inline))
#define D2Q_UNROLL _Pragma("GCC unroll 16")
#endif

namespace d2q {

template <class T>
constexpr bool is_scalar = std::is_arithmetic_v<T>;

template <class T, bool = is_scalar<T>>
struct LaneTraits {
  using Scalar = T;
  using Int = int;
};

template <class T>
struct LaneTraits<T, false> {
  using Scalar = std::decay_t<decltype(std::declval<T>()[0])>;
  using Int = decltype(std::declval<T>() < std::declval<T>());
};

template <class T>
using ScalarOf = typename LaneTraits<T>::Scalar;
template <class T>
using IntOf = typename LaneTraits<T>::Int;
template <class T>
constexpr int lane_count = sizeof(T) / sizeof(ScalarOf<T>);

template <class T, class Number>
D2Q_INLINE T splat(Number value) {
  return static_cast<ScalarOf<T>>(value) - T{};
}

template <class To, class From>
D2Q_INLINE To convert(From value) {
  if constexpr (is_scalar<From>) {
    return static_cast<To>(value);
  } else {
#ifndef __CUDACC__
    return __builtin_convertvector(value, To);
#endif
  }
}

template <class Mask>
D2Q_INLINE bool any(Mask mask) {
  if constexpr (is_scalar<Mask>) {
    return mask;
  } else {
    ScalarOf<Mask> bits = 0;
    for (int lane = 0; lane < lane_count<Mask>; ++lane) bits |= mask[lane];
    return bits;
  }
}

// Each of these returns its bound when the first argument is NaN.
template <class T>
D2Q_INLINE T clamp_max(T value, T bound) {
  return value < bound ? value : bound;
}

template <class T>
D2Q_INLINE T clamp_min(T value, T bound) {
  return value > bound ? value : bound;
}

template <class T>
D2Q_INLINE T clamp(T value, T low, T high) {
  return clamp_max(clamp_min(value, low), high);
}

// Accurate to 2 ULP, and several times faster on a GPU than an exact division.
template <class T>
D2Q_INLINE T divide_fast(T dividend, T divisor) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<T, float>) return __fdividef(dividend, divisor);
#endif
  return dividend / divisor;
}

template <class T>
D2Q_INLINE T absolute_value(T value) {
  return clamp_min(value, -value);
}

}  // namespace d2q
