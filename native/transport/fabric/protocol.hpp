// What two ranks say to each other over libfabric.
//
// Messages travel between plait's own buffers, on endpoints that last as long as the job. A short
// frame is one message. A long one is offered, and its receiver reads the payload by RMA.
//
// Only closing an endpoint stops a read for certain. So reads have endpoints of their own, which a
// rank closes if one of its calls fails while a read may touch the call's buffers. It then opens
// new ones and offers again, from copies where it must, and reads that were cut off start over.
#pragma once

#include "transport/fabric/objects.hpp"
#include "transport/frame.hpp"
#include "transport/transport.hpp"

namespace plait::fabric {

// The only thing that goes over the link's TCP connection, and so under TLS.
struct Greeting {
  uint64_t token;  // which messages to the sender must show, since anybody can reach an endpoint
  uint64_t link;   // its number for the link
  Name name;
};

enum class MessageKind : uint32_t {
  frame,        // followed by its payload
  offer,        // a frame, followed by an `Offered`
  offer_again,  // the same, after the sender's RMA endpoints have changed
  endpoints,    // followed by a `Name` for each rail: those to read later offers from
  read_failed,  // followed by a `ReadFailure`
  release,      // says no more than every message does
  ping,         // is answered once all before it has arrived
  pong,
};

struct MessageHeader {
  uint64_t token;
  uint32_t link;
  uint32_t sequence;  // since messages may complete out of order
  uint32_t released;  // how many of the receiver's frames the sender has done with
  MessageKind kind;
  FrameHeader frame;
};
static_assert(sizeof(MessageHeader) == 64);

struct Offered {
  uint64_t number;  // among the link's frames
  std::array<RemoteAddress, max_rails> places;
};

struct ReadFailure {
  uint64_t generation;  // how many `endpoints` messages had come before the offer
  int64_t error;
};

constexpr size_t max_eager_bytes = size_t{64} << 10;
constexpr size_t max_message_bytes = sizeof(MessageHeader) + max_eager_bytes;

}  // namespace plait::fabric
