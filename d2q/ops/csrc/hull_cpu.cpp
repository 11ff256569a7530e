// Hull overlap on the CPU: one point set per SIMD lane.
#include "hull.h"
#include "kernels.h"
#include "simd.h"

namespace d2q::cpu {
namespace {

// Loads consecutive sets into the lanes; lanes past `available` repeat the last one.
template <class T, int K>
void load_lanes(Hull<T, K>& hull, const ScalarOf<T>* sets, int count, int64_t available) {
  for (int lane = 0; lane < lane_count<T>; ++lane) {
    const auto* set = sets + clamp_max<int64_t>(lane, available - 1) * count * 2;
    for (int k = 0; k < K; ++k) {
      hull.points[k].x[lane] = set[k < count ? 2 * k : 0];
      hull.points[k].y[lane] = set[k < count ? 2 * k + 1 : 1];
    }
  }
}

template <class T, class Real>
Hull<T, kCorners> broadcast_hull(const Hull<Real, kCorners>& box) {
  const auto broadcast_point = [](Point<Real> point) {
    return Point<T>{splat<T>(point.x), splat<T>(point.y)};
  };
  Hull<T, kCorners> lanes;
  for (int c = 0; c < kCorners; ++c)
    lanes.points[c] = broadcast_point(box.points[c]), lanes.next[c] = broadcast_point(box.next[c]);
  lanes.low = broadcast_point(box.low), lanes.high = broadcast_point(box.high),
  lanes.area = splat<T>(box.area);
  return lanes;
}

template <class Real, int K>
void compute_pairwise(const HullArgs& args) {
  using T = Vector<Real>;
  constexpr int kLanes = lane_count<T>;
  auto* boxes = static_cast<Hull<Real, kCorners>*>(args.workspace);
  for (int64_t i = 0; i < args.batch * args.boxes; ++i) {
    std::memcpy(boxes[i].points, static_cast<const Point<Real>*>(args.corners) + i * kCorners,
                sizeof boxes->points);
    build_hull(boxes[i]);
  }
  const int64_t blocks = ceil_div(args.sets, kLanes);
  parallel_for(0, args.batch * blocks, ceil_div(64, args.boxes), [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      const int64_t image = block / blocks, first = block % blocks * kLanes, remaining = args.sets - first;
      Hull<T, K> sets;
      const auto* points =
          static_cast<const Real*>(args.points) + (image * args.sets + first) * args.points_per_set * 2;
      load_lanes(sets, points, args.points_per_set, remaining);
      build_hull(sets);
      for (int64_t box = image * args.boxes; box < (image + 1) * args.boxes; ++box) {
        const T values = compute_overlap(sets, broadcast_hull<T>(boxes[box]), args.generalized);
        std::memcpy(static_cast<Real*>(args.values) + box * args.sets + first, &values,
                    clamp_max<int64_t>(kLanes, remaining) * sizeof(Real));
      }
    }
  });
}

template <class Real, int K>
void compute_aligned(const HullArgs& args) {
  using T = Vector<Real>;
  constexpr int kLanes = lane_count<T>;
  const int count = args.points_per_set;
  parallel_for(0, ceil_div(args.sets, kLanes), 32, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * kLanes; first < end * kLanes; first += kLanes) {
      const int64_t remaining = args.sets - first;
      Hull<T, K> sets;
      Hull<T, kCorners> boxes;
      Point<T> gradient[K];
      load_lanes(sets, static_cast<const Real*>(args.points) + first * count * 2, count, remaining);
      load_lanes(boxes, static_cast<const Real*>(args.corners) + first * kCorners * 2, kCorners, remaining);
      const T values = compute_overlap_with_gradient(sets, boxes, args.generalized, gradient);
      for (int lane = 0; lane < clamp_max<int64_t>(kLanes, remaining); ++lane) {
        static_cast<Real*>(args.values)[first + lane] = values[lane];
        auto* gradients = static_cast<Point<Real>*>(args.gradients) + (first + lane) * count;
        for (int k = 0; k < count; ++k) gradients[k] = {gradient[k].x[lane], gradient[k].y[lane]};
      }
    }
  });
}

}  // namespace

void hull_pairwise(const HullArgs& args, void*) {
  dispatch_capacity(args.points_per_set, [&](auto capacity) {
    args.dtype == Dtype::f64 ? compute_pairwise<double, capacity()>(args)
                             : compute_pairwise<float, capacity()>(args);
  });
}

void hull_aligned(const HullArgs& args, void*) {
  dispatch_capacity(args.points_per_set, [&](auto capacity) {
    args.dtype == Dtype::f64 ? compute_aligned<double, capacity()>(args)
                             : compute_aligned<float, capacity()>(args);
  });
}

}  // namespace d2q::cpu
