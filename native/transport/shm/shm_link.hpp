// The link to one neighbour. What a small call needs is in this header, so that it can be inlined.
#pragma once

#include "kernels/short_copy.hpp"
#include "memory/shared_payload.hpp"
#include "transport/shm/shm_transport.hpp"
#include "transport/shm/split_copy.hpp"

namespace plait {

class ShmLink final : public Link {
  using Path = shm::Path;
  using Cell = shm::Cell;
  static constexpr uint32_t cells_per_ring = shm::cells_per_ring;

 public:
  ShmLink(ShmTransport& home, uint32_t neighbour, Handles handles, pid_t pid);

  const Frame* peek() override {
    if (has_frame_) {
      if (frame_.is_borrowed) map_shared_payload();  // its window may have been unmapped since
      return &frame_;
    }
    Cell& cell = head();
    if (cell.stamp.load(std::memory_order_acquire) != popped_ + 1) return nullptr;
    frame_.header = cell.header;
    path_ = cell.path.load(std::memory_order_relaxed);
    location_ = cell.location;
    if (!locate_payload(cell)) {
      disconnect("it sent a frame that lies outside shared memory");
      return nullptr;
    }
    has_frame_ = true;
    return &frame_;
  }

  bool load() override {
    return (frame_.data != nullptr && !split_copy_.is_active()) || load_slowly();
  }
  bool fetch(std::byte* into, CopyMethod method) override;
  bool is_intact() override;

  void pop() override {
    if (std::exchange(frame_.is_borrowed, false)) split_copy_.abandon();
    if (path_ == Path::bounce_buffer && owned_count_ < owned_.size()) {
      owned_[owned_count_++] = static_cast<uint32_t>(location_);
    }
    has_frame_ = false;
    in_.popped.store(++popped_, std::memory_order_release);
    wake_later();
  }

  bool has_room(const FrameHeader& /*header*/) override {
    if (sent_ - reclaimed_ == cells_per_ring) reclaim();
    return sent_ - reclaimed_ < cells_per_ring;
  }

  [[nodiscard]] bool needs_staging(bool allows_zero_copy) const override {
    return !allows_zero_copy || !out_.reads_peer_memory.load(std::memory_order_relaxed);
  }

  std::byte* stage(size_t bytes, Staging staging) override {
    if (bytes <= shm::cell_payload_bytes) {
      return staging == Staging::many_readers ? home_.small_payload() : tail().payload(bytes);
    }
    if (staging != Staging::many_readers && bytes <= shm::bounce_buffer_bytes) {
      if (staging == Staging::over_head_frame && has_frame_ && path_ == Path::bounce_buffer) {
        path_ = Path::in_cell;  // it leaves again, so `pop` must not keep it
        return bounce_buffers_[staged_bounce_buffer_ = static_cast<uint32_t>(location_)];
      }
      if (owned_count_ > 0) return bounce_buffers_[staged_bounce_buffer_ = owned_[--owned_count_]];
    }
    return home_.allocate_in_pool(bytes);
  }

  void unstage(const std::byte* staged) override {
    if (staged != bounce_buffers_[staged_bounce_buffer_]) return;
    if (has_frame_ && staged == frame_.data) {
      path_ = Path::bounce_buffer;
    } else {
      owned_[owned_count_++] = staged_bounce_buffer_;
    }
  }

  StoreGauge* gauge_for(const std::byte* staged) override {
    const StagingPool& pool = home_.pool();
    return pool.contains(staged) && pool.latest_is_reused() ? &home_.gauge() : nullptr;
  }

  Ticket send(const FrameHeader& header, const std::byte* payload) override {
    Cell& cell = tail();
    Path path = Path::in_cell;
    if (header.bytes <= shm::cell_payload_bytes) {
      std::byte* in_cell = cell.payload(header.bytes);
      if (header.bytes > 0 && payload != in_cell) copy_short(in_cell, payload, header.bytes);
    } else if (payload == bounce_buffers_[staged_bounce_buffer_]) {
      path = Path::bounce_buffer;
      cell.location = staged_bounce_buffer_;
    } else if (home_.pool().contains(payload)) {
      path = Path::pool;
      cell.location = home_.pool().offset_of(payload);
      pool_blocks_[sent_ % cells_per_ring] = home_.pool().add_reader_to_latest();
    } else {
      path = Path::peer_read;
      cell.location = reinterpret_cast<uintptr_t>(payload);
    }
    const Ticket ticket = publish(cell, header, path);
    return path == Path::peer_read ? ticket : 0;
  }

  Ticket send_shared(const FrameHeader& header, const SharedPayload& payload) override;

  bool is_delivered(Ticket ticket) override {
    reclaim();
    return ticket <= reclaimed_;
  }

  void revoke(uint64_t communicator, FrameKind kind) override;
  bool holds_room() override { return !is_delivered(sent_); }
  void on_peer_gone() override;

  // Takes on part of the neighbour's copying of what was sent to it. Returns whether it did.
  bool help() { return reclaimed_ < last_shared_frame_ && help_slowly(); }

  void reclaim() {
    if (reclaimed_ == sent_) return;
    const uint32_t unread =
        static_cast<uint32_t>(sent_) - out_.popped.load(std::memory_order_acquire);
    for (; reclaimed_ + unread < sent_; ++reclaimed_)
      release(pool_blocks_[reclaimed_ % cells_per_ring]);
  }

  void wake() {
    needs_waking_ = false;
    if (theirs_.asleep.load(std::memory_order_relaxed) && theirs_.asleep.exchange(false)) {
      doorbell_.ring();
    }
  }

  [[nodiscard]] bool could_run_on(int cpu) const {
    const int their_cpu = theirs_.cpu.load(std::memory_order_relaxed);
    if (is_disconnected() || (their_cpu >= 0 && their_cpu != cpu)) return false;
    const uint32_t awaited = theirs_.awaited.load(std::memory_order_relaxed);
    if (awaited == 0 || awaited > home_.neighbour_count()) return true;
    return !precedes(theirs_.sent_by(awaited - 1).load(std::memory_order_relaxed),
                     theirs_.awaited_frame.load(std::memory_order_relaxed));
  }

  [[nodiscard]] bool lags_on(int cpu, uint64_t call) const {
    return theirs_.cpu.load(std::memory_order_relaxed) == cpu &&
           theirs_.yielded_in.load(std::memory_order_relaxed) != call;
  }

  [[nodiscard]] uint32_t neighbour() const { return neighbour_; }
  [[nodiscard]] uint32_t next_frame_number() const { return popped_ + 1; }

 private:
  Cell& head() { return in_.cells[popped_ % cells_per_ring]; }
  Cell& tail() { return out_.cells[sent_ % cells_per_ring]; }

  bool locate_payload(Cell& cell) {
    const size_t bytes = frame_.header.bytes;
    switch (path_) {
      case Path::in_cell:
        frame_.data = cell.payload(bytes);
        return bytes <= shm::cell_payload_bytes;
      case Path::bounce_buffer:
        frame_.data = bounce_buffers_[location_ % bounce_buffers_.size()];
        return location_ < bounce_buffers_.size() && bytes <= shm::bounce_buffer_bytes;
      case Path::pool:
        frame_.data = theirs_.pool + location_ % shm::pool_bytes;
        return location_ < shm::pool_bytes && bytes <= shm::pool_bytes - location_;
      case Path::shared_array: return locate_shared(cell);
      case Path::peer_read:
      case Path::revoked: frame_.data = nullptr; return bytes <= max_frame_bytes;
    }
    return false;
  }

  Ticket publish(Cell& cell, const FrameHeader& header, Path path) {
    cell.header = header;
    cell.path.store(path, std::memory_order_relaxed);
    cell.stamp.store(static_cast<uint32_t>(++sent_), std::memory_order_release);
    sent_count_.store(static_cast<uint32_t>(sent_), std::memory_order_relaxed);
    wake_later();
    return sent_;
  }

  bool locate_shared(const Cell& cell);
  void map_shared_payload();
  bool load_slowly();
  bool fetch_shared(std::byte* into, CopyMethod method);
  bool fetch_from_peer(std::byte* into);
  bool help_slowly();
  int read_peer(std::byte* into, uint64_t address, size_t bytes) const;

  void release(uint64_t& block) {
    if (block != 0) home_.pool().release(std::exchange(block, 0));
  }

  void wake_later() {
    if (!std::exchange(needs_waking_, true)) home_.wake_later(*this);
  }

  ShmTransport& home_;
  uint32_t neighbour_;
  Mapping their_head_;
  Mapping their_inbox_;
  shm::Segment& theirs_;
  shm::Inbox& in_;
  shm::Inbox& out_;
  std::atomic<uint32_t>& sent_count_;
  Doorbell doorbell_;
  pid_t pid_;
  bool needs_waking_ = false;

  uint32_t popped_ = 0;
  bool has_frame_ = false;
  Frame frame_{};
  Path path_{};
  uint64_t location_ = 0;
  Workspace loaded_;

  uint64_t sent_ = 0;
  uint64_t reclaimed_ = 0;
  std::array<uint64_t, cells_per_ring> pool_blocks_{};  // the block that each cell names, or zero

  std::array<std::byte*, 2 * shm::bounce_buffers_per_side> bounce_buffers_{};
  std::array<uint32_t, 2 * shm::bounce_buffers_per_side> owned_{};  // a stack: the last read on top
  size_t owned_count_ = 0;
  uint32_t staged_bounce_buffer_ = 0;

  PeerHeap their_heap_;
  SplitCopy split_copy_;
  std::vector<SharedRows> shared_parts_;  // of the frame being read, checked
  std::vector<std::span<const std::byte>> pieces_;
  uint64_t last_shared_frame_ = 0;
  // What each cell names, if its bytes are adjacent.
  std::array<std::span<const std::byte>, cells_per_ring> shared_payloads_{};
};

}  // namespace plait
