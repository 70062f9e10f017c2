#include "system/sockets.hpp"

#include <arpa/inet.h>
#include <dirent.h>
#include <netinet/tcp.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace plait {
namespace {

constexpr int socket_flags = SOCK_NONBLOCK | SOCK_CLOEXEC;

// BBR paces a stream by what it lately delivered. A collective sends in bursts between waits, so
// that estimate can collapse, and a call then takes several times as long. Any other choice stands.
void avoid_bbr(int socket) {
  std::array<char, 16> name{};
  socklen_t length = name.size() - 1;
  getsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, name.data(), &length);
  if (!std::string_view(name.data()).starts_with("bbr")) return;
  const std::string_view reno = "reno";  // the only one that every user may choose
  setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, reno.data(), reno.size());
}

// Probes keep firewalls from forgetting an idle connection, and show that the peer's host is there.
// The kernel gives up only after ten minutes, so an outage while nobody waits does no harm.
void keep_alive(const Fd& socket) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(socket.get(), level, option, &value, sizeof value);
  };
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_KEEPCNT, 120);
}

ucred credentials_of_peer(const Fd& socket) {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &length);
  return credentials;
}

Fd open_socket(const SocketAddress& address) {
  Fd opened =
      Fd::open([&] { return socket(address.storage.ss_family, SOCK_STREAM | socket_flags, 0); });
  if (opened && address.storage.ss_family != AF_UNIX) {
    const int on = 1;
    setsockopt(opened.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    keep_alive(opened);
    avoid_bbr(opened.get());  // accepted sockets inherit all three
  }
  return opened;
}

const sockaddr* generic(const SocketAddress& address) {
  return reinterpret_cast<const sockaddr*>(&address.storage);
}

template <class Specific>
SocketAddress wrap(const Specific& specific, size_t length = sizeof(Specific)) {
  SocketAddress address;
  std::memcpy(&address.storage, &specific, sizeof specific);
  address.length = static_cast<socklen_t>(length);
  return address;
}

}  // namespace

SocketAddress SocketAddress::tcp(const std::string& ip, uint16_t port) {
  sockaddr_in v4{};
  v4.sin_family = AF_INET;
  v4.sin_port = htons(port);
  if (inet_pton(AF_INET, ip.c_str(), &v4.sin_addr) == 1) return wrap(v4);
  sockaddr_in6 v6{};
  v6.sin6_family = AF_INET6;
  v6.sin6_port = htons(port);
  if (inet_pton(AF_INET6, ip.c_str(), &v6.sin6_addr) == 1) return wrap(v6);
  throw std::runtime_error("'" + ip + "' is not an IP address");
}

SocketAddress SocketAddress::abstract(const std::string& name) {
  sockaddr_un local{};
  local.sun_family = AF_UNIX;
  const size_t length = name.copy(&local.sun_path[1], sizeof local.sun_path - 1);
  return wrap(local, offsetof(sockaddr_un, sun_path) + 1 + length);
}

Fd listen_on(const SocketAddress& address) {
  Fd listener = open_socket(address);
  if (!listener || bind(listener.get(), generic(address), address.length) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    throw_errno("opening a listener");
  }
  return listener;
}

uint16_t port_of(const Fd& listener) {
  sockaddr_in6 bound{};  // the port has the same place in both families
  socklen_t length = sizeof bound;
  getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &length);
  return ntohs(bound.sin6_port);
}

Fd accept_from(const Fd& listener) {
  return Fd::open([&] { return accept4(listener.get(), nullptr, nullptr, socket_flags); });
}

Fd dial(const SocketAddress& address, const SocketAddress& from) {
  Fd dialled = open_socket(address);
  if (dialled && from) {
    const int on = 1;
    setsockopt(dialled.get(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof on);
    if (bind(dialled.get(), generic(from), from.length) != 0) return {};
  }
  if (dialled && connect(dialled.get(), generic(address), address.length) != 0 &&
      errno != EINPROGRESS) {
    return {};
  }
  return dialled;
}

pid_t pid_of_peer(const Fd& socket) { return credentials_of_peer(socket).pid; }

bool peer_is_same_user(const Fd& socket) { return credentials_of_peer(socket).uid == geteuid(); }

Duration silence_of_peer(const Fd& socket) {
  tcp_info state{};
  socklen_t length = sizeof state;
  if (getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &state, &length) != 0) return {};
  if (state.tcpi_state != TCP_ESTABLISHED) return Duration::max();
  return std::chrono::milliseconds(std::min(state.tcpi_last_ack_recv, state.tcpi_last_data_recv));
}

// Without a route nothing is sent, and so nothing is retransmitted. The kernel then counts probes.
bool has_stalled(const Fd& socket) {
  tcp_info state{};
  socklen_t length = sizeof state;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &state, &length);
  return state.tcpi_retransmits >= (state.tcpi_state == TCP_SYN_SENT ? 1 : 2) ||
         state.tcpi_probes >= 2;
}

void reset_on_close(const Fd& socket) {
  const linger at_once{1, 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}

void avoid_bbr_at(std::span<const std::byte> address) {
  const auto is_there = [&](int socket, auto get_name) {
    sockaddr_storage found{};
    socklen_t length = sizeof found;
    return get_name(socket, reinterpret_cast<sockaddr*>(&found), &length) == 0 &&
           length == address.size() && std::memcmp(&found, address.data(), length) == 0;
  };
  DIR* descriptors = opendir("/proc/self/fd");
  if (descriptors == nullptr) return;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream
  while (const dirent* entry = readdir(descriptors)) {
    const auto socket = static_cast<int>(std::strtol(entry->d_name, nullptr, 10));
    if (is_there(socket, getsockname) || is_there(socket, getpeername)) avoid_bbr(socket);
  }
  closedir(descriptors);
}

}  // namespace plait
