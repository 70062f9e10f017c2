#include "transport/tcp/tcp_link.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "kernels/kernels.hpp"

namespace plait {
namespace {

constexpr size_t framing_bytes = sizeof(WireHeader) + 2 * WireHeader::stride;
constexpr std::array<std::byte, WireHeader::stride> padding{};

// A small frame arrives with its header in one read. The bulk of a large one is left in the
// socket, from where it can go straight to its place.
constexpr size_t header_read_ahead = (size_t{32} << 10) + framing_bytes;
constexpr size_t buffer_bytes = max_frame_bytes + 2 * header_read_ahead;

}  // namespace

template <class AnyStream>
size_t StreamLink<AnyStream>::receive(std::byte* into, size_t bytes) {
  if (is_disconnected()) return 0;
  const size_t received = stream_.read({into, bytes});
  if (stream_.at_end()) disconnect();
  awaits_input_ = awaits_input_ || received < bytes;
  return received;
}

template <class AnyStream>
bool StreamLink<AnyStream>::buffer_at_least(size_t bytes, size_t read_ahead) {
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

template <class AnyStream>
const Frame* StreamLink<AnyStream>::peek() {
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
    disconnect("it sent a frame that is too long");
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

template <class AnyStream>
bool StreamLink<AnyStream>::load() {
  const size_t bytes = frame_.header.bytes;
  if (fetched_ > 0 || !buffer_at_least(bytes, bytes + framing_bytes)) return false;
  frame_.data = buffer_.data() + begin_;
  return true;
}

template <class AnyStream>
bool StreamLink<AnyStream>::fetch(std::byte* into, CopyMethod /*method*/) {
  const size_t bytes = frame_.header.bytes;
  const size_t buffered_part = std::min(buffered(), bytes - fetched_);
  copy_cached(into + fetched_, buffer_.data() + begin_, buffered_part);
  begin_ += buffered_part;
  fetched_ += buffered_part;
  if (fetched_ < bytes) {
    const size_t received = receive(into + fetched_, bytes - fetched_);
    fetched_ += received;
    // The buffer is empty, and keeps its alignment with the stream.
    begin_ = end_ = (end_ + received) % WireHeader::stride;
  }
  return fetched_ == bytes;
}

template <class AnyStream>
void StreamLink<AnyStream>::pop() {
  const size_t unread = frame_.header.bytes + tail_ - std::exchange(fetched_, 0);
  const size_t buffered_part = std::min(buffered(), unread);
  begin_ += buffered_part;
  to_discard_ = unread - buffered_part;
  has_frame_ = false;
}

template <class AnyStream>
bool StreamLink<AnyStream>::has_room(const FrameHeader& header) {
  return std::ranges::none_of(
      backlog_, [&](const Queued& queued) { return queued.header.same_flow(header); });
}

template <class AnyStream>
Ticket StreamLink<AnyStream>::send(const FrameHeader& header, const std::byte* payload) {
  struct {
    WireHeader wire;
    std::array<std::byte, WireHeader::stride> lead{};
  } head{
      {header, (reinterpret_cast<uintptr_t>(payload) - sizeof(WireHeader)) % WireHeader::stride}};
  const std::array parts{iovec{&head, sizeof(WireHeader) + head.wire.lead},
                         iovec{const_cast<std::byte*>(payload), header.bytes},
                         iovec{const_cast<std::byte*>(padding.data()), head.wire.tail()}};
  backlog_.reserve(std::bit_ceil(backlog_.size() + 1));  // nothing may throw after the write
  stream_.write(parts);
  if (stream_.unsent() == 0 && stream_.is_writable()) return 0;
  backlog_.push_back({header, stream_.is_writable() ? stream_.written() : UINT64_MAX});
  return ++queued_;
}

template <class AnyStream>
bool StreamLink<AnyStream>::flush() {
  const bool moved = stream_.flush();
  const auto is_sent = [this](const Queued& queued) { return queued.end <= stream_.sent(); };
  return std::erase_if(backlog_, is_sent) > 0 || moved;
}

template <class AnyStream>
std::string StreamLink<AnyStream>::take_warning() {
  if constexpr (std::is_same_v<AnyStream, StripedStream>) return stream_.take_warning();
  return {};
}

template <class AnyStream>
void StreamLink<AnyStream>::count(NetworkCounts& counts) const {
  if constexpr (std::is_same_v<AnyStream, StripedStream>) {
    stream_.count(counts);
  } else {
    counts.received[nic_] += stream_.received();
  }
}

template class StreamLink<Stream>;
template class StreamLink<StripedStream>;

}  // namespace plait
