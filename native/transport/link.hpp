// An ordered stream of frames to and from one peer. A link knows bytes, and nothing of collectives.
#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <utility>

#include "kernels/kernels.hpp"
#include "transport/frame.hpp"
#include "transport/rails.hpp"

namespace plait {

class SharedPayload;
class StoreGauge;

// What carries a payload, as statistics count it.
enum class Medium : uint8_t { self, shm, network, multicast };

// Zero, or a position in the stream that `Link::is_delivered` can be asked about.
using Ticket = uint64_t;

enum class Staging : uint8_t {
  one_reader,
  many_readers,
  over_head_frame,  // one reader, and the payload may replace that of the frame being read
};

// No call blocks. The engine's lock guards every call.
class Link {
 public:
  explicit Link(Medium medium) : medium_(medium) {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // The next frame, valid until `pop`, or null.
  virtual const Frame* peek() = 0;
  // Makes the next frame's `data` readable. False means not yet.
  virtual bool load() = 0;
  // Moves a payload that is borrowed or has no `data` straight to `into`. False means call again,
  // with that address, or else `revoke`.
  virtual bool fetch(std::byte* into, CopyMethod method) = 0;
  // Whether all that has been read of the next frame's `data` is what was sent.
  virtual bool is_intact() { return true; }
  // Drops the next frame, read or not.
  virtual void pop() = 0;

  virtual bool has_room(const FrameHeader& header) = 0;
  // Whether a payload must be written to `stage`. If not, the link sends it from where it lies.
  [[nodiscard]] virtual bool needs_staging(bool /*allows_zero_copy*/) const { return false; }
  // Memory for one payload, which any link of this transport can send; null if none is free.
  virtual std::byte* stage(size_t /*bytes*/, Staging /*staging*/) { return nullptr; }
  // Gives back staged memory that will not be sent after all.
  virtual void unstage(const std::byte* /*staged*/) {}
  // Null unless peers have read the staged memory before, which can make stores to it slow.
  virtual StoreGauge* gauge_for(const std::byte* /*staged*/) { return nullptr; }
  // Needs `has_room`. A zero-copy payload must not change until it is delivered or revoked.
  virtual Ticket send(const FrameHeader& header, const std::byte* payload) = 0;
  // The same, for a payload that will not change until then in any case.
  virtual Ticket send_stable(const FrameHeader& header, const std::byte* payload) {
    return send(header, payload);
  }
  // Whether a frame that is not yet delivered may be zero-copy. A socket's queue holds copies.
  [[nodiscard]] virtual bool lends_payloads() const { return medium_ == Medium::shm; }
  // As `send`, zero-copy, on a link of `Medium::shm`.
  virtual Ticket send_shared(const FrameHeader& /*header*/, const SharedPayload& /*payload*/) {
    return 0;
  }
  virtual bool is_delivered(Ticket /*ticket*/) { return true; }
  // For this communicator's frames of this kind: takes back the zero-copy payloads that were sent,
  // and sees to it that the peer writes no more to where one is being fetched.
  virtual void revoke(uint64_t /*communicator*/, FrameKind /*kind*/) {}

  // Sends on what `send` had to queue, and says whether anything moved.
  virtual bool flush() { return false; }
  [[nodiscard]] virtual bool has_backlog() const { return false; }
  // Whether the peer could free some room here by emptying its end of the link.
  virtual bool holds_room() { return has_backlog(); }
  // Whether all that was sent will reach the peer even if this process ends.
  virtual bool is_safe_to_close() { return true; }
  // What a sleeper must poll to learn that calls refused since it last asked can go on.
  virtual void append_poll_requests(std::vector<pollfd>& /*polled*/) {}
  virtual void on_peer_gone() {}
  // The peer has waited long. If that is because sent bytes were altered, this lets it find out.
  virtual void expose_loss() {}
  // It is disconnected because what arrived at one end was not what the other had sent.
  [[nodiscard]] virtual bool is_corrupt() const { return false; }
  // News for the user about the way to the peer, or nothing.
  virtual std::string take_warning() { return {}; }
  virtual void count(NetworkCounts& /*counts*/) const {}

  // Nothing more will arrive. `fault` has the cause unless the peer simply went away.
  [[nodiscard]] bool is_disconnected() const { return is_disconnected_; }
  [[nodiscard]] const std::string& fault() const { return fault_; }
  void disconnect(std::string fault = {}) {
    is_disconnected_ = true;
    if (fault_.empty()) fault_ = std::move(fault);
  }

  [[nodiscard]] Medium medium() const { return medium_; }

 private:
  const Medium medium_;
  bool is_disconnected_ = false;
  std::string fault_;
};

}  // namespace plait
