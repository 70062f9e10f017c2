// A transport makes a process's links of one kind. A job has one within hosts and one between them.
//
// To add one between hosts, write a `Transport` and a `Link` in a new folder here, and end the file
// with a `Registration`, as tcp/tcp_transport.cpp does. The link may carry its frames on the stream
// that it is given, or only use that to set up a way of its own. It must queue a frame that is sent
// without room, since multicast's repairs do not wait for any.
#pragma once

#include <sys/types.h>

#include <map>
#include <string_view>

#include "transport/link.hpp"
#include "transport/rails.hpp"
#include "transport/stream.hpp"

namespace plait {

// What the handshake with a peer yields.
struct PeerConnection {
  Stream stream;      // between hosts
  Handles handles;    // within a host
  pid_t pid = 0;      // within a host, as this process numbers it
  uint32_t rail = 0;  // of the stream
};

class Transport {
 public:
  enum class Polling : uint8_t { never, if_wanted, always };

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  // `peer` is a rank of the job. The transport outlives its links.
  virtual std::unique_ptr<Link> open_link(uint32_t peer, PeerConnection connection) = 0;
  // Whether each rail has a connection. The first makes the link, and the others are added to it.
  [[nodiscard]] virtual bool connects_each_rail() const { return false; }
  virtual void add_connection(Link& /*link*/, uint32_t /*peer*/, PeerConnection /*connection*/) {}

  // Whether links share what moves their data. Only then are the next three called.
  [[nodiscard]] virtual bool needs_progress() const { return false; }
  // Returns whether anything moved. Links say when they want it to look for new events.
  virtual bool progress(Polling /*polling*/) { return false; }
  // Whether a peer may be waiting for `progress`.
  [[nodiscard]] virtual bool has_backlog() const { return false; }
  // Appends what a sleeper must poll, and returns when it must wake at the latest.
  virtual Time prepare_to_sleep(std::vector<pollfd>& /*polled*/) { return Time::max(); }

  virtual void count(NetworkCounts& /*counts*/) const {}
  // Before the links go.
  virtual void before_closing() noexcept {}
};

using TransportFactory = std::unique_ptr<Transport> (*)(NetworkSetup);

// Those between hosts, by the names that PLAIT_NETWORK takes.
inline std::map<std::string_view, TransportFactory>& network_transports() {
  static std::map<std::string_view, TransportFactory> by_name;
  return by_name;
}

template <class NewTransport>
struct Registration {
  explicit Registration(const char* name) noexcept {
    network_transports()[name] = [](NetworkSetup setup) -> std::unique_ptr<Transport> {
      return std::make_unique<NewTransport>(std::move(setup));
    };
  }
};

}  // namespace plait
