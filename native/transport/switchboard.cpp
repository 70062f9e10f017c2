#include "transport/switchboard.hpp"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

namespace plait {
namespace {

using namespace std::chrono_literals;
using State = Handshake::State;

// A peer that is dropped by either limit dials again.
constexpr size_t max_strangers = 128;
constexpr Duration stranger_patience = 10s;
// A listener that keeps hanging up is not the peer's: its port has passed to another program.
constexpr unsigned max_hang_ups = 100;
constexpr Duration short_pause = 5ms;
constexpr Duration long_pause = 100ms;

constexpr Duration descriptor_patience = 300ms;

// A live host's kernel answers a keep-alive probe every second, even if the rank is stopped.
constexpr Duration host_check_gap = 1s;
constexpr Duration usual_silence = 3s;
// A connection is also silent if it is full, or if a firewall drops it. A new one tells.
constexpr unsigned checks_before_redial = 6;
constexpr unsigned checks_before_giving_up = 20;

using NoteLength = uint32_t;

bool would_block(ssize_t count) { return count < 0 && (errno == EAGAIN || errno == EINTR); }

}  // namespace

Switchboard::Switchboard(Client& client, Setup setup)
    : client_(client),
      setup_(std::move(setup)),
      thread_(start_thread("plait-control", [this] { run(); })) {}

void Switchboard::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  doorbell_.ring();
  if (thread_.joinable()) thread_.join();
}

void Switchboard::request(Request request) {
  {
    const std::scoped_lock lock(mutex_);
    requests_.push_back(std::move(request));
    posting_ = true;
  }
  doorbell_.ring();
}

bool Switchboard::all_posted() {
  const std::scoped_lock lock(mutex_);
  return !posting_;
}

int Switchboard::obstacle(uint32_t peer) {
  const std::scoped_lock lock(mutex_);
  return obstacles_.contains(peer) ? obstacles_[peer] : 0;
}

bool Switchboard::lacks_descriptors() {
  const std::scoped_lock lock(mutex_);
  return lacks_descriptors_since_ && Clock::now() > *lacks_descriptors_since_ + descriptor_patience;
}

void Switchboard::release_spare_descriptors() {
  const std::scoped_lock lock(mutex_);
  for (Doorbell& spare : spare_descriptors_) spare = Doorbell(Fd{});
}

// `error` is that of the latest try to make a socket.
void Switchboard::record_descriptors(int error) {
  const std::scoped_lock lock(mutex_);
  if (error != EMFILE && error != ENFILE) {
    lacks_descriptors_since_.reset();
  } else if (!lacks_descriptors_since_) {
    lacks_descriptors_since_ = Clock::now();
  }
}

void Switchboard::run() {
  for (bool running = true; running;) {
    try {
      running = take_requests();
      if (running) run_once();
    } catch (const std::exception&) {
      client_.on_exception();
      std::this_thread::sleep_for(long_pause);
      const std::scoped_lock lock(mutex_);
      running = !stopping_;
    }
  }
}

void Switchboard::run_once() {
  const Time now = Clock::now();
  const bool checks_hosts = now >= check_hosts_at_;
  if (checks_hosts) check_hosts_at_ = now + host_check_gap;
  bool posting = false;
  for (auto& [peer, line] : lines_) {
    if (checks_hosts) check_host(peer, line, now);
    tend(peer, line, now);
    posting = posting || !line.outbox.empty();
  }
  {
    const std::scoped_lock lock(mutex_);
    posting_ = posting || !requests_.empty();
  }
  connections_.remove_if([](const Connection& connection) { return connection.finished; });
  poll_once(now);
  connections_.remove_if([](const Connection& connection) { return connection.finished; });
}

// A waiter posts several queries a second, which wakes this thread. Checks are counted, not timed,
// so that a rank that was itself stopped blames nobody.
void Switchboard::check_host(uint32_t peer, Line& line, Time now) {
  const auto leads_there = [peer](const Connection& connection) {
    return !connection.finished && !connection.stranger() && connection.handshake.peer() == peer;
  };
  const auto is_heard = [&](const Connection& connection) {
    return leads_there(connection) && silence_of_peer(connection.socket) < usual_silence;
  };
  if (line.gone || setup_.addresses[peer].local || now > line.posted_at + 2 * host_check_gap ||
      std::ranges::any_of(connections_, is_heard) || lacks_descriptors()) {
    line.silent_checks = 0;
  } else if (++line.silent_checks == checks_before_giving_up) {
    const int error = obstacle(peer);
    give_up(peer, "its host has not answered for " + std::to_string(checks_before_giving_up) +
                      " s" +
                      (error != 0 ? " (" + std::generic_category().message(error) + ")" : ""));
  } else if (line.silent_checks % checks_before_redial == 0) {
    for (Connection& connection : connections_) {
      if (!leads_there(connection) || connection.handshake.purpose() != Purpose::control) continue;
      reset_on_close(connection.socket);  // a clean end would say that this process has ended
      drop(connection);
    }
  }
}

// The rest of a note that was sent in part would make no sense on the next connection.
void Switchboard::drop(Connection& connection) {
  const uint32_t peer = connection.handshake.peer();
  Line& line = lines_[peer];
  if (find(peer, Purpose::control) == &connection) line.outbox_sent = 0;
  connection.finished = true;
  line.watched = true;
}

bool Switchboard::take_requests() {
  const std::scoped_lock lock(mutex_);
  for (const Request& request : requests_) {
    Line& line = lines_[request.peer];
    (request.link ? line.wants_link : line.watched) = true;
    if (request.link) continue;
    const auto length = static_cast<NoteLength>(request.note.size());
    const auto prefix = std::as_bytes(std::span(&length, 1));
    std::vector<std::byte> framed(prefix.begin(), prefix.end());
    framed.insert(framed.end(), request.note.begin(), request.note.end());
    line.posted_at = Clock::now();
    // A waiter repeats its query for as long as the peer is stopped.
    if (line.outbox.empty() || line.outbox.back() != framed)
      line.outbox.push_back(std::move(framed));
  }
  requests_.clear();
  return !stopping_;
}

// Prefers the oldest, so that all notes to a peer take one connection.
Switchboard::Connection* Switchboard::find(uint32_t peer, std::optional<Purpose> purpose) {
  const auto found = std::ranges::find_if(connections_, [&](const Connection& connection) {
    return !connection.finished && !connection.stranger() && connection.handshake.peer() == peer &&
           (!purpose || connection.handshake.purpose() == purpose);
  });
  return found == connections_.end() ? nullptr : &*found;
}

void Switchboard::tend(uint32_t peer, Line& line, Time now) {
  if (line.gone) {
    line.outbox.clear();
    return;
  }
  Connection* control = find(peer, Purpose::control);
  if (now >= line.retry_at) {
    line.retry_at = {};
    const bool local = static_cast<bool>(setup_.addresses[peer].local);
    const bool needs_link = line.wants_link && !line.linked;
    if (needs_link && !local && find(peer, Purpose::data) == nullptr) {
      start_dial(peer, Purpose::data);
    }
    if ((line.watched || (needs_link && local)) && control == nullptr) {
      start_dial(peer, Purpose::control);
    }
  }
  while (control != nullptr && control->open() && !line.outbox.empty()) {
    const auto rest = std::span(line.outbox.front()).subspan(line.outbox_sent);
    const ssize_t count = send_with(control->socket, rest, {});
    if (count < 0 && !would_block(count) && control->error == 0) control->error = errno;
    if (count > 0) line.outbox_sent += count;
    if (count < std::ssize(rest)) break;
    line.outbox.pop_front();
    line.outbox_sent = 0;
  }
}

void Switchboard::poll_once(Time now) {
  Time wake_at = accept_at_ > now ? accept_at_ : Time::max();
  for (const auto& [peer, line] : lines_) {
    if (line.retry_at != Time{} && !line.gone) wake_at = std::min(wake_at, line.retry_at);
  }
  const short accepting = accept_at_ > now ? 0 : POLLIN;
  std::vector<pollfd> polled{{doorbell_.fd(), POLLIN, 0},
                             {setup_.local_listener.get(), accepting, 0},
                             {setup_.tcp_listener.get(), accepting, 0}};
  const size_t first_connection = polled.size();
  for (const Connection& connection : connections_) {
    const uint32_t peer = connection.handshake.peer();
    const bool writing = connection.open() && !lines_[peer].outbox.empty() &&
                         find(peer, Purpose::control) == &connection;
    polled.push_back(
        {connection.socket.get(), static_cast<short>(POLLIN | (writing ? POLLOUT : 0)), 0});
    if (connection.stranger()) wake_at = std::min(wake_at, connection.opened + stranger_patience);
  }
  const auto patience = std::chrono::ceil<std::chrono::milliseconds>(std::max(wake_at, now) - now);
  poll(polled.data(), polled.size(),
       wake_at == Time::max() ? -1 : static_cast<int>(patience.count()));

  if (polled[0].revents != 0) doorbell_.clear();
  auto connection = connections_.begin();
  for (size_t i = first_connection; i < polled.size(); ++i, ++connection) {
    if ((polled[i].revents & ~POLLOUT) != 0) {
      connection->open() ? read_notes(*connection) : read_handshake(*connection);
    }
    if (connection->stranger() && now >= connection->opened + stranger_patience) {
      connection->finished = true;
    }
  }
  if (polled[1].revents != 0) accept_all(setup_.local_listener, true);
  if (polled[2].revents != 0) accept_all(setup_.tcp_listener, false);
}

void Switchboard::start_dial(uint32_t peer, Purpose purpose) {
  const PeerAddress& address = setup_.addresses[peer];
  const bool local = static_cast<bool>(address.local);
  Fd socket = dial(local ? address.local : address.tcp);
  const int error = socket ? 0 : errno;
  record_descriptors(error);
  if (!socket) {
    dial_failed(peer, local, error);
    return;
  }
  if (local && !peer_is_same_user(socket)) {
    give_up(peer, "it belongs to another user, and the ranks of one machine must have the same");
    return;
  }
  connections_.push_back({.socket = std::move(socket),
                          .handshake = Handshake::dialler(setup_.self, peer, purpose),
                          .local = local,
                          .opened = Clock::now()});
}

void Switchboard::dial_failed(uint32_t peer, bool local, int error) {
  Line& line = lines_[peer];
  PeerAddress& address = setup_.addresses[peer];
  const bool hang_up = error == 0 || error == ECONNRESET || error == EPIPE;
  line.retry_at = Clock::now() + (hang_up || error == EAGAIN ? short_pause : long_pause);
  if (error == ECONNREFUSED && local && address.tcp && !line.linked) {
    address.local = {};  // it only looked like this host
    line.retry_at = Clock::now();
  } else if (error == ECONNREFUSED || (hang_up && ++line.hang_ups > max_hang_ups)) {
    suspect(peer);
  } else if (!hang_up) {
    const std::scoped_lock lock(mutex_);
    obstacles_[peer] = error;
  }
}

void Switchboard::accept_all(const Fd& listener, bool local) {
  // Bounded, so that those accepted are heard before they can be crowded out.
  for (size_t accepted = 0; accepted < max_strangers / 4; ++accepted) {
    Fd socket = accept_from(listener);
    if (!socket) {
      const int error = errno;
      if (error != EAGAIN && error != ECONNABORTED) accept_at_ = Clock::now() + long_pause;
      if (accepted == 0) record_descriptors(error);
      return;
    }
    record_descriptors(0);
    if (local && !peer_is_same_user(socket)) continue;
    if (static_cast<size_t>(std::ranges::count_if(connections_, &Connection::stranger)) >=
        max_strangers) {
      std::ranges::find_if(connections_, &Connection::stranger)->finished = true;
    }
    connections_.push_back({.socket = std::move(socket),
                            .handshake = Handshake::listener(setup_.self),
                            .local = local,
                            .opened = Clock::now()});
    send_handshake(connections_.back(), false);
  }
}

// These messages are far smaller than a new socket's buffer, so a short write is a failure.
bool Switchboard::send_handshake(Connection& connection, bool with_handles) {
  std::vector<std::byte> output = connection.handshake.take_output();
  if (output.empty() && !with_handles) return true;
  if (output.empty()) output.resize(1);  // descriptors need a byte to ride on
  const auto handles = std::span(setup_.handles).first(with_handles ? setup_.handles.size() : 0);
  if (send_with(connection.socket, output, handles) == std::ssize(output)) return true;
  connection.finished = true;
  if (connection.handshake.dialling())
    dial_failed(connection.handshake.peer(), connection.local, 0);
  return false;
}

void Switchboard::read_handshake(Connection& connection) {
  Handshake& handshake = connection.handshake;
  std::vector<std::byte> bytes(handshake.wanted());
  const ssize_t count = receive_with(connection.socket, bytes, connection.handles);
  if (would_block(count)) return;
  if (count <= 0) {
    hung_up(connection, count < 0 ? errno : 0);
    return;
  }
  handshake.feed(std::span(bytes).first(count));
  if (handshake.state() == State::introduced) {
    // If both ends dial for data at once, the lower rank's connection is the one that stays.
    const uint32_t peer = handshake.peer();
    const bool mine_wins = setup_.self.rank < peer && find(peer, Purpose::data) != nullptr;
    handshake.answer(handshake.purpose() == Purpose::control ||
                     !(lines_[peer].linked || mine_wins));
  }
  const bool accepted = handshake.state() == State::accepted;
  if (!send_handshake(connection, accepted && connection.local)) return;
  if (accepted) {
    establish(connection);
  } else if (handshake.state() != State::reading) {
    connection.finished = true;
    if (!handshake.dialling()) return;
    lines_[handshake.peer()].retry_at = Clock::now() + short_pause;
    if (handshake.state() == State::failed) suspect(handshake.peer());
  }
}

void Switchboard::establish(Connection& connection) {
  const uint32_t peer = connection.handshake.peer();
  lines_[peer].hang_ups = 0;
  {
    const std::scoped_lock lock(mutex_);
    obstacles_.erase(peer);
  }
  if (connection.handshake.purpose() == Purpose::data) {
    connection.finished = true;
    if (!std::exchange(lines_[peer].linked, true)) {
      client_.on_socket(peer, std::move(connection.socket));
    }
  } else if (connection.local && connection.handshake.dialling()) {
    take_handles(connection);
  } else {
    connection.awaits_handles = connection.local;
  }
}

void Switchboard::take_handles(Connection& connection) {
  const uint32_t peer = connection.handshake.peer();
  ShmHandles handles{std::move(connection.handles[0]), std::move(connection.handles[1]),
                     pid_of_peer(connection.socket)};
  if (!std::exchange(lines_[peer].linked, true)) client_.on_neighbour(peer, std::move(handles));
}

void Switchboard::read_notes(Connection& connection) {
  std::array<std::byte, 4096> bytes;
  const ssize_t count = receive_with(connection.socket, bytes, connection.handles);
  if (would_block(count)) return;
  if (count <= 0) {
    hung_up(connection, count < 0 ? errno : connection.error);
    return;
  }
  std::span<const std::byte> fresh = std::span(bytes).first(count);
  if (std::exchange(connection.awaits_handles, false)) {
    take_handles(connection);
    fresh = fresh.subspan(1);
  }
  std::vector<std::byte>& inbox = connection.inbox;
  inbox.insert(inbox.end(), fresh.begin(), fresh.end());
  std::span<const std::byte> unread = inbox;
  for (NoteLength length = 0; unread.size() >= sizeof length;) {
    std::memcpy(&length, unread.data(), sizeof length);
    if (length > max_note_bytes) {
      hung_up(connection, 0);
      return;
    }
    if (unread.size() < sizeof length + length) break;
    client_.on_note(connection.handshake.peer(), unread.subspan(sizeof length, length));
    unread = unread.subspan(sizeof length + length);
  }
  inbox.erase(inbox.begin(), inbox.end() - std::ssize(unread));
}

void Switchboard::hung_up(Connection& connection, int error) {
  const bool was_open = connection.open();
  const uint32_t peer = connection.handshake.peer();
  if (was_open && !connection.local && error != 0) {
    drop(connection);  // a firewall may have reset it; if the peer has ended, dialling is refused
    return;
  }
  connection.finished = true;
  if (was_open && (lines_[peer].linked || !connection.awaits_handles)) {
    suspect(peer);
  } else if (connection.handshake.dialling()) {
    dial_failed(peer, connection.local, error);
  }
}

// Another connection may still hold what the peer sent last. If so, look again once it is read.
void Switchboard::suspect(uint32_t peer) {
  Line& line = lines_[peer];
  line.watched = true;
  line.retry_at = Clock::now() + short_pause;
  if (find(peer, std::nullopt) == nullptr) give_up(peer, {});
}

void Switchboard::give_up(uint32_t peer, const std::string& fault) {
  if (!std::exchange(lines_[peer].gone, true)) client_.on_gone(peer, fault);
}

}  // namespace plait
