// What a waiter asks and concludes. control.cpp has what a rank answers and announces.
#include "engine/supervisor.hpp"

#include <algorithm>
#include <system_error>

#include "engine/multicast.hpp"

namespace plait {
namespace {

using namespace std::chrono_literals;
using Reason = RollCall::Reason;

constexpr Duration first_query_for_room = 4ms;
constexpr Duration first_query = 30ms;
constexpr Duration max_query_gap = 250ms;
constexpr Duration statement_patience = 400ms;
constexpr Duration roll_call_patience = 300ms;
constexpr Duration severed_patience = 400ms;
constexpr Duration weigh_deaths_after = 100ms;
constexpr Duration latest_warning = 30s;

const char* const exited = "exited or was killed";
// A rank closes its groups as it exits, so its peers cannot tell the two apart.
const char* const closed = "exited or closed the group";

bool is_task(const Operation& operation) { return operation.call.kind < Kind::send; }

std::string call_of(const Operation& operation) {
  return is_task(operation) ? describe(static_cast<const Task&>(operation))
                            : describe(static_cast<const Transfer&>(operation));
}

// A send or a receive may be posted long before it is due.
bool is_timed(const Operation& operation) {
  return is_task(operation) || !operation.detached || operation.waiters > 0;
}

std::string fate_of(const Peer& peer) {
  return peer.fault.empty() ? exited : "cannot be reached: " + peer.fault;
}

// The ranks of the group that an operation depends on.
std::vector<uint32_t> partners(const Operation& operation) {
  const Context& context = *operation.context;
  if (!is_task(operation)) {
    const Peer* peer = static_cast<const Transfer&>(operation).peer;
    if (peer != nullptr) return {context.rank_of(peer)};
  }
  std::vector<uint32_t> ranks;
  for (uint32_t rank = 0; rank < context.size(); ++rank) {
    if (rank != context.rank) ranks.push_back(rank);
  }
  return ranks;
}

// Whether the peer closed the group without taking part in the operation.
bool closed_on(const Operation& operation, const Peer& peer) {
  const auto last = peer.closed.find(operation.context->id);
  if (last == peer.closed.end()) return false;
  if (is_task(operation))
    return !precedes(static_cast<const Task&>(operation).sequence, last->second);
  return static_cast<const Transfer&>(operation).stage <= Transfer::Stage::offered;
}

}  // namespace

Time Supervisor::review(Time now) {
  now_ = now;
  next_review_ = now + max_query_gap;
  queried_.clear();
  const uint64_t finished_before = hub_.operations_finished;
  // A review may end any number of operations, so these go by position and not by iterator.
  for (size_t i = 0; i < executor_.busy().size(); ++i) review_task(*executor_.busy()[i]);
  if (messages_.active() && messages_.progress()) wake_by(now);
  const uint64_t finished_so_far = hub_.operations_finished;
  const std::vector<Transfer*> transfers(messages_.transfers().begin(),
                                         messages_.transfers().end());
  for (size_t i = 0; i < transfers.size() && hub_.operations_finished == finished_so_far; ++i) {
    review_transfer(*transfers[i]);
  }
  return hub_.operations_finished != finished_before ? now : next_review_;
}

Operation::Watch& Supervisor::watch(Operation& operation) {
  if (!operation.watch) {
    operation.watch = std::make_unique<Operation::Watch>();
    operation.watch->since = operation.watch->stalled_since = now_;
  }
  Operation::Watch& state = *operation.watch;
  if (std::exchange(state.moves, operation.moves) != operation.moves) {
    state.stalled_since = now_;
    state.query_at = {};
  }
  return state;
}

void Supervisor::add_waiter(Operation& operation) {
  if (!is_timed(operation)) operation.watch.reset();
  ++operation.waiters;
}

bool Supervisor::has_expired(Operation& operation) {
  if (!is_timed(operation)) return false;
  const Time deadline = watch(operation).since + operation.timeout;
  if (now_ < deadline) wake_by(deadline);
  return now_ >= deadline;
}

bool Supervisor::query_is_due(Operation& operation, bool wants_room) {
  Operation::Watch& state = watch(operation);
  if (state.query_at == Time{}) {
    state.query_at = state.stalled_since + (wants_room ? first_query_for_room : first_query);
  }
  const bool due = now_ >= state.query_at;
  if (due) state.query_at = now_ + std::min(now_ - state.stalled_since, max_query_gap);
  wake_by(state.query_at);
  return due;
}

void Supervisor::review_task(Context& context) {
  Task& task = *context.first;
  const uint64_t finished_before = hub_.operations_finished;
  // The waits must be fresh: a frame may have been set aside since the task last looked.
  if (executor_.advance(context)) wake_by(now_);
  if (hub_.operations_finished != finished_before || review_dispute(task)) return;

  const Cursor& cursor = context.cursor;
  std::vector<Wait> waits;
  for (const auto& lane : cursor.lanes) {
    if (lane.wait.peer != nullptr) waits.push_back(lane.wait);
  }
  if (cursor.phase == task.program->phases.size()) {
    for (const auto& [peer, ticket] : cursor.undelivered)
      waits.push_back({peer, Wait::For::delivery});
  }
  if (Peer* debtor = context.multicast ? context.multicast->debtor() : nullptr) {
    waits.push_back({debtor, Wait::For::frame});
  }

  const bool wants_room = std::ranges::count(waits, Wait::For::room, &Wait::what) > 0;
  const bool due = query_is_due(task, wants_room);
  for (const Wait& wait : waits) {
    // Another group's frames may be in the way of the one that is needed.
    if (wait.what == Wait::For::frame && (due || wait.peer->gone) && hub_.drain(*wait.peer, true)) {
      wake_by(now_);
    } else if (review_own_fault(task, *wait.peer)) {
      return;
    } else if (const auto failure = loss(task, wait)) {
      break_group(context, *failure, true);
      return;
    }
  }
  if (due) {
    const Note query{.fields = {.context = context.id,
                                .signature = cursor.signature,
                                .sequence = task.sequence,
                                .slice = cursor.slice,
                                .in_collective = 1}};
    for (const Wait& wait : waits) post(*wait.peer, query);
    if (now_ - watch(task).stalled_since >= first_query) {
      for (uint32_t distance = 1; distance < context.size(); distance *= 2) {
        post(*context.members[(context.rank + distance) % context.size()], query);
      }
    }
    if (wants_room) ask_for_room(query);
  }

  std::optional<Duration> expired;
  for (Task* queued = &task; queued != nullptr; queued = queued->next) {
    if (has_expired(*queued)) expired = queued->timeout;
  }
  if (const auto failure = review_stall(task, waits, expired)) break_group(context, *failure, true);
}

bool Supervisor::review_dispute(Task& task) {
  Context& context = *task.context;
  const std::pair key{context.id, task.sequence};
  if (!task.disputed && !statements_.contains(key)) return false;
  task.disputed = true;
  Operation::Watch& state = watch(task);
  if (state.disputed_since == Time{}) {
    state.disputed_since = now_;
    tell_group(context, {.fields = {.context = context.id,
                                    .sequence = task.sequence,
                                    .type = Note::Type::statement},
                         .text = describe(task)});
  }
  Testimony calls{{context.rank, describe(task)}};
  for (const auto& [peer, call] : statements_[key]) {
    if (const uint32_t rank = context.rank_of(peer); rank < context.size()) calls[rank] = call;
  }
  if (calls.size() < context.size() && now_ < state.disputed_since + statement_patience) {
    wake_by(state.disputed_since + statement_patience);
  } else {
    statements_.erase(key);
    executor_.fail_first(context, mismatch(context, task.sequence, calls));
  }
  return true;
}

void Supervisor::review_transfer(Transfer& transfer) {
  Context& context = *transfer.context;
  const Wait wait = Messages::wait_of(transfer);
  const bool due = query_is_due(transfer, wait.what == Wait::For::room);
  std::vector<Wait> waits;
  std::optional<Failure> failure;
  std::vector<uint32_t> departed;
  for (const uint32_t rank : partners(transfer)) {
    Peer& peer = *context.members[rank];
    waits.push_back({&peer, wait.what});
    // Draining may end this very transfer.
    if ((due || peer.gone) && hub_.drain(peer, true)) {
      wake_by(now_);
      return;
    }
    if (review_own_fault(transfer, peer)) return;
    if (auto lost_peer = loss(transfer, waits.back())) {
      failure = std::move(lost_peer);
      departed.push_back(rank);
    } else if (due &&
               std::ranges::count(queried_, decltype(queried_)::value_type{&context, &peer}) == 0) {
      queried_.emplace_back(&context, &peer);
      const Note query{.fields = {.context = context.id}};
      post(peer, query);
      if (wait.what == Wait::For::room) ask_for_room(query);
    }
  }
  if (transfer.peer == nullptr && report_deaths(transfer, departed)) return;
  if (failure && departed.size() == waits.size()) {
    if (departed.size() > 1) failure = lost(context, call_of(transfer), departed, closed);
    messages_.fail(transfer, *failure);
    return;
  }
  const auto expired = has_expired(transfer) ? std::optional(transfer.timeout) : std::nullopt;
  if (const auto late = review_stall(transfer, waits, expired)) cancel(transfer, *late);
}

// Fails a receive from any rank if one has died that no earlier such receive has heard of.
bool Supervisor::report_deaths(Transfer& receive, const std::vector<uint32_t>& departed) {
  Context& context = *receive.context;
  std::vector<uint32_t> dead;
  for (const uint32_t rank : departed) {
    const Peer* peer = context.members[rank];
    if (peer->gone && !peer->left && std::ranges::count(context.deaths_reported, peer) == 0) {
      context.deaths_reported.push_back(peer);
      dead.push_back(rank);
    }
  }
  if (dead.empty()) return false;
  messages_.fail(receive,
                 lost(context, call_of(receive), dead, fate_of(*context.members[dead[0]])));
  return true;
}

// Breaks the group if it is this rank that lacks the means to link to the peer.
bool Supervisor::review_own_fault(const Operation& operation, const Peer& peer) {
  if (peer.link != nullptr || peer.gone) return false;
  std::string what = peer.own_fault;
  if (what.empty() && hub_.switchboard->lacks_descriptors()) {
    what = "has run out of file descriptors (see `ulimit -n`)";
  }
  if (what.empty()) return false;
  hub_.switchboard->release_spare_descriptors();
  Context& context = *operation.context;
  break_group(context, lost(context, call_of(operation), {context.rank}, what), true);
  return true;
}

// The failure, if what the operation waits for can no longer come.
std::optional<Failure> Supervisor::loss(Operation& operation, Wait wait) {
  const Peer& peer = *wait.peer;
  const Link* link = peer.link.get();
  const bool severed = link != nullptr && link->severed();
  std::string what;
  if (!peer.fault.empty()) {
    what = fate_of(peer);
  } else if (link != nullptr && !link->fault().empty()) {
    what = "cannot be used: " + link->fault();
  } else if (closed_on(operation, peer)) {
    what = closed;
  } else if (peer.gone && (link == nullptr || severed || wait.what != Wait::For::frame)) {
    what = exited;
  } else if (severed) {
    // If it left because of a failure, its note on that is under way and names the real culprit.
    Time& since = watch(operation).severed_since;
    if (since == Time{}) {
      since = now_;
      post(peer, {.fields = {.context = operation.context->id}});
    }
    wake_by(since + severed_patience);
    if (now_ >= since + severed_patience) what = "exited, or its connection was cut";
  }
  if (what.empty()) return std::nullopt;
  const Context& context = *operation.context;
  return lost(context, call_of(operation), {context.rank_of(&peer)}, what);
}

std::optional<Failure> Supervisor::review_stall(Operation& operation,
                                                const std::vector<Wait>& waits,
                                                std::optional<Duration> expired) {
  Operation::Watch& state = watch(operation);
  const Context& context = *operation.context;
  if (state.roll_call) {
    const RollCall& roll_call = *state.roll_call;
    const bool all_heard = std::ranges::all_of(roll_call.asked, [&](uint32_t rank) {
      const Peer* peer = context.members[rank];
      return peer->gone || rank == context.rank || roll_call.answers.contains(peer);
    });
    if (!all_heard && now_ < roll_call.began + roll_call_patience) {
      wake_by(roll_call.began + roll_call_patience);
      return std::nullopt;
    }
    wake_by(now_);
    return end_roll_call(operation, *std::exchange(state.roll_call, nullptr), waits);
  }

  const Time warn_at = state.stalled_since + std::min(operation.timeout / 4, latest_warning);
  const bool may_warn = !state.warned && is_timed(operation);
  const auto deaths = static_cast<size_t>(std::ranges::count_if(context.members, &Peer::gone));
  const bool new_deaths = is_task(operation) && deaths > state.deaths_weighed;
  if (may_warn) wake_by(warn_at);
  if (new_deaths) wake_by(state.stalled_since + weigh_deaths_after);
  if (expired) {
    begin_roll_call(operation, Reason::timeout, *expired);
  } else if (new_deaths && now_ >= state.stalled_since + weigh_deaths_after) {
    state.deaths_weighed = deaths;
    begin_roll_call(operation, Reason::death, {});
  } else if (may_warn && now_ >= warn_at) {
    state.warned = true;
    begin_roll_call(operation, Reason::warning, {});
  }
  return std::nullopt;
}

void Supervisor::begin_roll_call(Operation& operation, Reason reason, Duration limit) {
  const Context& context = *operation.context;
  auto roll_call = std::make_shared<RollCall>(
      RollCall{++roll_call_count_, reason, now_, limit, partners(operation), {}, {}});
  for (const uint32_t rank : roll_call->asked) {
    const Peer& peer = *context.members[rank];
    if (peer.gone) roll_call->dead.push_back(rank);
    post(peer, {.fields = {.context = context.id, .roll_call = roll_call->number}});
  }
  std::erase_if(roll_calls_, [](const auto& earlier) { return earlier.expired(); });
  roll_calls_.push_back(roll_call);
  operation.watch->roll_call = std::move(roll_call);
  wake_by(now_);
}

std::optional<Failure> Supervisor::end_roll_call(Operation& operation, const RollCall& roll_call,
                                                 const std::vector<Wait>& waits) {
  const Context& context = *operation.context;
  Testimony culprits;
  Testimony held_up;  // in an earlier call, and so to blame only if nobody else is
  bool anyone_absent = false;
  for (const uint32_t rank : roll_call.asked) {
    const Peer& peer = *context.members[rank];
    const auto answer = roll_call.answers.find(&peer);
    if (peer.gone || rank == context.rank) continue;
    if (answer == roll_call.answers.end()) {
      const int obstacle = hub_.switchboard->obstacle(peer.number);
      culprits[rank] = "is unresponsive" + peer.address + ": " +
                       (obstacle != 0 ? std::generic_category().message(obstacle)
                                      : "stopped, or cut off from the network");
    } else if (!is_task(operation) ||
               !precedes(static_cast<Task&>(operation).sequence, answer->second.issued)) {
      const bool is_held_up = is_task(operation) && answer->second.in_collective;
      (is_held_up ? held_up : culprits)[rank] = "has not arrived; " + answer->second.last_call;
      anyone_absent = true;
    }
  }
  // No rank can finish a collective before all have begun it, so the dead did not do their part.
  if (is_task(operation) && anyone_absent && !roll_call.dead.empty()) {
    return lost(context, call_of(operation), roll_call.dead,
                fate_of(*context.members[roll_call.dead.front()]));
  }
  if (culprits.empty()) culprits = std::move(held_up);
  if (culprits.empty()) {
    for (const Wait& wait : waits)
      culprits[context.rank_of(wait.peer)] = "is still being waited for";
  }
  if (roll_call.reason == Reason::timeout) {
    return timed_out(context, call_of(operation), roll_call.limit, culprits);
  }
  if (roll_call.reason == Reason::warning) {
    const Duration waited = roll_call.began - operation.watch->since;
    warnings.push_back(long_wait(context, call_of(operation), waited, culprits));
  }
  return std::nullopt;
}

}  // namespace plait
