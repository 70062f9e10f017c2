// Answers the queries of ranks that wait for this one.
#pragma once

#include "engine/faults/breaker.hpp"

namespace plait {

class Responder {
 public:
  Responder(CommunicatorTable& communicators, FrameDemux& demux, CollectiveScheduler& collectives,
            PointToPoint& messages, Notifier& notifier)
      : communicators_(communicators),
        demux_(demux),
        collectives_(collectives),
        messages_(messages),
        notifier_(notifier) {}

  void record_call(const Operation& operation) {
    last_call_ = operation.call();
    last_communicator_ = operation.communicator().id();
  }
  void on_query(Peer& peer, const Query& query);
  // Empty if there has been none.
  [[nodiscard]] std::string last_call() const {
    return last_call_.dtype != nullptr ? describe(last_call_) : "";
  }

 private:
  [[nodiscard]] std::string describe_last_call(uint64_t communicator) const;

  CommunicatorTable& communicators_;
  FrameDemux& demux_;
  CollectiveScheduler& collectives_;
  PointToPoint& messages_;
  Notifier& notifier_;
  Call last_call_;
  uint64_t last_communicator_ = 0;
};

}  // namespace plait
