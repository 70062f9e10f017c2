// What the frames of one collective carry so that its ranks can check that they agree.
//
// Every rank hears from every other, directly or not, before it finishes. So all end with the same
// shape and the same lossy rank, and a disagreement shows at some rank before any can finish.
#pragma once

#include <algorithm>
#include <optional>

#include "engine/core/call.hpp"

namespace plait {

class Agreement {
 public:
  void begin(uint32_t sequence, uint64_t signature, uint32_t shape, uint32_t balance) {
    own_ = {signature, 0, sequence, 0, shape, balance};
    imbalance_ = balance;
  }

  [[nodiscard]] uint32_t sequence() const { return own_.sequence; }
  [[nodiscard]] uint64_t signature() const { return own_.signature; }

  // For a frame that this rank sends.
  [[nodiscard]] CollectiveHeader header(uint32_t slice) const {
    CollectiveHeader header = own_;
    header.slice = slice;
    if (slice > 0) header.balance = 0;
    return header;
  }

  // Whether a frame belongs to the same call. If so, what it says is passed on from now on, so that
  // two shapes meet even if the ranks between them are flat. It may be asked again of one frame.
  bool accepts(const CollectiveHeader& header) {
    if (header.signature != own_.signature || !ArrayShape::match(header.shape, own_.shape)) {
      return false;
    }
    own_.shape |= header.shape;
    if (header.lossy_rank > own_.lossy_rank) own_.lossy_rank = header.lossy_rank;
    return true;
  }

  // Once for each frame.
  void add_to_balance(const CollectiveHeader& header) { imbalance_ += header.balance; }
  // At the end of a slice: whether the counts of an uneven alltoall agree.
  [[nodiscard]] bool is_balanced() const { return imbalance_ == 0; }

  void set_lossy_rank(uint32_t rank) { own_.lossy_rank = std::min<uint32_t>(rank + 1, UINT16_MAX); }
  [[nodiscard]] std::optional<uint32_t> lossy_rank() const {
    return own_.lossy_rank != 0 ? std::optional<uint32_t>(own_.lossy_rank - 1) : std::nullopt;
  }

 private:
  CollectiveHeader own_{};
  uint32_t imbalance_ = 0;
};

}  // namespace plait
