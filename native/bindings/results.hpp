// The result of a call on the fast path that was given no `out`.
#pragma once

#include "bindings/plain.hpp"

namespace plait {

struct ResultShape {
  size_t rows;
  bool is_stack = false;  // a row is like the whole input, and not like one of its rows
};

// An array or a tensor of the input's own kind. No object if it cannot be made: the general path
// then fails again, and tells the other ranks.
nb::object new_result(const Plain& input, ResultShape shape);

// For a new tensor: NumPy asks for huge pages by itself, and PyTorch does not.
void advise_huge_pages_for(std::span<std::byte> result);

}  // namespace plait
