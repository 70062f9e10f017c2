#include "transport/shm.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "transport/shm_link.hpp"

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

SharedMemory::SharedMemory(uint32_t position, uint32_t neighbours, bool peer_memory,
                           ThreadPool& threads)
    : position_(position),
      neighbours_(neighbours),
      peer_memory_(peer_memory),
      threads_(threads),
      fd_(create_segment(shm::Segment::bytes_for(neighbours))),
      mapping_(fd_.get(), shm::Segment::bytes_for(neighbours)),
      segment_(*reinterpret_cast<shm::Segment*>(mapping_.data())) {
  fill_random(std::as_writable_bytes(std::span(&segment_.token, 1)));
  segment_.token_address = reinterpret_cast<uintptr_t>(&segment_.token);
  segment_.cpu.store(-1);
}

std::unique_ptr<Link> SharedMemory::attach(uint32_t neighbour, ShmHandles handles) {
  struct stat status{};
  // The kernel drops the descriptors that the receiver has no room for.
  if (!handles.doorbell) {
    errno = EMFILE;
    throw_errno("taking the file descriptors of shared memory");
  }
  if (neighbour >= neighbours_ || fstat(handles.segment.get(), &status) != 0 ||
      static_cast<size_t>(status.st_size) != shm::Segment::bytes_for(neighbours_)) {
    throw std::runtime_error("a neighbour's shared memory has another size than its own");
  }
  auto link = std::make_unique<ShmLink>(*this, neighbour, std::move(handles));
  links_.push_back(link.get());
  return link;
}

std::byte* SharedMemory::allocate(size_t bytes) {
  bytes = round_up(bytes, shm::apart);
  for (ShmLink* link : links_) link->reclaim();
  while (oldest_parcel_ < next_parcel_ && parcel(oldest_parcel_).readers == 0) ++oldest_parcel_;
  size_t offset = 0;
  if (oldest_parcel_ < next_parcel_) {
    if (next_parcel_ - oldest_parcel_ == max_parcels) return nullptr;
    const size_t oldest = parcel(oldest_parcel_).offset;
    const bool wrapped = pool_end_ <= oldest;
    if (pool_end_ + bytes <= (wrapped ? oldest : shm::pool_bytes)) {
      offset = pool_end_;
    } else if (wrapped || bytes > oldest) {
      return nullptr;
    }
  }
  parcel(next_parcel_++) = {offset, 0};
  pool_end_ = offset + bytes;
  recycled_ = pool_end_ <= pool_ever_used_;
  pool_ever_used_ = std::max(pool_ever_used_, pool_end_);
  return segment_.pool + offset;
}

bool SharedMemory::in_pool(const std::byte* payload) const {
  return reinterpret_cast<uintptr_t>(payload) - reinterpret_cast<uintptr_t>(segment_.pool) <
         shm::pool_bytes;
}

// This fence pairs with the one in `set_asleep`: either the sleeper sees the frame, or we see it
// asleep.
void SharedMemory::wake_touched() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  for (ShmLink* link : touched_) link->wake();
  touched_.clear();
}

void SharedMemory::set_asleep(bool asleep) {
  segment_.asleep.store(asleep, memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

bool SharedMemory::core_is_wanted() {
  const int cpu = sched_getcpu();
  if (segment_.cpu.load(memory_order_relaxed) != cpu) segment_.cpu.store(cpu, memory_order_relaxed);
  return links_.size() + 1 < neighbours_ || std::ranges::any_of(links_, [cpu](const ShmLink* link) {
           return link->could_run_on(cpu);
         });
}

bool SharedMemory::core_has_reached(uint64_t call) const {
  const int cpu = sched_getcpu();
  return std::ranges::none_of(links_,
                              [&](const ShmLink* link) { return link->lags_on(cpu, call); });
}

void SharedMemory::set_awaited(const Link* awaited) {
  const bool known = awaited != nullptr && awaited->transport == Transport::shm;
  segment_.awaited.store(known ? static_cast<const ShmLink*>(awaited)->neighbour() + 1 : 0,
                         memory_order_relaxed);
}

}  // namespace plait
