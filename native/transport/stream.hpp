// A non-blocking byte stream to one peer, in the clear or under TLS. Data and control messages both
// go through one.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <array>
#include <vector>

#include "crypto/tls.hpp"

namespace plait {

// File descriptors that a Unix socket hands over: a segment, a heap of shared arrays, and a
// doorbell.
using Handles = std::array<Fd, 3>;

class Stream {
 public:
  Stream() = default;
  explicit Stream(Fd socket) : socket_(std::move(socket)) {}

  // Reads drive the handshake. Nothing may be written until it is over.
  void start_tls(std::unique_ptr<TlsSession> session);
  // Goes on in the clear, after the bytes that have been read and written so far.
  void end_tls();
  // Null in the clear.
  [[nodiscard]] const TlsSession* tls() const { return tls_.get(); }

  // Returns how many bytes it has read. Zero means not now, or see `at_end`. After a read that has
  // filled `into`, more may be waiting that polling the socket does not show.
  size_t read(std::span<std::byte> into);
  // Keeps what the socket does not take, for `flush`.
  void write(std::span<const iovec> parts);
  void write(std::span<const std::byte> bytes);
  // Returns whether anything moved.
  bool flush();
  // As `TlsSession::write_filler`, if anything has been written since the last time.
  void write_filler();
  // These count the socket's bytes, from any start.
  [[nodiscard]] uint64_t sent() const { return sent_; }
  [[nodiscard]] size_t unsent() const { return (tls_ ? tls_->outgoing() : unsent_).size(); }
  [[nodiscard]] uint64_t written() const { return sent() + unsent(); }
  // By the peer's kernel.
  [[nodiscard]] uint64_t acknowledged() const;
  [[nodiscard]] uint64_t received() const { return received_; }

  // The same, with file descriptors attached to the byte. The write returns whether it was taken.
  size_t read(std::span<std::byte> into, Handles& handles);
  bool write(std::byte byte, std::span<const int, 3> handles);

  [[nodiscard]] bool at_end() const { return at_end_; }
  // It has ended because TLS has failed.
  [[nodiscard]] bool is_corrupt() const { return tls_ && tls_->has_failed(); }
  // After a write has failed, what the peer sent before can still be read.
  [[nodiscard]] bool is_writable() const { return is_writable_; }
  // The first errno; zero if the peer only closed its end.
  [[nodiscard]] int error() const { return error_; }
  [[nodiscard]] bool is_reset() const;
  // As those of `Link`.
  [[nodiscard]] bool is_safe_to_close() const;
  void append_poll_requests(std::vector<pollfd>& polled, bool awaits_input,
                            bool flushes = true) const;

  void stop_writing() { is_writable_ = false; }
  [[nodiscard]] const Fd& socket() const { return socket_; }
  std::unique_ptr<TlsSession> take_tls() { return std::move(tls_); }

 private:
  size_t read_records(std::span<std::byte> into);
  void write_clear(std::span<const iovec> parts);
  void write_records(std::span<const iovec> parts);
  size_t after_read(ssize_t count);
  size_t after_write(ssize_t count);

  Fd socket_;
  std::unique_ptr<TlsSession> tls_;
  // In the clear. A session has its own.
  ByteQueue unsent_;
  ByteQueue unread_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  bool needs_filler_ = false;
  bool at_end_ = false;
  bool is_writable_ = true;
  int error_ = 0;
};

}  // namespace plait
