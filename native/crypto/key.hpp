#pragma once

#include <array>
#include <cstddef>

namespace plait {

using Key = std::array<std::byte, 32>;

}  // namespace plait
