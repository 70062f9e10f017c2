// The link to one neighbour. It is in a header so that a brief call can inline it.
#pragma once

#include <sys/uio.h>

#include <cerrno>
#include <system_error>

#include "kernels/short_copy.hpp"
#include "transport/shm.hpp"

namespace plait {

class ShmLink final : public Link {
  using Carriage = shm::Carriage;
  using Cell = shm::Cell;
  static constexpr uint32_t cells_per_ring = shm::cells_per_ring;

 public:
  ShmLink(SharedMemory& home, uint32_t neighbour, ShmHandles handles)
      : Link(Transport::shm),
        home_(home),
        neighbour_(neighbour),
        mapping_(handles.segment.get(), shm::Segment::bytes_for(home.neighbours_)),
        theirs_(*reinterpret_cast<shm::Segment*>(mapping_.data())),
        in_(home.segment_.inlet(neighbour)),
        out_(theirs_.inlet(home.position_)),
        doorbell_(std::move(handles.doorbell)),
        pid_(handles.pid) {
    // Shuttles are numbered alike on both sides: first those of the lower rank.
    const bool lower = home.position_ < neighbour;
    for (uint32_t i = 0; i < shm::shuttles_per_side; ++i) {
      const uint32_t mine = lower ? i : i + shm::shuttles_per_side;
      shuttles_[mine] = in_.shuttles[i];
      shuttles_[(mine + shm::shuttles_per_side) % shuttles_.size()] = out_.shuttles[i];
      held_[held_count_++] = mine;
    }
    if (home.peer_memory_) in_.reads_peer_memory.store(read_peer(nullptr, 0, 0) == 0);
  }

  const Frame* peek() override {
    if (has_frame_) return &frame_;
    Cell& cell = head();
    if (cell.stamp.load(std::memory_order_acquire) != popped_ + 1) return nullptr;
    frame_.header = cell.header;
    carriage_ = cell.carriage.load(std::memory_order_relaxed);
    place_ = cell.place;
    if (!locate_payload(cell)) {
      sever("it sent a frame that lies outside shared memory");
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
    const auto still_lent = [this] { return head().carriage.load() == Carriage::lent; };
    if (!still_lent()) return false;
    std::atomic<int> error = 0;
    home_.threads_.share(frame_.header.bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      if (const int failed = read_peer(into + begin, place_ + begin, end - begin)) error = failed;
    });
    // The lender recalls before it lets go of its buffer, so this order detects a torn copy.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (!still_lent()) return false;
    if (error != 0 && error != ESRCH) {
      sever("its memory cannot be read (" + std::generic_category().message(error) +
            "); set PLAIT_PEER_MEMORY=off");
    }
    return error == 0;
  }

  void pop() override {
    if (carriage_ == Carriage::shuttle && held_count_ < held_.size()) {
      held_[held_count_++] = static_cast<uint32_t>(place_);
    }
    has_frame_ = false;
    in_.popped.store(++popped_, std::memory_order_release);
    touch();
  }

  bool has_room(const FrameHeader& /*header*/) override {
    if (sent_ - reclaimed_ == cells_per_ring) reclaim();
    return sent_ - reclaimed_ < cells_per_ring;
  }

  [[nodiscard]] bool stages(bool may_lend) const override {
    return !may_lend || !out_.reads_peer_memory.load(std::memory_order_relaxed);
  }

  std::byte* stage(size_t bytes, Staging staging) override {
    if (bytes <= shm::cell_payload_bytes) {
      return staging == Staging::many_readers ? home_.small_payload_.data() : tail().payload(bytes);
    }
    if (staging != Staging::many_readers && bytes <= shm::shuttle_bytes) {
      if (staging == Staging::over_head_frame && has_frame_ && carriage_ == Carriage::shuttle) {
        carriage_ = Carriage::cell;  // it leaves again, so `pop` must not keep it
        return shuttles_[staged_shuttle_ = static_cast<uint32_t>(place_)];
      }
      if (held_count_ > 0) return shuttles_[staged_shuttle_ = held_[--held_count_]];
    }
    return home_.allocate(bytes);
  }

  [[nodiscard]] bool recycles(const std::byte* staged) const override {
    return home_.in_pool(staged) && home_.recycled_;
  }

  Ticket send(const FrameHeader& header, const std::byte* payload) override {
    Cell& cell = tail();
    Carriage carriage = Carriage::cell;
    if (header.bytes <= shm::cell_payload_bytes) {
      std::byte* in_cell = cell.payload(header.bytes);
      if (header.bytes > 0 && payload != in_cell) copy_short(in_cell, payload, header.bytes);
    } else if (payload == shuttles_[staged_shuttle_]) {
      carriage = Carriage::shuttle;
      cell.place = staged_shuttle_;
    } else if (home_.in_pool(payload)) {
      carriage = Carriage::pool;
      cell.place = payload - home_.segment_.pool;
      ++home_.parcel(parcels_[sent_ % cells_per_ring] = home_.next_parcel_ - 1).readers;
    } else {
      carriage = Carriage::lent;
      cell.place = reinterpret_cast<uintptr_t>(payload);
    }
    cell.header = header;
    cell.carriage.store(carriage, std::memory_order_relaxed);
    cell.stamp.store(static_cast<uint32_t>(++sent_), std::memory_order_release);
    touch();
    return carriage == Carriage::lent ? sent_ : 0;
  }

  bool delivered(Ticket ticket) override {
    reclaim();
    return ticket <= reclaimed_;
  }

  void recall(uint64_t context, uint16_t kind) override {
    for (uint64_t number = reclaimed_; number < sent_; ++number) {
      Cell& cell = out_.cells[number % cells_per_ring];
      if (cell.header.context == context && cell.header.kind == kind &&
          cell.carriage.load() == Carriage::lent) {
        cell.carriage.store(Carriage::recalled);
      }
    }
  }

  bool holds_room() override { return !delivered(sent_); }

  void peer_is_gone() override {
    sever();
    for (uint64_t& parcel : parcels_) release(parcel);
  }

  void reclaim() {
    if (reclaimed_ == sent_) return;
    const uint32_t unread =
        static_cast<uint32_t>(sent_) - out_.popped.load(std::memory_order_acquire);
    for (; reclaimed_ + unread < sent_; ++reclaimed_)
      release(parcels_[reclaimed_ % cells_per_ring]);
  }

  void wake() {
    touched_ = false;
    if (theirs_.asleep.load(std::memory_order_relaxed) && theirs_.asleep.exchange(false)) {
      doorbell_.ring();
    }
  }

  [[nodiscard]] bool could_run_on(int cpu) const {
    const int their_cpu = theirs_.cpu.load(std::memory_order_relaxed);
    if (severed() || (their_cpu >= 0 && their_cpu != cpu)) return false;
    const uint32_t awaited = theirs_.awaited.load(std::memory_order_relaxed);
    if (awaited == 0 || awaited > home_.neighbours_) return true;
    const shm::Inlet& inlet = theirs_.inlet(awaited - 1);
    const uint32_t popped = inlet.popped.load(std::memory_order_relaxed);
    return inlet.cells[popped % cells_per_ring].stamp.load(std::memory_order_relaxed) == popped + 1;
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
    switch (carriage_) {
      case Carriage::cell:
        frame_.data = cell.payload(bytes);
        return bytes <= shm::cell_payload_bytes;
      case Carriage::shuttle:
        frame_.data = shuttles_[place_ % shuttles_.size()];
        return place_ < shuttles_.size() && bytes <= shm::shuttle_bytes;
      case Carriage::pool:
        frame_.data = theirs_.pool + place_ % shm::pool_bytes;
        return place_ < shm::pool_bytes && bytes <= shm::pool_bytes - place_;
      case Carriage::lent:
      case Carriage::recalled: frame_.data = nullptr; return bytes <= max_frame_bytes;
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

  void release(uint64_t& parcel) {
    if (parcel != 0) --home_.parcel(std::exchange(parcel, 0)).readers;
  }

  void touch() {
    if (!std::exchange(touched_, true)) home_.touched_.push_back(this);
  }

  SharedMemory& home_;
  uint32_t neighbour_;
  Mapping mapping_;
  shm::Segment& theirs_;
  shm::Inlet& in_;
  shm::Inlet& out_;
  Doorbell doorbell_;
  pid_t pid_;
  bool touched_ = false;

  uint32_t popped_ = 0;
  bool has_frame_ = false;
  Frame frame_{};
  Carriage carriage_{};
  uint64_t place_ = 0;
  Workspace loaded_;

  uint64_t sent_ = 0;
  uint64_t reclaimed_ = 0;
  std::array<uint64_t, cells_per_ring> parcels_{};  // the parcel that each cell names, or zero

  std::array<std::byte*, 2 * shm::shuttles_per_side> shuttles_{};
  std::array<uint32_t, 2 * shm::shuttles_per_side> held_{};  // a stack: the last read on top
  size_t held_count_ = 0;
  uint32_t staged_shuttle_ = 0;
};

}  // namespace plait
