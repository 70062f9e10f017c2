// Owns the engine and its lock, and does the waiting. Any thread that waits advances all
// operations.
//
// Each way in is also the boundary for exceptions: see `Engine::recover_from_exception`.
#pragma once

#include "engine/progress/engine.hpp"
#include "engine/progress/progress_thread.hpp"

namespace plait {

// The application's thread, as the engine needs it.
class Caller {
 public:
  // The call may take a while, so the caller should let go of what other threads need.
  virtual void before_blocking() {}
  // Called now and then during a wait, without the engine's lock. True ends the wait. It must not
  // throw.
  virtual bool is_interrupted(const std::vector<std::string>& /*warnings*/) { return false; }

 protected:
  ~Caller() = default;
};

class ProgressLoop {
 public:
  enum class Outcome : uint8_t { done, out_of_time, interrupted };

  struct CpuSharing {
    bool is_crowded = false;    // ranks outnumber the cores that they may run on
    bool is_throttled = false;  // waiting awake would use up a CPU quota
  };

  ProgressLoop(Engine::Setup setup, ControlPlane& control, CpuSharing sharing);

  // A neighbour rings it to wake this rank.
  [[nodiscard]] int doorbell_fd() const { return doorbell_.fd(); }
  // Stops the progress thread. False if that has been done before.
  bool stop(Caller& caller) PLAIT_EXCLUDES(mutex_);
  // Once no other thread of the engine's is left.
  void shut_down() PLAIT_EXCLUDES(mutex_);

  // Returns use(engine). What that throws is passed on, so it must leave no operation half changed.
  // `caller` is null on the engine's own threads.
  template <class Use>
  auto access(Caller* caller, const Use& use) PLAIT_EXCLUDES(mutex_) {
    lock(caller);
    const MutexLock held(mutex_, std::adopt_lock);
    return use(engine_);
  }
  // Calls change(engine), and has the waiters look again. An exception also breaks `at_stake`.
  void update(Caller* caller, Communicator* at_stake, const std::function<void(Engine&)>& change)
      PLAIT_EXCLUDES(mutex_);

  // These start an operation, and wait for it unless it is asynchronous. False if interrupted.
  bool run(Group& group, CollectiveOp& operation, Caller& caller) PLAIT_EXCLUDES(mutex_);
  bool run(Group& group, MessageOp& operation, Caller& caller) PLAIT_EXCLUDES(mutex_);
  Outcome wait(Operation& operation, Time deadline, Caller& caller) PLAIT_EXCLUDES(mutex_);
  Outcome wait_until(const std::function<bool(Engine&)>& is_done, Time deadline, Caller& caller)
      PLAIT_EXCLUDES(mutex_);
  // Sleeps until an asynchronous operation is done, and leaves the work to other threads.
  void wait_passively(Operation& operation, Time deadline, Caller& caller) PLAIT_EXCLUDES(mutex_);
  // Advances what can be advanced, unless another thread is at it.
  void poll() PLAIT_EXCLUDES(mutex_);

 private:
  void lock(Caller* caller) PLAIT_ACQUIRE(mutex_) {
    if (mutex_.try_lock()) [[likely]] {
      return;
    }
    if (caller != nullptr) caller->before_blocking();
    ++contenders_;
    mutex_.lock();
    --contenders_;
  }

  template <class AnyOperation>
  bool run_any(Group& group, AnyOperation& operation, Caller& caller) PLAIT_EXCLUDES(mutex_);
  bool start(Group& group, CollectiveOp& operation) PLAIT_REQUIRES(mutex_);
  bool start(Group& group, MessageOp& operation) PLAIT_REQUIRES(mutex_);
  template <class Done>
  Outcome drive_as_waiter(Caller& caller, Time deadline, const Done& is_done)
      PLAIT_REQUIRES(mutex_);
  template <class Done>
  Outcome drive(Caller* caller, Time deadline, const Done& is_done) PLAIT_REQUIRES(mutex_);
  void drive_unattended() PLAIT_EXCLUDES(mutex_);
  bool progress() PLAIT_REQUIRES(mutex_);
  bool is_core_wanted() PLAIT_REQUIRES(mutex_);
  bool check_interrupt(Caller& caller) PLAIT_REQUIRES(mutex_);
  void let_others_in() PLAIT_REQUIRES(mutex_);
  void yield() PLAIT_REQUIRES(mutex_);
  bool sleep(Time until) PLAIT_REQUIRES(mutex_);
  void wake_sleepers() PLAIT_REQUIRES(mutex_);
  void after_change() PLAIT_REQUIRES(mutex_);
  void hand_over(bool is_urgent) PLAIT_REQUIRES(mutex_);
  void recover(Communicator* at_stake) noexcept PLAIT_REQUIRES(mutex_);

  const CpuSharing sharing_;
  Doorbell doorbell_;
  PassiveWaiters passive_waiters_;
  std::atomic<int> contenders_ = 0;  // for the lock

  Mutex mutex_;
  Engine engine_ PLAIT_GUARDED_BY(mutex_);
  bool is_stopped_ PLAIT_GUARDED_BY(mutex_) = false;
  int waiters_ PLAIT_GUARDED_BY(mutex_) = 0;
  Time caller_woke_at_ PLAIT_GUARDED_BY(mutex_);
  // Of the threads that sleep, one is in `ppoll`. The others follow it, on the condition variable.
  bool is_polling_ PLAIT_GUARDED_BY(mutex_) = false;
  bool is_poller_woken_ PLAIT_GUARDED_BY(mutex_) = false;
  int followers_ PLAIT_GUARDED_BY(mutex_) = 0;
  ConditionVariable poller_woke_;

  ProgressThread progress_thread_{[this] { drive_unattended(); }};
};

}  // namespace plait
