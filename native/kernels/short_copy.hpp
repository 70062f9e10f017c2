// memcpy for ranges that are often a few words long, where calling it costs more than copying.
#pragma once

#include <cstddef>
#include <cstring>

namespace plait {

inline void copy_short(std::byte* into, const std::byte* from, size_t bytes) {
  if (bytes >= 8 && bytes <= 16) {
    std::memcpy(into, from, 8);
    std::memcpy(into + bytes - 8, from + bytes - 8, 8);
  } else if (bytes == 4) {
    std::memcpy(into, from, 4);
  } else {
    std::memcpy(into, from, bytes);
  }
}

}  // namespace plait
