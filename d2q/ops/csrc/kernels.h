// The interface that each device implements. Raw pointers only, so that nvcc needs no PyTorch header.
#pragma once

#include <cstdint>

namespace d2q {

enum class Dtype { f64, f32, f16, bf16 };

struct HullArgs {
  Dtype dtype;  // f32 or f64
  bool generalized;
  int64_t batch, sets, boxes;  // the aligned form reads only `sets`
  int points_per_set;
  const void *points, *corners;  // [batch, sets, points_per_set, 2] and [batch, boxes, 4, 2]
  void* values;                  // [batch, boxes, sets], or [sets] when aligned
  void* gradients;               // aligned: like points
  void* workspace;               // pairwise: one hull per set and per box
};

constexpr int count_hull_scalars(int capacity) { return 4 * capacity + 5; }

constexpr int kMaxLevels = 8;
constexpr int kMaxSamples = 64;   // levels times points
constexpr int kChannelChunk = 8;  // a head's channels come in multiples of this

struct AttentionArgs {
  Dtype dtype;  // frames and workspace are f64 if this is f64, and f32 otherwise
  int batch, tokens, queries, heads, channels, levels, points;
  int height[kMaxLevels], width[kMaxLevels], first_token[kMaxLevels];
  int64_t frames_batch_stride;  // 0 when all images share their frames
  const void* values;           // [batch, tokens, heads, channels]
  const void* samples;          // [batch, queries, heads, levels, points, 3]: dx, dy, logit
  const void* frames;           // [batch or 1, queries, levels, 2, 3]
  void* output;                 // [batch, queries, heads * channels]; backward reads its gradient here
  void *values_gradient, *samples_gradient;
  int cells, first_cell[kMaxLevels];  // each level has (height + 1) * (width + 1) cells between its pixels
  int* cell_list_heads;               // backward workspace: [batch, heads, cells]
  void* list_nodes;                   // backward workspace: four scalars per sample
};

constexpr int kMaxGroups = 32;
constexpr int kAssignmentDoubles = 5;  // workspace per row or column

struct AssignmentArgs {
  int batch, targets, queries, groups, max_size;  // max_size: max(targets, group sizes)
  int starts[kMaxGroups + 1];
  const float* cost;      // [batch, targets, queries]
  const int64_t* counts;  // [batch]
  int64_t* matches;       // [batch, groups, targets]
  double* workspace;      // [batch, groups, max_size, kAssignmentDoubles]
};

#define D2Q_DECLARE_KERNELS                                    \
  void hull_pairwise(const HullArgs&, void* stream);           \
  void hull_aligned(const HullArgs&, void* stream);            \
  void attention_forward(const AttentionArgs&, void* stream);  \
  void attention_backward(const AttentionArgs&, void* stream); \
  void assign(const AssignmentArgs&, void* stream);

namespace cpu {
D2Q_DECLARE_KERNELS
}
namespace gpu {
D2Q_DECLARE_KERNELS
}

}  // namespace d2q
