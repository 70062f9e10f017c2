// A ring allocator over a segment's pool. A block is free once all its readers have released it.
#pragma once

#include <algorithm>
#include <array>

#include "system/system.hpp"
#include "transport/shm/layout.hpp"

namespace plait {

class StagingPool {
 public:
  using BlockNumber = uint64_t;  // from 1

  explicit StagingPool(std::byte* memory) : memory_(memory) {}

  // Null if there is no room.
  std::byte* allocate(size_t bytes) {
    bytes = round_up(bytes, shm::false_sharing_bytes);
    while (oldest_ < next_ && block(oldest_).readers == 0) ++oldest_;
    size_t offset = 0;
    if (oldest_ < next_) {
      if (next_ - oldest_ == blocks_.size()) return nullptr;
      const size_t oldest = block(oldest_).offset;
      const bool wrapped = end_ <= oldest;
      if (end_ + bytes <= (wrapped ? oldest : shm::pool_bytes)) {
        offset = end_;
      } else if (wrapped || bytes > oldest) {
        return nullptr;
      }
    }
    block(next_++) = {offset, 0};
    end_ = offset + bytes;
    latest_is_reused_ = end_ <= high_water_;
    high_water_ = std::max(high_water_, end_);
    return memory_ + offset;
  }

  BlockNumber add_reader_to_latest() {
    ++block(next_ - 1).readers;
    return next_ - 1;
  }
  void release(BlockNumber number) { --block(number).readers; }

  [[nodiscard]] size_t offset_of(const std::byte* payload) const {
    return reinterpret_cast<uintptr_t>(payload) - reinterpret_cast<uintptr_t>(memory_);
  }
  [[nodiscard]] bool contains(const std::byte* payload) const {
    return offset_of(payload) < shm::pool_bytes;
  }
  [[nodiscard]] bool latest_is_reused() const { return latest_is_reused_; }

 private:
  struct Block {
    size_t offset;
    uint32_t readers;
  };

  Block& block(BlockNumber number) { return blocks_[number % blocks_.size()]; }

  std::byte* memory_;
  std::array<Block, 256> blocks_{};
  BlockNumber oldest_ = 1;
  BlockNumber next_ = 1;
  size_t end_ = 0;
  size_t high_water_ = 0;
  bool latest_is_reused_ = false;
};

}  // namespace plait
