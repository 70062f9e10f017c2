// The far end of a TcpLink, which a fuzzer plays.
#pragma once

#include <sys/socket.h>

#include <array>

#include "bytes.hpp"
#include "check.hpp"
#include "transport/tcp/tcp_link.hpp"

namespace plait::testing {

class Wire {
 public:
  std::unique_ptr<TcpLink> connect() {
    std::array<int, 2> ends{};
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    far_ = Fd::open([&] { return ends[0]; });
    return std::make_unique<TcpLink>(Stream(Fd::open([&] { return ends[1]; })));
  }

  void queue(std::span<const std::byte> bytes) {
    stream_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }

  // The payload is a window on fixed noise, so that a few bytes of input make a frame of any size.
  void queue_frame(const FrameHeader& header) {
    static const Bytes noise = [] {
      std::mt19937 random(1);
      return random_bytes(max_frame_bytes + 512, random);
    }();
    const WireHeader wire{header, (header.bytes ^ header.communicator) % WireHeader::stride};
    queue(std::as_bytes(std::span(&wire, 1)));
    if (header.bytes <= max_frame_bytes) {
      queue(std::span(noise).subspan(stream_.size() % 256, wire.lead + header.bytes + wire.tail()));
    }
  }

  // Lets up to this many of the queued bytes arrive.
  void release(size_t bytes) {
    const ssize_t count = send(far_.get(), stream_.data() + released_,
                               std::min(bytes, stream_.size() - released_), MSG_NOSIGNAL);
    released_ += std::max<ssize_t>(count, 0);
  }

  void discard_replies() const {
    static std::array<std::byte, 1 << 16> ignored;
    while (recv(far_.get(), ignored.data(), ignored.size(), 0) > 0) {
    }
  }

  void hang_up() { far_ = {}; }
  [[nodiscard]] bool all_released() const { return released_ == stream_.size(); }
  [[nodiscard]] std::span<const std::byte> stream() const {
    return std::as_bytes(std::span(stream_));
  }

 private:
  Fd far_;
  std::string stream_;
  size_t released_ = 0;
};

}  // namespace plait::testing
