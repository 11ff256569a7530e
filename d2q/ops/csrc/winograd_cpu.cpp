// A 3 x 3 convolution by Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016), for fp32 inference on the CPU. It
// needs a quarter of the multiplications. Vectors run along the channels, which are the last dimension.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <memory>

#include "simd.h"

namespace d2q::cpu {
namespace {

using torch::stable::Tensor;
using T = Vector<float>;

constexpr int kLanes = lane_count<T>;
constexpr int kOutputSide = 4, kInputSide = 6, kFrequencies = kInputSide * kInputSide;
constexpr int kStripChannels = 16, kStripVectors = kStripChannels / kLanes;
constexpr int kStripPatches = 12 / kStripVectors;  // 12 accumulators fit in the registers
constexpr int kBlockPatches = 24;                  // their transforms stay in the L2 cache

D2Q_INLINE T load_vector(const float* from) {
  T vector;
  std::memcpy(&vector, from, sizeof(T));
  return vector;
}

D2Q_INLINE void store_vector(T vector, float* to) { std::memcpy(to, &vector, sizeof(T)); }

// B^T d, for the interpolation points 0, 1, -1, 2, -2 and infinity. Calls write(index, result).
template <class Read, class Write>
D2Q_INLINE void transform_input_line(Read read, Write write) {
  const T d0 = read(0), d1 = read(1), d2 = read(2), d3 = read(3), d4 = read(4), d5 = read(5);
  const T even = d4 - 4.0f * d2, odd = d3 - 4.0f * d1, wide_even = d4 - d2, wide_odd = d3 - d1;
  write(0, 4.0f * d0 - 5.0f * d2 + d4), write(5, 4.0f * d1 - 5.0f * d3 + d5);
  write(1, even + odd), write(2, even - odd);
  write(3, wide_even + 2.0f * wide_odd), write(4, wide_even - 2.0f * wide_odd);
}

// A^T m, for the same points.
template <class Read, class Write>
D2Q_INLINE void transform_output_line(Read read, Write write) {
  const T m1 = read(1), m2 = read(2), m3 = read(3), m4 = read(4);
  const T sum = m1 + m2, difference = m1 - m2, wide_sum = m3 + m4, wide_difference = m3 - m4;
  write(0, read(0) + sum + wide_sum), write(1, difference + 2.0f * wide_difference);
  write(2, sum + 4.0f * wide_sum), write(3, difference + 8.0f * wide_difference + read(5));
}

struct Convolution {
  const float *input, *filters, *bias;
  float* output;
  int64_t height, width, in_channels, out_channels;

  // The extra cache line keeps the frequencies from mapping to one cache set.
  static int64_t get_frequency_stride(int64_t channels) { return kBlockPatches * channels + 16; }

  // The pixel indices of the kSide x kSide square that starts `margin` before a patch; -1 outside the image.
  template <int kSide>
  D2Q_INLINE void locate_pixels(int64_t patch, int margin, int64_t (&pixels)[kSide][kSide]) const {
    const int64_t columns = ceil_div(width, kOutputSide), rows = ceil_div(height, kOutputSide);
    const int64_t image = patch / (rows * columns), left = patch % columns * kOutputSide - margin,
                  top = patch / columns % rows * kOutputSide - margin;
    for (int64_t y = top; y < top + kSide; ++y) {
      for (int64_t x = left; x < left + kSide; ++x) {
        const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
        pixels[y - top][x - left] = is_inside ? (image * height + y) * width + x : -1;
      }
    }
  }

  void transform_input(int64_t patch, const float* zeros, float* transformed) const {
    const int64_t stride = get_frequency_stride(in_channels);
    int64_t pixels[kInputSide][kInputSide];
    const float* sources[kInputSide][kInputSide];
    locate_pixels(patch, 1, pixels);
    for (int y = 0; y < kInputSide; ++y) {
      for (int x = 0; x < kInputSide; ++x)
        sources[y][x] = pixels[y][x] < 0 ? zeros : input + pixels[y][x] * in_channels;
    }
    for (int64_t c = 0, count = in_channels; c < count; c += kLanes) {
      T lines[kInputSide][kInputSide];
      for (int y = 0; y < kInputSide; ++y) {
        transform_input_line([&](int x) { return load_vector(sources[y][x] + c); },
                             [&](int x, T value) { lines[y][x] = value; });
      }
      for (int x = 0; x < kInputSide; ++x) {
        transform_input_line(
            [&](int y) { return lines[y][x]; },
            [&](int y, T value) { store_vector(value, transformed + (y * kInputSide + x) * stride + c); });
      }
    }
  }

  // [kStripPatches, in_channels] times [in_channels, kStripChannels].
  D2Q_INLINE void multiply_strip(const float* patches, const float* strip, float* products) const {
    const int64_t depth = in_channels, stride = out_channels;
    T sums[kStripPatches][kStripVectors] = {};
    for (int64_t c = 0; c < depth; ++c) {
      T weights[kStripVectors];
      D2Q_UNROLL
      for (int v = 0; v < kStripVectors; ++v)
        weights[v] = load_vector(strip + c * kStripChannels + v * kLanes);
      D2Q_UNROLL
      for (int p = 0; p < kStripPatches; ++p) {
        D2Q_UNROLL
        for (int v = 0; v < kStripVectors; ++v) sums[p][v] += patches[p * depth + c] * weights[v];
      }
    }
    D2Q_UNROLL
    for (int p = 0; p < kStripPatches; ++p) {
      D2Q_UNROLL
      for (int v = 0; v < kStripVectors; ++v) store_vector(sums[p][v], products + p * stride + v * kLanes);
    }
  }

  void transform_output(int64_t patch, const float* products) const {
    const int64_t stride = get_frequency_stride(out_channels), count = out_channels;
    int64_t pixels[kOutputSide][kOutputSide];
    locate_pixels(patch, 0, pixels);
    for (int64_t c = 0; c < count; c += kLanes) {
      T lines[kOutputSide][kInputSide];
      for (int x = 0; x < kInputSide; ++x) {
        transform_output_line(
            [&](int y) { return load_vector(products + (y * kInputSide + x) * stride + c); },
            [&](int y, T value) { lines[y][x] = value; });
      }
      const T offset = load_vector(bias + c);
      float* const channel = output + c;
      for (int y = 0; y < kOutputSide; ++y) {
        transform_output_line([&](int x) { return lines[y][x]; },
                              [&](int x, T value) {
                                if (pixels[y][x] >= 0)
                                  store_vector(value + offset, channel + pixels[y][x] * count);
                              });
      }
    }
  }

  void run_patches(int64_t begin, int64_t end) const {
    const int64_t in_stride = get_frequency_stride(in_channels),
                  out_stride = get_frequency_stride(out_channels);
    // Zeroed: the first channels are the padding, and the last strip can read patches that were not written.
    const auto workspace =
        std::make_unique<T[]>((in_channels + kFrequencies * (in_stride + out_stride)) / kLanes);
    float* const zeros = reinterpret_cast<float*>(workspace.get());
    float *const transformed = zeros + in_channels, *const products = transformed + kFrequencies * in_stride;
    for (int64_t first = begin; first < end; first += kBlockPatches) {
      const int count = std::min<int64_t>(kBlockPatches, end - first);
      for (int p = 0; p < count; ++p) transform_input(first + p, zeros, transformed + p * in_channels);
      for (int f = 0; f < kFrequencies; ++f) {
        for (int64_t c = 0; c < out_channels; c += kStripChannels) {
          for (int p = 0; p < count; p += kStripPatches) {
            multiply_strip(transformed + f * in_stride + p * in_channels,
                           filters + (f * out_channels + c) * in_channels,
                           products + f * out_stride + p * out_channels + c);
          }
        }
      }
      for (int p = 0; p < count; ++p) transform_output(first + p, products + p * out_channels);
    }
  }
};

// input [B, H, W, C], filters [36, K / 16, C, 16] and bias [K] give [B, H, W, K].
Tensor convolve_winograd(Tensor input, Tensor filters, Tensor bias) {
  for (const Tensor& tensor : {input, filters, bias}) {
    STD_TORCH_CHECK(tensor.scalar_type() == torch::headeronly::ScalarType::Float && tensor.is_contiguous(),
                    "input, filters and bias must be contiguous fp32 tensors");
  }
  STD_TORCH_CHECK(input.dim() == 4 && input.size(3) % kStripChannels == 0,
                  "input must have 4 dimensions, and a multiple of ", kStripChannels, " channels");
  STD_TORCH_CHECK(filters.dim() == 4 && filters.size(0) == kFrequencies && filters.size(2) == input.size(3) &&
                      filters.size(3) == kStripChannels && filters.size(1) * kStripChannels == bias.numel(),
                  "filters must match the channels of input and bias");
  const int64_t batch = input.size(0), height = input.size(1), width = input.size(2);
  Tensor output = torch::stable::new_empty(input, {batch, height, width, bias.numel()});
  const auto get_data = [](const Tensor& tensor) { return static_cast<float*>(tensor.data_ptr()); };
  const Convolution convolution{get_data(input), get_data(filters), get_data(bias), get_data(output), height,
                                width,           input.size(3),     bias.numel()};
  parallel_for(0, batch * ceil_div(height, kOutputSide) * ceil_div(width, kOutputSide), kBlockPatches,
               [&](int64_t begin, int64_t end) { convolution.run_patches(begin, end); });
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(d2q, CPU, library) {
  library.impl("convolve_winograd", TORCH_BOX(&convolve_winograd));
}

}  // namespace d2q::cpu
