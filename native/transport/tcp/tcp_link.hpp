// Frames over a byte stream.
#pragma once

#include <vector>

#include "transport/link.hpp"
#include "transport/tcp/striped_stream.hpp"

namespace plait {

// On the wire a frame is this, `lead` bytes of padding, the payload, and padding to a whole stride.
//
// The kernel copies with `rep movsb`, which on Zen is up to fifteen times slower unless source and
// destination are aligned alike. So the payload lies in the stream as it does in memory.
struct WireHeader {
  static constexpr size_t stride = 32;

  FrameHeader frame;
  uint64_t lead;

  [[nodiscard]] size_t tail() const { return -(sizeof(WireHeader) + lead + frame.bytes) % stride; }
};

template <class AnyStream>
class StreamLink final : public Link {
 public:
  // `nic` is that of a plain stream.
  explicit StreamLink(AnyStream stream, uint32_t nic = 0)
      : Link(Medium::network), stream_(std::move(stream)), nic_(nic) {}
  AnyStream& stream() { return stream_; }

  const Frame* peek() override;
  bool load() override;
  bool fetch(std::byte* into, CopyMethod method) override;
  void pop() override;

  bool has_room(const FrameHeader& header) override;
  Ticket send(const FrameHeader& header, const std::byte* payload) override;
  bool is_delivered(Ticket ticket) override { return ticket + backlog_.size() <= queued_; }

  bool flush() override;
  [[nodiscard]] bool has_backlog() const override {
    return (!backlog_.empty() || stream_.unsent() > 0) && stream_.is_writable();
  }
  bool is_safe_to_close() override { return stream_.is_safe_to_close(); }
  void append_poll_requests(std::vector<pollfd>& polled) override {
    stream_.append_poll_requests(polled, std::exchange(awaits_input_, false) && !is_disconnected());
  }
  void on_peer_gone() override { stream_.stop_writing(); }
  void expose_loss() override { stream_.write_filler(); }
  [[nodiscard]] bool is_corrupt() const override { return stream_.is_corrupt(); }
  std::string take_warning() override;
  void count(NetworkCounts& counts) const override;

 private:
  // A frame of which the socket has not taken all.
  struct Queued {
    FrameHeader header;
    uint64_t end;  // in the stream
  };

  size_t receive(std::byte* into, size_t bytes);
  bool buffer_at_least(size_t bytes, size_t read_ahead);
  [[nodiscard]] size_t buffered() const { return end_ - begin_; }

  AnyStream stream_;
  const uint32_t nic_;

  Workspace buffer_;
  size_t begin_ = 0;
  size_t end_ = 0;
  Frame frame_{};
  bool has_frame_ = false;
  size_t fetched_ = 0;     // bytes of the payload that `fetch` has moved
  size_t tail_ = 0;        // the padding after it
  size_t to_discard_ = 0;  // bytes of a popped frame that are still to come
  bool awaits_input_ = false;

  std::vector<Queued> backlog_;
  Ticket queued_ = 0;
};

using TcpLink = StreamLink<Stream>;
using StripedLink = StreamLink<StripedStream>;
extern template class StreamLink<Stream>;
extern template class StreamLink<StripedStream>;

}  // namespace plait
