#include "engine/faults/watchdog.hpp"

#include <algorithm>

namespace plait {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_query_for_room = 4ms;
constexpr Duration first_query = 30ms;
constexpr Duration max_query_gap = 250ms;
constexpr Duration statement_timeout = 400ms;
constexpr Duration roll_call_timeout = 300ms;
constexpr Duration disconnect_grace = 400ms;
constexpr Duration check_deaths_after = 100ms;
constexpr Duration doubt_link_after = 400ms;
constexpr Duration latest_warning = 30s;

constexpr auto all_frames = FrameDemux::LaterSlices::take;

}  // namespace

Time Watchdog::review(Time now) {
  now_ = now;
  next_review_ = now + max_query_gap;
  queried_.clear();
  forget_finished();
  // By position, since a queue leaves the list when its collectives end.
  for (size_t i = 0; i < collectives_.busy().size(); ++i)
    review_collective(*collectives_.busy()[i]);
  if (messages_.is_active() && messages_.progress()) review_again_now();
  for (MessageOp* operation : messages_.pending()) {
    if (review_message(*operation)) return now;
  }
  return next_review_;
}

void Watchdog::on_status(const Peer& peer, const Status& status, const std::string& last_call) {
  for (auto& [id, state] : watches_) {
    if (state.roll_call) state.roll_call->on_status(peer, status, last_call);
  }
}

void Watchdog::forget(const Communicator& communicator) {
  std::erase_if(reported_deaths_,
                [&](const auto& death) { return death.first == communicator.id(); });
}

std::pair<Duration, Duration> Watchdog::age_of(const Operation& operation) const {
  const auto found = watches_.find(operation.id());
  if (found == watches_.end()) return {};
  const Watch& state = found->second;
  const Time now = Clock::now();
  return {now - state.since,
          state.progress == operation.progress() ? now - state.stalled_since : Duration{}};
}

void Watchdog::forget_finished() {
  std::unordered_map<uint64_t, Watch> pending;
  const auto keep = [&](const Operation& operation) {
    pending.insert(watches_.extract(operation.id()));
  };
  for (const CollectiveQueue* queue : collectives_.busy()) {
    for (const CollectiveOp* each = queue->first(); each != nullptr; each = each->next())
      keep(*each);
  }
  for (const MessageOp* each : messages_.pending()) keep(*each);
  watches_ = std::move(pending);
}

Watchdog::Watch& Watchdog::watch(const Operation& operation) {
  auto found = watches_.find(operation.id());
  if (found == watches_.end() || found->second.timeout_epoch != operation.timeout_epoch()) {
    watches_.erase(operation.id());
    found = watches_.emplace(operation.id(), Watch{operation.timeout_epoch(), now_, now_}).first;
  }
  Watch& state = found->second;
  if (std::exchange(state.progress, operation.progress()) != operation.progress()) {
    state.stalled_since = now_;
    state.query_at = {};
  }
  return state;
}

bool Watchdog::has_come(Time time) {
  if (now_ < time) next_review_ = std::min(next_review_, time);
  return now_ >= time;
}

bool Watchdog::has_expired(const Operation& operation) {
  return operation.is_timed() && has_come(watch(operation).since + operation.timeout());
}

uint8_t Watchdog::doubts_link(const Operation& operation) {
  return now_ - watch(operation).stalled_since >= doubt_link_after ? 1 : 0;
}

bool Watchdog::is_query_due(const Operation& operation, bool needs_room) {
  Watch& state = watch(operation);
  if (state.query_at == Time{}) {
    state.query_at = state.stalled_since + (needs_room ? first_query_for_room : first_query);
  }
  if (!has_come(state.query_at)) return false;
  state.query_at = now_ + std::min(now_ - state.stalled_since, max_query_gap);
  next_review_ = std::min(next_review_, state.query_at);
  return true;
}

void Watchdog::review_collective(CollectiveQueue& queue) {
  // The waits must be fresh: a frame may have been diverted since the collective last looked.
  const auto progress = collectives_.advance(queue);
  if (progress != CollectiveRun::Progress::none) review_again_now();
  if (progress == CollectiveRun::Progress::finished || review_dispute(queue)) return;

  CollectiveOp& operation = *queue.first();
  const auto give_up = [&](const Failure& failure) {
    breaker_.cancel(operation, failure);
    review_again_now();
  };
  const std::vector<Wait> waits = queue.run().waits();
  const bool needs_room = std::ranges::count(waits, Wait::For::room, &Wait::what) > 0;
  const bool is_due = is_query_due(operation, needs_room);
  for (const Wait& wait : waits) {
    // Another communicator's frames may be in the way of the one that is needed.
    if (wait.what == Wait::For::frame && (is_due || wait.peer->is_gone()) &&
        demux_.drain(*wait.peer, all_frames)) {
      review_again_now();
    } else if (break_if_corrupt(operation, *wait.peer) ||
               break_if_exhausted(operation, *wait.peer)) {
      return;
    } else if (const auto failure = loss(operation, wait)) {
      give_up(*failure);
      return;
    }
  }
  if (is_due) query_partners(queue, waits, needs_room);

  std::optional<Duration> expired;
  for (const CollectiveOp* queued = &operation; queued != nullptr; queued = queued->next()) {
    if (has_expired(*queued)) expired = queued->timeout();
  }
  if (const auto failure = review_stall(operation, waits, expired)) give_up(*failure);
}

void Watchdog::query_partners(const CollectiveQueue& queue, std::span<const Wait> waits,
                              bool needs_room) {
  const CollectiveOp& operation = *queue.first();
  const Communicator& communicator = queue.communicator();
  const Query query{.communicator = communicator.id(),
                    .signature = operation.call().signature(),
                    .sequence = operation.number(),
                    .slice = queue.run().slice(),
                    .in_collective = 1};
  Query direct = query;
  direct.doubts_link = doubts_link(operation);
  for (const Wait& wait : waits) notifier_.post(*wait.peer, {direct});
  if (now_ - watch(operation).stalled_since >= first_query) {
    for (uint32_t distance = 1; distance < communicator.size(); distance *= 2) {
      notifier_.post(communicator.peer((communicator.rank() + distance) % communicator.size()),
                     {query});
    }
  }
  if (needs_room) notifier_.ask_for_room(query);
}

// Returns whether the queue's first collective is disputed. It may have ended.
bool Watchdog::review_dispute(CollectiveQueue& queue) {
  const CollectiveOp& operation = *queue.first();
  const Communicator& communicator = queue.communicator();
  const uint32_t sequence = operation.number();
  TextByRank calls = disputes_.calls(communicator, sequence);
  if (!queue.run().is_disputed() && calls.empty()) return false;
  queue.dispute_first();
  calls[communicator.rank()] = operation.describe();
  Time& since = watch(operation).disputed_since;
  if (since == Time{}) {
    since = now_;
    disputes_.state(communicator, sequence, operation.describe());
  }
  if (calls.size() == communicator.size() || has_come(since + statement_timeout)) {
    disputes_.forget(communicator, sequence);
    collectives_.fail_first(queue, mismatch(communicator, sequence, calls));
    review_again_now();
  }
  return true;
}

// Returns whether any operation may have ended, which leaves the list of them changed.
bool Watchdog::review_message(MessageOp& operation) {
  const Communicator& communicator = operation.communicator();
  const Wait::For what = operation.wait().what;
  const bool is_due = is_query_due(operation, what == Wait::For::room);
  std::vector<Wait> waits;
  std::vector<uint32_t> lost;
  std::optional<Failure> failure;
  for (const uint32_t rank : operation.partners()) {
    Peer& peer = communicator.peer(rank);
    waits.push_back({&peer, what});
    if ((is_due || peer.is_gone()) && demux_.drain(peer, all_frames)) return true;
    if (break_if_corrupt(operation, peer) || break_if_exhausted(operation, peer)) return true;
    if (auto found = loss(operation, waits.back())) {
      failure = std::move(found);
      lost.push_back(rank);
    } else if (is_due && queried_.emplace(communicator.id(), rank).second) {
      const Query query{.communicator = communicator.id(), .doubts_link = doubts_link(operation)};
      notifier_.post(peer, {query});
      if (what == Wait::For::room) notifier_.ask_for_room(query);
    }
  }
  if (operation.peer() == nullptr && report_deaths(operation, lost)) return true;
  if (failure && lost.size() == waits.size()) {
    messages_.fail(operation, lost.size() > 1 ? blame(communicator, &operation, Cause::closed, lost)
                                              : *failure);
    return true;
  }
  const auto expired = has_expired(operation) ? std::optional(operation.timeout()) : std::nullopt;
  const std::optional<Failure> late = review_stall(operation, waits, expired);
  if (late) breaker_.cancel(operation, *late);
  return late.has_value();
}

// Fails a receive from any rank if one has died that no earlier such receive has heard of.
bool Watchdog::report_deaths(MessageOp& receive, std::span<const uint32_t> lost) {
  const Communicator& communicator = receive.communicator();
  std::vector<uint32_t> dead;
  for (const uint32_t rank : lost) {
    if (communicator.peer(rank).has_died() &&
        reported_deaths_.emplace(communicator.id(), rank).second) {
      dead.push_back(rank);
    }
  }
  if (!dead.empty()) messages_.fail(receive, blame_gone(receive, dead));
  return !dead.empty();
}

// Also for a send or a receive: the other end of the link may have seen nothing wrong.
bool Watchdog::break_if_corrupt(const Operation& operation, const Peer& peer) {
  if (peer.link() == nullptr || !peer.link()->is_corrupt()) return false;
  Communicator& communicator = operation.communicator();
  breaker_.break_everywhere(communicator,
                            corrupt_link(communicator, &operation, communicator.rank_of(peer)));
  review_again_now();
  return true;
}

// Breaks the communicator if it is this rank that lacks the means to link to the peer.
bool Watchdog::break_if_exhausted(const Operation& operation, const Peer& peer) {
  if (peer.link() != nullptr || peer.is_gone()) return false;
  std::string what = peer.local_error();
  if (what.empty() && control_.lacks_descriptors())
    what = "has run out of file descriptors (see `ulimit -n`)";
  if (what.empty()) return false;
  control_.allow_spare_descriptor();
  Communicator& communicator = operation.communicator();
  breaker_.break_everywhere(
      communicator, blame(communicator, &operation, Cause::exhausted, {communicator.rank()}, what));
  review_again_now();
  return true;
}

// The failure, if what the operation waits for can no longer come.
std::optional<Failure> Watchdog::loss(const Operation& operation, Wait wait) {
  const Communicator& communicator = operation.communicator();
  const Peer& peer = *wait.peer;
  const Link* link = peer.link();
  const auto ranks = [&] { return std::vector{communicator.rank_of(peer)}; };
  const bool is_disconnected = link != nullptr && link->is_disconnected();
  if (!peer.fault().empty()) return blame_gone(operation, ranks());
  if (link != nullptr && !link->fault().empty()) {
    return blame(communicator, &operation, Cause::link_failed, ranks(),
                 "cannot be used: " + link->fault());
  }
  if (const auto issued = communicator.closed_by(peer);
      issued && operation.is_orphaned_by_close(*issued)) {
    return blame(communicator, &operation, Cause::closed, ranks());
  }
  if (peer.is_gone() && (link == nullptr || is_disconnected || wait.what != Wait::For::frame)) {
    return blame_gone(operation, ranks());
  }
  if (!is_disconnected) return std::nullopt;
  // If it left because of a failure, its news of that is under way and names the real culprit.
  Time& since = watch(operation).disconnected_since;
  if (since == Time{}) {
    since = now_;
    notifier_.post(peer, {Query{.communicator = communicator.id()}});
  }
  if (!has_come(since + disconnect_grace)) return std::nullopt;
  return blame(communicator, &operation, Cause::link_failed, ranks());
}

// Holds a roll call after a timeout, a death or a long stall, and acts on its findings.
std::optional<Failure> Watchdog::review_stall(const Operation& operation,
                                              std::span<const Wait> waits,
                                              std::optional<Duration> expired) {
  Watch& state = watch(operation);
  if (state.roll_call) return review_roll_call(operation, *state.roll_call, waits);

  const auto members = operation.communicator().members();
  const auto deaths = static_cast<size_t>(std::ranges::count_if(members, &Peer::is_gone));
  const bool has_new_deaths = operation.sequence() && deaths > state.deaths_checked;
  const bool may_warn = !state.has_warned && operation.is_timed();
  if (expired) {
    state.reason = Reason::timeout;
    state.expired_limit = *expired;
  } else if (has_new_deaths && has_come(state.stalled_since + check_deaths_after)) {
    state.reason = Reason::death;
    state.deaths_checked = deaths;
  } else if (may_warn &&
             has_come(state.stalled_since + std::min(operation.timeout() / 4, latest_warning))) {
    state.reason = Reason::warning;
    state.has_warned = true;
  } else {
    return std::nullopt;
  }
  state.roll_call.emplace(++roll_calls_, operation, notifier_);
  state.roll_call_since = now_;
  review_again_now();
  return std::nullopt;
}

std::optional<Failure> Watchdog::review_roll_call(const Operation& operation,
                                                  const RollCall& roll_call,
                                                  std::span<const Wait> waits) {
  Watch& state = watch(operation);
  if (!roll_call.has_all_answers() && !has_come(state.roll_call_since + roll_call_timeout)) {
    return std::nullopt;
  }
  review_again_now();
  const auto [late, dead] = roll_call.findings(waits, control_);
  state.roll_call.reset();
  if (!dead.empty()) return blame_gone(operation, dead);
  if (state.reason == Reason::timeout) return timed_out(operation, state.expired_limit, late);
  if (state.reason == Reason::warning) {
    warnings_.push_back(long_wait(operation, state.roll_call_since - state.since, late) + advice_);
  }
  return std::nullopt;
}

}  // namespace plait
