// The collectives on objects, as far as their time counts. src/plait/runtime/objects.py has the
// rest.
#pragma once

#include "bindings/fast_start.hpp"

namespace plait {

// Returns no object if it declines the call.
nb::object try_objects(const Callee& callee, Kind kind, Arguments arguments);

}  // namespace plait
