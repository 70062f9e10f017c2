// A transport makes a process's links of one kind. A job has one within hosts and one between them.
//
// To add one between hosts, write a `Transport` and a `Link` in a new folder here, and end the file
// with a `Registration`, as tcp/tcp_link.cpp does. The link may carry its frames on the stream that
// it is given, or only use that to set up a way of its own. If the stream is under TLS, so must
// that way be private. It must queue a frame that is sent without room, since multicast's repairs
// do not wait for any.
#pragma once

#include <sys/types.h>

#include <map>
#include <string_view>

#include "transport/link.hpp"
#include "transport/stream.hpp"

namespace plait {

// What the handshake with a peer yields.
struct PeerConnection {
  Stream stream;    // between hosts
  Handles handles;  // within a host
  pid_t pid = 0;    // within a host, as this process numbers it
};

class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // `peer` is a rank of the job. The transport outlives its links.
  virtual std::unique_ptr<Link> open_link(uint32_t peer, PeerConnection connection) = 0;
};

using TransportFactory = std::unique_ptr<Transport> (*)();

// Those between hosts, by the names that PLAIT_NETWORK takes.
inline std::map<std::string_view, TransportFactory>& network_transports() {
  static std::map<std::string_view, TransportFactory> by_name;
  return by_name;
}

template <class NewTransport>
struct Registration {
  explicit Registration(const char* name) noexcept {
    network_transports()[name] = []() -> std::unique_ptr<Transport> {
      return std::make_unique<NewTransport>();
    };
  }
};

}  // namespace plait
