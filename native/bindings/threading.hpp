// What stands in for the GIL where Python has none. With the GIL, all of it costs nothing.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>

namespace plait {

#ifdef Py_GIL_DISABLED
inline constexpr bool has_gil = false;
#else
inline constexpr bool has_gil = true;
#endif

// A GIL for one object: Python's critical section. It is let go whenever its thread blocks, in the
// engine or in any call of Python's, so it can neither deadlock nor be held across a fork.
using ObjectLock = nanobind::ft_object_guard;

// A pointer that Python makes on first use, and that is never freed. A `static` would not do:
// a thread that waits for its initializer keeps the GIL, or holds up the garbage collector.
template <class Value>
class Lazy {
 public:
  // Several threads may each call `make`.
  template <class Make>
  Value* get(const Make& make) {
    Value* value = value_.load(std::memory_order_acquire);
    if (value == nullptr) [[unlikely]] {
      value_.store(value = make(), std::memory_order_release);
    }
    return value;
  }

 private:
  std::atomic<Value*> value_ = nullptr;
};

}  // namespace plait
