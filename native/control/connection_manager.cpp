#include "control/connection_manager.hpp"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace plait {
namespace {

using namespace std::chrono_literals;
using HandshakeState = Handshake::State;

// A peer whose connection is dropped by either limit dials again.
constexpr size_t max_unidentified = 128;
constexpr Duration handshake_timeout = 10s;
// A listener that keeps hanging up is not the peer's: its port has passed to another program.
constexpr unsigned max_hang_ups = 100;
constexpr Duration short_pause = 5ms;
constexpr Duration long_pause = 100ms;

// A live host's kernel answers a keep-alive probe every second, even if the rank is stopped.
constexpr Duration host_check_gap = 1s;
constexpr Duration usual_silence = 3s;
// A connection is also silent if it is full, or if a firewall drops it. A new one tells these
// apart.
constexpr unsigned checks_before_redial = 6;
constexpr unsigned checks_before_giving_up = 20;
// With several rails, a control connection is watched for this long after a message.
constexpr Duration stall_watch = 5s;
constexpr Duration rail_pause = 2s;

}  // namespace

ConnectionManager::ConnectionManager(Client& client, ControlPlane& control, Setup setup)
    : client_(client),
      control_(control),
      setup_(std::move(setup)),
      thread_(start_thread("plait-control", [this] { run(); })) {}

ConnectionManager::~ConnectionManager() {
  control_.stop();
  thread_.join();
}

void ConnectionManager::run() {
  while (!control_.is_stopped()) {
    try {
      take_requests();
      const Time now = Clock::now();
      serve_peers(now);
      connections_.remove_if([](const Connection& connection) { return connection.is_finished; });
      poll_once(now);
    } catch (const std::exception&) {
      client_.on_exception();
      std::this_thread::sleep_for(long_pause);
    }
  }
}

void ConnectionManager::take_requests() {
  for (const ControlPlane::Request& request : control_.take_requests()) {
    PeerState& state = peers_[request.peer];
    (request.message.empty() ? state.wants_link : state.is_watched) = true;
    if (request.message.empty()) continue;
    state.posted_at = Clock::now();
    state.outbox.push(request.message);
  }
}

void ConnectionManager::serve_peers(Time now) {
  const bool checks_hosts = now >= check_hosts_at_;
  if (checks_hosts) check_hosts_at_ = now + host_check_gap;
  bool has_unsent = false;
  for (auto& [peer, state] : peers_) {
    if (checks_hosts) check_host(peer, state, now);
    if (has_several_rails(peer) && now < state.posted_at + stall_watch)
      leave_stalled_rail(peer, state);
    state.is_gone ? state.outbox.clear() : dial_and_write(peer, state, now);
    has_unsent = has_unsent || !state.outbox.empty();
  }
  control_.set_has_unsent(has_unsent);
}

// A waiter posts several queries a second, which wakes this thread. Checks are counted, not timed,
// so that a rank that was itself stopped blames nobody.
void ConnectionManager::check_host(uint32_t peer, PeerState& state, Time now) {
  const auto is_heard = [peer](const Connection& connection) {
    return connection.leads_to(peer) && silence_of_peer(connection.stream.socket()) < usual_silence;
  };
  if (state.is_gone || setup_.addresses[peer].local || now > state.posted_at + 2 * host_check_gap ||
      std::ranges::any_of(connections_, is_heard) || control_.lacks_descriptors()) {
    state.silent_checks = 0;
  } else if (++state.silent_checks == checks_before_giving_up) {
    const int error = control_.dial_error(peer);
    give_up(peer, "its host has not answered for " + std::to_string(checks_before_giving_up) +
                      " s" +
                      (error != 0 ? " (" + std::generic_category().message(error) + ")" : ""));
  } else if (state.silent_checks % checks_before_redial == 0) {
    while (Connection* connection = find(peer, Purpose::control)) {
      reset_on_close(connection->stream.socket());  // a clean end would say that this process ended
      redial(*connection);
    }
  }
}

bool ConnectionManager::has_several_rails(uint32_t peer) const {
  return !setup_.addresses[peer].local && setup_.addresses[peer].tcp.size() > 1;
}

void ConnectionManager::leave_stalled_rail(uint32_t peer, PeerState& state) {
  Connection* control = find(peer, Purpose::control);
  if (control == nullptr || !has_stalled(control->stream.socket())) return;
  state.control_rail = control->handshake.rail() + 1;
  state.posted_at = Clock::now();
  reset_on_close(control->stream.socket());  // a clean end would say that this process ended
  redial(*control);
}

// Prefers the oldest, so that all messages to a peer take one connection.
ConnectionManager::Connection* ConnectionManager::find(uint32_t peer, Purpose purpose,
                                                       std::optional<uint32_t> rail) {
  const auto found = std::ranges::find_if(connections_, [&](const Connection& connection) {
    const Handshake& handshake = connection.handshake;
    return connection.leads_to(peer) && handshake.purpose() == purpose &&
           (!rail || handshake.rail() == rail);
  });
  return found == connections_.end() ? nullptr : &*found;
}

void ConnectionManager::dial_and_write(uint32_t peer, PeerState& state, Time now) {
  Connection* control = find(peer, Purpose::control);
  if (now >= state.retry_at) {
    state.retry_at = {};
    const bool is_local = static_cast<bool>(setup_.addresses[peer].local);
    const auto rails = static_cast<uint32_t>(is_local ? 0 : setup_.addresses[peer].tcp.size());
    if (state.wants_link && now >= state.retry_rails_at) {
      state.retry_rails_at = {};
      for (uint32_t rail = 0; rail < rails; ++rail) {
        if (!state.linked[rail] && find(peer, Purpose::data, rail) == nullptr)
          start_dial(peer, Purpose::data, rail);
      }
    }
    const bool needs_local_link = is_local && state.wants_link && state.linked.none();
    if ((state.is_watched || needs_local_link) && control == nullptr)
      start_dial(peer, Purpose::control, state.control_rail % std::max(rails, 1U));
  }
  if (control != nullptr && control->is_open()) state.outbox.write_to(control->stream);
}

void ConnectionManager::poll_once(Time now) {
  Time wake_at = accept_at_ > now ? accept_at_ : Time::max();
  for (const auto& [peer, state] : peers_) {
    if (state.is_gone) continue;
    if (state.retry_at != Time{}) wake_at = std::min(wake_at, state.retry_at);
    if (state.retry_rails_at > now) wake_at = std::min(wake_at, state.retry_rails_at);
    if (has_several_rails(peer) && now < state.posted_at + stall_watch)
      wake_at = std::min(wake_at, now + long_pause);
  }
  const short accepting = accept_at_ > now ? 0 : POLLIN;
  std::vector<pollfd> polled{{control_.doorbell_fd(), POLLIN, 0},
                             {setup_.listeners.local.get(), accepting, 0},
                             {setup_.listeners.tcp.get(), accepting, 0}};
  const size_t first_other_nic = polled.size();
  for (const Fd& listener : setup_.listeners.other_nics)
    polled.push_back({listener.get(), accepting, 0});
  const size_t first_connection = polled.size();
  for (const Connection& connection : connections_) {
    const bool writing = connection.stream.unsent() > 0 && connection.stream.is_writable();
    polled.push_back({connection.stream.socket().get(),
                      static_cast<short>(POLLIN | (writing ? POLLOUT : 0)), 0});
    if (connection.is_unidentified()) {
      wake_at = std::min(wake_at, connection.opened + handshake_timeout);
    }
  }
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(std::max(wake_at, now) - now);
  poll(polled.data(), polled.size(),
       wake_at == Time::max() ? -1 : static_cast<int>(timeout.count()));

  auto connection = connections_.begin();
  for (size_t i = first_connection; i < polled.size(); ++i, ++connection) {
    if ((polled[i].revents & POLLOUT) != 0) connection->stream.flush();
    if ((polled[i].revents & ~POLLOUT) != 0 && !connection->is_finished) {
      connection->is_open() ? read_messages(*connection) : read_handshake(*connection);
    }
    if (connection->is_unidentified() && now >= connection->opened + handshake_timeout) {
      connection->is_finished = true;
    }
  }
  if (polled[1].revents != 0) accept_all(setup_.listeners.local, true);
  if (polled[2].revents != 0) accept_all(setup_.listeners.tcp, false);
  for (size_t i = first_other_nic; i < first_connection; ++i) {
    if (polled[i].revents != 0) accept_all(setup_.listeners.other_nics[i - first_other_nic], false);
  }
}

void ConnectionManager::start_dial(uint32_t peer, Purpose purpose, uint32_t rail) {
  const PeerAddress& address = setup_.addresses[peer];
  const bool is_local = static_cast<bool>(address.local);
  const auto [to, from] = is_local ? PeerAddress::Route{address.local} : address.tcp.at(rail);
  Fd socket = dial(to, from);
  int error = socket ? 0 : errno;
  control_.record_new_socket(error);
  if ((error == EMFILE || error == ENFILE) && purpose == Purpose::control &&
      control_.free_spare_descriptor()) {
    socket = dial(to, from);
    error = socket ? 0 : errno;
  }
  if (!socket) {
    on_dial_failed(peer, purpose, is_local, error);
  } else if (is_local && !peer_is_same_user(socket)) {
    give_up(peer, "it belongs to another user, and the ranks of one machine must have the same");
  } else {
    const Carrier by_tcp = address.is_encrypted ? Carrier::tls : Carrier::clear_tcp;
    Stream stream(std::move(socket));
    const Handshake handshake = Handshake::dialler(setup_.self, stream, peer, purpose,
                                                   is_local ? Carrier::unix_socket : by_tcp, rail);
    connections_.push_back({.stream = std::move(stream),
                            .handshake = handshake,
                            .is_local = is_local,
                            .opened = Clock::now()});
  }
}

void ConnectionManager::on_dial_failed(uint32_t peer, Purpose purpose, bool is_local, int error) {
  PeerState& state = peers_[peer];
  PeerAddress& address = setup_.addresses[peer];
  const bool hang_up = error == 0 || error == ECONNRESET || error == EPIPE;
  if (purpose == Purpose::data && has_several_rails(peer)) {
    // One rail says nothing of the peer's life. A control connection will.
    state.retry_rails_at = Clock::now() + (state.linked.any() ? rail_pause : long_pause);
    if (error == ECONNREFUSED || hang_up) state.is_watched = true;
    return;
  }
  if (!hang_up && error != ECONNREFUSED) ++state.control_rail;
  state.retry_at = Clock::now() + (hang_up || error == EAGAIN ? short_pause : long_pause);
  if (error == ECONNREFUSED && is_local && !address.tcp.empty() && state.linked.none()) {
    address.local = {};  // it only looked like this host
    state.retry_at = Clock::now();
  } else if (error == ECONNREFUSED || (hang_up && ++state.hang_ups > max_hang_ups)) {
    suspect(peer);
  } else if (!hang_up) {
    control_.set_dial_error(peer, error);
  }
}

void ConnectionManager::accept_all(const Fd& listener, bool is_local) {
  // Bounded, so that those accepted are read before they can be crowded out.
  for (size_t accepted = 0; accepted < max_unidentified / 4; ++accepted) {
    Fd socket = accept_from(listener);
    const int error = socket ? 0 : errno;
    // Without a free descriptor, `accept` fails even if no connection is waiting.
    if (socket || accepted == 0) control_.record_new_socket(error);
    if (!socket) {
      if (error != EAGAIN && error != ECONNABORTED) accept_at_ = Clock::now() + long_pause;
      return;
    }
    if (is_local && !peer_is_same_user(socket)) continue;
    if (static_cast<size_t>(std::ranges::count_if(connections_, &Connection::is_unidentified)) >=
        max_unidentified) {
      std::ranges::find_if(connections_, &Connection::is_unidentified)->is_finished = true;
    }
    Stream stream(std::move(socket));
    const Handshake handshake = Handshake::listener(setup_.self, stream, is_local);
    connections_.push_back({.stream = std::move(stream),
                            .handshake = handshake,
                            .is_local = is_local,
                            .opened = Clock::now()});
  }
}

void ConnectionManager::read_handshake(Connection& connection) {
  Handshake& handshake = connection.handshake;
  handshake.advance(connection.stream, connection.handles);
  if (handshake.state() == HandshakeState::introduced) {
    // If both ends dial for data at once, the lower rank's connection is the one that stays.
    const uint32_t peer = handshake.peer();
    const uint32_t rail = handshake.rail();
    const bool own_wins = setup_.self.rank < peer && find(peer, Purpose::data, rail) != nullptr;
    const bool is_free = rail < setup_.addresses[peer].tcp.size() && !peers_[peer].linked[rail];
    handshake.answer(connection.stream,
                     handshake.purpose() == Purpose::control || (is_free && !own_wins),
                     setup_.handles);
  }
  if (handshake.state() == HandshakeState::accepted) {
    // Descriptors must be attached to a byte.
    if (connection.is_local && handshake.dialling() &&
        !connection.stream.write(std::byte{}, setup_.handles)) {
      connection.is_finished = true;
      on_dial_failed(handshake.peer(), handshake.purpose(), true, 0);
    } else {
      establish(connection);
    }
  } else if (handshake.state() == HandshakeState::failed) {
    on_handshake_failed(connection);
  } else if (handshake.state() == HandshakeState::declined) {
    connection.is_finished = true;
    if (handshake.dialling()) peers_[handshake.peer()].retry_at = Clock::now() + short_pause;
  } else if (connection.stream.at_end()) {
    on_hang_up(connection);
  }
}

void ConnectionManager::on_handshake_failed(Connection& connection) {
  const Handshake& handshake = connection.handshake;
  connection.is_finished = true;
  if (!handshake.dialling()) return;
  if (!handshake.has_said_hello()) {
    peers_[handshake.peer()].fails_tls = true;
    on_dial_failed(handshake.peer(), handshake.purpose(), false, 0);
  } else if (handshake.purpose() == Purpose::data) {
    hand_over(connection);  // the peer may have made its link, so this one is made too, and fails
  } else {
    reset_on_close(connection.stream.socket());
    peers_[handshake.peer()].retry_at = Clock::now() + short_pause;
    client_.on_corrupt(handshake.peer());
  }
}

void ConnectionManager::establish(Connection& connection) {
  const uint32_t peer = connection.handshake.peer();
  peers_[peer].hang_ups = 0;
  peers_[peer].fails_tls = false;
  control_.set_dial_error(peer, 0);
  if (connection.handshake.purpose() == Purpose::data) {
    connection.is_finished = true;
    hand_over(connection);
  } else if (connection.is_local && connection.handshake.dialling()) {
    hand_over(connection);
  } else {
    connection.awaits_handles = connection.is_local;
    if (!connection.is_local) read_messages(connection);  // they may have come with the handshake
  }
}

void ConnectionManager::hand_over(Connection& connection) {
  PeerConnection parts{.handles = std::move(connection.handles)};
  if (connection.is_local) {
    parts.pid = pid_of_peer(connection.stream.socket());
  } else {
    parts.stream = std::move(connection.stream);
    parts.rail = connection.handshake.rail();
  }
  const uint32_t peer = connection.handshake.peer();
  auto is_linked = peers_[peer].linked[parts.rail];
  if (is_linked) return;
  is_linked = true;
  client_.on_connection(peer, connection.is_local, std::move(parts));
}

void ConnectionManager::read_messages(Connection& connection) {
  std::array<std::byte, 4096> bytes;
  for (size_t count = bytes.size(); count == bytes.size() && !connection.inbox.is_corrupt();) {
    count = connection.stream.read(bytes, connection.handles);
    auto fresh = std::span(bytes).first(count);
    if (!fresh.empty() && std::exchange(connection.awaits_handles, false)) {
      hand_over(connection);
      fresh = fresh.subspan(1);
    }
    connection.inbox.append(fresh);
    while (const auto message = connection.inbox.pop()) {
      client_.on_message(connection.handshake.peer(), *message);
    }
  }
  if (connection.stream.at_end() || connection.inbox.is_corrupt()) on_hang_up(connection);
}

void ConnectionManager::on_hang_up(Connection& connection) {
  const bool was_open = connection.is_open();
  const uint32_t peer = connection.handshake.peer();
  const int error = connection.stream.error();
  if (was_open && connection.stream.is_corrupt()) {
    reset_on_close(connection.stream.socket());  // a clean end would say that this process ended
    redial(connection);
    client_.on_corrupt(peer);
    return;
  }
  if (was_open && !connection.is_local && error != 0) {
    redial(connection);  // a firewall may have reset it; if the peer has ended, dialling is refused
    return;
  }
  connection.is_finished = true;
  if (was_open && (peers_[peer].linked.any() || !connection.awaits_handles)) {
    suspect(peer);
  } else if (connection.handshake.dialling()) {
    on_dial_failed(peer, connection.handshake.purpose(), connection.is_local, error);
  }
}

void ConnectionManager::redial(Connection& connection) {
  const uint32_t peer = connection.handshake.peer();
  if (find(peer, Purpose::control) == &connection) peers_[peer].outbox.rewind();
  connection.is_finished = true;
  peers_[peer].is_watched = true;
}

// Another connection may still hold what the peer sent last. If so, look again once it is read.
void ConnectionManager::suspect(uint32_t peer) {
  PeerState& state = peers_[peer];
  state.is_watched = true;
  state.retry_at = Clock::now() + short_pause;
  const auto may_hold_news = [&](const Connection& connection) {
    const Handshake& handshake = connection.handshake;
    // A dial on a lost rail would go on for minutes.
    const bool is_unanswered = has_several_rails(peer) && handshake.purpose() == Purpose::data &&
                               handshake.dialling() && !handshake.has_said_hello();
    return connection.leads_to(peer) && !is_unanswered;
  };
  if (std::ranges::any_of(connections_, may_hold_news)) return;
  give_up(peer, state.fails_tls && state.hang_ups > max_hang_ups
                    ? "no TLS handshake with it succeeds: the network alters bytes, or another "
                      "program has its port"
                    : "");
}

void ConnectionManager::give_up(uint32_t peer, const std::string& fault) {
  if (!std::exchange(peers_[peer].is_gone, true)) client_.on_gone(peer, fault);
}

}  // namespace plait
