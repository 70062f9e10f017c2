// What travels on a link: a fixed header, whose body depends on the frame's kind, and a payload.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace plait {

constexpr size_t max_frame_bytes = size_t{1} << 20;

enum class FrameKind : uint16_t {
  collective,
  eager,
  request_to_send,
  clear_to_send,
  data,
  credit,
  closed,
  multicast_nack,
  multicast_repair,
  multicast_credit,
};

// One slice of one step of a collective.
struct CollectiveHeader {
  static constexpr FrameKind kind = FrameKind::collective;
  static constexpr int signature_bits = 48;

  uint64_t signature : signature_bits;
  uint64_t lossy_rank : 16;  // one more than a rank that loses most multicast datagrams, or zero
  uint32_t sequence;         // the collective's number in its communicator
  uint32_t slice;
  uint32_t shape;    // a hash of the first shape that the sender has heard of
  uint32_t balance;  // the sender's term of an uneven alltoall's checksum
};

// What a receive is matched by, and checked against.
struct Envelope {
  uint64_t message_bytes;
  uint32_t number;  // among the sender's messages to this peer
  uint32_t tag;
  uint32_t dtype;  // both are hashes
  uint32_t shape;
};

// The payload is a whole message.
struct EagerHeader {
  static constexpr FrameKind kind = FrameKind::eager;
  Envelope envelope;
};

struct RequestToSendHeader {
  static constexpr FrameKind kind = FrameKind::request_to_send;
  Envelope envelope;
};

struct ClearToSendHeader {
  static constexpr FrameKind kind = FrameKind::clear_to_send;
  uint32_t number;
  uint32_t is_wanted;  // zero if the message does not fit its receive
};

// The payload is the next part of a message that has been cleared.
struct DataHeader {
  static constexpr FrameKind kind = FrameKind::data;
  uint32_t number;
};

// Eager messages have been received, so more may be sent.
struct CreditHeader {
  static constexpr FrameKind kind = FrameKind::credit;
  uint64_t bytes;
};

// The sender has closed the communicator.
struct ClosedHeader {
  static constexpr FrameKind kind = FrameKind::closed;
  uint32_t collectives_issued;
};

// The payload has a bit for each datagram of the message that the sender of this frame holds.
struct MulticastNackHeader {
  static constexpr FrameKind kind = FrameKind::multicast_nack;
  uint32_t number;
};

// The payload is datagrams that were lost.
struct MulticastRepairHeader {
  static constexpr FrameKind kind = FrameKind::multicast_repair;
  uint32_t number;
};

// All messages up to this one have been used.
struct MulticastCreditHeader {
  static constexpr FrameKind kind = FrameKind::multicast_credit;
  uint32_t number;
};

struct FrameHeader {
  uint64_t communicator;
  uint32_t bytes;  // of the payload
  FrameKind kind;
  uint16_t channel;
  std::array<std::byte, 24> body;

  template <class Body>
  static FrameHeader of(uint64_t communicator, const Body& body, size_t bytes = 0) {
    static_assert(std::has_unique_object_representations_v<Body> &&
                  sizeof body <= sizeof FrameHeader::body);
    FrameHeader header{communicator, static_cast<uint32_t>(bytes), Body::kind, 0, {}};
    std::memcpy(header.body.data(), &body, sizeof body);
    return header;
  }

  // For the `Body` of this frame's kind.
  template <class Body>
  [[nodiscard]] Body as() const {
    Body typed;
    std::memcpy(&typed, body.data(), sizeof typed);
    return typed;
  }

  // Frames of one flow keep their order, and a link queues at most one of each.
  [[nodiscard]] bool same_flow(const FrameHeader& other) const {
    return communicator == other.communicator && kind == other.kind && channel == other.channel;
  }
};

struct Frame {
  FrameHeader header;
  const std::byte* data;  // null while the payload is still in a socket or in the peer's memory
  // The payload lies in a shared array of the sender's, who may take it back. So fetch it, or ask
  // `Link::is_intact` after reading `data`.
  bool is_borrowed = false;
  // Instead of `data`, for a borrowed payload that lies in a few separate ranges.
  std::span<const std::span<const std::byte>> pieces;

  // What follows is adjacent to the end of its piece.
  [[nodiscard]] const std::byte* at(size_t offset) const {
    if (data != nullptr) return data + offset;
    for (const auto& piece : pieces) {
      if (offset < piece.size()) return &piece[offset];
      offset -= piece.size();
    }
    return nullptr;
  }
};

}  // namespace plait
