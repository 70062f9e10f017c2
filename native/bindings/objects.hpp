// The first round of a collective on objects, which is the only one if they are all small.
// src/plait/runtime/objects.py has the rest.
#pragma once

#include "bindings/fast_start.hpp"

namespace plait {

// Returns no object if it declines the call.
nb::object try_objects(const Callee& callee, Kind kind, Arguments arguments);

}  // namespace plait
