// The counts of an uneven alltoall, which may change at every call.
#pragma once

#include "bindings/counts.hpp"

namespace plait {

// What this rank sends to each rank and receives from it.
struct Exchange {
  Counts sent;
  Counts received;

  // Nothing unless `read_counts` takes both.
  static std::optional<Exchange> read(PyObject* send_counts, PyObject* recv_counts, uint32_t size);

  // Over all ranks, these add up to zero if every sender and its receiver agree.
  [[nodiscard]] uint32_t balance(uint32_t rank) const;
  [[nodiscard]] UnevenBlocks blocks(uint32_t rank, size_t item_bytes) const;
  // For a mismatch's message.
  [[nodiscard]] std::string describe() const;
};

// No rank knows all the counts, so they are checked by the balance and not by the signature.
constexpr uint64_t exchange_detail = 1;

}  // namespace plait
