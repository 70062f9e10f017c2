// Control messages on a stream, each after its length.
#pragma once

#include <cstring>
#include <deque>

#include "control/control_message.hpp"
#include "transport/stream.hpp"

namespace plait {

using MessageLength = uint32_t;

// It belongs to a peer, and outlives a connection.
class Outbox {
 public:
  void push(std::span<const std::byte> message) {
    const auto length = static_cast<MessageLength>(message.size());
    std::vector<std::byte> framed(sizeof length + length);
    std::memcpy(framed.data(), &length, sizeof length);
    std::memcpy(framed.data() + sizeof length, message.data(), length);
    // A waiter repeats its query for as long as the peer is stopped.
    if (queue_.empty() || queue_.back() != framed) queue_.push_back(std::move(framed));
  }

  // A message stays until the kernel has all of it.
  void write_to(Stream& stream) {
    while (!queue_.empty() && stream.unsent() == 0 && stream.is_writable()) {
      is_first_written_ ? queue_.pop_front() : stream.write(queue_.front());
      is_first_written_ = !is_first_written_;
    }
  }

  // For a new connection, which must begin with a whole message.
  void rewind() { is_first_written_ = false; }
  void clear() {
    queue_.clear();
    rewind();
  }
  [[nodiscard]] bool empty() const { return queue_.empty(); }

 private:
  std::deque<std::vector<std::byte>> queue_;
  bool is_first_written_ = false;
};

class Inbox {
 public:
  void append(std::span<const std::byte> bytes) {
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }

  // Whether the stream holds something other than messages.
  [[nodiscard]] bool is_corrupt() const { return next_length() > max_control_message_bytes; }

  // The next whole message. Those that cannot be decoded are skipped.
  std::optional<ControlMessage> pop() {
    while (!is_corrupt() && bytes_.size() >= sizeof(MessageLength) + next_length()) {
      const auto whole = std::span(bytes_).first(sizeof(MessageLength) + next_length());
      auto message = ControlMessage::decode(whole.subspan(sizeof(MessageLength)));
      bytes_.erase(bytes_.begin(), bytes_.begin() + std::ssize(whole));
      if (message) return message;
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] MessageLength next_length() const {
    MessageLength length = 0;
    if (bytes_.size() >= sizeof length) std::memcpy(&length, bytes_.data(), sizeof length);
    return length;
  }

  std::vector<std::byte> bytes_;
};

}  // namespace plait
