// A non-blocking byte stream to one peer. Data and control messages both go through one, so a layer
// such as encryption has a single place to go.
#pragma once

#include <sys/uio.h>

#include <array>

#include "system/system.hpp"

namespace plait {

// File descriptors that a Unix socket hands over: a segment, a heap of shared arrays, and a
// doorbell.
using Handles = std::array<Fd, 3>;

class Stream {
 public:
  Stream() = default;
  explicit Stream(Fd socket) : socket_(std::move(socket)) {}

  // These return how many bytes have moved. Zero means not now, or see `at_end` and `is_writable`.
  size_t read(std::span<std::byte> into);
  size_t write(std::span<const iovec> parts);
  // The same, with file descriptors attached to the first byte.
  size_t read(std::span<std::byte> into, Handles& handles);
  size_t write(std::span<const std::byte> bytes, std::span<const int> handles);

  [[nodiscard]] bool at_end() const { return at_end_; }
  // After a write has failed, what the peer sent before can still be read.
  [[nodiscard]] bool is_writable() const { return is_writable_; }
  // The first errno; zero if the peer only closed its end.
  [[nodiscard]] int error() const { return error_; }
  [[nodiscard]] bool is_reset() const;
  [[nodiscard]] bool is_all_acknowledged() const;

  void stop_writing() { is_writable_ = false; }
  void shut_down();
  [[nodiscard]] const Fd& socket() const { return socket_; }

 private:
  size_t after_read(ssize_t count);
  size_t after_write(ssize_t count);

  Fd socket_;
  bool at_end_ = false;
  bool is_writable_ = true;
  int error_ = 0;
};

}  // namespace plait
