// The memory of shared arrays: one sparse anonymous file a process, which its neighbours can map.
//
// A range is named to a peer by its offset in the file, so a peer's mapping never goes stale.
// Freeing punches a hole, which gives the memory back in every process at once.
#pragma once

#include <atomic>
#include <map>
#include <optional>

#include "system/mutex.hpp"

namespace plait {

// Any thread may call any method.
class SharedHeap {
 public:
  // Never freed, since arrays may outlive `main`.
  static SharedHeap& instance();

  // The file. Throws if none can be made.
  [[nodiscard]] int fd() PLAIT_EXCLUDES(mutex_);

  // Zeroed and page-aligned, or null if such memory cannot be had. Scratch memory is not copied at
  // a fork, so the child may see what its parent writes there later.
  std::byte* allocate(size_t bytes, bool is_scratch = false) noexcept PLAIT_EXCLUDES(mutex_);
  // False if it is not this heap's.
  bool free(void* data) noexcept PLAIT_EXCLUDES(mutex_);
  // Of an allocation, or zero if it is not this heap's.
  [[nodiscard]] size_t size_of(void* data) PLAIT_EXCLUDES(mutex_);

  [[nodiscard]] bool is_empty() const {
    return allocation_count_.load(std::memory_order_relaxed) == 0;
  }
  // Nothing unless the whole range lies in one allocation that peers can reach.
  [[nodiscard]] std::optional<uint64_t> offset_of(const std::byte* data, size_t bytes)
      PLAIT_EXCLUDES(mutex_);

  // For a NIC's registrations. No two allocations ever have the same serial number.
  struct Array {
    std::span<const std::byte> memory;
    uint64_t serial;
    uint64_t offset;  // in the file
  };
  // The allocation, as for `offset_of`.
  [[nodiscard]] std::optional<Array> array_at(const std::byte* data, size_t bytes)
      PLAIT_EXCLUDES(mutex_);
  [[nodiscard]] bool holds(const std::byte* data, uint64_t serial) PLAIT_EXCLUDES(mutex_);
  // How many allocations have been freed.
  [[nodiscard]] uint64_t frees() const { return frees_.load(std::memory_order_relaxed); }

  // Puts private copies in the place of these whole pages, so that no peer can write them any more.
  // Their allocation is ordinary memory from then on.
  void fence_off(std::byte* pages, size_t bytes) noexcept PLAIT_EXCLUDES(mutex_);

 private:
  // One mapping of the file, which holds one large allocation or many small ones.
  struct Extent {
    std::byte* data;
    size_t bytes;
    uint64_t offset;
    std::map<size_t, size_t> free_ranges;  // from where to where
    bool is_scratch;
    size_t allocations = 0;
    bool is_inherited = false;  // by fork, and so private
    bool has_fenced = false;  // a stopped peer may still write there, so its range is never reused
    std::byte* snapshot = nullptr;  // during a fork
  };
  struct Allocation {
    size_t bytes;
    Extent* extent;
    bool is_reachable;
    uint64_t serial;
  };

  SharedHeap() = default;
  bool open_file() PLAIT_REQUIRES(mutex_);
  std::byte* reserve(size_t bytes, bool is_scratch) PLAIT_REQUIRES(mutex_);
  std::byte* reserve_in(Extent& extent, size_t bytes) PLAIT_REQUIRES(mutex_);
  Extent* add_extent(size_t bytes, bool is_scratch) PLAIT_REQUIRES(mutex_);
  void release(std::byte* data, const Allocation& allocation) PLAIT_REQUIRES(mutex_);
  std::map<std::byte*, Allocation>::iterator find(const std::byte* data) PLAIT_REQUIRES(mutex_);

  void before_fork() PLAIT_ACQUIRE(mutex_);
  void after_fork_in_parent() PLAIT_RELEASE(mutex_);
  void after_fork_in_child() PLAIT_RELEASE(mutex_);

  Mutex mutex_;
  int fd_ PLAIT_GUARDED_BY(mutex_) = -1;
  uint64_t file_bytes_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Extent> extents_ PLAIT_GUARDED_BY(mutex_);  // by offset
  std::map<std::byte*, Allocation> allocations_ PLAIT_GUARDED_BY(mutex_);
  std::atomic<size_t> allocation_count_ = 0;
  uint64_t last_serial_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::atomic<uint64_t> frees_ = 0;
};

}  // namespace plait
