// A process's NICs, and the pairs of them that join it to each peer. Python chooses both.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace plait {

constexpr size_t max_rails = 8;  // to one peer, and NICs of one process

struct Nic {
  std::string name;  // an interface's, or a libfabric domain's
  std::string ip;
  std::string provider;  // of libfabric
};

// One of this process's NICs and one of the peer's. Both ranks list their rails in the same order.
struct Rail {
  uint32_t own_nic = 0;
  double speed = 1;  // in any unit
  std::string peer_ip;
  uint16_t peer_port = 0;
};

struct NetworkSetup {
  std::vector<Nic> nics;
  std::vector<std::vector<Rail>> rails;  // by peer; none stands for one, between the first NICs

  [[nodiscard]] std::span<const Rail> rails_to(uint32_t peer) const {
    static const Rail first;
    return peer < rails.size() && !rails[peer].empty() ? std::span(rails[peer])
                                                       : std::span(&first, 1);
  }
};

struct NetworkCounts {
  std::array<uint64_t, max_rails> received{};  // bytes, by NIC
  uint64_t zero_copy_bytes = 0;                // that peers have read from the caller's buffers
  uint64_t registrations = 0;
};

}  // namespace plait
