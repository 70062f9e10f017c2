// The collectives of plait.mpi that run as an uneven alltoall of bytes; see its exchange.py.
#pragma once

#include "bindings/counts.hpp"
#include "bindings/fast_start.hpp"

namespace plait {

// What a rank sends or receives: a flat array, if any, and each rank's elements in it.
struct MpiSide {
  nb::object array;
  Counts counts;
};

// Returns no object if it declines the call.
nb::object try_mpi_exchange(const Callee& callee, const std::string& name, const MpiSide& sent,
                            const MpiSide& received, const Options& options);

void bind_mpi_exchange(nb::module_& module);

}  // namespace plait
