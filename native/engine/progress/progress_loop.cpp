#include "engine/progress/progress_loop.hpp"

#include <poll.h>
#include <sched.h>

#include <algorithm>

#include "engine/progress/wait_policy.hpp"

namespace plait {
namespace {

using namespace std::chrono_literals;

// Up to this size a call is over before giving way to other threads could pay.
constexpr size_t small_call_bytes = size_t{64} << 10;
constexpr int inline_passes = 512;
constexpr Duration review_gap = 10ms;
constexpr Duration interrupt_check_gap = 100ms;  // a signal that ends a sleep is seen at once

bool is_small(const Operation& operation) { return operation.bytes() <= small_call_bytes; }

// The same on all ranks.
uint64_t mark_of(const CollectiveOp& operation) {
  return operation.communicator().id() + operation.number();
}

}  // namespace

ProgressLoop::ProgressLoop(Engine::Setup setup, ControlPlane& control, CpuSharing sharing)
    : sharing_(sharing), engine_(std::move(setup), control, passive_waiters_) {}

bool ProgressLoop::stop(Caller& caller) {
  lock(&caller);
  const bool was_stopped = std::exchange(is_stopped_, true);
  wake_sleepers();
  mutex_.unlock();
  if (!was_stopped) progress_thread_.stop();
  return !was_stopped;
}

void ProgressLoop::shut_down() {
  const MutexLock held(mutex_);
  engine_.shut_down();
  doorbell_ = Doorbell(Fd{});
}

void ProgressLoop::update(Caller* caller, Communicator* at_stake,
                          const std::function<void(Engine&)>& change) {
  lock(caller);
  const MutexLock held(mutex_, std::adopt_lock);
  try {
    change(engine_);
    after_change();
  } catch (const std::exception&) {
    recover(at_stake);
  }
}

void ProgressLoop::recover(Communicator* at_stake) noexcept {
  engine_.recover_from_exception(at_stake);
  engine_.wake_neighbours();
  wake_sleepers();
}

// A mutex is not fair, and a waiter that spins would win it back every time.
void ProgressLoop::let_others_in() {
  mutex_.unlock();
  for (int tries = 0; contenders_.load(std::memory_order_relaxed) > 0 && tries < 1000; ++tries) {
    sched_yield();
  }
  lock(nullptr);
}

bool ProgressLoop::progress() {
  const bool moved = engine_.progress();
  if (moved) wake_sleepers();
  return moved;
}

// What they wait for may have come, or be something else now.
void ProgressLoop::wake_sleepers() {
  if (is_polling_ && !std::exchange(is_poller_woken_, true)) doorbell_.ring();
  if (followers_ > 0) poller_woke_.notify_all();
}

void ProgressLoop::after_change() {
  engine_.wake_neighbours();
  wake_sleepers();
  hand_over(true);
}

// Leaves the work to the progress thread, unless a waiter is at it.
void ProgressLoop::hand_over(bool is_urgent) {
  using Urgency = ProgressThread::Urgency;
  if (waiters_ > 0 || is_stopped_ || !engine_.has_work()) return;
  const bool peers_wait =
      engine_.has_messages() || engine_.has_backlog() || engine_.collectives().has_more_to_send();
  progress_thread_.request(is_urgent    ? Urgency::at_once
                           : peers_wait ? Urgency::soon
                                        : Urgency::eventually);
}

bool ProgressLoop::is_core_wanted() {
  ShmTransport* shared_memory = engine_.shared_memory();
  return sharing_.is_crowded && (shared_memory == nullptr || shared_memory->core_is_wanted());
}

// Ranks on the same core are told what this one waits for, so that they need not yield back in
// vain.
void ProgressLoop::yield() {
  ShmTransport* shared_memory = engine_.shared_memory();
  const auto busy = engine_.collectives().busy();
  if (shared_memory != nullptr && busy.size() == 1 && !engine_.has_messages()) {
    shared_memory->set_yielded_in(mark_of(*busy.front()->first()));
    const Link* awaited = nullptr;
    int waiting_lanes = 0;
    for (const LaneState& lane : busy.front()->run().lanes()) {
      if (lane.wait.peer == nullptr) continue;
      const bool for_one_frame = ++waiting_lanes == 1 && lane.wait.what == Wait::For::frame;
      awaited = for_one_frame ? lane.wait.peer->link() : nullptr;
    }
    shared_memory->set_awaited(awaited);
  }
  mutex_.unlock();
  sched_yield();
  lock(nullptr);
  if (engine_.shared_memory() != nullptr) engine_.shared_memory()->set_awaited(nullptr);
}

// Returns whether a signal ended it.
bool ProgressLoop::sleep(Time until) {
  if (is_polling_) {
    ++followers_;
    poller_woke_.wait_until(mutex_, until);
    --followers_;
    return false;
  }
  bool is_signalled = false;
  if (engine_.shared_memory() != nullptr) engine_.shared_memory()->set_asleep(true);
  if (!progress()) {
    std::vector<pollfd> polled{{doorbell_.fd(), POLLIN, 0}};
    until = std::min(until, engine_.take_poll_requests(polled));
    const auto left = std::chrono::nanoseconds(std::max(until - Clock::now(), Duration{}));
    const timespec limit{left / 1s, (left % 1s).count()};
    is_polling_ = true;
    is_poller_woken_ = false;
    mutex_.unlock();
    is_signalled = ppoll(polled.data(), polled.size(), &limit, nullptr) < 0;
    lock(nullptr);
    if (polled[0].revents != 0) doorbell_.clear();
    is_polling_ = false;
    wake_sleepers();
  }
  if (engine_.shared_memory() != nullptr) engine_.shared_memory()->set_asleep(false);
  return is_signalled;
}

bool ProgressLoop::check_interrupt(Caller& caller) {
  const std::vector<std::string> warnings = engine_.take_warnings();
  mutex_.unlock();
  const bool is_interrupted = caller.is_interrupted(warnings);
  lock(nullptr);
  return is_interrupted;
}

// Without a caller this is the progress thread, which also stops when a waiter takes over.
template <class Done>
ProgressLoop::Outcome ProgressLoop::drive(Caller* caller, Time deadline, const Done& is_done) {
  WaitPolicy policy(caller == nullptr || sharing_.is_throttled, caller_woke_at_);
  Time reviewed;
  Time checked;
  while (true) {
    const bool moved = progress();
    if (is_done(engine_) || (caller == nullptr && (waiters_ > 0 || is_stopped_)))
      return Outcome::done;
    const bool core_is_wanted = !moved && is_core_wanted();
    const bool needs_decision = policy.needs_decision(moved, core_is_wanted);
    if (contenders_.load(std::memory_order_relaxed) > 0) {
      if (caller != nullptr) caller->before_blocking();
      let_others_in();
      continue;
    }
    if (!needs_decision) continue;

    if (caller != nullptr) caller->before_blocking();
    const Time now = Clock::now();
    if (checked == Time{}) reviewed = checked = now;
    if (now >= deadline) return Outcome::out_of_time;
    const bool has_a_core_each = !sharing_.is_crowded && engine_.is_on_one_host();
    const auto busy = engine_.collectives().busy();
    const WaitPolicy::Action action = policy.decide(now, core_is_wanted, [&] {
      return has_a_core_each &&
             std::ranges::any_of(busy, [](auto* queue) { return queue->run().slice() > 0; });
    });

    Time wake_at =
        std::min(deadline, caller != nullptr ? checked + interrupt_check_gap : Time::max());
    if (action == WaitPolicy::Action::sleep || now - reviewed >= review_gap) {
      wake_at = std::min(wake_at, engine_.review(reviewed = now));
      engine_.wake_neighbours();
      if (wake_at <= now) wake_sleepers();
      if (is_done(engine_)) return Outcome::done;
    }
    if (action == WaitPolicy::Action::sleep) {
      if (wake_at > now && sleep(wake_at)) checked = now - interrupt_check_gap;
      if (caller != nullptr) caller_woke_at_ = Clock::now();
    } else if (action == WaitPolicy::Action::yield) {
      yield();
    }
    if (caller != nullptr && now - checked >= interrupt_check_gap) {
      checked = now;
      if (check_interrupt(*caller)) return Outcome::interrupted;
    }
  }
}

template <class Done>
ProgressLoop::Outcome ProgressLoop::drive_as_waiter(Caller& caller, Time deadline,
                                                    const Done& is_done) {
  ++waiters_;
  progress_thread_.cancel_request();
  wake_sleepers();
  Outcome outcome = Outcome::done;  // also after an exception, which fails all that is in flight
  try {
    outcome = drive(&caller, deadline, is_done);
  } catch (const std::exception&) {
    recover(nullptr);
  }
  --waiters_;
  try {
    hand_over(!engine_.collectives().busy().empty() || engine_.has_backlog());
  } catch (const std::exception&) {
    recover(nullptr);
  }
  return outcome;
}

void ProgressLoop::drive_unattended() {
  lock(nullptr);
  const MutexLock held(mutex_, std::adopt_lock);
  if (waiters_ > 0 || is_stopped_ || !engine_.has_work()) return;
  try {
    drive(nullptr, Time::max(), [](const Engine& engine) { return !engine.has_work(); });
  } catch (const std::exception&) {
    recover(nullptr);
  }
}

// These return whether the operation may still be in flight.
inline bool ProgressLoop::start(Group& group, CollectiveOp& operation) {
  const bool is_alone = !engine_.has_work();
  if (!engine_.start(group, operation)) [[unlikely]] {
    after_change();
    return false;
  }
  ShmTransport* shared_memory = engine_.shared_memory();
  if (!is_alone || shared_memory == nullptr) return true;
  int passes = operation.is_async() ? 1 : inline_passes;
  // Once the ranks on this core have all arrived, yielding to them would gain nothing.
  if (sharing_.is_crowded && passes > 1) {
    passes = shared_memory->core_has_reached(mark_of(operation)) ? inline_passes / 4 : 1;
  }
  if (!engine_.try_inline(group, passes)) return true;
  shared_memory->wake_neighbours();
  return false;
}

inline bool ProgressLoop::start(Group& group, MessageOp& operation) {
  return engine_.start(group, operation);
}

template <class AnyOperation>
bool ProgressLoop::run_any(Group& group, AnyOperation& operation, Caller& caller) {
  if (!is_small(operation) && !operation.is_async()) caller.before_blocking();
  lock(&caller);
  const MutexLock held(mutex_, std::adopt_lock);
  Communicator& communicator = group.communicator();
  bool is_interrupted = false;
  try {
    if (!start(group, operation)) return true;
    if (operation.is_async()) {
      if (is_small(operation) || is_point_to_point(operation.call().kind)) progress();
      wake_sleepers();
      hand_over(!is_small(operation));
      return true;
    }
    const auto is_done = [&](const Engine& /*engine*/) { return operation.is_done(); };
    is_interrupted = drive_as_waiter(caller, Time::max(), is_done) == Outcome::interrupted;
    if (!operation.is_done()) {
      engine_.cancel(operation,
                     blame(communicator, nullptr, Cause::interrupted, {communicator.rank()}));
      after_change();
    }
  } catch (const std::exception&) {
    recover(&communicator);
    if (!operation.is_done()) engine_.fail_unstarted(operation);
  }
  return !is_interrupted;
}

bool ProgressLoop::run(Group& group, CollectiveOp& operation, Caller& caller) {
  return run_any(group, operation, caller);
}

bool ProgressLoop::run(Group& group, MessageOp& operation, Caller& caller) {
  return run_any(group, operation, caller);
}

ProgressLoop::Outcome ProgressLoop::wait(Operation& operation, Time deadline, Caller& caller) {
  if (!is_small(operation)) caller.before_blocking();
  lock(&caller);
  const MutexLock held(mutex_, std::adopt_lock);
  if (operation.is_done()) return Outcome::done;
  operation.add_waiter();
  const Outcome outcome = drive_as_waiter(
      caller, deadline, [&](const Engine& /*engine*/) { return operation.is_done(); });
  operation.remove_waiter();
  return outcome;
}

ProgressLoop::Outcome ProgressLoop::wait_until(const std::function<bool(Engine&)>& is_done,
                                               Time deadline, Caller& caller) {
  lock(&caller);
  const MutexLock held(mutex_, std::adopt_lock);
  return drive_as_waiter(caller, deadline, is_done);
}

void ProgressLoop::wait_passively(Operation& operation, Time deadline, Caller& caller) {
  caller.before_blocking();
  std::vector<std::string> warnings;
  const bool is_first = access(&caller, [&](Engine& engine) {
    if (operation.is_done()) return false;
    warnings = engine.take_warnings();
    return Completions::add_passive_waiter(operation);
  });
  if (is_first) update(&caller, nullptr, [&](Engine& /*engine*/) { operation.add_waiter(); });
  if (warnings.empty() || !caller.is_interrupted(warnings))
    passive_waiters_.wait(operation, deadline);
}

void ProgressLoop::poll() {
  if (!mutex_.try_lock()) return;
  const MutexLock held(mutex_, std::adopt_lock);
  try {
    if (engine_.has_work()) progress();
  } catch (const std::exception&) {
    recover(nullptr);
  }
}

}  // namespace plait
