#include "transport/tcp.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "kernels/kernels.hpp"
#include "transport/registry.hpp"

namespace plait {
namespace {

constexpr size_t framing_bytes = sizeof(WireHeader) + 2 * WireHeader::stride;
constexpr std::array<std::byte, WireHeader::stride> padding{};

// A small frame arrives with its header in one read. The bulk of a large one is left in the
// socket, from where it can go straight to its place.
constexpr size_t header_read_ahead = (size_t{32} << 10) + framing_bytes;
constexpr size_t buffer_bytes = max_frame_bytes + 2 * header_read_ahead;

}  // namespace

size_t TcpLink::receive(std::byte* into, size_t bytes) {
  if (severed()) return 0;
  const ssize_t count = recv(socket_.get(), into, bytes, MSG_DONTWAIT);
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) sever();
  const size_t received = std::max<ssize_t>(count, 0);
  hungry_ = hungry_ || received < bytes;
  return received;
}

bool TcpLink::buffer_at_least(size_t bytes, size_t read_ahead) {
  if (buffered() >= bytes) return true;
  std::byte* buffer = buffer_.reserve(buffer_bytes);
  if (begin_ > header_read_ahead || buffered() == 0) {
    const size_t start = begin_ % WireHeader::stride;
    std::memmove(buffer + start, buffer + begin_, buffered());
    end_ -= std::exchange(begin_, start) - start;
  }
  end_ += receive(buffer + end_, read_ahead - buffered());
  return buffered() >= bytes;
}

const Frame* TcpLink::peek() {
  if (has_frame_) return &frame_;
  while (to_discard_ > 0) {
    if (!buffer_at_least(1, header_read_ahead)) return nullptr;
    const size_t dropped = std::min(to_discard_, buffered());
    begin_ += dropped;
    to_discard_ -= dropped;
  }
  WireHeader wire;
  if (!buffer_at_least(sizeof wire, header_read_ahead)) return nullptr;
  std::memcpy(&wire, buffer_.data() + begin_, sizeof wire);
  if (wire.frame.bytes > max_frame_bytes || wire.lead >= WireHeader::stride) {
    sever("it sent a frame that is too long");
    return nullptr;
  }
  if (!buffer_at_least(sizeof wire + wire.lead, header_read_ahead)) return nullptr;
  begin_ += sizeof wire + wire.lead;
  tail_ = wire.tail();
  frame_.header = wire.frame;
  frame_.data = buffered() >= frame_.header.bytes ? buffer_.data() + begin_ : nullptr;
  has_frame_ = true;
  return &frame_;
}

bool TcpLink::load() {
  const size_t bytes = frame_.header.bytes;
  if (fetched_ > 0 || !buffer_at_least(bytes, bytes + framing_bytes)) return false;
  frame_.data = buffer_.data() + begin_;
  return true;
}

bool TcpLink::fetch(std::byte* into) {
  const size_t bytes = frame_.header.bytes;
  const size_t at_hand = std::min(buffered(), bytes - fetched_);
  copy_warm(into + fetched_, buffer_.data() + begin_, at_hand);
  begin_ += at_hand;
  fetched_ += at_hand;
  if (fetched_ < bytes) {
    const size_t received = receive(into + fetched_, bytes - fetched_);
    fetched_ += received;
    // The buffer is empty, and keeps its alignment with the stream.
    begin_ = end_ = (end_ + received) % WireHeader::stride;
  }
  return fetched_ == bytes;
}

void TcpLink::pop() {
  const size_t unread = frame_.header.bytes + tail_ - std::exchange(fetched_, 0);
  const size_t at_hand = std::min(buffered(), unread);
  begin_ += at_hand;
  to_discard_ = unread - at_hand;
  has_frame_ = false;
}

bool TcpLink::has_room(const FrameHeader& header) {
  return std::ranges::none_of(
      backlog_, [&](const Remainder& queued) { return queued.header.same_stream(header); });
}

size_t TcpLink::transmit(std::span<iovec> parts) {
  if (unwritable_) return 0;
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  const ssize_t count = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  // Reading goes on: what the peer sent before it went is still to be delivered.
  unwritable_ = count < 0 && errno != EAGAIN && errno != EINTR && errno != ENOBUFS;
  return std::max<ssize_t>(count, 0);
}

Ticket TcpLink::send(const FrameHeader& header, const std::byte* payload) {
  struct {
    WireHeader wire;
    std::array<std::byte, WireHeader::stride> lead{};
  } head{
      {header, (reinterpret_cast<uintptr_t>(payload) - sizeof(WireHeader)) % WireHeader::stride}};
  std::array parts{iovec{&head, sizeof(WireHeader) + head.wire.lead},
                   iovec{const_cast<std::byte*>(payload), header.bytes},
                   iovec{const_cast<std::byte*>(padding.data()), head.wire.tail()}};
  size_t written = backlog_.empty() ? transmit(parts) : 0;
  if (written == parts[0].iov_len + parts[1].iov_len + parts[2].iov_len) return 0;
  const bool is_begun = written > 0;
  try {
    Remainder rest{header, {}, 0};
    for (const iovec& part : parts) {
      const auto* bytes = static_cast<const std::byte*>(part.iov_base);
      const size_t skipped = std::min(written, part.iov_len);
      rest.bytes.insert(rest.bytes.end(), bytes + skipped, bytes + part.iov_len);
      written -= skipped;
    }
    backlog_.push_back(std::move(rest));
  } catch (const std::bad_alloc&) {
    // The peer would take the next frame for the rest of this one.
    if (is_begun) shutdown(socket_.get(), SHUT_RDWR);
    throw;
  }
  return ++queued_;
}

bool TcpLink::flush() {
  bool moved = false;
  while (!backlog_.empty()) {
    Remainder& rest = backlog_.front();
    iovec part{rest.bytes.data() + rest.written, rest.bytes.size() - rest.written};
    const size_t written = transmit({&part, 1});
    moved = moved || written > 0;
    rest.written += written;
    if (rest.written < rest.bytes.size()) break;
    backlog_.pop_front();
  }
  return moved;
}

// Closing a socket with unread input resets it, which discards what the peer has not acknowledged.
bool TcpLink::safe_to_close() const {
  pollfd state{socket_.get(), 0, 0};
  if (unwritable_ || poll(&state, 1, 0) > 0) return true;
  int unacknowledged = 0;
  ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return backlog_.empty() && unacknowledged == 0;
}

std::optional<pollfd> TcpLink::take_interest() {
  short events = 0;
  if (std::exchange(hungry_, false) && !severed()) events |= POLLIN;
  if (has_backlog()) events |= POLLOUT;
  if (events == 0) return std::nullopt;
  return pollfd{socket_.get(), events, 0};
}

const Registration<TcpLink> tcp_registration("tcp");

}  // namespace plait
