// The distance bias of the decoder's self-attention in one pass, for fp32 inference on the CPU.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <cmath>
#include <tuple>

#include "simd.h"

namespace d2q::cpu {
namespace {

using torch::stable::Tensor;

constexpr int kFields = 7;

// ln x for a finite x >= 1, to fp32's precision. Unlike std::log, it vectorizes.
D2Q_INLINE float compute_log(float x) {
  constexpr int32_t kSqrtHalfBits = 0x3f3504f3;
  int32_t bits;
  std::memcpy(&bits, &x, sizeof(x));
  const int32_t exponent = ((bits & 0x7fffffff) - kSqrtHalfBits) >> 23;
  bits -= exponent * (1 << 23);
  float mantissa;  // from sqrt(1/2) to sqrt(2)
  std::memcpy(&mantissa, &bits, sizeof(x));
  const float s = (mantissa - 1) / (mantissa + 1), t = s * s;  // ln(mantissa) = 2 atanh(s)
  return exponent * 0.69314718f + s * (2 + t * (2.0f / 3 + t * (2.0f / 5 + t * (2.0f / 7))));
}

// Writes row i of the bias, and returns the minimum of `limit` and the distances of the boxes before i.
float compute_row(const float* fields, int64_t count, int64_t i, float scale, float limit,
                  float* __restrict__ bias) {
  const float *x = fields, *y = x + count, *log_areas = y + count, *axes = log_areas + count + i;
  const float ux = axes[0], uy = axes[count], vx = axes[2 * count], vy = axes[3 * count];
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) {
    const float dx = x[j] - x[i], dy = y[j] - y[i], u = ux * dx + uy * dy, v = vx * dx + vy * dy;
    bias[j] = u * u + v * v + std::fabs(log_areas[j] - log_areas[i]);
  }
#pragma omp simd reduction(min : limit)
  for (int64_t j = 0; j < i; ++j) limit = bias[j] < limit ? bias[j] : limit;
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) bias[j] = scale * compute_log(bias[j] + 1);
  return limit;
}

std::tuple<Tensor, Tensor> distance_bias(Tensor fields, double scale, double limit) {
  STD_TORCH_CHECK(fields.scalar_type() == torch::headeronly::ScalarType::Float && fields.is_contiguous() &&
                      fields.dim() == 3 && fields.size(1) == kFields,
                  "fields must be a contiguous fp32 tensor [B, ", kFields, ", N]");
  const int64_t batch = fields.size(0), count = fields.size(2);
  Tensor bias = torch::stable::new_empty(fields, {batch, count, count}),
         min_distances = torch::stable::new_empty(fields, {batch, count});
  const float* const input = static_cast<const float*>(fields.data_ptr());
  float *const rows = static_cast<float*>(bias.data_ptr()), *const minima =
                                                                static_cast<float*>(min_distances.data_ptr());
  parallel_for(0, batch * count, 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* image = input + row / count * kFields * count;
      minima[row] = compute_row(image, count, row % count, scale, limit, rows + row * count);
    }
  });
  return {bias, min_distances};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(d2q, CPU, library) { library.impl("distance_bias", TORCH_BOX(&distance_bias)); }

}  // namespace d2q::cpu
