// A neighbour's `SharedHeap` as this process sees it, through a bounded number of mapped windows.
#pragma once

#include <list>

#include "system/system.hpp"

namespace plait {

class PeerHeap {
 public:
  static constexpr size_t max_range_bytes = huge_page_bytes;
  static constexpr size_t max_windows = 128;

  explicit PeerHeap(Fd file) : file_(std::move(file)) {}

  // Whether the file has that range. A peer's word is never taken for it.
  bool contains(uint64_t offset, uint64_t bytes);
  // For a range that the file contains. The last `max_windows` results stay valid. Null without
  // address space.
  std::byte* map(uint64_t offset);
  // The slow way, which needs no address space.
  bool read(uint64_t offset, std::span<std::byte> into) const;
  // So that a dead neighbour's memory is freed.
  void close();

 private:
  struct Window {
    Window(int fd, uint64_t start, size_t bytes) : offset(start), mapping(fd, start, bytes) {}
    uint64_t offset;
    Mapping mapping;
  };

  Fd file_;
  uint64_t file_bytes_ = 0;
  std::list<Window> windows_;  // the last used first
};

}  // namespace plait
