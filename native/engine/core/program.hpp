// One rank's program as the engine runs it: plait.schedule.steps, with repeats unrolled.
#pragma once

#include <algorithm>
#include <memory>
#include <set>
#include <vector>

#include "engine/core/call.hpp"

namespace plait {

enum class Buffer : uint8_t { input, output, scratch };

enum class Action : uint8_t { reduce, average, measure, blend, share, settle };

struct Chunk {
  Buffer buffer;
  uint32_t block;  // in scratch, the chunk's number
  uint32_t part;
};

struct Channel {
  uint32_t rank;
  uint16_t number;
};

struct Source {
  std::vector<Chunk> chunks;  // empty if it is a message
  Channel from;
};

struct Position {
  uint32_t lane;
  uint32_t step;
};

struct Step {
  std::vector<Source> sources;
  std::vector<Chunk> into;
  std::vector<Channel> to;
  std::vector<Chunk> like;
  std::vector<Position> after;
  Action action = Action::reduce;
  bool has_distinct_senders = false;  // set by `Program::analyse`

  // Adasum's dot products take the place of its chunks.
  [[nodiscard]] bool passes_products() const {
    return action == Action::share || action == Action::settle;
  }
  [[nodiscard]] bool pairs_vectors() const {
    return action == Action::measure || action == Action::blend;
  }
};

using Lane = std::vector<Step>;
using Phase = std::vector<Lane>;

struct Program {
  const Name* name;
  std::vector<Phase> phases;
  uint32_t parts;  // chunks in a block
  uint32_t scratch_chunks;
  size_t slice_bytes;
  size_t zero_copy_from_bytes;  // a message this long may be read from an ordinary array
  size_t shared_from_bytes;     // and one this long from a shared array
  size_t uncached_from_bytes;   // a buffer this long is taken to be in no cache
  bool rounds_once;             // each reducing step gives a final value, so it can also average
  bool keeps_scratch = false;   // it holds whole chunks, from one phase to the next
  uint32_t divisor = 0;         // of an average, if it is not the number of terms
  // Whether the verifier has proved that no step overwrites what a peer may still be reading, if
  // the input and the output are apart, and if they may be one.
  bool allows_zero_copy = false;
  bool allows_zero_copy_in_place = false;
  // The slices that a rank may have under way: a lane runs ahead of the slowest by less than this.
  // It is equal on all ranks.
  uint32_t window = 1;

  // Messages on this channel are multicast, unless the group has given that up and runs `fallback`.
  uint16_t multicast_channel = UINT16_MAX;
  uint32_t multicast_window = 0;  // messages that may lack credit
  std::shared_ptr<const Program> fallback;

  // One phase of steps that each take a whole block, or none, and wait for no other lane.
  bool is_simple = false;

  [[nodiscard]] bool multicasts() const { return multicast_window > 0; }

  // Sets the fields that follow from the others.
  void analyse() {
    is_simple =
        phases.size() == 1 && parts == 1 && scratch_chunks == 0 && !multicasts() && divisor == 0;
    for (Phase& phase : phases) {
      for (Lane& lane : phase) {
        for (Step& step : lane) {
          is_simple = is_simple && step.like.size() <= 1 && step.after.empty();
          std::set<uint32_t> senders;
          step.has_distinct_senders = std::ranges::all_of(step.sources, [&](const Source& source) {
            return !source.chunks.empty() || senders.insert(source.from.rank).second;
          });
        }
      }
    }
  }
};

}  // namespace plait
