#include "memory/shared_heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace plait {
namespace {

constexpr size_t least_extent_bytes = size_t{32} << 20;
// Huge pages are committed at once, so a vast array, which may be meant to stay sparse, gets none.
constexpr size_t most_huge_page_bytes = size_t{1} << 30;
constexpr int madv_collapse = 25;  // Linux 6.1; older headers lack it

// A sparse file takes any size, and the process would be killed later instead of refused now.
bool could_fit_in_memory(size_t bytes) {
  struct sysinfo machine{};
  return sysinfo(&machine) == 0 && bytes / machine.mem_unit < machine.totalram + machine.totalswap;
}

// This works even where transparent huge pages are off for shared memory, but only on a range that
// has a page already. Failure costs nothing but speed.
void request_huge_pages(std::byte* data, size_t bytes) {
  if (bytes > most_huge_page_bytes) return;
  for (size_t at = 0; at + huge_page_bytes <= bytes; at += huge_page_bytes) {
    *static_cast<volatile std::byte*>(data + at) = {};
    if (madvise(data + at, huge_page_bytes, madv_collapse) != 0 && errno != EAGAIN) return;
  }
}

std::byte* map_private(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return data != MAP_FAILED ? static_cast<std::byte*>(data) : nullptr;
}

bool move_over(std::byte* from, std::byte* to, size_t bytes) {
  return from != nullptr &&
         mremap(from, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

// Whatever is written through it is private, but it shows the file's later changes until then.
void map_copy_on_write(std::byte* data, size_t bytes, int fd, uint64_t offset) {
  (void)mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, fd,
             static_cast<off_t>(offset));
}

}  // namespace

SharedHeap& SharedHeap::instance() {
  static auto* const heap = new SharedHeap;
  [[maybe_unused]] static const int registered = pthread_atfork(
      []() PLAIT_ANNOTATION(no_thread_safety_analysis) { heap->before_fork(); },
      []() PLAIT_ANNOTATION(no_thread_safety_analysis) { heap->after_fork_in_parent(); },
      []() PLAIT_ANNOTATION(no_thread_safety_analysis) { heap->after_fork_in_child(); });
  return *heap;
}

int SharedHeap::fd() {
  const MutexLock lock(mutex_);
  if (!open_file()) throw_errno("making the file of shared arrays");
  return fd_;
}

bool SharedHeap::open_file() {
  if (fd_ >= 0) return true;
  fd_ = memfd_create("plait-arrays", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  // A file that shrank would turn a neighbour's reads into SIGBUS.
  if (fd_ >= 0) fcntl(fd_, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);
  return fd_ >= 0;
}

std::byte* SharedHeap::allocate(size_t bytes, bool is_scratch) noexcept {
  if (bytes == 0 || !could_fit_in_memory(bytes)) return nullptr;
  bytes = round_up(bytes, page_bytes());
  std::byte* data = nullptr;
  try {
    const MutexLock lock(mutex_);
    data = reserve(bytes, is_scratch);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  if (data != nullptr) request_huge_pages(data, bytes);
  return data;
}

std::byte* SharedHeap::reserve(size_t bytes, bool is_scratch) {
  if (!open_file()) return nullptr;
  for (auto& [offset, extent] : extents_) {
    if (extent.is_scratch != is_scratch) continue;
    if (std::byte* data = reserve_in(extent, bytes)) return data;
  }
  Extent* extent =
      add_extent(std::max(round_up(bytes, huge_page_bytes), least_extent_bytes), is_scratch);
  return extent != nullptr ? reserve_in(*extent, bytes) : nullptr;
}

std::byte* SharedHeap::reserve_in(Extent& extent, size_t bytes) {
  const size_t alignment = bytes >= huge_page_bytes ? huge_page_bytes : 1;
  for (const auto& range : extent.free_ranges) {
    const auto [begin, end] = range;  // a copy, since the range is changed below
    const size_t start = round_up(begin, alignment);
    if (start + bytes > end) continue;
    if (start + bytes < end) extent.free_ranges[start + bytes] = end;
    start > begin ? void(extent.free_ranges[begin] = start) : void(extent.free_ranges.erase(begin));
    allocations_[extent.data + start] = {bytes, &extent, true, ++last_serial_};
    ++extent.allocations;
    ++allocation_count_;
    return extent.data + start;
  }
  return nullptr;
}

// It takes the first gap in the file, so that neighbours find it in ranges that they have mapped.
SharedHeap::Extent* SharedHeap::add_extent(size_t bytes, bool is_scratch) {
  uint64_t offset = 0;
  for (const auto& [start, extent] : extents_) {
    if (offset + bytes <= start) break;
    offset = start + extent.bytes;
  }
  if (offset + bytes > file_bytes_) {
    rlimit limit{};  // going over it would raise SIGXFSZ
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || offset + bytes > limit.rlim_cur ||
        ftruncate(fd_, static_cast<off_t>(offset + bytes)) != 0) {
      return nullptr;
    }
    file_bytes_ = offset + bytes;
  }
  std::byte* data = map_shared(fd_, offset, bytes);
  if (data == nullptr) return nullptr;
  prefer_local_node(data, bytes);
  return &(extents_[offset] = {data, bytes, offset, {{0, bytes}}, is_scratch});
}

bool SharedHeap::free(void* data) noexcept {
  const MutexLock lock(mutex_);
  const auto node = allocations_.extract(static_cast<std::byte*>(data));
  if (node.empty()) return false;
  --allocation_count_;
  ++frees_;
  try {
    release(node.key(), node.mapped());
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): only its address range is lost
  }
  return true;
}

void SharedHeap::release(std::byte* data, const Allocation& allocation) {
  Extent& extent = *allocation.extent;
  size_t begin = data - extent.data;
  size_t end = begin + allocation.bytes;
  if (!extent.is_inherited) {
    fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(extent.offset + begin), static_cast<off_t>(allocation.bytes));
  }
  if (--extent.allocations == 0 && !extent.has_fenced) {
    munmap(extent.data, extent.bytes);
    extents_.erase(uint64_t{extent.offset});
    return;
  }
  // Also for RDMA libraries: their caches of registrations notice this call, but not a hole.
  madvise(data, allocation.bytes, MADV_DONTNEED);
  if (allocation.is_reachable) {
    auto& ranges = extent.free_ranges;
    if (const auto after = ranges.extract(end)) end = after.mapped();
    const auto next = ranges.lower_bound(begin);
    if (next != ranges.begin() && std::prev(next)->second == begin) begin = std::prev(next)->first;
    ranges[begin] = end;
  }
}

size_t SharedHeap::size_of(void* data) {
  const MutexLock lock(mutex_);
  const auto found = allocations_.find(static_cast<std::byte*>(data));
  return found != allocations_.end() ? found->second.bytes : 0;
}

std::map<std::byte*, SharedHeap::Allocation>::iterator SharedHeap::find(const std::byte* data) {
  auto found = allocations_.upper_bound(const_cast<std::byte*>(data));
  if (found == allocations_.begin()) return allocations_.end();
  --found;
  return data < found->first + found->second.bytes ? found : allocations_.end();
}

std::optional<uint64_t> SharedHeap::offset_of(const std::byte* data, size_t bytes) {
  const std::optional<Array> array = array_at(data, bytes);
  if (!array) return std::nullopt;
  return array->offset + (data - array->memory.data());
}

std::optional<SharedHeap::Array> SharedHeap::array_at(const std::byte* data, size_t bytes) {
  if (is_empty()) return std::nullopt;
  const MutexLock lock(mutex_);
  const auto found = find(data);
  if (found == allocations_.end()) return std::nullopt;
  const auto& [start, allocation] = *found;
  if (!allocation.is_reachable || data + bytes > start + allocation.bytes) return std::nullopt;
  const Extent& extent = *allocation.extent;
  return Array{{start, allocation.bytes}, allocation.serial, extent.offset + (start - extent.data)};
}

bool SharedHeap::holds(const std::byte* data, uint64_t serial) {
  const MutexLock lock(mutex_);
  const auto found = find(data);
  return found != allocations_.end() && found->second.serial == serial;
}

void SharedHeap::fence_off(std::byte* pages, size_t bytes) noexcept {
  const MutexLock lock(mutex_);
  const auto found = find(pages);
  if (found == allocations_.end()) return;
  found->second.is_reachable = false;
  found->second.extent->has_fenced = true;
  std::byte* copy = map_private(bytes);
  if (copy != nullptr) std::memcpy(copy, pages, bytes);
  // Without address space for a copy, the pages lose what they held. Their call has failed anyway.
  if (!move_over(copy, pages, bytes)) {
    (void)mmap(pages, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
               0);
  }
}

// A child must see the arrays as they were at the fork, whatever its parent writes or frees later.
// Shared memory has no copy-on-write for that, so the parts that hold data are copied beforehand.
void SharedHeap::before_fork() {
  mutex_.lock();
  for (auto& [offset, extent] : extents_) {
    extent.snapshot =
        extent.is_inherited || extent.is_scratch ? nullptr : map_private(extent.bytes);
    if (extent.snapshot == nullptr) continue;
    const auto end = static_cast<off_t>(offset + extent.bytes);
    for (off_t at = lseek(fd_, static_cast<off_t>(offset), SEEK_DATA); at >= 0 && at < end;
         at = lseek(fd_, at, SEEK_DATA)) {
      const size_t begin = at - offset;
      at = std::min(lseek(fd_, at, SEEK_HOLE), end);
      madvise(extent.snapshot + begin, at - offset - begin, MADV_HUGEPAGE);
      std::memcpy(extent.snapshot + begin, extent.data + begin, at - offset - begin);
    }
  }
}

void SharedHeap::after_fork_in_parent() {
  for (auto& [offset, extent] : extents_) {
    if (extent.snapshot != nullptr) munmap(std::exchange(extent.snapshot, nullptr), extent.bytes);
  }
  mutex_.unlock();
}

// The child keeps the extents' offsets taken, and makes a file of its own when it needs one.
void SharedHeap::after_fork_in_child() {
  for (auto& [offset, extent] : extents_) {
    if (std::exchange(extent.is_inherited, true)) continue;
    extent.free_ranges.clear();
    extent.has_fenced = false;
    if (!move_over(std::exchange(extent.snapshot, nullptr), extent.data, extent.bytes)) {
      map_copy_on_write(extent.data, extent.bytes, fd_, offset);
    }
  }
  for (auto& [data, allocation] : allocations_) allocation.is_reachable = false;
  if (fd_ >= 0) close(std::exchange(fd_, -1));
  file_bytes_ = 0;
  mutex_.unlock();
}

}  // namespace plait
