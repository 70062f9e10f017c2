// Running operations and waiting for them: spin, then yield, then sleep.
#include <poll.h>
#include <sched.h>

#include <algorithm>

#include "engine/endpoint.hpp"
#include "engine/multicast.hpp"

namespace plait {
namespace {

using namespace std::chrono_literals;

// Up to this size a call is over before giving way to other threads could pay.
constexpr size_t brief_bytes = size_t{64} << 10;
constexpr int sprint_passes = 512;
constexpr unsigned passes_between_clock_reads = 32;
constexpr Duration yield_after = 30us;
constexpr Duration sleep_after = 2ms;
// On a busy hypervisor an idle core takes milliseconds to wake. The rank that woke it may be asleep
// by then, and the two would take turns at it. So one that slept lately has more patience.
constexpr Duration sleep_again_after = 6ms;
constexpr Duration lately = 20ms;
// A neighbour that stalls between two slices has only lost its core, and is soon back.
constexpr Duration sleep_amid_slices_after = 20ms;
// The progress thread shares its core with the application, and a throttled rank its CPU quota.
constexpr Duration frugal_sleep_after = 30us;
constexpr Duration review_gap = 10ms;
constexpr Duration interrupt_check_gap = 100ms;  // a signal that ends a sleep is seen at once
// Each waking takes a core from the application, so naps are short only while peers may need it.
constexpr Duration short_nap = 1ms;
constexpr Duration long_nap = 20ms;
constexpr int naps_after_work = 50;

size_t bytes_of(const Operation& operation) {
  if (operation.call.kind >= Kind::send)
    return static_cast<const Transfer&>(operation).buffer.bytes();
  return static_cast<const Task&>(operation).longest_buffer();
}

uint64_t mark_of(const Task& task) { return task.context->id + task.sequence; }

}  // namespace

Endpoint::Lock Endpoint::acquire(Caller* caller) {
  Lock lock(mutex_, std::try_to_lock);
  if (!lock) [[unlikely]] {
    if (caller != nullptr) caller->before_blocking();
    ++contenders_;
    lock.lock();
    --contenders_;
  }
  return lock;
}

// A mutex is not fair, and a waiter that spins would win it back every time.
void Endpoint::let_others_in(Lock& lock) {
  lock.unlock();
  for (int tries = 0; contenders_.load(std::memory_order_relaxed) > 0 && tries < 1000; ++tries) {
    sched_yield();
  }
  lock = acquire(nullptr);
}

bool Endpoint::progress() {
  bool moved = !hub_.backlogged.empty() && hub_.flush();
  moved = executor_.progress() || moved;
  // While collectives move, their frames are left to them and not set aside in search of messages.
  if (messages_.active() && (!moved || ++passes_without_messages_ % 16 == 0)) {
    moved = messages_.progress() || moved;
  }
  if (shared_memory_) shared_memory_->wake_neighbours();
  if (moved && (polling_ || followers_ > 0)) rouse();
  return moved;
}

// What the sleepers wait for may have come, or be something else now.
void Endpoint::rouse() {
  if (polling_ && !std::exchange(poller_roused_, true)) doorbell_.ring();
  if (followers_ > 0) poller_woke_.notify_all();
}

void Endpoint::after_change() {
  if (shared_memory_) shared_memory_->wake_neighbours();
  rouse();
  hand_over(true);
}

void Endpoint::yield(Lock& lock) {
  const Link* awaited = nullptr;
  if (executor_.busy().size() == 1 && !messages_.active()) {
    if (shared_memory_) shared_memory_->set_yielded_in(mark_of(*executor_.busy().front()->first));
    int waiting_lanes = 0;
    for (const auto& lane : executor_.busy().front()->cursor.lanes) {
      if (lane.wait.peer == nullptr) continue;
      const bool for_frame = ++waiting_lanes == 1 && lane.wait.what == Wait::For::frame;
      awaited = for_frame ? lane.wait.peer->link.get() : nullptr;
    }
  }
  if (shared_memory_) shared_memory_->set_awaited(awaited);
  lock.unlock();
  sched_yield();
  lock = acquire(nullptr);
  if (shared_memory_) shared_memory_->set_awaited(nullptr);
}

bool Endpoint::is_amid_slices() const {
  const bool is_one_host = neighbours_.size() == hub_.peers.size();
  return is_one_host && !crowded_ && std::ranges::any_of(executor_.busy(), [](const Context* busy) {
           return busy->cursor.slice > 0;
         });
}

// Returns whether a signal ended it.
bool Endpoint::sleep(Lock& lock, Time until) {
  if (polling_) {
    ++followers_;
    poller_woke_.wait_until(lock, until);
    --followers_;
    return false;
  }
  bool signalled = false;
  const uint64_t finished_before = hub_.operations_finished;
  const uint64_t set_aside_before = hub_.frames_set_aside;  // a lane may have looked too early
  if (shared_memory_) shared_memory_->set_asleep(true);
  if (!progress() && hub_.operations_finished == finished_before &&
      hub_.frames_set_aside == set_aside_before) {
    std::vector<pollfd> polled{{doorbell_.fd(), POLLIN, 0}};
    for (const Peer& peer : hub_.peers) {
      if (peer.link == nullptr) continue;
      if (const auto interest = peer.link->take_interest()) polled.push_back(*interest);
    }
    for (const Context* context : executor_.busy()) {
      if (!context->first->program->multicasts() || context->first->disputed) continue;
      polled.push_back(context->multicast->interest());
      until = std::min(until, context->multicast->wake_at());
    }
    const auto patience = std::chrono::nanoseconds(std::max(until - Clock::now(), Duration{}));
    const timespec limit{patience / 1s, (patience % 1s).count()};
    polling_ = true;
    poller_roused_ = false;
    lock.unlock();
    signalled = ppoll(polled.data(), polled.size(), &limit, nullptr) < 0;
    lock = acquire(nullptr);
    if (polled[0].revents != 0) doorbell_.clear();
    polling_ = false;
    rouse();
  }
  if (shared_memory_) shared_memory_->set_asleep(false);
  return signalled;
}

// Without a caller, this is the progress thread.
template <class Done>
Endpoint::Outcome Endpoint::drive(Lock& lock, Caller* caller, Time deadline, const Done& done) {
  const bool is_frugal = caller == nullptr || throttled_;
  Duration patience = is_frugal ? frugal_sleep_after : sleep_after;
  Time idle_since;
  Time reviewed;
  Time checked;
  bool moved_lately = true;
  bool spun = false;
  for (unsigned pass = 1;; ++pass) {
    const bool moved = progress();
    if (done()) return Outcome::done;
    moved_lately = moved_lately || moved;
    if (contenders_.load(std::memory_order_relaxed) > 0) {
      if (caller != nullptr) caller->before_blocking();
      let_others_in(lock);
      continue;
    }
    const bool core_is_wanted =
        !moved && crowded_ && (shared_memory_ == nullptr || shared_memory_->core_is_wanted());
    if (!core_is_wanted && (!spun || moved) && pass % passes_between_clock_reads != 0) continue;

    if (caller != nullptr) caller->before_blocking();
    const Time now = Clock::now();
    if (checked == Time{}) {
      reviewed = checked = now;
      if (!is_frugal && now - caller_woke_at_ < lately) patience = sleep_again_after;
    }
    if (std::exchange(moved_lately, false)) idle_since = now;
    if (now >= deadline) return Outcome::out_of_time;
    spun = now - idle_since >= yield_after;
    const bool tired =
        now - idle_since >= patience &&
        (caller == nullptr || now - idle_since >= sleep_amid_slices_after || !is_amid_slices());

    Time wake_at =
        std::min(deadline, caller != nullptr ? checked + interrupt_check_gap : Time::max());
    if (tired || now - reviewed >= review_gap) {
      wake_at = std::min(wake_at, supervisor_.review(reviewed = now));
      if (shared_memory_) shared_memory_->wake_neighbours();
      if (wake_at <= now) rouse();
      if (done()) return Outcome::done;
    }
    if (tired) {
      if (wake_at > now && sleep(lock, wake_at)) checked = now - interrupt_check_gap;
      if (caller != nullptr) caller_woke_at_ = Clock::now();
    } else if (core_is_wanted || spun) {
      yield(lock);
    }
    if (caller != nullptr && now - checked >= interrupt_check_gap) {
      checked = now;
      const std::vector<std::string> warnings = std::exchange(supervisor_.warnings, {});
      lock.unlock();
      const bool interrupted = caller->is_interrupted(warnings);
      lock = acquire(nullptr);
      if (interrupted) return Outcome::interrupted;
    }
  }
}

template <class Done>
Endpoint::Outcome Endpoint::attend(Lock& lock, Caller& caller, Time deadline, const Done& done) {
  ++waiters_;
  unattended_.store(false, std::memory_order_relaxed);
  if (polling_ || followers_ > 0) rouse();
  Outcome outcome = Outcome::out_of_time;
  guarded(lock, [&] { outcome = drive(lock, &caller, deadline, done); });
  --waiters_;
  if (has_work()) {
    guarded(lock, [&] { hand_over(!executor_.busy().empty() || !hub_.backlogged.empty()); });
  }
  return outcome;
}

Endpoint::Outcome Endpoint::drive_until(Lock& lock, Caller& caller, Time deadline,
                                        const std::function<bool()>& done) {
  return attend(lock, caller, deadline, done);
}

// The order of the two calls is a matter of chance, and may be another on the next rank.
void Endpoint::break_for_concurrent_call(Task& task) {
  Context& context = *task.context;
  const Failure failure =
      lost(context, "", {context.rank},
           "began a collective while another thread, or the code that a signal interrupted, was "
           "blocked in one on the same group; give each thread a subgroup of its own");
  supervisor_.break_group(context, failure, true);
  hub_.finish(task, Failure{Failure::Type::usage, failure.message, failure.ranks});
  after_change();
}

// Returns whether the caller has to wait for the operation.
inline bool Endpoint::start(Operation& operation, bool brief) {
  Context& context = *operation.context;
  if (hub_.trace) operation.traced_since = Clock::now();
  if (context.closing || context.broken) [[unlikely]] {
    hub_.finish(operation, context.closing ? closed_group() : context.broken);
    return false;
  }
  ++context.calls;
  supervisor_.record(operation);
  if (operation.call.kind < Kind::send) {
    auto& task = static_cast<Task&>(operation);
    if (context.first != nullptr && !context.last->detached) [[unlikely]] {
      break_for_concurrent_call(task);
      return false;
    }
    context.last_algorithm = operation.call.algorithm;
    const bool alone = !has_work();
    executor_.enqueue(task);
    // Once the ranks on this core have all arrived, yielding to them would gain nothing.
    const auto passes = [&] {
      if (task.detached) return 1;
      if (!crowded_) return sprint_passes;
      return shared_memory_->core_has_reached(mark_of(task)) ? sprint_passes / 4 : 1;
    };
    if (alone && shared_memory_ && executor_.sprint(task, passes())) {
      shared_memory_->wake_neighbours();
      return false;
    }
  } else {
    messages_.start(static_cast<Transfer&>(operation));
  }

  if (!operation.detached) return true;
  if (brief || operation.call.kind >= Kind::send) progress();
  rouse();
  hand_over(!brief);
  return false;
}

bool Endpoint::run(Operation& operation, Caller& caller) {
  const bool brief = bytes_of(operation) <= brief_bytes;
  if (!brief && !operation.detached) caller.before_blocking();
  Lock lock = acquire(&caller);
  Context& context = *operation.context;
  const auto done = [&] { return operation.done.load(std::memory_order_relaxed); };
  try {
    if (!start(operation, brief)) return true;
  } catch (const std::exception&) {
    break_busy_groups(&context);
    if (!done()) hub_.finish(operation, context.broken);
    return true;
  }
  if (attend(lock, caller, Time::max(), done) != Outcome::interrupted) return true;
  if (!done()) {
    guarded(lock, [&] {
      supervisor_.cancel(operation, lost(context, "", {context.rank}, "was interrupted in a call"));
      after_change();
    });
  }
  return false;
}

Endpoint::Outcome Endpoint::wait(Operation& operation, std::optional<Duration> limit,
                                 Caller& caller) {
  if (bytes_of(operation) > brief_bytes) caller.before_blocking();
  Lock lock = acquire(&caller);
  const auto done = [&] { return operation.done.load(std::memory_order_relaxed); };
  if (done()) return Outcome::done;
  Supervisor::add_waiter(operation);
  const Outcome outcome = attend(lock, caller, limit ? Clock::now() + *limit : Time::max(), done);
  --operation.waiters;
  return done() ? Outcome::done : outcome;
}

void Endpoint::start_timeout(Operation& operation, Caller& caller) {
  const Lock lock = acquire(&caller);
  Supervisor::add_waiter(operation);
}

void Endpoint::doze(Operation& operation, Duration limit, Caller& caller) {
  caller.before_blocking();
  std::vector<std::string> warnings;
  {
    Lock lock = acquire(&caller);
    if (operation.done) return;
    if (!std::exchange(operation.dozed_on, true)) {
      Supervisor::add_waiter(operation);
      guarded(lock, [&] { after_change(); });
    }
    warnings = std::exchange(supervisor_.warnings, {});
  }
  if (!warnings.empty() && caller.is_interrupted(warnings)) return;
  Lock lock(hub_.doze_mutex);
  hub_.dozers.wait_for(lock, limit, [&] { return operation.done.load(); });
}

void Endpoint::poll() {
  if (Lock lock(mutex_, std::try_to_lock); lock && has_work()) guarded(lock, [&] { progress(); });
}

// A thread that naps finds the work by itself, which spares a small call the wake-up.
void Endpoint::hand_over(bool urgent) {
  if (waiters_ > 0 || closed_ || !has_work()) return;
  const bool is_owed = messages_.active() || !hub_.backlogged.empty() || executor_.owes_peers();
  const Duration tolerated = urgent ? Duration{} : is_owed ? short_nap : long_nap;
  if (tolerated == short_nap) wants_short_naps_ = true;
  unattended_ = true;
  if (!progress_thread_.joinable()) {
    progress_thread_ = start_thread("plait-progress", [this] { run_progress_thread(); });
  } else if (nap_.load() > tolerated) {
    {
      const std::scoped_lock nap_lock(nap_mutex_);
    }
    nap_ended_.notify_one();
  }
}

void Endpoint::run_progress_thread() {
  int naps_left = 0;
  int short_naps_left = 0;
  while (!stopping_) {
    if (unattended_.exchange(false)) {
      Lock lock = acquire(nullptr);
      const auto relieved = [this] { return waiters_ > 0 || stopping_ || !has_work(); };
      if (!relieved()) guarded(lock, [&] { drive(lock, nullptr, Time::max(), relieved); });
      naps_left = naps_after_work;
    }
    if (wants_short_naps_.exchange(false)) short_naps_left = naps_after_work;
    Lock nap_lock(nap_mutex_);
    nap_ = short_naps_left > 0 ? short_nap : naps_left > 0 ? long_nap : Duration::max();
    if (unattended_ || stopping_) continue;
    if (nap_.load() == Duration::max()) {
      nap_ended_.wait(nap_lock);
      naps_left = naps_after_work;
    } else {
      --(short_naps_left > 0 ? short_naps_left : naps_left);
      nap_ended_.wait_for(nap_lock, nap_.load());
    }
  }
}

}  // namespace plait
