// One rank's program as the engine runs it: plait.schedule.steps, with repeats unrolled.
#pragma once

#include <vector>

#include "engine/call.hpp"

namespace plait {

enum class Buffer : uint8_t { input, output, scratch };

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
};

using Lane = std::vector<Step>;
using Phase = std::vector<Lane>;

struct Program {
  const Name* name;
  std::vector<Phase> phases;
  uint32_t parts;  // chunks in a block
  uint32_t scratch_chunks;
  size_t slice_bytes;
  size_t lend_from_bytes;    // a message this long may be read from the caller's buffer
  size_t stream_from_bytes;  // an output this long is written past the cache
  bool rounds_once;          // each reducing step gives a final value, so it can also average
};

}  // namespace plait
