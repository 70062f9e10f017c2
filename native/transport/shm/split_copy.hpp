// The copy of one payload between two shared arrays, split between its receiver and an idle sender.
//
// The receiver offers the whole pages of the destination, and takes them from the front. The sender
// may take some from the back. Neither ever waits for the other to begin.
#pragma once

#include "kernels/kernels.hpp"
#include "memory/peer_heap.hpp"
#include "system/thread_pool.hpp"
#include "transport/shm/layout.hpp"

namespace plait {

// Copies with all the rank's threads.
void copy_in_threads(ThreadPool& threads, std::byte* into, const std::byte* from, size_t bytes,
                     CopyMethod method);

// The receiver's side.
class SplitCopy {
 public:
  explicit SplitCopy(shm::CopyOffer& offer) : offer_(offer) {}

  // Copies all that the sender does not take on. False if the destination does not qualify.
  bool begin(uint32_t frame, std::byte* into, std::span<const std::byte> payload, CopyMethod method,
             ThreadPool& threads);
  [[nodiscard]] bool is_active() const { return senders_part_.data() != nullptr; }
  // Whether the sender has written its part. If so, the copy is over.
  bool try_finish();
  // Once this has returned, the sender writes nothing more to the destination, even if it is
  // stopped in the middle of its part.
  void abandon() noexcept;

 private:
  shm::CopyOffer& offer_;
  std::span<std::byte> senders_part_;
  uint64_t awaited_ = 0;  // in `written_from`
};

// The sender's side: the frame that the receiver offers pages of, or zero.
uint32_t offered_frame(const shm::CopyOffer& offer);
// Writes some pages of that frame's payload, and returns whether it did.
bool help_copy(shm::CopyOffer& offer, uint32_t frame, std::span<const std::byte> payload,
               PeerHeap& heap, ThreadPool& threads);

}  // namespace plait
