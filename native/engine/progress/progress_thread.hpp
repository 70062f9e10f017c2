// The thread that advances what nobody waits for. It starts when it is first needed.
//
// Waking a thread would cost a small call more than the call itself. So after any work the thread
// wakes by a timer for a while, and finds new work by itself.
#pragma once

#include <atomic>

#include "system/mutex.hpp"

namespace plait {

class ProgressThread {
 public:
  enum class Urgency : uint8_t {
    at_once,
    soon,        // peers wait for this rank's frames
    eventually,  // this rank only has to receive
  };

  explicit ProgressThread(std::function<void()> work) : work_(std::move(work)) {}
  ~ProgressThread() { stop(); }

  // One thread at a time may call this, and none after `stop`.
  void request(Urgency urgency) PLAIT_EXCLUDES(mutex_);
  void cancel_request() { is_requested_.store(false, std::memory_order_relaxed); }
  void stop() PLAIT_EXCLUDES(mutex_);

 private:
  void run() PLAIT_EXCLUDES(mutex_);

  std::function<void()> work_;
  std::atomic<bool> is_requested_ = false;
  std::atomic<bool> wants_short_period_ = false;
  std::atomic<Duration> period_{Duration::max()};  // of the sleep that it is in
  Mutex mutex_;
  ConditionVariable wake_;
  bool is_stopping_ PLAIT_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace plait
