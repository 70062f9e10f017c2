// Decides whether messages are written to shared memory through the cache or past it.
//
// On a Zen processor, storing to lines that a core of another die has read is four times slower
// than streaming to memory, while within a die it is twice as fast. A virtual machine cannot tell
// where its cores are, and they move. So the stores are timed, and a verdict holds for a while.
#pragma once

#include "system/system.hpp"

namespace plait {

class StagingGauge {
 public:
  static constexpr size_t least_bytes = size_t{32} << 10;

  [[nodiscard]] bool bypasses_cache(Time now) const { return now < bypass_until_; }

  // For a message that was written through the cache, beside `other_streams` reads and writes.
  void record(Time began, Time ended, size_t bytes, size_t other_streams) {
    const size_t picoseconds_a_byte = slow_store + slow_stream * other_streams;
    const bool is_slow =
        ended - began > std::chrono::nanoseconds(bytes * picoseconds_a_byte / 1000);
    slow_in_a_row_ = is_slow ? slow_in_a_row_ + 1 : 0;
    if (slow_in_a_row_ < convincing) return;
    slow_in_a_row_ = 0;
    bypass_until_ = ended + verdict_holds;
  }

 private:
  // In picoseconds a byte. A copy from memory takes about 90, and one to another die's lines 300.
  static constexpr size_t slow_store = 130;
  static constexpr size_t slow_stream = 50;
  static constexpr int convincing = 2;  // one alone may have lost its core
  static constexpr Duration verdict_holds = std::chrono::milliseconds(30);

  int slow_in_a_row_ = 0;
  Time bypass_until_;
};

}  // namespace plait
