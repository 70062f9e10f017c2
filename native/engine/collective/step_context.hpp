// The parts of a running collective that its steps work with. `CollectiveRun` owns them.
#pragma once

#include "engine/collective/adasum_state.hpp"
#include "engine/collective/agreement.hpp"
#include "engine/collective/local_ops.hpp"
#include "engine/collective/multicast_channel.hpp"

namespace plait {

// Frames that still depend on the call: their payloads are zero-copy, or queued.
class PendingSends {
 public:
  // A link delivers in order, so a ticket stands for the earlier ones. Those of the other slices
  // in the window are kept, since each slice ends by itself.
  void add(Peer& peer, Ticket ticket, uint32_t slice, uint32_t window) {
    std::erase_if(sends_, [&](const Send& send) {
      return send.peer == &peer && (send.slice == slice || send.slice + window <= slice);
    });
    sends_.push_back({&peer, ticket, slice});
  }

  bool are_delivered() {
    std::erase_if(sends_,
                  [](const Send& send) { return send.peer->link()->is_delivered(send.ticket); });
    return sends_.empty();
  }

  void append_waits(std::vector<Wait>& waits) const {
    for (const Send& send : sends_) waits.push_back({send.peer, Wait::For::delivery});
  }

  // Whether a peer may still read the call's buffers, up to that slice. A socket's queue holds
  // copies.
  bool may_be_read(uint32_t slice) {
    return !are_delivered() && std::ranges::any_of(sends_, [slice](const Send& send) {
      return send.slice <= slice && send.peer->link()->lends_payloads();
    });
  }

  void clear() { sends_.clear(); }

 private:
  struct Send {
    Peer* peer;
    Ticket ticket;  // its latest of the slice
    uint32_t slice;
  };
  std::vector<Send> sends_;
};

struct StepContext {
  StepContext(Communicator& owner, ThreadPool& threads) : communicator(owner), adasum(threads) {}

  Communicator& communicator;
  const Program* program = nullptr;
  bool allows_zero_copy = false;
  Agreement agreement;
  BufferLayout layout;
  Arithmetic arithmetic;
  PendingSends pending_sends;
  MulticastChannel* multicast = nullptr;  // null unless the program multicasts
  AdasumState adasum;
};

// How far one lane has come in its phase.
struct LaneState {
  [[nodiscard]] bool has_done(uint32_t of_slice, uint32_t step) const {
    return slice > of_slice || (slice == of_slice && next_step > step);
  }

  uint32_t slice = 0;
  uint32_t next_step = 0;
  bool is_stored =
      false;  // the step's message has gone straight to its place; only sending remains
  Wait wait;
};

enum class StepResult : uint8_t { done, waiting, disputed };

}  // namespace plait
