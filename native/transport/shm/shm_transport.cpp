#include "transport/shm/shm_transport.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "transport/shm/shm_link.hpp"

namespace plait {

using std::memory_order_relaxed;

namespace {

Fd create_segment(size_t bytes) {
  Fd fd = Fd::require("memfd_create",
                      [] { return memfd_create("plait", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (ftruncate(fd.get(), static_cast<off_t>(bytes)) != 0) throw_errno("sizing shared memory");
  // A segment that shrank would turn a neighbour's reads into SIGBUS.
  fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);
  return fd;
}

}  // namespace

ShmTransport::ShmTransport(uint32_t self, std::vector<uint32_t> neighbours, bool reads_peer_memory,
                           bool splits_copies, ThreadPool& threads)
    : neighbours_(std::move(neighbours)),
      position_(position_of(self)),
      reads_peer_memory_(reads_peer_memory),
      splits_copies_(splits_copies),
      threads_(threads),
      fd_(create_segment(shm::Segment::bytes_for(neighbours_.size()))),
      heap_fd_(SharedHeap::instance().fd()),
      mapping_(fd_.get(), 0, shm::Segment::bytes_for(neighbours_.size())),
      segment_(*reinterpret_cast<shm::Segment*>(mapping_.data())),
      pool_(segment_.pool) {
  prefer_local_node(mapping_.data(), shm::Segment::bytes_for(neighbours_.size()));
  fill_random(std::as_writable_bytes(std::span(&segment_.token, 1)));
  segment_.token_address = reinterpret_cast<uintptr_t>(&segment_.token);
  segment_.cpu.store(-1);
  to_wake_.reserve(neighbours_.size());
}

uint32_t ShmTransport::position_of(uint32_t peer) const {
  return std::ranges::find(neighbours_, peer) - neighbours_.begin();
}

std::unique_ptr<Link> ShmTransport::open_link(uint32_t peer, PeerConnection connection) {
  const auto& [segment, heap, doorbell] = connection.handles;
  // The kernel drops the descriptors that the receiver has no room for.
  if (!doorbell) {
    errno = EMFILE;
    throw_errno("taking the file descriptors of shared memory");
  }
  struct stat status{};
  const uint32_t position = position_of(peer);
  if (position == neighbours_.size() || fstat(segment.get(), &status) != 0 ||
      static_cast<size_t>(status.st_size) != shm::Segment::bytes_for(neighbours_.size())) {
    throw std::runtime_error("a neighbour's shared memory has another size than its own");
  }
  auto link =
      std::make_unique<ShmLink>(*this, position, std::move(connection.handles), connection.pid);
  links_.push_back(link.get());
  return link;
}

bool ShmTransport::help_neighbours() {
  return splits_copies_ && !SharedHeap::instance().is_empty() &&
         std::ranges::any_of(links_, &ShmLink::help);
}

std::byte* ShmTransport::allocate_in_pool(size_t bytes) {
  for (ShmLink* link : links_) link->reclaim();
  return pool_.allocate(bytes);
}

// This fence pairs with the one in `set_asleep`: either the sleeper sees the frame, or this rank
// sees it asleep.
void ShmTransport::wake_all() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (ShmLink* link : to_wake_) link->wake();
  to_wake_.clear();
}

void ShmTransport::set_asleep(bool asleep) {
  segment_.asleep.store(asleep, memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

bool ShmTransport::core_is_wanted() {
  const int cpu = sched_getcpu();
  if (segment_.cpu.load(memory_order_relaxed) != cpu) segment_.cpu.store(cpu, memory_order_relaxed);
  return links_.size() + 1 < neighbours_.size() ||
         std::ranges::any_of(links_,
                             [cpu](const ShmLink* link) { return link->could_run_on(cpu); });
}

bool ShmTransport::core_has_reached(uint64_t call) const {
  const int cpu = sched_getcpu();
  return std::ranges::none_of(links_,
                              [&](const ShmLink* link) { return link->lags_on(cpu, call); });
}

void ShmTransport::set_awaited(const Link* awaited) {
  const bool is_shared = awaited != nullptr && awaited->medium() == Medium::shm;
  const auto* link = is_shared ? static_cast<const ShmLink*>(awaited) : nullptr;
  if (is_shared) segment_.awaited_frame.store(link->next_frame_number(), memory_order_relaxed);
  segment_.awaited.store(is_shared ? link->neighbour() + 1 : 0, memory_order_relaxed);
}

}  // namespace plait
