#include "system/thread_pool.hpp"

#include <sched.h>

namespace plait {
namespace {

// Long enough to stay awake from one slice to the next.
constexpr Duration helper_sleeps_after = std::chrono::microseconds(200);
constexpr unsigned spins_between_yields = 256;

// Returns whether it yielded, which lets in a thread that shares the core.
bool spin(unsigned& spins) {
  relax_cpu();
  if (++spins % spins_between_yields != 0) return false;
  sched_yield();
  return true;
}

}  // namespace

void ThreadPool::resize(size_t threads) {
  for (; size() > threads; helpers_.pop_back()) {
    helpers_.back().tell(State::dismissed);
    if (helpers_.back().thread.joinable()) helpers_.back().thread.join();
  }
  while (size() < threads) {
    Helper& helper = helpers_.emplace_back();
    helper.thread =
        start_thread("plait-helper", [&helper, part = helpers_.size()] { helper.serve(part); });
  }
}

std::exception_ptr ThreadPool::Job::run(size_t part) const noexcept {
  const size_t grains = round_up(bytes, grain) / grain;
  const auto start_of = [&](size_t i) { return std::min(grains * i / parts * grain, bytes); };
  try {
    call(work, start_of(part), start_of(part + 1), part);
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

void ThreadPool::run(const Job& job) {
  for (size_t part = 1; part < job.parts; ++part) {
    helpers_[part - 1].job = job;
    helpers_[part - 1].tell(State::offered);
  }
  std::exception_ptr error = job.run(0);
  for (size_t part = 1; part < job.parts; ++part) {
    Helper& helper = helpers_[part - 1];
    State offered = State::offered;
    if (helper.state.compare_exchange_strong(offered, State::idle)) helper.error = job.run(part);
  }
  unsigned spins = 0;
  for (size_t part = 1; part < job.parts; ++part) {
    Helper& helper = helpers_[part - 1];
    while (helper.state.load(std::memory_order_acquire) == State::working) spin(spins);
    if (helper.error) error = std::exchange(helper.error, nullptr);
  }
  if (error) std::rethrow_exception(error);
}

void ThreadPool::Helper::tell(State news) {
  if (state.exchange(news) == State::asleep) state.notify_one();
}

void ThreadPool::Helper::serve(size_t part) {
  Time sleep_at;
  unsigned spins = 0;
  for (State seen = state; seen != State::dismissed; seen = state) {
    if (seen == State::offered && state.compare_exchange_strong(seen, State::working)) {
      error = job.run(part);
      state.store(State::idle, std::memory_order_release);
      sleep_at = Clock::now() + helper_sleeps_after;
    } else if (seen == State::idle && spin(spins) && Clock::now() >= sleep_at &&
               state.compare_exchange_strong(seen, State::asleep)) {
      state.wait(State::asleep);
      sleep_at = Clock::now() + helper_sleeps_after;
    }
  }
}

}  // namespace plait
