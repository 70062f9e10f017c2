// The shared segment that each rank makes and its neighbours on the host map.
//
// A frame's header goes in a cell of a ring in the receiver's segment. Its payload takes one of
// five paths:
//   in_cell        Small. The smallest share a cache line with the cell's stamp.
//   bounce_buffer  One reader, who then owns the buffer and replies in it: a core writes fastest
//                  to the lines that it read last.
//   pool           Any readers. In the sender's pool, and free again when the last has read it.
//   peer_read      Zero-copy. The reader takes it from the sender's buffer with process_vm_readv.
//   shared_array   Zero-copy. The reader maps it from the sender's heap; the cell says where.
#pragma once

#include <atomic>

#include "system/system.hpp"
#include "transport/frame.hpp"

namespace plait::shm {

// Two cache lines, because the adjacent-line prefetcher couples them.
constexpr size_t false_sharing_bytes = 128;
constexpr uint32_t cells_per_ring = 32;
constexpr size_t cell_payload_bytes = 1088;
constexpr size_t bounce_buffers_per_side = 2;
constexpr size_t bounce_buffer_bytes = size_t{256} << 10;
constexpr size_t pool_bytes = size_t{2} << 20;

enum class Path : uint32_t { in_cell, bounce_buffer, pool, peer_read, shared_array, revoked };

struct alignas(false_sharing_bytes) Cell {
  std::atomic<uint32_t> stamp;  // the frame's number, from 1; stored last
  std::atomic<Path> path;
  FrameHeader header;
  union {
    std::byte short_payload[16];
    uint64_t location;  // a bounce buffer's number, an offset in the pool, an address, or a count
  };
  std::byte long_payload[cell_payload_bytes];

  // A payload is never split over the two, or the line that the reader polls would be written
  // twice.
  std::byte* payload(size_t bytes) {
    return bytes <= sizeof short_payload ? short_payload : long_payload;
  }
};

// A receiver's offer to the sender to write part of a payload to its place; see split_copy.hpp.
struct alignas(false_sharing_bytes) CopyOffer {
  std::atomic<uint64_t> unclaimed;    // the frame's number, and a range of pages
  std::atomic<uint64_t> destination;  // of page 0, in the receiver's heap
  std::atomic<uint32_t> skipped;      // bytes of the payload before page 0
  std::atomic<uint32_t> method;
  std::atomic<uint64_t> written_from;  // the frame's number, and the sender's first finished page
};

// What one neighbour sends to this segment's owner.
struct Inbox {
  alignas(false_sharing_bytes) std::atomic<uint32_t> popped;
  alignas(false_sharing_bytes) std::atomic<bool> reads_peer_memory;
  CopyOffer offer;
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
  // While the owner yields its core: one more than the neighbour whose frame it needs, else zero,
  // and that frame's number. Only ranks on the same core read this line, so writes never miss.
  alignas(false_sharing_bytes) std::atomic<uint32_t> awaited;
  std::atomic<uint32_t> awaited_frame;
  std::atomic<uint64_t> yielded_in;  // identifies the call in which it last yielded
  alignas(4096) std::byte pool[pool_bytes];

  // How many frames a neighbour has sent here.
  std::atomic<uint32_t>& sent_by(size_t neighbour) {
    return reinterpret_cast<Counter*>(this + 1)[neighbour].count;
  }

  // A neighbour maps the head and its own inbox alone, or address space would grow with the square
  // of a host's ranks.
  static size_t head_bytes(size_t neighbours) {
    return round_up(sizeof(Segment) + neighbours * sizeof(Counter), page_bytes());
  }
  static size_t inbox_offset(size_t neighbours, size_t neighbour) {
    return head_bytes(neighbours) + neighbour * round_up(sizeof(Inbox), page_bytes());
  }
  static size_t bytes_for(size_t neighbours) { return inbox_offset(neighbours, neighbours); }

 private:
  struct alignas(false_sharing_bytes) Counter {
    std::atomic<uint32_t> count;
  };
};

}  // namespace plait::shm
