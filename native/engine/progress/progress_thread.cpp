#include "engine/progress/progress_thread.hpp"

namespace plait {
namespace {

// Each waking takes a core from the application, so the period is short only while peers may wait.
constexpr Duration short_period = std::chrono::milliseconds(1);
constexpr Duration long_period = std::chrono::milliseconds(20);
constexpr int periods_after_work = 50;

}  // namespace

void ProgressThread::request(Urgency urgency) {
  const Duration tolerated = urgency == Urgency::at_once ? Duration{}
                             : urgency == Urgency::soon  ? short_period
                                                         : long_period;
  if (urgency == Urgency::soon) wants_short_period_ = true;
  is_requested_ = true;
  if (!thread_.joinable()) {
    thread_ = start_thread("plait-progress", [this] { run(); });
  } else if (period_.load() > tolerated) {
    mutex_.lock();  // the thread is then either asleep, or yet to look at the request
    mutex_.unlock();
    wake_.notify_all();
  }
}

void ProgressThread::stop() {
  {
    const MutexLock lock(mutex_);
    is_stopping_ = true;
  }
  wake_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void ProgressThread::run() {
  int long_periods_left = 0;
  int short_periods_left = 0;
  while (true) {
    if (is_requested_.exchange(false)) {
      work_();
      long_periods_left = periods_after_work;
    }
    if (wants_short_period_.exchange(false)) short_periods_left = periods_after_work;
    const MutexLock lock(mutex_);
    period_ = short_periods_left > 0  ? short_period
              : long_periods_left > 0 ? long_period
                                      : Duration::max();
    if (is_stopping_) return;
    if (is_requested_) continue;
    if (period_.load() == Duration::max()) {
      wake_.wait_until(mutex_, Time::max());
      long_periods_left = periods_after_work;
    } else {
      --(short_periods_left > 0 ? short_periods_left : long_periods_left);
      wake_.wait_until(mutex_, Clock::now() + period_.load());
    }
  }
}

}  // namespace plait
