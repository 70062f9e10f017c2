// The shared segment that each rank makes and its neighbours on the host map.
//
// A frame is announced in a cell of the receiver's segment. Its payload travels in one of four
// ways:
//   cell     small: in the cell itself; the smallest, in the same cache line as the stamp.
//   shuttle  one reader: in a buffer that then belongs to the reader, who answers in it. A core
//            writes fastest to the lines that it read last.
//   pool     any readers: in the sender's pool, free again when the last of them has read it.
//   lent     in the sender's own memory, which the reader copies with process_vm_readv.
#pragma once

#include <atomic>

#include "transport/link.hpp"

namespace plait::shm {

// Two lines, because the adjacent-line prefetcher couples them.
constexpr size_t apart = 128;
constexpr uint32_t cells_per_ring = 32;
constexpr size_t cell_payload_bytes = 1088;
constexpr size_t shuttles_per_side = 2;
constexpr size_t shuttle_bytes = size_t{256} << 10;
constexpr size_t pool_bytes = size_t{2} << 20;

enum class Carriage : uint32_t { cell, shuttle, pool, lent, recalled };

struct alignas(apart) Cell {
  std::atomic<uint32_t> stamp;  // the frame's number, from 1; stored last
  std::atomic<Carriage> carriage;
  FrameHeader header;
  union {
    std::byte beside_stamp[16];
    uint64_t place;  // a shuttle's number, an offset in the pool, or an address
  };
  std::byte after_stamp[cell_payload_bytes];

  // The line that the reader polls is written in one go, or it would change hands twice.
  std::byte* payload(size_t bytes) {
    return bytes <= sizeof beside_stamp ? beside_stamp : after_stamp;
  }
};

// What one neighbour sends to this segment's owner.
struct Inlet {
  alignas(apart) std::atomic<uint32_t> popped;
  alignas(apart) std::atomic<bool> reads_peer_memory;
  Cell cells[cells_per_ring];
  alignas(4096) std::byte shuttles[shuttles_per_side][shuttle_bytes];
};

struct Segment {
  // The owner's own address for `token`, by which a neighbour proves that it reads the right
  // process.
  uint64_t token;
  uint64_t token_address;
  alignas(apart) std::atomic<bool> asleep;
  alignas(apart) std::atomic<int> cpu;
  // While the owner yields its core: one more than the neighbour whose frame it needs, else zero.
  // Only those on its core read this line, so writing it never waits for another.
  alignas(apart) std::atomic<uint32_t> awaited;
  std::atomic<uint64_t> yielded_in;  // a mark of the call in which it last yielded
  alignas(4096) std::byte pool[pool_bytes];

  static size_t bytes_for(size_t neighbours) {
    return sizeof(Segment) + neighbours * sizeof(Inlet);
  }
  Inlet& inlet(size_t neighbour) { return reinterpret_cast<Inlet*>(this + 1)[neighbour]; }
};

}  // namespace plait::shm
