// Messages cut into datagrams, and put together again. Nothing here knows a socket.
//
// Anybody on the network can send a datagram, so each of its fields is checked before it is used.
// With a key, the payload is encrypted, and a tag follows it that covers the header too.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "crypto/aead.hpp"
#include "system/system.hpp"

namespace plait {

struct DatagramHeader {
  static constexpr uint16_t current_version = 1;

  uint64_t group;  // random
  uint32_t source;
  uint32_t number;  // of the message, among those of its source
  uint32_t message_bytes;
  uint16_t index;
  uint16_t version;
};

constexpr size_t max_multicast_bytes = size_t{256} << 10;
constexpr size_t min_datagram_bytes = 256;
// Numbers wrap soon after the start, so that every job tries that and not just a very long one.
// Each rank counts in 64 bits, of which only the low half travels.
constexpr uint64_t first_message_number = -16U;

// What all ranks of a group agree on.
struct DatagramFormat {
  uint64_t group;
  size_t datagram_bytes;   // of all but a message's last
  std::optional<Key> key;  // no other group has had it

  [[nodiscard]] size_t tag_bytes() const { return key ? Aead::tag_bytes : 0; }
  [[nodiscard]] size_t payload_bytes() const {
    return datagram_bytes - sizeof(DatagramHeader) - tag_bytes();
  }
  [[nodiscard]] size_t count(size_t message_bytes) const {
    return (message_bytes + payload_bytes() - 1) / payload_bytes();
  }
};

// One source's datagrams. Its key changes every million messages, well within what AES-GCM allows,
// and the nonce is a datagram's place among all that the source sends. So no nonce comes twice, and
// a datagram that is replayed can only fill its own place.
class DatagramCodec {
 public:
  explicit DatagramCodec(uint32_t source) : source_(source) {}

  // The message's datagrams, one after another in `room`. No number may be given twice.
  std::span<const std::byte> cut(const DatagramFormat& format, uint64_t number,
                                 std::span<const std::byte> message, Workspace& room);
  // The payload, perhaps in `room`. Null unless the source sent it for this message.
  const std::byte* open(const DatagramFormat& format, uint64_t number, uint16_t index,
                        std::span<const std::byte> datagram, Workspace& room);

 private:
  Aead& cipher_for(const Key& key, uint64_t number);

  uint32_t source_;
  uint64_t epoch_ = 0;
  std::optional<Aead> cipher_;
};

// A bounded staging area for the messages of a group's sources.
class Reassembly {
 public:
  enum class Verdict : uint8_t { fresh, duplicate, stale, foreign, echo };

  struct Message {
    uint32_t source;
    uint32_t number;
    size_t bytes;
    size_t missing;             // datagrams
    std::vector<uint8_t> held;  // a bit for each datagram; empty while the length is unknown
    Workspace data;
    bool announced;
    bool passed;  // its last datagram, or one of a later message, has come
    bool requested;
    size_t repaired;

    [[nodiscard]] bool complete() const { return missing == 0; }
  };

  static constexpr size_t max_staged = 64;
  static constexpr uint32_t max_ahead = 32;

  // Datagrams are taken from the ranks for which `is_source` is true.
  Reassembly(const DatagramFormat& format, const std::vector<bool>& is_source);

  Verdict accept(std::span<const std::byte> datagram, bool is_repair);
  // The source has announced its next message over an authenticated connection. That overrides what
  // any datagram claims, and earlier messages are dropped.
  Message& expect(uint32_t source, uint32_t number, size_t bytes);
  void release(const Message& message) { drop_before(message.source, message.number + 1); }

  std::list<Message>& staged() { return staged_; }

 private:
  struct Source {
    bool heard;
    DatagramCodec codec;
    uint64_t oldest = first_message_number;  // earlier messages are over
    uint32_t unseen = first_message_number;  // no datagram has come from here on
  };

  Message* find(uint32_t source, uint32_t number);
  Message& add(uint32_t source, uint32_t number);
  void set_length(Message& message, size_t bytes) const;
  void pass_over_earlier(uint32_t source, uint32_t number);
  void drop_before(uint32_t source, uint32_t number);

  DatagramFormat format_;
  std::vector<Source> sources_;
  std::list<Message> staged_;
  std::list<Message> spare_;
  Workspace opened_;
};

}  // namespace plait
