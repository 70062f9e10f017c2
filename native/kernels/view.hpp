// Any number of strided arrays, addressed as one run of bytes in their logical order.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

namespace plait {

class View {
 public:
  struct Axis {
    size_t extent;
    ptrdiff_t stride;
  };
  // The bytes of a structured item that belong to its fields.
  struct Fields {
    size_t item_bytes = 0;
    std::vector<std::pair<size_t, size_t>> ranges;  // from where to where; none if all bytes do
  };

  struct Rows {
    const std::byte* data;
    ptrdiff_t stride;
    size_t count;
    size_t row_bytes;
  };

  View() = default;
  // The gaps between fields may hold other data. They are packed as zeros, and never written.
  explicit View(const Fields& fields) : fields_(fields.ranges.empty() ? nullptr : &fields) {}

  // For a view to which nothing is appended.
  void point_at(std::byte* data, size_t bytes) {
    flat_ = data;
    bytes_ = bytes;
  }
  // Appends an array whose outermost axis comes first.
  void append(std::byte* data, size_t item_bytes, std::span<const Axis> axes);

  [[nodiscard]] size_t bytes() const { return bytes_; }
  // Null if the view is strided, and perhaps if it is empty.
  [[nodiscard]] std::byte* flat() const { return flat_; }

  // The address of a range, or null if its bytes are not adjacent in memory.
  [[nodiscard]] std::byte* locate(size_t offset, size_t bytes) const {
    return flat_ != nullptr ? flat_ + offset : locate_in_boxes(offset, bytes);
  }
  // How many bytes from `offset` on are adjacent in memory.
  [[nodiscard]] size_t adjacent(size_t offset) const;
  // Lists a range's bytes in order. Returns how many entries it used, or zero if they are too few.
  [[nodiscard]] size_t list_rows(size_t offset, size_t bytes, std::span<Rows> into) const;
  void pack(size_t offset, size_t bytes, std::byte* into) const;
  void unpack(size_t offset, size_t bytes, const std::byte* from) const;

 private:
  struct Box {
    size_t start;
    size_t bytes;
    std::byte* data;
    size_t run_bytes;        // of the innermost stretch without gaps
    std::vector<Axis> axes;  // innermost first, counting runs
  };

  [[nodiscard]] const Box& box_at(size_t offset) const;
  [[nodiscard]] std::byte* locate_in_boxes(size_t offset, size_t bytes) const;
  template <class Move>
  void for_each_row(size_t offset, size_t bytes, Move move) const;
  template <class Move>
  void for_each_field(size_t offset, size_t bytes, Move move) const;

  std::byte* flat_ = nullptr;
  size_t bytes_ = 0;
  std::vector<Box> boxes_;
  const Fields* fields_ = nullptr;
};

}  // namespace plait
