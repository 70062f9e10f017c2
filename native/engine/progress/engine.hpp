// All that the engine's lock guards. Nothing here blocks, or knows of threads that wait.
#pragma once

#include "engine/faults/responder.hpp"
#include "engine/faults/watchdog.hpp"

namespace plait {

// A communicator with its collectives. Its owner closes it before freeing it.
class Group {
 public:
  Group(uint64_t id, uint32_t rank, std::vector<Peer*> members, StepTools tools)
      : communicator_(id, rank, std::move(members)), collectives_(communicator_, tools) {}

  Communicator& communicator() { return communicator_; }
  CollectiveQueue& collectives() { return collectives_; }

 private:
  Communicator communicator_;
  CollectiveQueue collectives_;
};

class Engine {
 public:
  struct Setup {
    uint32_t rank;
    std::vector<Peer> peers;
    std::vector<uint32_t> neighbours;  // the ranks that share memory, this one included
    bool reads_peer_memory;
    bool splits_copies;  // which gains only if an idle rank has a core
    std::unique_ptr<Transport> network;
    size_t threads;
    bool traces;
    std::string advice;
  };

  Engine(Setup setup, ControlPlane& control, PassiveWaiters& passive_waiters);
  // Lets go of links, memory and threads. Communicators that are opened later are closed.
  void shut_down();

  std::unique_ptr<Group> open(uint64_t id, uint32_t rank, std::span<const uint32_t> members);
  void add_multicast(Group& group, std::unique_ptr<MulticastLink> link, bool is_required);
  // Refuses new operations, and cancels unmatched receives. Returns the operations that are left.
  std::vector<Operation*> begin_closing(Group& group);
  [[nodiscard]] std::vector<Operation*> operations_of(Group& group) const;
  // Breaks the communicator if any operation is left.
  void end_operations(Group& group);
  void finish_closing(Group& group) noexcept;

  // These return false if the operation has been refused, and is done.
  bool start(Group& group, CollectiveOp& operation);
  bool start(Group& group, MessageOp& operation);
  // As `CollectiveScheduler::try_inline`.
  bool try_inline(Group& group, int passes) {
    return collectives_.try_inline(group.collectives(), passes);
  }
  // This rank will not make the communicator's next collective.
  void skip_collective(Communicator& communicator, const std::string& reason);
  template <class AnyOperation>
  void cancel(AnyOperation& operation, const Failure& failure) {
    breaker_.cancel(operation, failure);
  }
  void abort(Communicator& communicator, const Failure& failure);
  // For a `catch` block. It breaks the communicators that have operations in flight, and that of
  // `also`, which may be null: any of their steps may have been left half done.
  void recover_from_exception(Communicator* also) noexcept;
  // For an operation that an exception has kept from starting.
  void fail_unstarted(Operation& operation) noexcept;

  [[nodiscard]] bool has_work() const {
    return !collectives_.busy().empty() || messages_.is_active() || has_backlog();
  }
  // Returns whether anything moved.
  bool progress();
  Time review(Time now) { return watchdog_.review(now); }
  std::vector<std::string> take_warnings();
  // Appends what a sleeper must poll, and returns when it must wake at the latest.
  Time take_poll_requests(std::vector<pollfd>& polled);

  // From the control thread.
  void on_connection(uint32_t peer, bool is_local, PeerConnection connection);
  void on_message(uint32_t peer, const ControlMessage& message);
  void on_gone(uint32_t peer, const std::string& fault) { peers_.at(peer).set_gone(fault); }
  void on_corrupt(uint32_t peer);

  [[nodiscard]] bool is_safe_to_close() const {
    return !messages_.is_active() && peers_.is_safe_to_close();
  }
  void ask_peers_for_room() { notifier_.ask_for_room({}); }
  void say_goodbye(bool is_normal) { notifier_.say_goodbye(is_normal); }
  [[nodiscard]] std::string report() const;
  [[nodiscard]] NetworkCounts network_counts() const;
  [[nodiscard]] bool connects_each_rail() const { return network_->connects_each_rail(); }
  Trace take_trace() { return trace_ ? std::exchange(*trace_, {}) : Trace{}; }

  // For the policy of waiting.
  [[nodiscard]] const CollectiveScheduler& collectives() const { return collectives_; }
  [[nodiscard]] bool has_messages() const { return messages_.is_active(); }
  [[nodiscard]] bool has_backlog() const {
    return peers_.has_backlog() || (driven_network_ != nullptr && driven_network_->has_backlog());
  }
  // Null unless this rank has neighbours.
  [[nodiscard]] ShmTransport* shared_memory() const { return shared_memory_.get(); }
  [[nodiscard]] bool is_on_one_host() const {
    return shared_memory_ && shared_memory_->neighbour_count() == peers_.all().size();
  }
  void wake_neighbours() {
    if (shared_memory_) shared_memory_->wake_neighbours();
  }

 private:
  bool drive_network(Transport::Polling polling) {
    return driven_network_ != nullptr && driven_network_->progress(polling);
  }
  bool admit(Operation& operation);
  void fail(Operation& operation, const Failure& failure);

  // Freed when an allocation fails, so that the failure can be reported.
  Workspace spare_memory_;
  bool is_shut_down_ = false;
  unsigned passes_without_messages_ = 0;

  ThreadPool threads_;
  std::unique_ptr<Trace> trace_;
  std::unique_ptr<ShmTransport> shared_memory_;
  std::unique_ptr<Transport> network_;
  Transport* driven_network_;  // the same, if it needs progress
  PeerTable peers_;
  CommunicatorTable communicators_;
  Completions completions_;
  FrameDemux demux_;
  CollectiveScheduler collectives_;
  PointToPoint messages_;
  Notifier notifier_;
  Breaker breaker_;
  Disputes disputes_;
  Responder responder_;
  Watchdog watchdog_;
};

}  // namespace plait
