// Sends and receives. They match by group, source and tag, in order, and never hold up a
// collective.
//
// A small message travels at once and waits at the receiver. A large one is offered, and flows in
// parts once a receive has accepted it. So does a small one when too many already wait.
#pragma once

#include "engine/hub.hpp"

namespace plait {

class Messages {
 public:
  static constexpr size_t eager_bytes = size_t{64} << 10;

  explicit Messages(Hub& hub) : hub_(hub) {}

  [[nodiscard]] bool active() const { return !transfers_.empty() || !replies_.empty(); }
  [[nodiscard]] const std::list<Transfer*>& transfers() const { return transfers_; }

  void start(Transfer& transfer);
  bool progress();
  bool deliver(Peer& peer, const Frame& frame);

  // What keeps the transfer waiting. No peer means any.
  [[nodiscard]] static Wait wait_of(const Transfer& transfer);
  // If its peer is alive, that is safe only while the transfer is unannounced.
  void fail(Transfer& transfer, const Failure& failure);
  // Fails the group's transfers and drops the messages that wait for it.
  void abandon(Context& context, const Failure& failure);
  // Tells the peer, after all that was sent to it so far, that the group is closed here.
  void announce_closed(Peer& peer, uint64_t context, uint32_t issued);

 private:
  struct Arrival {
    Peer* peer;
    FrameHeader header;
    std::vector<std::byte> payload;
  };
  struct Credit {
    size_t spent = 0;  // by this rank's small messages that the peer has not yet received
    size_t owed = 0;
    uint32_t next_number = 0;
  };

  bool send_replies();
  bool announce(Transfer& send);
  bool stream(Transfer& send);
  bool send_payload(Transfer& send, const FrameHeader& header);

  bool on_announcement(Peer& peer, const Frame& frame);
  void on_accept(Peer& peer, const FrameHeader& header);
  bool on_part(Peer& peer, const Frame& frame);
  void match(Transfer& receive, Peer& peer, const FrameHeader& header, const std::byte* payload);
  void repay(Peer& peer, const FrameHeader& header);
  [[nodiscard]] Transfer* find(Kind kind, const Peer& peer, uint32_t number) const;
  void finish(Transfer& transfer, std::optional<Failure> failure = std::nullopt);

  Hub& hub_;
  std::list<Transfer*> transfers_;  // in the order of issue
  std::list<Arrival> arrivals_;
  std::list<std::pair<Peer*, FrameHeader>> replies_;
  std::unordered_map<const Peer*, Credit> credit_;
  std::vector<Peer*> listened_;
  std::vector<Peer*> blocked_;
  Workspace packed_;
};

}  // namespace plait
