// The shared segment that each rank makes and its neighbours on the host map.
//
// A frame's header goes in a cell of a ring in the receiver's segment. Its payload takes one of
// four paths:
//   in_cell        Small. The smallest share a cache line with the cell's stamp.
//   bounce_buffer  One reader, who then owns the buffer and replies in it: a core writes fastest
//                  to the lines that it read last.
//   pool           Any readers. In the sender's pool, and free again when the last has read it.
//   peer_read      Zero-copy. The reader takes it from the sender's buffer with process_vm_readv.
#pragma once

#include <atomic>

#include "transport/frame.hpp"

namespace plait::shm {

// Two cache lines, because the adjacent-line prefetcher couples them.
constexpr size_t false_sharing_bytes = 128;
constexpr uint32_t cells_per_ring = 32;
constexpr size_t cell_payload_bytes = 1088;
constexpr size_t bounce_buffers_per_side = 2;
constexpr size_t bounce_buffer_bytes = size_t{256} << 10;
constexpr size_t pool_bytes = size_t{2} << 20;

enum class Path : uint32_t { in_cell, bounce_buffer, pool, peer_read, revoked };

struct alignas(false_sharing_bytes) Cell {
  std::atomic<uint32_t> stamp;  // the frame's number, from 1; stored last
  std::atomic<Path> path;
  FrameHeader header;
  union {
    std::byte short_payload[16];
    uint64_t location;  // a bounce buffer's number, an offset in the pool, or an address
  };
  std::byte long_payload[cell_payload_bytes];

  // A payload is never split over the two, or the line that the reader polls would be written
  // twice.
  std::byte* payload(size_t bytes) {
    return bytes <= sizeof short_payload ? short_payload : long_payload;
  }
};

// What one neighbour sends to this segment's owner.
struct Inbox {
  alignas(false_sharing_bytes) std::atomic<uint32_t> popped;
  alignas(false_sharing_bytes) std::atomic<bool> reads_peer_memory;
  Cell cells[cells_per_ring];
  alignas(4096) std::byte bounce_buffers[bounce_buffers_per_side][bounce_buffer_bytes];
};

struct Segment {
  // A random number, and its address in the owner. A neighbour reads it along with each payload,
  // to be sure that the process id has not passed to another process.
  uint64_t token;
  uint64_t token_address;
  alignas(false_sharing_bytes) std::atomic<bool> asleep;
  alignas(false_sharing_bytes) std::atomic<int> cpu;
  // While the owner yields its core: one more than the neighbour whose frame it needs, else zero.
  // Only ranks on the same core read this line, so writing it causes no cache miss.
  alignas(false_sharing_bytes) std::atomic<uint32_t> awaited;
  std::atomic<uint64_t> yielded_in;  // identifies the call in which it last yielded
  alignas(4096) std::byte pool[pool_bytes];

  static size_t bytes_for(size_t neighbours) {
    return sizeof(Segment) + neighbours * sizeof(Inbox);
  }
  Inbox& inbox(size_t neighbour) { return reinterpret_cast<Inbox*>(this + 1)[neighbour]; }
};

}  // namespace plait::shm
