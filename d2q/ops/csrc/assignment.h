// Exact linear assignment by shortest augmenting paths (Jonker and Volgenant; rectangular form by Crouse).
// A ThreadGroup solves one problem cooperatively: a block on a GPU, a single thread on a CPU.
#pragma once

#include "kernels.h"
#include "lanes.h"

namespace d2q {

#ifdef __CUDACC__
#define D2Q_SIMD_MIN(variable)
#else
#define D2Q_PRAGMA(text) _Pragma(#text)
#define D2Q_SIMD_MIN(variable) D2Q_PRAGMA(omp simd reduction(min : variable))
#endif

// Assigns a distinct column to every row at minimum total cost. Requires columns >= rows.
template <class ThreadGroup>
struct Solver {
  ThreadGroup threads;
  int rows, columns;
  // Doubles, so that rounding does not change the optimum.
  double *row_dual, *column_dual, *distance;
  int *column_for_row, *row_for_column, *predecessor, *visited;

  template <class Cost>
  D2Q_INLINE void solve(Cost cost) {
    for (int j = threads.rank(); j < columns; j += threads.size()) {
      column_dual[j] = row_dual[j] = 0;
      row_for_column[j] = column_for_row[j] = -1;
    }
    for (int row = 0; row < rows; ++row) {
      threads.sync();
      double length;
      const int sink = find_shortest_path(cost, row, length);
      update_duals(row, length);
      threads.sync();
      if (threads.rank() == 0) augment_path(row, sink);
    }
    threads.sync();
  }

  // Dijkstra's search from `row` to the nearest free column. Only one thread accesses column j.
  template <class Cost>
  D2Q_INLINE int find_shortest_path(Cost cost, int row, double& length) {
    constexpr double kInfinity = 1e300;
    const int count = columns;
    double* __restrict__ distances = distance;
    int* __restrict__ predecessors = predecessor;
    for (int j = threads.rank(); j < count; j += threads.size()) distances[j] = kInfinity, visited[j] = 0;
    length = 0;
    for (;;) {
      const double base = length - row_dual[row];
      double min_distance = kInfinity;
      D2Q_SIMD_MIN(min_distance)
      for (int j = threads.rank(); j < count; j += threads.size()) {
        // NaN and infinity are clamped to a finite cost, so the search always terminates.
        const double candidate = base + clamp_min(clamp_max(cost(row, j), 1e9f), -1e9f) - column_dual[j];
        const double previous = distances[j];
        const bool is_unvisited = !visited[j], is_shorter = is_unvisited & (candidate < previous);
        const double best = is_shorter ? candidate : previous;
        distances[j] = best;
        predecessors[j] = is_shorter ? row : predecessors[j];
        min_distance = clamp_max(is_unvisited ? best : kInfinity, min_distance);
      }
      length = threads.reduce_min(min_distance);
      int best_priority = 2 * count;  // ties prefer a free column, which ends the search
      D2Q_SIMD_MIN(best_priority)
      for (int j = threads.rank(); j < count; j += threads.size()) {
        const int priority = j + (row_for_column[j] < 0 ? 0 : count);
        best_priority =
            clamp_max((!visited[j] & (distances[j] == length)) ? priority : 2 * count, best_priority);
      }
      best_priority = threads.reduce_min(best_priority);
      if (best_priority < count) return best_priority;
      const int column = best_priority - count;
      if (column % threads.size() == threads.rank()) visited[column] = 1;
      row = row_for_column[column];
    }
  }

  D2Q_INLINE void update_duals(int row, double length) {
    if (threads.rank() == 0) row_dual[row] += length;
    for (int j = threads.rank(); j < columns; j += threads.size()) {
      if (!visited[j]) continue;
      row_dual[row_for_column[j]] += length - distance[j];
      column_dual[j] -= length - distance[j];
    }
  }

  D2Q_INLINE void augment_path(int first_row, int column) {
    for (;;) {
      const int row = row_for_column[column] = predecessor[column], previous_column = column_for_row[row];
      column_for_row[row] = column;
      if (row == first_row) return;
      column = previous_column;
    }
  }
};

// Solves one (image, query group) problem. Uses `shared_workspace` if the problem has at most `capacity`
// rows and columns, and `args.workspace` otherwise.
template <class ThreadGroup>
D2Q_INLINE void assign_group(ThreadGroup threads, const AssignmentArgs& args, int problem,
                             double* shared_workspace, int capacity) {
  const int image = problem / args.groups, group = problem % args.groups;
  const int first = args.starts[group], queries = args.starts[group + 1] - first;
  const int targets = clamp<int64_t>(args.counts[image], 0, args.targets);
  const int n = clamp_min(targets, queries);
  const int64_t stride = args.queries;
  double* workspace = n <= capacity ? shared_workspace
                                    : args.workspace + int64_t{problem} * args.max_size * kAssignmentDoubles;
  const float* cost = args.cost + image * stride * args.targets + first;
  int* integers = reinterpret_cast<int*>(workspace + 3 * n);
  Solver<ThreadGroup> solver{threads,
                             clamp_max(targets, queries),
                             n,
                             workspace,
                             workspace + n,
                             workspace + 2 * n,
                             integers,
                             integers + n,
                             integers + 2 * n,
                             integers + 3 * n};
  if (targets <= queries) {
    solver.solve([=](int target, int query) { return cost[target * stride + query]; });
  } else {
    solver.solve([=](int query, int target) { return cost[target * stride + query]; });
  }
  const int* query_for_target = targets <= queries ? solver.column_for_row : solver.row_for_column;
  for (int target = threads.rank(); target < args.targets; target += threads.size()) {
    const bool matched = target < targets && query_for_target[target] >= 0;
    args.matches[int64_t{problem} * args.targets + target] = matched ? first + query_for_target[target] : -1;
  }
}

}  // namespace d2q
