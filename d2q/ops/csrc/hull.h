// IoU and GIoU of convex hulls, with the gradient. There is no sorting and no dynamic array indexing,
// so a GPU keeps all state in registers and a CPU runs one pair per SIMD lane.
#pragma once

#include "lanes.h"

namespace d2q {

constexpr int kCorners = 4;
constexpr double kMinArea = 1e-15;  // smaller areas count as zero, so inverse squares fit fp32

template <class T>
struct Point {
  T x, y;
  D2Q_INLINE Point operator-(const Point& other) const { return {x - other.x, y - other.y}; }
};

template <class T>
D2Q_INLINE T cross(const Point<T>& a, const Point<T>& b) {
  return a.x * b.y - a.y * b.x;
}

template <class Mask, class T>
D2Q_INLINE Point<T> select_point(Mask mask, const Point<T>& if_true, const Point<T>& if_false) {
  return {mask ? if_true.x : if_false.x, mask ? if_true.y : if_false.y};
}

template <class T>
D2Q_INLINE auto is_rightward(const Point<T>& edge_vector) {
  return (edge_vector.x > T{}) | ((edge_vector.x == T{}) & (edge_vector.y > T{}));
}

// Sort keys for gift wrapping: rightward edges by slope, then the vertical edge, then all others. Unlike
// cross products, slopes stay totally ordered under rounding, and can be computed independently.
constexpr double kVerticalKey = 1e37, kBackwardKey = 1e38;

template <class T>
D2Q_INLINE T compute_slope_key(const Point<T>& edge_vector) {
  const T vertical = splat<T>(kVerticalKey), backward = splat<T>(kBackwardKey);
  const T otherwise = edge_vector.x == T{} ? (edge_vector.y > T{} ? vertical : backward) : backward;
  return edge_vector.x > T{} ? clamp_max(divide_fast(edge_vector.y, edge_vector.x), vertical) : otherwise;
}

// Gift wrapping. Calls visit(from, to, from_index, to_index) for each edge and returns the area.
// Each of the two chains is monotone in x, so the loop terminates despite rounding errors and NaN.
// A lane that has finished visits zero-length edges.
template <class T, int K, class Visit>
D2Q_INLINE T trace_hull(const Point<T> (&points)[K], Visit visit) {
  using Index = IntOf<T>;
  Point<T> from = points[0];
  Index from_index{};
  D2Q_UNROLL
  for (int k = 1; k < K; ++k) {
    const auto is_further_left = is_rightward(from - points[k]);
    from = select_point(is_further_left, points[k], from);
    from_index = is_further_left ? splat<Index>(k) : from_index;
  }
  const Point<T> origin = from;
  T twice_area{};
  for (int direction = 1; direction >= -1; direction -= 2) {
    const T flip = splat<T>(direction);
    for (int edge = 1; edge < K; ++edge) {
      Point<T> to = from;
      Index to_index = from_index;
      T min_slope = splat<T>(kBackwardKey);
      D2Q_UNROLL
      for (int k = 0; k < K; ++k) {
        const T slope = compute_slope_key<T>({(points[k].x - from.x) * flip, (points[k].y - from.y) * flip});
        const auto is_better = slope < min_slope;
        min_slope = clamp_max(slope, min_slope);
        to = select_point(is_better, points[k], to);
        to_index = is_better ? splat<Index>(k) : to_index;
      }
      if (!any(to_index != from_index)) break;
      twice_area += cross(from - origin, to - from);
      visit(from, to, from_index, to_index);
      from = to;
      from_index = to_index;
    }
  }
  return clamp_min(twice_area, T{}) * splat<T>(0.5);
}

// A point set and its hull. Edge k runs from points[k] to next[k], and is empty for an interior point.
template <class T, int K>
struct Hull {
  Point<T> points[K], next[K], low, high;
  T area;  // NaN if any point is not finite
};

// Computes the edges, bounds and area from `hull.points`. `next_index` receives each edge's end point.
template <class T, int K>
D2Q_INLINE void build_hull(Hull<T, K>& hull, IntOf<T> (&next_index)[K]) {
  using Index = IntOf<T>;
  T nan_if_nonfinite{};
  hull.low = hull.high = hull.points[0];
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) {
    const Point<T> point = hull.next[k] = hull.points[k];
    next_index[k] = splat<Index>(k);
    hull.low = {clamp_max(point.x, hull.low.x), clamp_max(point.y, hull.low.y)};
    hull.high = {clamp_min(point.x, hull.high.x), clamp_min(point.y, hull.high.y)};
    nan_if_nonfinite += (point.x + point.y) * T{};
  }
  hull.area = nan_if_nonfinite +
              trace_hull(hull.points, [&](Point<T>, Point<T> to, Index from_index, Index to_index) {
                D2Q_UNROLL
                for (int k = 0; k < K; ++k) {
                  const auto starts_here = (from_index == splat<Index>(k)) & (to_index != from_index);
                  hull.next[k] = select_point(starts_here, to, hull.next[k]);
                  next_index[k] = starts_here ? to_index : next_index[k];
                }
              });
}

template <class T, int K>
D2Q_INLINE void build_hull(Hull<T, K>& hull) {
  IntOf<T> unused[K];
  build_hull(hull, unused);
}

// An edge as a function of x. `direction` is +1 if it runs to the right, else -1.
template <class T>
struct Edge {
  Point<T> start;
  T left, right, slope, direction;

  D2Q_INLINE Edge() {}
  D2Q_INLINE Edge(Point<T> from, Point<T> to) : start(from) {
    const T one = splat<T>(1), dx = to.x - from.x;
    left = clamp_max(from.x, to.x);
    right = clamp_min(from.x, to.x);
    slope = absolute_value(dx) > splat<T>(kMinArea) ? (to.y - from.y) / dx : T{};
    direction = dx > T{} ? one : -one;
  }
  D2Q_INLINE T evaluate_at(T x) const { return start.y + slope * (x - start.x); }
};

// The integral of the vertical distance between two edges, over the x that both cover.
template <class T>
D2Q_INLINE T integrate_distance(const Edge<T>& a, const Edge<T>& b) {
  const T left = clamp_min(a.left, b.left), right = clamp_max(a.right, b.right);
  const T first = a.evaluate_at(left) - b.evaluate_at(left),
          last = a.evaluate_at(right) - b.evaluate_at(right);
  const T sum = absolute_value(first) + absolute_value(last);
  const T twice_mean = first * last < T{} ? (first * first + last * last) / sum : sum;
  return right > left ? (right - left) * twice_mean * splat<T>(0.5) : T{};
}

// Intervals [a, A] and [b, B] intersect in a length of (|A - b| + |B - a| - |A - B| - |a - b|) / 2. Its
// integral over x is a signed sum over pairs of edges, and is continuous, so coincident and collinear edges
// need no special case.
template <class T, int K>
D2Q_INLINE T compute_intersection_area(const Hull<T, K>& set, const Hull<T, kCorners>& box) {
  const auto bounds_intersect = (set.low.x < box.high.x) & (box.low.x < set.high.x) &
                                (set.low.y < box.high.y) & (box.low.y < set.high.y);
  if (!any(bounds_intersect)) return T{};
  const Point<T> origin = box.points[0];  // fp32 loses precision far from the origin
  Edge<T> sides[kCorners];
  D2Q_UNROLL
  for (int c = 0; c < kCorners; ++c) sides[c] = Edge<T>(box.points[c] - origin, box.next[c] - origin);
  T total{};
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) {
    const Edge<T> edge(set.points[k] - origin, set.next[k] - origin);
    D2Q_UNROLL
    for (int c = 0; c < kCorners; ++c)
      total -= edge.direction * sides[c].direction * integrate_distance(edge, sides[c]);
  }
  return bounds_intersect ? clamp(total * splat<T>(0.5), T{}, clamp_max(set.area, box.area)) : T{};
}

// The area of the convex hull of both shapes. Indices from K on are the box's corners.
template <class T, int K, class Visit>
D2Q_INLINE T compute_enclosing_area(const Hull<T, K>& set, const Hull<T, kCorners>& box, Visit visit) {
  Point<T> all_points[K + kCorners];
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) all_points[k] = set.points[k];
  D2Q_UNROLL
  for (int c = 0; c < kCorners; ++c) all_points[K + c] = box.points[c];
  return trace_hull(all_points, visit);
}

template <class T>
D2Q_INLINE T invert_or_zero(T area) {
  return area > splat<T>(kMinArea) ? splat<T>(1) / area : T{};
}

// The areas in Eq. 4. `enclosing` is zero for IoU.
template <class T>
struct OverlapAreas {
  T intersection, union_area, enclosing;

  D2Q_INLINE T compute_iou() const {
    const T giou_penalty = clamp_min(enclosing - union_area, T{}) * invert_or_zero(enclosing);
    return intersection * invert_or_zero(union_area) - giou_penalty +
           union_area * T{};  // the last term propagates NaN
  }
};

template <class T, int K, class Visit>
D2Q_INLINE OverlapAreas<T> compute_areas(const Hull<T, K>& set, const Hull<T, kCorners>& box,
                                         bool generalized, Visit visit) {
  const T intersection = compute_intersection_area(set, box);
  return {intersection, set.area + box.area - intersection,
          generalized ? compute_enclosing_area(set, box, visit) : T{}};
}

template <class T, int K>
D2Q_INLINE T compute_overlap(const Hull<T, K>& set, const Hull<T, kCorners>& box, bool generalized) {
  if (!any(box.area == box.area)) return box.area;  // callers pad with NaN boxes
  return compute_areas(set, box, generalized, [](Point<T>, Point<T>, IntOf<T>, IntOf<T>) {}).compute_iou();
}

// The interval [begin, end] of t for which the edge `from + t * edge_vector` lies inside the box.
template <class T>
D2Q_INLINE void clip_edge(Point<T> from, Point<T> edge_vector, const Hull<T, kCorners>& box, T& begin,
                          T& end) {
  begin = T{};
  end = box.area > T{} ? splat<T>(1) : T{};
  D2Q_UNROLL
  for (int c = 0; c < kCorners; ++c) {
    const Point<T> side = box.next[c] - box.points[c];
    const T signed_distance = cross(side, from - box.points[c]),
            distance_derivative = cross(side, edge_vector),
            t_intersection = -signed_distance / distance_derivative;
    begin = distance_derivative > T{} ? clamp_min(t_intersection, begin) : begin;
    end = distance_derivative < T{} ? clamp_max(t_intersection, end) : end;
    end = ((distance_derivative == T{}) & (signed_distance < T{})) ? T{} : end;
  }
  begin = clamp_max(begin, splat<T>(1));
  end = clamp_min(end, begin);
}

// Adds `weight` times the outward normal of `edge_vector`, scaled by its length, to `gradient[index]`.
template <class T, int K>
D2Q_INLINE void add_outward_normal(Point<T> (&gradient)[K], IntOf<T> index, Point<T> edge_vector, T weight) {
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) {
    const T masked_weight = index == splat<IntOf<T>>(k) ? weight : T{};
    gradient[k].x += masked_weight * edge_vector.y;
    gradient[k].y -= masked_weight * edge_vector.x;
  }
}

// Only `points` of each hull must be set. The gradient of an area is the outward normal of each boundary
// edge, distributed to the edge's end points with the integrals of 1 - t and t as weights.
template <class T, int K>
D2Q_INLINE T compute_overlap_with_gradient(Hull<T, K>& set, Hull<T, kCorners>& box, bool generalized,
                                           Point<T> (&gradient)[K]) {
  using Index = IntOf<T>;
  const T half = splat<T>(0.5);
  Index next_index[K];
  build_hull(set, next_index);
  build_hull(box);
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) gradient[k] = {T{}, T{}};
  const OverlapAreas<T> areas =
      compute_areas(set, box, generalized, [&](Point<T> from, Point<T> to, Index a, Index b) {
        add_outward_normal(gradient, a, to - from, half);
        add_outward_normal(gradient, b, to - from, half);
      });

  const T inverse_union = invert_or_zero(areas.union_area),
          inverse_enclosing = invert_or_zero(areas.enclosing);
  const T grad_enclosing = -areas.union_area * inverse_enclosing * inverse_enclosing;
  const T grad_set = inverse_enclosing - areas.intersection * inverse_union * inverse_union,
          grad_intersection = inverse_union - grad_set;
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) gradient[k] = {gradient[k].x * grad_enclosing, gradient[k].y * grad_enclosing};
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) {
    const Point<T> edge_vector = set.next[k] - set.points[k];
    T begin, end;
    clip_edge(set.points[k], edge_vector, box, begin, end);
    const T end_weight = (end * end - begin * begin) * half;
    add_outward_normal(gradient, splat<Index>(k), edge_vector,
                       grad_set * half + grad_intersection * (end - begin - end_weight));
    add_outward_normal(gradient, next_index[k], edge_vector,
                       grad_set * half + grad_intersection * end_weight);
  }
  return areas.compute_iou();
}

// Calls run(capacity) with the smallest compiled size >= `count`. Padding repeats the first point.
template <class Run>
void dispatch_capacity(int count, Run run) {
  if (count <= 4) return run(std::integral_constant<int, 4>{});
  if (count <= 9) return run(std::integral_constant<int, 9>{});
  run(std::integral_constant<int, 16>{});
}

}  // namespace d2q
