// Looks after operations that are slow: finds mismatches, deaths and timeouts, and ends them.
//
// A waiter queries those it waits for and the ranks 1, 2, 4, ... after it. That opens connections
// on which a death shows at once, and if any two ranks disagree then so do two that are adjacent.
// Only a failure or a very long wait makes a rank address the whole communicator.
#pragma once

#include <set>

#include "engine/faults/breaker.hpp"
#include "engine/faults/disputes.hpp"
#include "engine/faults/roll_call.hpp"

namespace plait {

class Watchdog {
 public:
  Watchdog(ControlPlane& control, FrameDemux& demux, CollectiveScheduler& collectives,
           PointToPoint& messages, Notifier& notifier, Breaker& breaker, Disputes& disputes,
           std::string advice)
      : control_(control),
        demux_(demux),
        collectives_(collectives),
        messages_(messages),
        notifier_(notifier),
        breaker_(breaker),
        disputes_(disputes),
        advice_(std::move(advice)) {}

  // Returns when it should be called next, at the latest: `now` if anything has moved or ended.
  Time review(Time now);
  void on_status(const Peer& peer, const Status& status, const std::string& last_call);
  void forget(const Communicator& communicator);
  std::vector<std::string> take_warnings() { return std::exchange(warnings_, {}); }
  // How long it has been under way, and how long it has not advanced. Zero unless it has been slow.
  [[nodiscard]] std::pair<Duration, Duration> age_of(const Operation& operation) const;

 private:
  enum class Reason : uint8_t { death, warning, timeout };

  // It exists only for an operation that has been slow.
  struct Watch {
    uint32_t timeout_epoch = 0;
    Time since;
    Time stalled_since;
    uint64_t progress = 0;
    Time query_at;
    Time disconnected_since;
    Time disputed_since;
    size_t deaths_checked = 0;
    bool has_warned = false;

    std::optional<RollCall> roll_call;
    Time roll_call_since;
    Reason reason = Reason::warning;
    Duration expired_limit{};
  };

  void review_collective(CollectiveQueue& queue);
  bool review_dispute(CollectiveQueue& queue);
  void query_partners(const CollectiveQueue& queue, std::span<const Wait> waits, bool needs_room);
  bool review_message(MessageOp& operation);
  bool report_deaths(MessageOp& receive, std::span<const uint32_t> lost);
  bool break_if_corrupt(const Operation& operation, const Peer& peer);
  bool break_if_exhausted(const Operation& operation, const Peer& peer);
  std::optional<Failure> loss(const Operation& operation, Wait wait);
  std::optional<Failure> review_stall(const Operation& operation, std::span<const Wait> waits,
                                      std::optional<Duration> expired);
  std::optional<Failure> review_roll_call(const Operation& operation, const RollCall& roll_call,
                                          std::span<const Wait> waits);

  Watch& watch(const Operation& operation);
  void forget_finished();
  bool is_query_due(const Operation& operation, bool needs_room);
  uint8_t doubts_link(const Operation& operation);
  bool has_expired(const Operation& operation);
  // Whether that time has come. If not, the next review is no later.
  bool has_come(Time time);
  void review_again_now() { next_review_ = now_; }

  ControlPlane& control_;
  FrameDemux& demux_;
  CollectiveScheduler& collectives_;
  PointToPoint& messages_;
  Notifier& notifier_;
  Breaker& breaker_;
  Disputes& disputes_;
  std::string advice_;  // the last line of a warning

  std::unordered_map<uint64_t, Watch> watches_;              // by operation
  std::set<std::pair<uint64_t, uint32_t>> reported_deaths_;  // by communicator and rank
  std::vector<std::string> warnings_;
  uint32_t roll_calls_ = 0;

  // Good for one review.
  Time now_;
  Time next_review_;
  std::set<std::pair<uint64_t, uint32_t>> queried_;
};

}  // namespace plait
