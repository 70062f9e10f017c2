#pragma once

#include <cstring>

#include "bindings/python.hpp"

namespace plait {

inline std::span<const std::byte> span_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

inline Key key_of(const nb::bytes& bytes) {
  Key key;
  if (bytes.size() != key.size()) throw nb::value_error("a key has 32 bytes");
  std::memcpy(key.data(), bytes.data(), key.size());
  return key;
}

}  // namespace plait
