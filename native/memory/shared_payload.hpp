// A message's payload where it lies in the sender's shared arrays, as a peer can find it.
#pragma once

#include <array>

#include "kernels/view.hpp"
#include "memory/shared_heap.hpp"

namespace plait {

// Equal rows in a `SharedHeap`'s file.
struct SharedRows {
  uint64_t offset;
  int64_t stride;
  uint32_t count;
  uint32_t row_bytes;
};

class SharedPayload {
 public:
  static constexpr size_t max_parts = 40;

  void clear() { part_count_ = 0; }
  // Returns whether that range of the view can be sent zero-copy, after those appended before.
  bool append(const View& view, size_t offset, size_t bytes) {
    return !heap_.is_empty() && (bytes == 0 || append_rows(view, offset, bytes));
  }

  [[nodiscard]] std::span<const SharedRows> parts() const {
    return std::span(parts_).first(part_count_);
  }
  // Null unless its bytes are adjacent.
  [[nodiscard]] const std::byte* data() const { return data_; }

 private:
  // A peer would fetch whole cache lines for the sake of shorter rows.
  static constexpr size_t least_row_bytes = 256;

  bool append_rows(const View& view, size_t offset, size_t bytes) {
    std::array<View::Rows, max_parts> listed;
    const size_t added = view.list_rows(offset, bytes, std::span(listed).subspan(part_count_));
    for (const auto& [data, stride, count, row_bytes] :
         std::span(listed).subspan(part_count_, added)) {
      const ptrdiff_t reach = stride * static_cast<ptrdiff_t>(count - 1);
      const std::byte* lowest = data + std::min<ptrdiff_t>(reach, 0);
      const auto found = heap_.offset_of(lowest, std::abs(reach) + row_bytes);
      if (!found || (count > 1 && row_bytes < least_row_bytes)) return false;
      data_ = part_count_ == 0 && count == 1 ? data : nullptr;
      parts_[part_count_++] = {*found + (data - lowest), stride, static_cast<uint32_t>(count),
                               static_cast<uint32_t>(row_bytes)};
    }
    return added > 0;
  }

  SharedHeap& heap_ = SharedHeap::instance();
  std::array<SharedRows, max_parts> parts_{};
  size_t part_count_ = 0;
  const std::byte* data_ = nullptr;
};

}  // namespace plait
