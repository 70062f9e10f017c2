// An ordered stream of frames to and from one peer. A link knows bytes, and nothing of collectives.
#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace plait {

constexpr size_t max_frame_bytes = size_t{1} << 20;

// A link reads only `bytes`, and tells streams apart by `context`, `kind` and `channel`.
struct FrameHeader {
  uint64_t context;
  uint64_t signature;
  uint64_t amount;
  uint32_t sequence;
  uint32_t slice;
  uint32_t bytes;
  uint16_t kind;
  uint16_t channel;

  // A collective's `amount` has the sender's shape in its high half.
  [[nodiscard]] uint32_t shape() const { return static_cast<uint32_t>(amount >> 32); }
  [[nodiscard]] bool same_stream(const FrameHeader& other) const {
    return context == other.context && kind == other.kind && channel == other.channel;
  }
};

struct Frame {
  FrameHeader header;
  const std::byte* data;  // null while the payload is still in a socket or in the peer's memory
};

enum class Transport : uint8_t { self, shm, network, multicast };

// Zero, or a mark in the stream that `Link::delivered` can be asked about.
using Ticket = uint64_t;

enum class Staging : uint8_t {
  one_reader,
  many_readers,
  over_head_frame,  // one reader, and the payload may replace that of the frame being read
};

// No call blocks. The engine's lock guards every call.
class Link {
 public:
  explicit Link(Transport transport) : transport(transport) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // The next frame, valid until `pop`, or null.
  virtual const Frame* peek() = 0;
  // Makes the next frame's `data` readable. False means not yet.
  virtual bool load() = 0;
  // Moves a payload without `data` straight to `into`. False means call again, with that address.
  virtual bool fetch(std::byte* into) = 0;
  // Drops the next frame, read or not.
  virtual void pop() = 0;

  virtual bool has_room(const FrameHeader& header) = 0;
  // Whether a payload must be written to `stage`, unless it may be lent.
  [[nodiscard]] virtual bool stages(bool /*may_lend*/) const { return false; }
  // Memory for one payload, which any link of this transport can send; null if none is free.
  virtual std::byte* stage(size_t /*bytes*/, Staging /*staging*/) { return nullptr; }
  // Whether peers have read the memory that was last staged since it was last written.
  [[nodiscard]] virtual bool recycles(const std::byte* /*staged*/) const { return false; }
  // Needs `has_room`. A lent payload must stay as it is until the ticket is delivered or recalled.
  virtual Ticket send(const FrameHeader& header, const std::byte* payload) = 0;
  virtual bool delivered(Ticket /*ticket*/) { return true; }
  // Takes back what was lent in frames of this context and kind.
  virtual void recall(uint64_t /*context*/, uint16_t /*kind*/) {}

  // Sends on what `send` had to queue, and says whether anything moved.
  virtual bool flush() { return false; }
  [[nodiscard]] virtual bool has_backlog() const { return false; }
  // Whether the peer could free some room here by setting frames aside.
  virtual bool holds_room() { return has_backlog(); }
  // Whether all that was sent will reach the peer even if this process ends.
  [[nodiscard]] virtual bool safe_to_close() const { return true; }
  // What a sleeper must poll to learn that calls refused since it last asked can go on.
  virtual std::optional<pollfd> take_interest() { return std::nullopt; }
  virtual void peer_is_gone() {}

  // Nothing more will arrive. `fault` has the cause unless the peer simply went away.
  [[nodiscard]] bool severed() const { return severed_; }
  [[nodiscard]] const std::string& fault() const { return fault_; }
  void sever(std::string fault = {}) {
    severed_ = true;
    if (fault_.empty()) fault_ = std::move(fault);
  }

  const Transport transport;

 private:
  bool severed_ = false;
  std::string fault_;
};

}  // namespace plait
