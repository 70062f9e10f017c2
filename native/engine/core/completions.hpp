// Marks operations as started and as done, and wakes the threads that wait for them passively.
#pragma once

#include <sys/eventfd.h>

#include "engine/core/operation.hpp"
#include "engine/core/trace.hpp"
#include "system/mutex.hpp"

namespace plait {

// For threads that sleep until an operation is done and leave the work to others. It has a lock of
// its own, so that a woken thread need not wait for the engine's, which a busy thread can hold for
// a whole slice.
class PassiveWaiters {
 public:
  void wait(const Operation& operation, Time deadline) PLAIT_EXCLUDES(mutex_) {
    const MutexLock lock(mutex_);
    while (!operation.is_done() && Clock::now() < deadline) done_.wait_until(mutex_, deadline);
  }
  void notify() PLAIT_EXCLUDES(mutex_) {
    const MutexLock lock(mutex_);
    done_.notify_all();
  }

 private:
  Mutex mutex_;
  ConditionVariable done_;
};

class Completions {
 public:
  // `trace` may be null.
  Completions(PassiveWaiters& passive_waiters, Trace* trace)
      : passive_waiters_(passive_waiters), trace_(trace) {}

  void start(Operation& operation) {
    operation.id_ = ++started_;
    if (trace_ != nullptr) operation.started_at_ = Clock::now();
  }

  // Returns whether it is the operation's first.
  static bool add_passive_waiter(Operation& operation) {
    return !std::exchange(operation.has_passive_waiter_, true);
  }

  // The operation's end is to be counted on this eventfd, or with -1 no longer.
  static void signal_on(Operation& operation, int event_fd) { operation.event_fd_ = event_fd; }

  // Its owner may free the operation as soon as it is done.
  void finish(Operation& operation) {
    if (trace_ != nullptr) [[unlikely]] {
      trace_->add({operation.call(), operation.communicator().id(), operation.started_at_,
                   Clock::now(), Trace::whole_call, 0, 0});
    }
    const bool has_passive_waiter = operation.has_passive_waiter_;
    const int event_fd = operation.event_fd_;
    operation.is_done_.store(true, std::memory_order_release);
    if (has_passive_waiter) passive_waiters_.notify();
    if (event_fd >= 0) eventfd_write(event_fd, 1);
  }

  // The failure is made beforehand, so that nothing can throw once the operation has left its
  // queue.
  void fail(Operation& operation, std::unique_ptr<Failure> failure) {
    operation.failure_ = std::move(failure);
    if (operation.is_async()) operation.communicator().count_failed_request();
    finish(operation);
  }

 private:
  PassiveWaiters& passive_waiters_;
  Trace* trace_;
  uint64_t started_ = 0;
};

}  // namespace plait
