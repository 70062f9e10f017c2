// Decides whether messages are written to shared memory with ordinary or non-temporal stores.
//
// On a Zen processor, storing to lines that a core of another die has read is four times slower
// than streaming to memory, while within a die it is twice as fast. A virtual machine cannot tell
// where its cores are, and they move. So the stores are timed, and a decision holds for a while.
#pragma once

#include "system/system.hpp"

namespace plait {

class StoreGauge {
 public:
  static constexpr size_t least_bytes = size_t{32} << 10;

  [[nodiscard]] bool wants_non_temporal(Time now) const { return now < non_temporal_until_; }

  // For a message that was written with ordinary stores, beside `other_streams` reads and writes.
  void record(Time began, Time ended, size_t bytes, size_t other_streams) {
    const size_t picoseconds_a_byte = slow_store + slow_stream * other_streams;
    const bool is_slow =
        ended - began > std::chrono::nanoseconds(bytes * picoseconds_a_byte / 1000);
    slow_in_a_row_ = is_slow ? slow_in_a_row_ + 1 : 0;
    if (slow_in_a_row_ < slow_samples_needed) return;
    slow_in_a_row_ = 0;
    non_temporal_until_ = ended + decision_holds;
  }

 private:
  // In picoseconds a byte. A copy from memory takes about 90, and one to another die's lines 300.
  static constexpr size_t slow_store = 130;
  static constexpr size_t slow_stream = 50;
  static constexpr int slow_samples_needed = 2;  // one alone may have been preempted
  static constexpr Duration decision_holds = std::chrono::milliseconds(30);

  int slow_in_a_row_ = 0;
  Time non_temporal_until_;
};

}  // namespace plait
