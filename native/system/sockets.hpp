// Non-blocking stream sockets: TCP, and Unix ones in the abstract namespace, which leave no file.
#pragma once

#include <sys/socket.h>

#include <array>
#include <span>
#include <string>
#include <vector>

#include "system/system.hpp"

namespace plait {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = 0;

  // `ip` is numeric. Throws if it is not.
  static SocketAddress tcp(const std::string& ip, uint16_t port);
  static SocketAddress abstract(const std::string& name);

  explicit operator bool() const { return length > 0; }
};

// Any may be absent.
struct Listeners {
  Fd local;
  Fd tcp;
  std::vector<Fd> other_nics;
};

Fd listen_on(const SocketAddress& address);
uint16_t port_of(const Fd& listener);
// These two give no descriptor, and leave errno, if they fail. Dialling may still fail later.
Fd accept_from(const Fd& listener);
Fd dial(const SocketAddress& address, const SocketAddress& from = {});

// As this process numbers it; zero if it cannot see the peer.
pid_t pid_of_peer(const Fd& socket);
// For a Unix socket.
bool peer_is_same_user(const Fd& socket);

// For how long the peer's kernel has sent nothing; the longest time unless TCP is connected.
Duration silence_of_peer(const Fd& socket);
// Whether TCP has tried twice in a row to reach the peer's kernel, in vain. That takes 0.6 s.
bool has_stalled(const Fd& socket);
void reset_on_close(const Fd& socket);
// Gives another library's sockets the congestion control of plait's own: those with this address
// at either end.
void avoid_bbr_at(std::span<const std::byte> address);

}  // namespace plait
