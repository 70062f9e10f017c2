// The buffers of each call on the fast path, as src/plait/calls/blocks.py lays them out.
#pragma once

#include "bindings/fast_start.hpp"

namespace plait {

// These return no object if they decline the call.
nb::object try_collective(const Callee& callee, Kind kind, PyObject* x, const Options& options);
nb::object try_barrier(const Callee& callee, const Options& options);

}  // namespace plait
