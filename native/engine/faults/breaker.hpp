// Breaks communicators: all their operations fail, now and to come, on every rank.
#pragma once

#include "engine/collective/scheduler.hpp"
#include "engine/faults/notifier.hpp"
#include "engine/p2p/point_to_point.hpp"

namespace plait {

class Breaker {
 public:
  Breaker(CommunicatorTable& communicators, FrameDemux& demux, CollectiveScheduler& collectives,
          PointToPoint& messages, Notifier& notifier)
      : communicators_(communicators),
        demux_(demux),
        collectives_(collectives),
        messages_(messages),
        notifier_(notifier) {}

  void break_everywhere(Communicator& communicator, const Failure& failure);
  // Ends an operation before its time. That breaks its communicator, unless no peer knows of it.
  void cancel(MessageOp& operation, const Failure& failure);
  void cancel(CollectiveOp& operation, const Failure& failure) {
    break_everywhere(operation.communicator(), failure);
  }

  void on_broken(const Broken& header, const ControlMessage& message);
  // A peer may have broken it before this rank opened it.
  void on_opened(Communicator& communicator);

  static ControlMessage news_of(const Communicator& broken);

 private:
  void fail_operations(Communicator& communicator);

  CommunicatorTable& communicators_;
  FrameDemux& demux_;
  CollectiveScheduler& collectives_;
  PointToPoint& messages_;
  Notifier& notifier_;
  std::map<uint64_t, Failure> broken_before_opening_;
};

}  // namespace plait
