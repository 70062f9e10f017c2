#include "transport/stream.hpp"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace plait {
namespace {

// Records are written and read in batches that fit a core's cache.
constexpr size_t batch_bytes = size_t{128} << 10;
constexpr size_t least_read_bytes = 1024;

std::span<const std::byte> bytes_in(const iovec& part) {
  return {static_cast<const std::byte*>(part.iov_base), part.iov_len};
}

struct HandleMessage {
  static constexpr size_t handle_bytes = std::tuple_size_v<Handles> * sizeof(int);

  explicit HandleMessage(std::span<const std::byte> bytes)
      : part{const_cast<std::byte*>(bytes.data()), bytes.size()} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(handle_bytes)> control{};
};

bool is_transient(int error) { return error == EAGAIN || error == EINTR || error == ENOBUFS; }

}  // namespace

size_t Stream::after_read(ssize_t count) {
  if (count > 0) {
    received_ += count;
    return count;
  }
  if (count < 0 && is_transient(errno)) return 0;
  if (count < 0 && error_ == 0) error_ = errno;
  at_end_ = true;
  return 0;
}

size_t Stream::after_write(ssize_t count) {
  if (count >= 0) {
    sent_ += count;
    return count;
  }
  if (is_transient(errno)) return 0;
  if (error_ == 0) error_ = errno;
  is_writable_ = false;
  return 0;
}

void Stream::start_tls(std::unique_ptr<TlsSession> session) {
  tls_ = std::move(session);
  flush();
}

void Stream::end_tls() {
  unsent_ = std::move(tls_->outgoing());
  unread_ = std::move(tls_->incoming());
  tls_.reset();
}

size_t Stream::read(std::span<std::byte> into) {
  if (tls_) return read_records(into);
  if (!unread_.empty()) [[unlikely]] {
    return unread_.take(into);
  }
  return after_read(recv(socket_.get(), into.data(), into.size(), MSG_DONTWAIT));
}

size_t Stream::read_records(std::span<std::byte> into) {
  const bool was_established = tls_->is_established();
  size_t done = tls_->read(into);
  for (bool has_more = true; has_more && done < into.size() && !is_corrupt();) {
    const auto room =
        tls_->incoming().room(std::min(into.size() - done + least_read_bytes, batch_bytes));
    const size_t count = after_read(recv(socket_.get(), room.data(), room.size(), MSG_DONTWAIT));
    tls_->incoming().commit(count);
    done += tls_->read(into.subspan(done));
    has_more = count == room.size();
  }
  if (!was_established || is_corrupt()) flush();  // the handshake's next part, or an alert
  if (is_corrupt()) is_writable_ = false;
  at_end_ = is_corrupt() || (at_end_ && done == 0);  // as in the clear, it takes a read of its own
  return done;
}

void Stream::write(std::span<const iovec> parts) {
  if (!is_writable_) return;
  const uint64_t start = sent_ + unsent();
  try {
    tls_ ? write_records(parts) : write_clear(parts);
  } catch (const std::bad_alloc&) {
    // The peer would take the next bytes for the rest of these.
    if (tls_ || sent_ + unsent() != start) shutdown(socket_.get(), SHUT_RDWR);
    throw;
  }
}

void Stream::write(std::span<const std::byte> bytes) {
  const iovec part{const_cast<std::byte*>(bytes.data()), bytes.size()};
  write(std::span(&part, 1));
}

void Stream::write_clear(std::span<const iovec> parts) {
  size_t written = 0;
  if (unsent_.empty()) {
    msghdr message{};
    message.msg_iov = const_cast<iovec*>(parts.data());
    message.msg_iovlen = parts.size();
    written = after_write(sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL));
  }
  size_t total = 0;
  for (const iovec& part : parts) total += part.iov_len;
  if (written == total) return;
  unsent_.room(total - written);
  for (const iovec& part : parts) {
    const size_t skipped = std::min(written, part.iov_len);
    unsent_.append(bytes_in(part).subspan(skipped));
    written -= skipped;
  }
}

// Whole records are encrypted from where they lie. The rest is gathered, since each record costs.
void Stream::write_records(std::span<const iovec> parts) {
  std::array<std::byte, TlsSession::max_plaintext> gathered;
  size_t held = 0;
  size_t records = 0;
  const auto write_record = [&](std::span<const std::byte> plaintext) {
    tls_->write(plaintext);
    if (++records % (batch_bytes / TlsSession::record_bytes) == 0) flush();
  };
  for (const iovec& part : parts) {
    for (auto rest = bytes_in(part); !rest.empty();) {
      const auto piece = rest.first(std::min(rest.size(), gathered.size() - held));
      rest = rest.subspan(piece.size());
      if (piece.size() == gathered.size()) {
        write_record(piece);
        continue;
      }
      std::memcpy(&gathered[held], piece.data(), piece.size());
      held += piece.size();
      if (held == gathered.size()) write_record({gathered.data(), std::exchange(held, 0)});
    }
  }
  tls_->write({gathered.data(), held});
  needs_filler_ = true;
  flush();
}

void Stream::write_filler() {
  if (!tls_ || !is_writable_ || unsent() > 0 || !std::exchange(needs_filler_, false)) return;
  tls_->write_filler();
  flush();
}

bool Stream::flush() {
  ByteQueue& queue = tls_ ? tls_->outgoing() : unsent_;
  if (queue.empty() || !is_writable_) return false;
  const size_t written = after_write(
      send(socket_.get(), queue.bytes().data(), queue.size(), MSG_DONTWAIT | MSG_NOSIGNAL));
  queue.drop(written);
  return written > 0;
}

size_t Stream::read(std::span<std::byte> into, Handles& handles) {
  if (tls_ || !unread_.empty()) return read(into);
  HandleMessage message(into);
  size_t count = 0;
  // Inside `Fd::open`, so that no fork comes before the descriptors are registered.
  Fd::open([&] {
    count = after_read(recvmsg(socket_.get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
    const cmsghdr* rights = count > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      std::array fds{-1, -1, -1};
      std::memcpy(fds.data(), CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
      for (size_t i = 0; i < fds.size(); ++i) handles[i] = Fd::open([&] { return fds[i]; });
    }
    return -1;
  });
  return count;
}

bool Stream::write(std::byte byte, std::span<const int, 3> handles) {
  HandleMessage message({&byte, 1});
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(HandleMessage::handle_bytes);
  std::memcpy(CMSG_DATA(rights), handles.data(), HandleMessage::handle_bytes);
  return after_write(sendmsg(socket_.get(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL)) == 1;
}

bool Stream::is_reset() const {
  pollfd state{socket_.get(), 0, 0};
  return poll(&state, 1, 0) > 0;
}

uint64_t Stream::acknowledged() const {
  int unacknowledged = 0;
  ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return sent_ - std::min<uint64_t>(unacknowledged, sent_);
}

// Closing a socket with unread input resets it, which discards what the peer has not acknowledged.
bool Stream::is_safe_to_close() const {
  return !is_writable_ || is_reset() || acknowledged() == written();
}

void Stream::append_poll_requests(std::vector<pollfd>& polled, bool awaits_input,
                                  bool flushes) const {
  short events = 0;
  if (awaits_input && !at_end_) events |= POLLIN;
  if (flushes && is_writable_ && unsent() > 0) events |= POLLOUT;
  if (events != 0) polled.push_back({socket_.get(), events, 0});
}

}  // namespace plait
