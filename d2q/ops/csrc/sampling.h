// Bilinear sampling for deformable attention, and its gradient with respect to the offset.
#pragma once

#include "lanes.h"

namespace d2q {

// The four pixels around a position, in the order top left, top right, bottom left, bottom right.
// As in grid_sample, pixel centers are at half-integers and the feature map is zero-padded.
template <class T>
struct Bilinear {
  using Index = IntOf<T>;
  Index column, row;         // of the bottom right pixel: from 0 to width + 1 and height + 1
  T fraction_x, fraction_y;  // the weights of the right column and of the bottom row
  T weights_x[2], weights_y[2], has_column[2], has_row[2];
  Index columns[2], rows[2];

  // `frame` is the 2 x 3 affine map from an offset to this level's pixels.
  D2Q_INLINE Bilinear(const T (&frame)[6], T dx, T dy, Index width, Index height) {
    locate_on_axis(frame[0] * dx + frame[1] * dy + frame[2], width, column, fraction_x, weights_x, has_column,
                   columns);
    locate_on_axis(frame[3] * dx + frame[4] * dy + frame[5], height, row, fraction_y, weights_y, has_row,
                   rows);
    rows[0] *= width;
    rows[1] *= width;
  }

  D2Q_INLINE Index pixel(int corner) const { return rows[corner / 2] + columns[corner % 2]; }
  D2Q_INLINE T weight(int corner) const { return weights_y[corner / 2] * weights_x[corner % 2]; }
  D2Q_INLINE auto intersects_map() const {
    return (has_column[0] + has_column[1]) * (has_row[0] + has_row[1]) > T{};
  }

  // Interpolates `dots`, each corner's dot product with the output gradient. Returns the result, and writes
  // its partial derivatives with respect to the offset.
  D2Q_INLINE T backward(const T (&frame)[6], const T (&dots)[4], T& grad_dx, T& grad_dy) const {
    T attention_gradient{}, grad_x{}, grad_y{};
    D2Q_UNROLL
    for (int corner = 0; corner < 4; ++corner) {
      const int i = corner % 2, j = corner / 2;
      attention_gradient += weight(corner) * dots[corner];
      grad_x += (i ? has_column[i] : -has_column[i]) * weights_y[j] * dots[corner];
      grad_y += (j ? has_row[j] : -has_row[j]) * weights_x[i] * dots[corner];
    }
    grad_dx = frame[0] * grad_x + frame[3] * grad_y;
    grad_dy = frame[1] * grad_x + frame[4] * grad_y;
    return attention_gradient;
  }

 private:
  static D2Q_INLINE void locate_on_axis(T position, Index length, Index& upper_index, T& fraction,
                                        T (&weights)[2], T (&inside)[2], Index (&pixels)[2]) {
    const T one = splat<T>(1), shifted = position + splat<T>(0.5), limit = convert<T>(length) + one;
    const T clamped = clamp(shifted, T{}, limit);  // NaN is clamped too, so indices stay in bounds
    upper_index = convert<Index>(clamped);
    fraction = clamped - convert<T>(upper_index);
    D2Q_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Index pixel = upper_index + splat<Index>(side - 1);
      inside[side] = ((pixel >= Index{}) & (pixel < length) & (shifted >= T{})) ? one : T{};
      weights[side] = inside[side] * (side ? fraction : one - fraction);
      pixels[side] = clamp(pixel, Index{}, length - splat<Index>(1));
    }
  }
};

}  // namespace d2q
