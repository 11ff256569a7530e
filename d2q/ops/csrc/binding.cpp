// Checks tensors, allocates outputs and passes pointers to a device's kernels. The schemas are in Python.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <climits>
#include <tuple>
#include <vector>

#include "kernels.h"

namespace d2q {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::new_empty;
using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

#ifdef USE_CUDA
template <class Kernel, class Args>
void run_on_gpu(Kernel kernel, const Args& args, const Tensor& reference) {
  const torch::stable::accelerator::DeviceGuard guard(reference.get_device_index());
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(reference.get_device_index(), &stream));
  kernel(args, stream);
}
#define D2Q_RUN(kernel, args, reference) \
  (reference.is_cuda() ? run_on_gpu(gpu::kernel, args, reference) : cpu::kernel(args, nullptr))
#else
#define D2Q_RUN(kernel, args, reference) cpu::kernel(args, nullptr)
#endif

Dtype get_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Double: return Dtype::f64;
    case ScalarType::Float: return Dtype::f32;
    case ScalarType::Half: return Dtype::f16;
    case ScalarType::BFloat16: return Dtype::bf16;
    default: throw std::invalid_argument("expected a floating-point tensor");
  }
}

// Checks a tensor's shape (-1 matches any size), dtype and device, and makes it contiguous and aligned.
void prepare_tensor(Tensor& tensor, const char* name, const Sizes& shape, ScalarType type,
                    const Tensor& reference) {
  STD_TORCH_CHECK(tensor.dim() == int64_t(shape.size()), name, " must have ", shape.size(), " dimensions");
  for (size_t i = 0; i < shape.size(); ++i) {
    STD_TORCH_CHECK(shape[i] < 0 || tensor.size(i) == shape[i], name, ": dimension ", i, " must be ",
                    shape[i], ", not ", tensor.size(i));
  }
  STD_TORCH_CHECK(tensor.scalar_type() == type, name, " has the wrong dtype");
  STD_TORCH_CHECK(
      tensor.is_cuda() == reference.is_cuda() && tensor.get_device_index() == reference.get_device_index(),
      name, " is on another device");
  if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
  if (reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16) tensor = torch::stable::clone(tensor);
}

HullArgs build_hull_args(const Tensor& points, const Tensor& corners, bool generalized) {
  HullArgs args{get_dtype(points), generalized};
  args.points_per_set = points.size(points.dim() - 2);
  STD_TORCH_CHECK(args.dtype == Dtype::f32 || args.dtype == Dtype::f64, "points must be fp32 or fp64");
  STD_TORCH_CHECK(args.points_per_set >= 3 && args.points_per_set <= 16, "a set must have 3 to 16 points");
  args.points = points.data_ptr(), args.corners = corners.data_ptr();
  return args;
}

Tensor hull_pairwise(Tensor points, Tensor corners, bool generalized) {
  prepare_tensor(points, "points", {-1, -1, -1, 2}, points.scalar_type(), points);
  prepare_tensor(corners, "polygons", {points.size(0), -1, 4, 2}, points.scalar_type(), points);
  HullArgs args = build_hull_args(points, corners, generalized);
  args.batch = points.size(0), args.sets = points.size(1), args.boxes = corners.size(1);
  Tensor values = new_empty(points, {args.batch, args.boxes, args.sets});
  Tensor workspace = new_empty(
      points, {args.batch, args.sets * count_hull_scalars(16) + args.boxes * count_hull_scalars(4)});
  args.values = values.data_ptr(), args.workspace = workspace.data_ptr();
  if (values.numel()) D2Q_RUN(hull_pairwise, args, points);
  return values;
}

std::tuple<Tensor, Tensor> hull_aligned(Tensor points, Tensor corners, bool generalized) {
  prepare_tensor(points, "points", {-1, -1, 2}, points.scalar_type(), points);
  prepare_tensor(corners, "polygons", {points.size(0), 4, 2}, points.scalar_type(), points);
  HullArgs args = build_hull_args(points, corners, generalized);
  args.sets = points.size(0);
  Tensor values = new_empty(points, {args.sets}), gradients = new_empty(points, points.sizes());
  args.values = values.data_ptr(), args.gradients = gradients.data_ptr();
  D2Q_RUN(hull_aligned, args, points);
  return {values, gradients};
}

AttentionArgs build_attention_args(Tensor& values, Tensor& samples, Tensor& frames, const Sizes& shapes) {
  AttentionArgs args{get_dtype(values)};
  args.levels = shapes.size() / 2;
  prepare_tensor(values, "values", {-1, -1, -1, -1}, values.scalar_type(), values);
  prepare_tensor(samples, "samples", {values.size(0), -1, values.size(2), args.levels, -1, 3},
                 values.scalar_type(), values);
  prepare_tensor(frames, "frames", {-1, samples.size(1), args.levels, 2, 3},
                 args.dtype == Dtype::f64 ? ScalarType::Double : ScalarType::Float, values);
  args.batch = values.size(0), args.heads = values.size(2), args.channels = values.size(3);
  args.queries = samples.size(1), args.points = samples.size(4);
  STD_TORCH_CHECK(frames.size(0) == 1 || frames.size(0) == args.batch,
                  "frames must be for one image or for each");
  STD_TORCH_CHECK(args.channels > 0 && args.channels % kChannelChunk == 0,
                  "a head's channels must be a multiple of ", kChannelChunk);
  STD_TORCH_CHECK(args.levels >= 1 && args.levels <= kMaxLevels, "there must be 1 to ", kMaxLevels,
                  " levels");
  STD_TORCH_CHECK(args.points >= 1 && args.levels * args.points <= kMaxSamples, "a head takes 1 to ",
                  kMaxSamples, " samples");
  STD_TORCH_CHECK(std::max({values.numel(), samples.numel(),
                            samples.numel() / (3 * args.levels * args.points) * args.channels}) < INT_MAX,
                  "the batch is too large for 32-bit indices");
  for (int level = 0; level < args.levels; ++level) {
    const int height = args.height[level] = shapes[2 * level],
              width = args.width[level] = shapes[2 * level + 1];
    STD_TORCH_CHECK(height > 0 && width > 0, "a level cannot be empty");
    args.first_token[level] = args.tokens, args.tokens += height * width;
    args.first_cell[level] = args.cells, args.cells += (height + 1) * (width + 1);
  }
  STD_TORCH_CHECK(args.tokens == values.size(1), "the levels hold ", args.tokens, " tokens, and values ",
                  values.size(1));
  args.frames_batch_stride = frames.size(0) == 1 ? 0 : int64_t{args.queries} * args.levels * 6;
  args.values = values.data_ptr(), args.samples = samples.data_ptr(), args.frames = frames.data_ptr();
  return args;
}

Tensor attention(Tensor values, Tensor samples, Tensor frames, Sizes shapes) {
  AttentionArgs args = build_attention_args(values, samples, frames, shapes);
  Tensor output = new_empty(values, {args.batch, args.queries, args.heads * args.channels});
  args.output = output.data_ptr();
  D2Q_RUN(attention_forward, args, values);
  return output;
}

std::tuple<Tensor, Tensor> attention_backward(Tensor gradient, Tensor values, Tensor samples, Tensor frames,
                                              Sizes shapes) {
  AttentionArgs args = build_attention_args(values, samples, frames, shapes);
  prepare_tensor(gradient, "gradient", {args.batch, args.queries, args.heads * args.channels},
                 values.scalar_type(), values);
  Tensor values_gradient = new_empty(values, values.sizes()),
         samples_gradient = new_empty(samples, samples.sizes());
  Tensor cell_list_heads = new_empty(values, {args.batch, args.heads, args.cells}, ScalarType::Int);
  Tensor list_nodes = new_empty(frames, {samples.numel() / 3, 4});
  args.output = gradient.data_ptr(), args.list_nodes = list_nodes.data_ptr();
  args.values_gradient = values_gradient.data_ptr(), args.samples_gradient = samples_gradient.data_ptr();
  args.cell_list_heads = static_cast<int*>(cell_list_heads.data_ptr());
  D2Q_RUN(attention_backward, args, values);
  return {values_gradient, samples_gradient};
}

Tensor assign(Tensor cost, Tensor counts, Sizes group_sizes) {
  prepare_tensor(cost, "cost", {-1, -1, -1}, ScalarType::Float, cost);
  prepare_tensor(counts, "counts", {cost.size(0)}, ScalarType::Long, cost);
  AssignmentArgs args{int(cost.size(0)), int(cost.size(1)), int(cost.size(2)), int(group_sizes.size()),
                      int(cost.size(1))};
  STD_TORCH_CHECK(args.groups <= kMaxGroups, "there can be at most ", kMaxGroups, " groups");
  for (int group = 0; group < args.groups; ++group) {
    STD_TORCH_CHECK(group_sizes[group] >= 0, "a group's size cannot be negative");
    args.starts[group + 1] = args.starts[group] + group_sizes[group];
    args.max_size = std::max<int>(args.max_size, group_sizes[group]);
  }
  STD_TORCH_CHECK(args.starts[args.groups] == args.queries, "the groups must add up to the queries");
  Tensor matches = new_empty(counts, {args.batch, args.groups, args.targets});
  Tensor workspace =
      new_empty(cost, {args.batch, args.groups, args.max_size, kAssignmentDoubles}, ScalarType::Double);
  args.cost = static_cast<const float*>(cost.data_ptr()),
  args.counts = static_cast<const int64_t*>(counts.data_ptr());
  args.matches = static_cast<int64_t*>(matches.data_ptr()),
  args.workspace = static_cast<double*>(workspace.data_ptr());
  D2Q_RUN(assign, args, cost);
  return matches;
}

template <class Library>
void register_kernels(Library& library) {
  library.impl("hull_pairwise", TORCH_BOX(&hull_pairwise));
  library.impl("hull_aligned", TORCH_BOX(&hull_aligned));
  library.impl("attention", TORCH_BOX(&attention));
  library.impl("attention_backward", TORCH_BOX(&attention_backward));
  library.impl("assign", TORCH_BOX(&assign));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(d2q, CPU, library) { register_kernels(library); }
#ifdef USE_CUDA
STABLE_TORCH_LIBRARY_IMPL(d2q, CUDA, library) { register_kernels(library); }
#endif

}  // namespace d2q
