// Sends, receives and probes on the fast path. src/plait/runtime/messages.py defines them.
#pragma once

#include "bindings/fast_start.hpp"

namespace plait {

// All of these return no object if they decline the call.

// A receive into None allocates, and a probe ignores `x`.
nb::object try_message(const Callee& callee, Kind kind, PyObject* x, const Options& options);
nb::object try_object_message(const Callee& callee, Kind kind, PyObject* object,
                              const Options& options);
nb::object try_sendrecv(const Callee& callee, PyObject* x, const Options& sending, PyObject* out,
                        const Options& receiving);

// The same, from the arguments of the methods.
nb::object try_message(const Callee& callee, Kind kind, bool is_object, Arguments arguments);
nb::object try_sendrecv(const Callee& callee, Arguments arguments);

}  // namespace plait
