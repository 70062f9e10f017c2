// Frames between the ranks of one host; shm_layout.hpp describes the memory.
#pragma once

#include <sys/types.h>

#include <array>
#include <memory>
#include <vector>

#include "system/thread_pool.hpp"
#include "transport/link.hpp"
#include "transport/shm_layout.hpp"

namespace plait {

class ShmLink;

// What a neighbour hands over when it connects.
struct ShmHandles {
  Fd segment;
  Fd doorbell;
  pid_t pid;
};

// This rank's segment, and what its links share.
class SharedMemory {
 public:
  // `position` is this rank's among the `neighbours` ranks of the host, which include it.
  SharedMemory(uint32_t position, uint32_t neighbours, bool peer_memory, ThreadPool& threads);

  [[nodiscard]] int fd() const { return fd_.get(); }
  // Throws if the handles are not those of a segment.
  std::unique_ptr<Link> attach(uint32_t neighbour, ShmHandles handles);

  // Rings every sleeping neighbour that was sent a frame or given room since the last call.
  void wake_neighbours() {
    if (!touched_.empty()) wake_touched();
  }
  // After setting it, look for work once more before sleeping.
  void set_asleep(bool asleep);

  // Whether a rank that shares this core may have work, so that spinning would hold it up.
  [[nodiscard]] bool core_is_wanted();
  // Tells those who share this core that this rank has no work until that link has a frame.
  void set_awaited(const Link* awaited);
  void set_yielded_in(uint64_t call) { segment_.yielded_in.store(call, std::memory_order_relaxed); }
  // Whether all ranks that share this core have come as far as this call.
  [[nodiscard]] bool core_has_reached(uint64_t call) const;

 private:
  friend class ShmLink;

  struct Parcel {
    size_t offset;
    uint32_t readers;
  };
  static constexpr size_t max_parcels = 256;

  std::byte* allocate(size_t bytes);
  [[nodiscard]] bool in_pool(const std::byte* payload) const;
  Parcel& parcel(uint64_t number) { return parcels_[number % max_parcels]; }
  void wake_touched();

  uint32_t position_;
  uint32_t neighbours_;
  bool peer_memory_;
  ThreadPool& threads_;
  Fd fd_;
  Mapping mapping_;
  shm::Segment& segment_;
  std::vector<ShmLink*> links_;
  std::vector<ShmLink*> touched_;
  std::array<std::byte, shm::cell_payload_bytes> small_payload_{};  // copied to each reader's cell

  // The pool is a queue of parcels.
  std::array<Parcel, max_parcels> parcels_{};
  uint64_t oldest_parcel_ = 1;
  uint64_t next_parcel_ = 1;
  size_t pool_end_ = 0;
  size_t pool_ever_used_ = 0;
  bool recycled_ = false;  // the last parcel lies where others have
};

}  // namespace plait
