// Sorts the frames on the links among communicators and calls.
//
// A collective's frame is used where it lies if it is wanted next. If it is in the way of another,
// it is copied to the peer's queue of unexpected frames.
#pragma once

#include <list>

#include "engine/core/communicator.hpp"

namespace plait {

class FrameDemux {
 public:
  // Takes a frame of a send or a receive. False leaves it where it is, for later.
  using MessageHandler = std::function<bool(Peer&, const Frame&)>;

  // Frames of a later slice of a running collective are what holds a fast sender back.
  enum class LaterSlices : uint8_t { leave, take };

  FrameDemux(size_t peers, const CommunicatorTable& communicators, MessageHandler on_message)
      : communicators_(communicators), on_message_(std::move(on_message)), unexpected_(peers) {}

  // The next frame of that collective on the channel, or any of its frames with another signature,
  // or null. Looking may move frames that were found on the same link before.
  const Frame* find(Peer& peer, uint64_t communicator, uint32_t sequence, uint64_t signature,
                    uint16_t channel);
  void consume(Peer& peer, const Frame* frame);
  [[nodiscard]] bool has_unexpected(const Peer& peer) const {
    return !unexpected_[peer.number()].empty();
  }

  // Empties the peer's link, and returns whether it held anything.
  bool drain(Peer& peer, LaterSlices later_slices);
  // Whether a frame has been taken off a link for another call since this was last asked. That call
  // may have looked for it too early, and no event would wake it.
  bool take_has_diverted() { return std::exchange(has_diverted_, false); }

  // Drops the frames of collectives that are over.
  void drop_stale();
  void clear();

 private:
  struct Unexpected {
    Frame frame;
    Workspace payload;
  };

  [[nodiscard]] bool is_stale(const FrameHeader& header) const;
  bool divert(Peer& peer, const Frame& frame, LaterSlices later_slices);
  bool keep_collective(Peer& peer, const Frame& frame, LaterSlices later_slices);
  bool deliver_multicast(Peer& peer, const Frame& frame);

  const CommunicatorTable& communicators_;
  MessageHandler on_message_;
  std::vector<std::list<Unexpected>> unexpected_;  // by peer
  bool has_diverted_ = false;
};

}  // namespace plait
