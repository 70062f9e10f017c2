// NumPy arrays that own their data, as any other, but have it in the `SharedHeap`.
#pragma once

#include "bindings/python.hpp"

namespace plait {

// While it lives, the arrays that this thread makes are shared, where that can be had.
class SharedAllocation {
 public:
  explicit SharedAllocation(bool is_scratch = false);
  SharedAllocation(const SharedAllocation&) = delete;
  SharedAllocation& operator=(const SharedAllocation&) = delete;
  ~SharedAllocation();

 private:
  nb::object previous_;
};

// Whether a result of so many bytes should be shared, given where its call's input lies. A program
// that has not asked for shared arrays gets none, since a fork copies them.
bool wants_shared_result(const void* input, size_t bytes);

void bind_shared_arrays(nb::module_& module);

}  // namespace plait
