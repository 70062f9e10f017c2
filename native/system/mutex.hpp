// Locks that clang's thread-safety analysis understands. Other compilers ignore the annotations.
#pragma once

#include <condition_variable>
#include <mutex>

#include "system/system.hpp"

#ifdef __clang__
#define PLAIT_ANNOTATION(x) __attribute__((x))
#else
#define PLAIT_ANNOTATION(x)
#endif

#define PLAIT_GUARDED_BY(mutex) PLAIT_ANNOTATION(guarded_by(mutex))
#define PLAIT_REQUIRES(mutex) PLAIT_ANNOTATION(requires_capability(mutex))
#define PLAIT_EXCLUDES(mutex) PLAIT_ANNOTATION(locks_excluded(mutex))
#define PLAIT_ACQUIRE(...) PLAIT_ANNOTATION(acquire_capability(__VA_ARGS__))
#define PLAIT_RELEASE(...) PLAIT_ANNOTATION(release_capability(__VA_ARGS__))

namespace plait {

class PLAIT_ANNOTATION(capability("mutex")) Mutex {
 public:
  void lock() PLAIT_ACQUIRE() { mutex_.lock(); }
  void unlock() PLAIT_RELEASE() { mutex_.unlock(); }
  bool try_lock() PLAIT_ANNOTATION(try_acquire_capability(true)) { return mutex_.try_lock(); }

 private:
  friend class ConditionVariable;
  std::mutex mutex_;
};

class PLAIT_ANNOTATION(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) PLAIT_ACQUIRE(mutex) : mutex_(mutex) { mutex.lock(); }
  MutexLock(Mutex& mutex, std::adopt_lock_t /*unused*/) PLAIT_REQUIRES(mutex) : mutex_(mutex) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() PLAIT_RELEASE() { mutex_.unlock(); }

 private:
  Mutex& mutex_;
};

class ConditionVariable {
 public:
  // May return early, as any condition variable's wait.
  void wait_until(Mutex& mutex, Time deadline) PLAIT_REQUIRES(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    deadline == Time::max() ? condition_.wait(lock) : void(condition_.wait_until(lock, deadline));
    (void)lock.release();
  }
  void notify_all() { condition_.notify_all(); }

 private:
  std::condition_variable condition_;
};

}  // namespace plait
