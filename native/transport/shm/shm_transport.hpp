// Links between the ranks of one host; layout.hpp describes the memory.
#pragma once

#include <array>
#include <vector>

#include "system/thread_pool.hpp"
#include "transport/shm/staging_pool.hpp"
#include "transport/store_gauge.hpp"
#include "transport/transport.hpp"

namespace plait {

class ShmLink;

// Owns this rank's segment, and what its links share.
class ShmTransport final : public Transport {
 public:
  // `neighbours` has the host's ranks of the job in order, `self` among them.
  ShmTransport(uint32_t self, std::vector<uint32_t> neighbours, bool reads_peer_memory,
               bool splits_copies, ThreadPool& threads);

  [[nodiscard]] int segment_fd() const { return fd_.get(); }
  [[nodiscard]] int heap_fd() const { return heap_fd_; }
  // Throws if this process cannot map the peer's segment.
  std::unique_ptr<Link> open_link(uint32_t peer, PeerConnection connection) override;

  // Wakes every sleeping neighbour that was sent a frame or given room since the last call.
  void wake_neighbours() {
    if (!to_wake_.empty()) wake_all();
  }
  // For a rank with nothing else to do; see split_copy.hpp. Returns whether it copied anything.
  bool help_neighbours();
  // After setting it, look for work once more before sleeping.
  void set_asleep(bool asleep);

  // Whether a rank that shares this core may have work, so that spinning would hold it up.
  [[nodiscard]] bool core_is_wanted();
  // Tells ranks that share this core that this one has no work until that link has a frame.
  void set_awaited(const Link* awaited);
  void set_yielded_in(uint64_t call) { segment_.yielded_in.store(call, std::memory_order_relaxed); }
  // Whether all ranks that share this core have come as far as this call.
  [[nodiscard]] bool core_has_reached(uint64_t call) const;

  // The rest is for the links.
  [[nodiscard]] uint32_t position() const { return position_; }
  [[nodiscard]] size_t neighbour_count() const { return neighbours_.size(); }
  [[nodiscard]] bool reads_peer_memory() const { return reads_peer_memory_; }
  [[nodiscard]] bool splits_copies() const { return splits_copies_; }
  [[nodiscard]] shm::Inbox& inbox(uint32_t neighbour) const {
    return *reinterpret_cast<shm::Inbox*>(
        mapping_.data() + shm::Segment::inbox_offset(neighbours_.size(), neighbour));
  }
  [[nodiscard]] ThreadPool& threads() const { return threads_; }
  StagingPool& pool() { return pool_; }
  StoreGauge& gauge() { return gauge_; }
  std::byte* allocate_in_pool(size_t bytes);
  // Where a small payload for many readers is made, to be copied to each one's cell.
  std::byte* small_payload() { return small_payload_.data(); }
  void wake_later(ShmLink& link) { to_wake_.push_back(&link); }

 private:
  [[nodiscard]] uint32_t position_of(uint32_t peer) const;
  void wake_all();

  std::vector<uint32_t> neighbours_;
  uint32_t position_;
  bool reads_peer_memory_;
  bool splits_copies_;
  ThreadPool& threads_;
  Fd fd_;
  int heap_fd_;
  Mapping mapping_;
  shm::Segment& segment_;
  std::vector<ShmLink*> links_;
  std::vector<ShmLink*> to_wake_;
  StagingPool pool_;
  StoreGauge gauge_;
  std::array<std::byte, shm::cell_payload_bytes> small_payload_{};
};

}  // namespace plait
