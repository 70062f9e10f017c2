// Tells the memory of `Group.shared`, which other ranks write too, from a rank's own.
#pragma once

#include <atomic>

namespace plait {

inline std::atomic<bool> has_had_host_memory = false;  // until then, a call takes no lock to ask

bool lies_in_a_host_mapping(const void* address);

inline bool is_host_memory(const void* address) {
  return has_had_host_memory.load(std::memory_order_relaxed) && lies_in_a_host_mapping(address);
}

}  // namespace plait
