#pragma once

#include <cstddef>
#include <random>
#include <vector>

namespace plait::testing {

using Bytes = std::vector<std::byte>;

inline Bytes random_bytes(size_t count, std::mt19937& random) {
  Bytes bytes(count);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

}  // namespace plait::testing
