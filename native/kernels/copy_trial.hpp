// Times a way of copying by a small model of a collective, with two threads for two ranks.
//
// One thread would not do: what sets the ways apart is how fast they take cache lines from another
// core.
#pragma once

#include <optional>
#include <span>

#include "kernels/kernels.hpp"
#include "system/system.hpp"

namespace plait {

enum class TrialPattern : uint8_t {
  mapped,     // an alltoall that copies straight from the peer's array
  peer_read,  // the same by process_vm_readv
  staged,     // the same through buffers that change hands
  allreduce,  // through those buffers too
};

struct CopyTrial {
  static constexpr size_t most_slice_bytes = size_t{1} << 20;
  static constexpr size_t page_bytes = 4096;

  TrialPattern pattern;
  size_t bytes;  // of each array: a multiple of two slices
  size_t slice_bytes;
  size_t skew;  // how much further into a page the output begins than the input
  CopyMethod staging_copy;
  CopyMethod output_copy;
  bool copies_after_reducing;

  static constexpr size_t memory_for(size_t bytes) {
    return 2 * (2 * bytes + most_slice_bytes + 2 * page_bytes);
  }
};

// The time of the last of `runs` runs, on two of `cores`. None if the deadline passed first, or if
// the system forbids the pattern.
std::optional<Duration> time_trial(const CopyTrial& trial, std::span<std::byte> memory,
                                   std::span<const int> cores, int runs, Time deadline);

}  // namespace plait
