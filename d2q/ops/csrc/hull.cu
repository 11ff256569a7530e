// Hull overlap on the GPU: one thread per pair.
#include "hull.h"
#include "kernels.h"
#include "launch.cuh"

namespace d2q::gpu {
namespace {

template <class Real, int K>
__device__ Hull<Real, K> load_points(const void* sets, int64_t index, int count) {
  const Point<Real>* points = static_cast<const Point<Real>*>(sets) + index * count;
  Hull<Real, K> hull;
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) hull.points[k] = points[k < count ? k : 0];
  return hull;
}

template <class Real, int K>
struct Workspace {
  Hull<Real, kCorners>* boxes;
  Hull<Real, K>* sets;

  __device__ explicit Workspace(const HullArgs& args)
      : boxes(static_cast<Hull<Real, kCorners>*>(args.workspace)),
        sets(reinterpret_cast<Hull<Real, K>*>(boxes + args.batch * args.boxes)) {}
};

template <class Real, int K>
__global__ void build_hulls(HullArgs args) {
  const Workspace<Real, K> hulls(args);
  const int64_t i = get_thread_index(), box = i - args.batch * args.sets;
  if (box < 0) {
    auto hull = load_points<Real, K>(args.points, i, args.points_per_set);
    build_hull(hull);
    hulls.sets[i] = hull;
  } else if (box < args.batch * args.boxes) {
    auto hull = load_points<Real, kCorners>(args.corners, box, kCorners);
    build_hull(hull);
    hulls.boxes[box] = hull;
  }
}

// A thread keeps its set's hull in registers for `kBoxesPerThread` boxes. All threads of a warp read
// the same box.
template <class Real, int K, int kBoxesPerThread>
__global__ void pairwise_overlap_kernel(HullArgs args) {
  const Workspace<Real, K> hulls(args);
  const int64_t chunks = (args.boxes + kBoxesPerThread - 1) / kBoxesPerThread;
  const int64_t set = get_thread_index() % args.sets, chunk = get_thread_index() / args.sets,
                image = chunk / chunks;
  if (image >= args.batch) return;
  const Hull<Real, K> hull = hulls.sets[image * args.sets + set];
  const int64_t first = chunk % chunks * kBoxesPerThread,
                end = clamp_max(first + kBoxesPerThread, args.boxes);
  for (int64_t box = image * args.boxes + first; box < image * args.boxes + end; ++box) {
    const Hull<Real, kCorners> corners = hulls.boxes[box];
    static_cast<Real*>(args.values)[box * args.sets + set] = compute_overlap(hull, corners, args.generalized);
  }
}

template <class Real, int K>
__global__ void aligned_overlap_kernel(HullArgs args) {
  const int64_t i = get_thread_index();
  if (i >= args.sets) return;
  auto set = load_points<Real, K>(args.points, i, args.points_per_set);
  auto box = load_points<Real, kCorners>(args.corners, i, kCorners);
  Point<Real> gradient[K];
  static_cast<Real*>(args.values)[i] = compute_overlap_with_gradient(set, box, args.generalized, gradient);
  D2Q_UNROLL
  for (int k = 0; k < K; ++k) {
    if (k < args.points_per_set)
      static_cast<Point<Real>*>(args.gradients)[i * args.points_per_set + k] = gradient[k];
  }
}

template <class Real, int K>
void compute_pairwise(const HullArgs& args, void* stream) {
  constexpr int kBoxesPerThread = 4;
  launch(build_hulls<Real, K>, args, args.batch * (args.sets + args.boxes), stream);
  launch(pairwise_overlap_kernel<Real, K, kBoxesPerThread>, args,
         args.batch * args.sets * ((args.boxes + kBoxesPerThread - 1) / kBoxesPerThread), stream);
}

}  // namespace

void hull_pairwise(const HullArgs& args, void* stream) {
  dispatch_capacity(args.points_per_set, [&](auto capacity) {
    constexpr int K = decltype(capacity)::value;
    args.dtype == Dtype::f64 ? compute_pairwise<double, K>(args, stream)
                             : compute_pairwise<float, K>(args, stream);
  });
}

void hull_aligned(const HullArgs& args, void* stream) {
  dispatch_capacity(args.points_per_set, [&](auto capacity) {
    constexpr int K = decltype(capacity)::value;
    launch(args.dtype == Dtype::f64 ? aligned_overlap_kernel<double, K> : aligned_overlap_kernel<float, K>,
           args, args.sets, stream);
  });
}

}  // namespace d2q::gpu
