// The link to one neighbour. It is in a header so that a small call can inline it.
#pragma once

#include <sys/uio.h>

#include <cerrno>
#include <system_error>

#include "kernels/short_copy.hpp"
#include "transport/shm/shm_transport.hpp"

namespace plait {

class ShmLink final : public Link {
  using Path = shm::Path;
  using Cell = shm::Cell;
  static constexpr uint32_t cells_per_ring = shm::cells_per_ring;

 public:
  ShmLink(ShmTransport& home, uint32_t neighbour, const Fd& segment, Fd doorbell, pid_t pid)
      : Link(Medium::shm),
        home_(home),
        neighbour_(neighbour),
        mapping_(segment.get(), shm::Segment::bytes_for(home.neighbour_count())),
        theirs_(*reinterpret_cast<shm::Segment*>(mapping_.data())),
        in_(home.segment().inbox(neighbour)),
        out_(theirs_.inbox(home.position())),
        doorbell_(std::move(doorbell)),
        pid_(pid) {
    // Bounce buffers are numbered alike on both sides: first those of the lower rank.
    const bool lower = home.position() < neighbour;
    for (uint32_t i = 0; i < shm::bounce_buffers_per_side; ++i) {
      const uint32_t mine = lower ? i : i + shm::bounce_buffers_per_side;
      bounce_buffers_[mine] = in_.bounce_buffers[i];
      bounce_buffers_[(mine + shm::bounce_buffers_per_side) % bounce_buffers_.size()] =
          out_.bounce_buffers[i];
      owned_[owned_count_++] = mine;
    }
    if (home.reads_peer_memory()) in_.reads_peer_memory.store(read_peer(nullptr, 0, 0) == 0);
  }

  const Frame* peek() override {
    if (has_frame_) return &frame_;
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
    if (frame_.data != nullptr) return true;
    if (!fetch(loaded_.reserve(frame_.header.bytes + size_t{1}))) return false;
    frame_.data = loaded_.data();
    return true;
  }

  bool fetch(std::byte* into) override {
    const auto is_still_offered = [this] { return head().path.load() == Path::peer_read; };
    if (!is_still_offered()) return false;
    std::atomic<int> error = 0;
    home_.threads().share(frame_.header.bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      if (const int failed = read_peer(into + begin, location_ + begin, end - begin))
        error = failed;
    });
    // The sender revokes before it lets go of its buffer, so this order detects a torn copy.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!is_still_offered()) return false;
    if (error != 0 && error != ESRCH) {
      disconnect("its memory cannot be read (" + std::generic_category().message(error) +
                 "); set PLAIT_PEER_MEMORY=off");
    }
    return error == 0;
  }

  void pop() override {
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
    cell.header = header;
    cell.path.store(path, std::memory_order_relaxed);
    cell.stamp.store(static_cast<uint32_t>(++sent_), std::memory_order_release);
    wake_later();
    return path == Path::peer_read ? sent_ : 0;
  }

  bool is_delivered(Ticket ticket) override {
    reclaim();
    return ticket <= reclaimed_;
  }

  void revoke(uint64_t communicator, FrameKind kind) override {
    for (uint64_t number = reclaimed_; number < sent_; ++number) {
      Cell& cell = out_.cells[number % cells_per_ring];
      if (cell.header.communicator == communicator && cell.header.kind == kind &&
          cell.path.load() == Path::peer_read) {
        cell.path.store(Path::revoked);
      }
    }
  }

  bool holds_room() override { return !is_delivered(sent_); }

  void on_peer_gone() override {
    disconnect();
    for (uint64_t& block : pool_blocks_) release(block);
  }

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
    const shm::Inbox& inbox = theirs_.inbox(awaited - 1);
    const uint32_t popped = inbox.popped.load(std::memory_order_relaxed);
    return inbox.cells[popped % cells_per_ring].stamp.load(std::memory_order_relaxed) == popped + 1;
  }

  [[nodiscard]] bool lags_on(int cpu, uint64_t call) const {
    return theirs_.cpu.load(std::memory_order_relaxed) == cpu &&
           theirs_.yielded_in.load(std::memory_order_relaxed) != call;
  }

  [[nodiscard]] uint32_t neighbour() const { return neighbour_; }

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
      case Path::peer_read:
      case Path::revoked: frame_.data = nullptr; return bytes <= max_frame_bytes;
    }
    return false;
  }

  // Returns an errno. Reading the token as well rules out a process that inherited the peer's id.
  int read_peer(std::byte* into, uint64_t address, size_t bytes) const {
    uint64_t token = 0;
    const std::array local{iovec{&token, sizeof token}, iovec{into, bytes}};
    const std::array remote{iovec{reinterpret_cast<void*>(theirs_.token_address), sizeof token},
                            iovec{reinterpret_cast<void*>(address), bytes}};
    const ssize_t count = process_vm_readv(pid_, local.data(), 2, remote.data(), 2, 0);
    if (count < 0) return errno;
    if (token != theirs_.token) return ESRCH;
    return static_cast<size_t>(count) == sizeof token + bytes ? 0 : EFAULT;
  }

  void release(uint64_t& block) {
    if (block != 0) home_.pool().release(std::exchange(block, 0));
  }

  void wake_later() {
    if (!std::exchange(needs_waking_, true)) home_.wake_later(*this);
  }

  ShmTransport& home_;
  uint32_t neighbour_;
  Mapping mapping_;
  shm::Segment& theirs_;
  shm::Inbox& in_;
  shm::Inbox& out_;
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
};

}  // namespace plait
