// Bytes in one piece, which are added at the back and taken from the front.
#pragma once

#include <algorithm>
#include <cstring>

#include "system/system.hpp"

namespace plait {

class ByteQueue {
 public:
  [[nodiscard]] size_t size() const { return end_ - begin_; }
  [[nodiscard]] bool empty() const { return end_ == begin_; }
  [[nodiscard]] std::span<const std::byte> bytes() const {
    return {memory_.data() + begin_, size()};
  }

  // Room at the back, of which `commit` adds the first bytes.
  std::span<std::byte> room(size_t count) {
    if (end_ + count > capacity_) make_room(count);
    return {memory_.data() + end_, count};
  }
  void commit(size_t count) { end_ += count; }
  void append(std::span<const std::byte> more) {
    if (more.empty()) return;
    std::memcpy(room(more.size()).data(), more.data(), more.size());
    commit(more.size());
  }

  void drop(size_t count) {
    begin_ += count;
    if (!empty()) return;
    begin_ = end_ = capacity_ > 0 ? end_ % alignment : 0;
    if (capacity_ > max_idle_bytes) *this = {};
  }
  // Returns how many bytes it has moved.
  size_t take(std::span<std::byte> into) {
    const size_t count = std::min(size(), into.size());
    if (count > 0) std::memcpy(into.data(), bytes().data(), count);
    drop(count);
    return count;
  }

 private:
  // Bytes lie as they do in their stream, modulo this, since the kernel then copies them faster.
  static constexpr size_t alignment = 32;
  static constexpr size_t max_idle_bytes = size_t{4} << 20;

  void make_room(size_t count) {
    const size_t start = begin_ % alignment;
    const size_t held = size();
    // With room for twice what is held, each byte is moved but once on average.
    if (const size_t wanted = alignment + 2 * held + count; wanted > capacity_) {
      Workspace larger;
      larger.reserve(wanted);
      if (held > 0) std::memcpy(larger.data() + start, bytes().data(), held);
      memory_ = std::move(larger);
      capacity_ = wanted;
    } else {
      std::memmove(memory_.data() + start, bytes().data(), held);
    }
    begin_ = start;
    end_ = start + held;
  }

  Workspace memory_;
  size_t capacity_ = 0;
  size_t begin_ = 0;
  size_t end_ = 0;
};

}  // namespace plait
