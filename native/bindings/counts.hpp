// The counts of an uneven call: one for each rank.
#pragma once

#include "bindings/python.hpp"

namespace plait {

using Counts = std::vector<size_t>;

// Nothing unless `given` is a list, a tuple or an int64 array of a small count for each rank.
std::optional<Counts> read_counts(PyObject* given, uint32_t size);

// Where each block begins in bytes, and where the last one ends.
std::vector<size_t> offsets_of(std::span<const size_t> counts, size_t item_bytes);

// These are for counts that all ranks must agree on. Python calls them too, because the ranks of
// one call may take different paths.
uint64_t hash_counts(std::span<const size_t> counts);
std::string abridge_counts(std::span<const size_t> counts);

}  // namespace plait
