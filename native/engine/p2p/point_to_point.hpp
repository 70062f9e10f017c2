// Sends and receives. They match by communicator, source and tag, in order, and never hold up a
// collective.
//
// A small message is sent eagerly, and waits at the receiver. A large one takes the rendezvous
// protocol: a request to send (RTS), a clear to send (CTS) once a receive matches, and then the
// data in parts. So does a small one when the sender's credit is used up, or the send is
// synchronous.
#pragma once

#include "engine/core/completions.hpp"
#include "engine/core/frame_demux.hpp"
#include "engine/p2p/message_op.hpp"
#include "memory/shared_payload.hpp"
#include "system/thread_pool.hpp"

namespace plait {

class PointToPoint {
 public:
  static constexpr size_t eager_bytes = size_t{64} << 10;

  PointToPoint(PeerTable& peers, CommunicatorTable& communicators, FrameDemux& demux,
               Completions& completions, ThreadPool& threads)
      : peers_(peers),
        communicators_(communicators),
        demux_(demux),
        completions_(completions),
        threads_(threads),
        credit_(peers.all().size()) {}

  [[nodiscard]] bool is_active() const { return !pending_.empty() || !replies_.empty(); }
  // In the order of issue.
  [[nodiscard]] const std::list<MessageOp*>& pending() const { return pending_; }

  void start(MessageOp& operation);
  // Returns whether anything moved.
  bool progress();
  // As `FrameDemux::MessageHandler`.
  bool on_frame(Peer& peer, const Frame& frame);

  // If its peer is alive, that is safe only while the operation is unannounced.
  void fail(MessageOp& operation, const Failure& failure);
  // Fails the communicator's operations, and drops the messages that wait for it.
  void fail_all(const Communicator& communicator, const Failure& failure);
  // Tells the peer, after all that was sent to it so far, that the communicator is closed here.
  void announce_closed(Peer& peer, uint64_t communicator, uint32_t issued);

 private:
  using Stage = MessageOp::Stage;

  // A message as its first frame describes it.
  struct Arrival {
    Peer* peer;
    uint64_t communicator;
    Envelope envelope;
    bool is_eager;
    bool is_claimed = false;
  };
  struct Unexpected {
    Arrival arrival;
    std::vector<std::byte> payload;
  };
  struct Credit {
    size_t spent = 0;  // by this rank's eager messages that the peer has not yet received
    size_t owed = 0;
    uint32_t next_number = 0;
  };

  static bool matches(const MessageOp& receive, const Arrival& arrival);
  bool send_replies();
  bool announce(MessageOp& send);
  bool stream(MessageOp& send);
  std::byte* stage(Link& link, const View& buffer, size_t offset, size_t bytes);
  bool send_payload(MessageOp& send, const FrameHeader& header);

  bool on_arrival(const Arrival& arrival, const Frame& frame);
  void on_clear_to_send(Peer& peer, ClearToSendHeader header);
  bool on_data(Peer& peer, const Frame& frame);
  void match(MessageOp& receive, const Arrival& arrival, const std::byte* payload);
  static bool fits(const MessageOp& receive, const Envelope& envelope);
  static bool allocate(MessageOp& receive);
  void report(MessageOp& probe, Arrival& arrival);
  void return_credit(const Arrival& arrival);
  [[nodiscard]] MessageOp* find(Kind kind, const Peer& peer, uint32_t number) const;
  void finish(MessageOp& operation);

  PeerTable& peers_;
  CommunicatorTable& communicators_;
  FrameDemux& demux_;
  Completions& completions_;
  ThreadPool& threads_;

  std::list<MessageOp*> pending_;
  std::list<Unexpected> unexpected_;
  std::list<std::pair<Peer*, FrameHeader>> replies_;
  std::vector<Credit> credit_;  // by peer
  Workspace packed_;
  SharedPayload shared_payload_;

  // Good for one call of `progress`.
  std::vector<Peer*> to_drain_;
  std::vector<Peer*> without_room_;
};

}  // namespace plait
