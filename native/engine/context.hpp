// A group's state on this rank, and the operations in flight on it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/program.hpp"
#include "kernels/view.hpp"
#include "system/system.hpp"
#include "transport/link.hpp"

namespace plait {

class Multicast;
struct Context;
struct Peer;
struct RollCall;

struct Failure {
  enum class Type : uint8_t { network, usage, mismatch, peer, timeout };
  Type type;
  std::string message;
  std::vector<uint32_t> ranks;
  bool is_cancellation = false;  // by closing the group
};

// Why an operation cannot go on.
struct Wait {
  enum class For : uint8_t { frame, room, delivery };
  Peer* peer = nullptr;
  For what = For::frame;
};

struct Operation {
  Context* context = nullptr;
  Call call;
  ArrayShape shape;
  Duration timeout{};
  bool detached = false;  // no thread is bound to wait for it
  int waiters = 0;        // though it is detached
  bool dozed_on = false;  // a thread sleeps until it is done
  uint64_t moves = 0;     // grows with any progress
  std::atomic<bool> done = false;
  std::unique_ptr<Failure> failure;

  // The supervisor's records. They exist only once the operation has been slow.
  struct Watch {
    Time since;
    Time stalled_since;
    Time query_at;
    Time severed_since;
    Time disputed_since;
    uint64_t moves = 0;
    size_t deaths_weighed = 0;
    bool warned = false;
    std::shared_ptr<RollCall> roll_call;
  };
  std::unique_ptr<Watch> watch;
  Time traced_since;
};

// Where the blocks of an uneven call lie in its input and output, in bytes.
struct Unevenness {
  std::array<std::vector<size_t>, 2> offsets;
  // Over all ranks, these add up to zero if every sender and its receiver agree on their count.
  uint32_t balance = 0;
};

// What a call on float16 keeps while it runs on float32 copies of its buffers.
struct Widening {
  View output;  // the caller's
  Unevenness uneven;
};

// A collective in flight.
struct Task : Operation {
  const Program* program = nullptr;
  std::array<View, 2> buffers;
  const Unevenness* uneven = nullptr;
  std::vector<size_t> tensor_ends;  // for Adasum, in bytes
  std::string_view detail;
  uint32_t sequence = 0;
  bool disputed = false;
  bool wanted_multicast = false;
  std::unique_ptr<Widening> widening;
  Task* next = nullptr;

  [[nodiscard]] const View& view_of(const Chunk& chunk) const {
    return buffers[static_cast<size_t>(chunk.buffer)];
  }
  [[nodiscard]] size_t longest_buffer() const {
    return std::max(buffers[0].bytes(), buffers[1].bytes());
  }
};

// A send or a receive in flight.
struct Transfer : Operation {
  enum class Stage : uint8_t { unannounced, offered, streaming, draining };
  View buffer;
  Peer* peer = nullptr;  // null until a receive from any rank is matched
  Stage stage = Stage::unannounced;
  uint32_t number = 0;
  size_t moved_bytes = 0;
  Ticket ticket = 0;
};

// How far the first task of a group has come.
struct Cursor {
  struct LaneState {
    uint32_t next;
    bool landed;  // the step's message has gone straight to its place; only forwarding remains
    Wait wait;
  };
  bool begun = false;
  uint32_t phase = 0;
  uint32_t slice = 0;
  std::vector<LaneState> lanes;
  std::vector<std::pair<Peer*, Ticket>> undelivered;

  uint64_t signature = 0;
  // The first shape that this rank has heard of. Every frame passes it on, so two shapes that
  // differ meet at some rank before any can finish, even if the ranks between them are flat.
  uint32_t shape = ArrayShape::flat;
  uint32_t imbalance = 0;
  // In a call that multicasts: one more than the highest rank known to be deaf, or zero. Every
  // frame passes it on, and all ranks hear from all, so all end the call with the same value.
  uint32_t deaf = 0;
  const DType* dtype = nullptr;  // the call's, or float32 if it is widened
  Reducer reducer = nullptr;
  size_t block_bytes = 0;
  size_t chunk_bytes = 0;  // of the longest chunk
  size_t scratch_stride = 0;
  Copying copying = Copying::plain;
  bool brief = false;              // see brief.cpp
  std::vector<Products> products;  // Adasum's, by tensor
  std::vector<Weights> weights;
};

struct Traffic {
  std::array<uint64_t, 4> sent{};  // by Transport
  std::array<uint64_t, 4> received{};
};

struct DatagramCounts {
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t repaired = 0;
  uint64_t duplicate = 0;
  uint64_t stale = 0;
  uint64_t foreign = 0;
};

struct Context {
  uint64_t id = 0;
  uint32_t rank = 0;
  std::vector<Peer*> members;
  Duration timeout{};

  uint32_t issued = 0;
  Task* first = nullptr;
  Task* last = nullptr;
  Cursor cursor;
  Workspace scratch;
  Workspace widened;

  std::optional<Failure> broken;
  bool closing = false;
  std::atomic<uint64_t> failed_requests = 0;  // detached operations; read without the lock
  std::vector<const Peer*> deaths_reported;   // to a receive from any rank

  uint64_t calls = 0;
  const Name* last_algorithm = nullptr;
  Traffic traffic;

  std::shared_ptr<Multicast> multicast;
  std::optional<uint32_t> deaf_rank;  // for whose sake the group has given multicast up
  DatagramCounts datagrams;

  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(members.size()); }
  // Collectives before this one are over.
  [[nodiscard]] uint32_t current() const { return first != nullptr ? first->sequence : issued; }
  // `size()` for a stranger to the group.
  [[nodiscard]] uint32_t rank_of(const Peer* peer) const {
    uint32_t rank_of_peer = 0;
    while (rank_of_peer < size() && members[rank_of_peer] != peer) ++rank_of_peer;
    return rank_of_peer;
  }
};

}  // namespace plait
