// Ordered, reliable messages from each rank of a communicator to many others at once.
//
// The engine announces each message to its receivers on their ordinary links, so order, mismatches
// and deaths are handled as for any frame. Only the payload goes this way.
#pragma once

#include <poll.h>

#include <optional>

#include "system/system.hpp"
#include "transport/frame.hpp"

namespace plait {

struct DatagramCounts {
  uint64_t sent = 0;
  uint64_t received = 0;
  uint64_t repaired = 0;
  uint64_t duplicate = 0;
  uint64_t stale = 0;
  uint64_t foreign = 0;
};

// The communicator's ordinary links, on which a multicast link asks for repairs and gives credit.
class UnicastLinks {
 public:
  [[nodiscard]] virtual bool is_linked(uint32_t rank) const = 0;
  // Queues the frame if the link has no room.
  virtual void send(uint32_t rank, FrameHeader header, const std::byte* payload) = 0;
  // Has the rank's frames delivered, those of multicast to `MulticastLink::on_frame`.
  virtual void drain(uint32_t rank) = 0;

 protected:
  ~UnicastLinks() = default;
};

// Ranks are the communicator's. No call blocks, and the engine's lock guards every call.
class MulticastLink {
 public:
  MulticastLink() = default;
  MulticastLink(const MulticastLink&) = delete;
  MulticastLink& operator=(const MulticastLink&) = delete;
  virtual ~MulticastLink() = default;

  // Returns whether anything has arrived since the last call.
  virtual bool progress(UnicastLinks& links) = 0;
  virtual void on_frame(UnicastLinks& links, uint32_t rank, const Frame& frame) = 0;

  // Nothing, unless `window` messages already lack credit: then a rank that owes it.
  [[nodiscard]] virtual std::optional<uint32_t> awaited_rank(size_t window) const = 0;
  // Returns the message's number, which its receivers must be told.
  virtual uint32_t send(std::span<const std::byte> message,
                        std::span<const uint32_t> receivers) = 0;

  virtual void expect(uint32_t source, uint32_t number, size_t bytes) = 0;
  // The expected message, or null until it is whole.
  [[nodiscard]] virtual const std::byte* peek(uint32_t source) const = 0;
  virtual void pop(UnicastLinks& links, uint32_t source) = 0;
  // Drops the messages of a call that has failed.
  virtual void reset() = 0;

  // What a sleeper must poll, and when it must wake to ask for a lost message.
  [[nodiscard]] virtual pollfd poll_request() const = 0;
  [[nodiscard]] virtual Time wake_at() const = 0;

  // Whether this rank has lately lost most of what was sent to it.
  [[nodiscard]] virtual bool is_lossy() const = 0;
  [[nodiscard]] virtual DatagramCounts counts() const = 0;
};

}  // namespace plait
