#include "memory/peer_heap.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

namespace plait {
namespace {

constexpr size_t window_bytes = size_t{32} << 20;

}  // namespace

bool PeerHeap::contains(uint64_t offset, uint64_t bytes) {
  const auto fits = [&] { return offset <= file_bytes_ && bytes <= file_bytes_ - offset; };
  struct stat status{};
  if (!fits() && fstat(file_.get(), &status) == 0) file_bytes_ = status.st_size;
  return fits();
}

// Windows overlap, so that a range lies whole in the one where it begins.
std::byte* PeerHeap::map(uint64_t offset) {
  const uint64_t start = offset / window_bytes * window_bytes;
  const auto found = std::ranges::find(windows_, start, &Window::offset);
  if (found != windows_.end()) {
    windows_.splice(windows_.begin(), windows_, found);
  } else {
    if (windows_.size() == max_windows) windows_.pop_back();
    try {
      windows_.emplace_front(file_.get(), start, window_bytes + max_range_bytes);
    } catch (const std::exception&) {
      return nullptr;
    }
  }
  return windows_.front().mapping.data() + (offset - start);
}

bool PeerHeap::read(uint64_t offset, std::span<std::byte> into) const {
  return pread(file_.get(), into.data(), into.size(), static_cast<off_t>(offset)) ==
         std::ssize(into);
}

void PeerHeap::close() {
  windows_.clear();
  file_ = {};
  file_bytes_ = 0;
}

}  // namespace plait
