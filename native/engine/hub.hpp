// The peers and the groups of an endpoint, and the sorting of frames among them.
//
// All groups share one link a peer. A frame is used where it lies if it is wanted next; if it is in
// the way of another, it is set aside in private memory.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <unordered_map>

#include "engine/context.hpp"
#include "engine/staging_gauge.hpp"
#include "engine/trace.hpp"
#include "system/thread_pool.hpp"
#include "transport/switchboard.hpp"

namespace plait {

enum FrameKind : uint16_t {
  collective_frame,
  message_frame,  // a whole small message
  offer_frame,    // announces a large one
  accept_frame,
  part_frame,
  credit_frame,   // small messages that have been received
  closed_frame,   // the sender has closed the group
  request_frame,  // for the datagrams of a multicast message that are missing
  repair_frame,
  multicast_credit_frame,
};

struct ParkedFrame {
  Frame frame;
  Workspace payload;
};

struct Peer {
  std::unique_ptr<Link> link;
  std::list<ParkedFrame> parked;
  bool gone = false;
  bool link_requested = false;
  uint32_t number = 0;    // its rank in the first group
  std::string label;      // its host and process
  std::string address;    // as in " at 10.0.0.2 port 4000", if it listens for TCP
  std::string fault;      // why it is gone, unless it exited
  std::string own_fault;  // what kept this rank from linking to it
  bool left = false;      // it has said that it ends normally
  // For each group that it has closed, how many collectives it had issued.
  std::map<uint64_t, uint32_t> closed;
};

class Hub {
 public:
  // Takes a frame of a send or a receive. False leaves it where it is, for later.
  using MessageHandler = std::function<bool(Peer&, const Frame&)>;

  std::vector<Peer> peers;
  std::unordered_map<uint64_t, Context*> contexts;
  std::unique_ptr<Switchboard> switchboard;
  MessageHandler on_message;
  const Kernels* kernels = supported_kernels().front();
  ThreadPool threads;
  StagingGauge staging;
  std::unique_ptr<Trace> trace;
  std::vector<Link*> backlogged;
  uint64_t frames_set_aside = 0;
  uint64_t operations_finished = 0;
  // Apart from the engine's lock, which a busy thread may hold for long.
  std::mutex doze_mutex;
  std::condition_variable dozers;

  [[nodiscard]] Context* context(uint64_t id) const;
  [[nodiscard]] bool is_closed(uint64_t id) const;
  void remember_closed(const Context& context);
  // How many collectives a closed group had issued, if it is still remembered.
  [[nodiscard]] std::optional<uint32_t> issued_by_closed(uint64_t id) const;

  // The peer's link, if it can take this frame now. Asks for a link if there is none.
  Link* link_with_room(Peer& peer, const FrameHeader& header) {
    if (peer.link == nullptr) request_link(peer);
    const bool usable = peer.link != nullptr && !peer.gone && peer.link->has_room(header);
    return usable ? peer.link.get() : nullptr;
  }
  Ticket send(Link& link, const FrameHeader& header, const std::byte* payload) {
    const Ticket ticket = link.send(header, payload);
    if (ticket != 0) note_backlog(link);
    return ticket;
  }
  bool flush();

  // The task's next frame on a channel, or any of its frames with another signature, or null.
  const Frame* find(Peer& peer, const Task& task, uint16_t channel);
  static void consume(Peer& peer, const Frame* frame);

  // Empties the peer's link. Frames of a later slice of a running task stay unless `all`: they
  // are what holds a fast sender back.
  bool drain(Peer& peer, bool all);
  void drop_stale_frames();

  void finish(Operation& operation);
  void finish(Operation& operation, std::optional<Failure> failure);

 private:
  void request_link(Peer& peer) const;
  void note_backlog(Link& link);
  [[nodiscard]] bool is_stale(const FrameHeader& header) const;
  [[nodiscard]] bool is_early(const FrameHeader& header) const;
  bool set_aside(Peer& peer, const Frame& frame, bool all);

  // Recent ones only: a frame for a group that is neither open nor here waits for it to be made.
  static constexpr size_t max_closed = 1024;
  std::deque<std::pair<uint64_t, uint32_t>> closed_;
};

}  // namespace plait
