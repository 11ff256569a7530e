// Assignment on the CPU: one thread per problem.
#include "assignment.h"
#include "simd.h"

namespace d2q::cpu {
namespace {

struct SingleThreadGroup {
  static constexpr int rank() { return 0; }
  static constexpr int size() { return 1; }
  static void sync() {}
  template <class T>
  static T reduce_min(T value) {
    return value;
  }
};

}  // namespace

void assign(const AssignmentArgs& args, void*) {
  parallel_for(0, args.batch * args.groups, 1, [&](int64_t begin, int64_t end) {
    for (int64_t problem = begin; problem < end; ++problem)
      assign_group(SingleThreadGroup{}, args, problem, nullptr, -1);
  });
}

}  // namespace d2q::cpu
