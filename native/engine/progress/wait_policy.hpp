// How a thread spends one wait: it spins, then yields its core, and then sleeps.
#pragma once

#include "system/system.hpp"

namespace plait {

class WaitPolicy {
 public:
  enum class Action : uint8_t { spin, yield, sleep };

  // A frugal waiter sleeps at once after spinning: the progress thread shares its core with the
  // application, and a throttled rank shares its CPU quota. `woke_at` is the end of the last sleep.
  WaitPolicy(bool is_frugal, Time woke_at) : is_frugal_(is_frugal), woke_at_(woke_at) {}

  // After each pass over the work. False means spin on, without reading the clock.
  bool needs_decision(bool moved, bool core_is_wanted) {
    has_moved_ = has_moved_ || moved;
    return ++passes_ % passes_between_decisions == 0 || core_is_wanted || (has_spun_ && !moved);
  }

  // `is_between_slices` says whether a collective on one host, with a core a rank, is under way.
  template <class Predicate>
  Action decide(Time now, bool core_is_wanted, const Predicate& is_between_slices) {
    if (sleep_after_ == Duration{}) {
      sleep_after_ = is_frugal_                ? yield_after
                     : now - woke_at_ < lately ? sleep_again_after
                                               : sleep_after;
    }
    if (std::exchange(has_moved_, false)) idle_since_ = now;
    const Duration idle = now - idle_since_;
    has_spun_ = idle >= yield_after;
    if (idle >= sleep_after_ &&
        (is_frugal_ || idle >= sleep_between_slices_after || !is_between_slices())) {
      return Action::sleep;
    }
    return core_is_wanted || has_spun_ ? Action::yield : Action::spin;
  }

 private:
  static constexpr unsigned passes_between_decisions = 32;
  static constexpr Duration yield_after = std::chrono::microseconds(30);
  static constexpr Duration sleep_after = std::chrono::milliseconds(2);
  // On a busy hypervisor an idle core takes milliseconds to wake. The rank that woke it may be
  // asleep by then, and the two would wake each other for ever. So one that slept lately stays
  // awake longer.
  static constexpr Duration sleep_again_after = std::chrono::milliseconds(6);
  static constexpr Duration lately = std::chrono::milliseconds(20);
  // A neighbour that stalls between two slices has only been preempted, and is soon back.
  static constexpr Duration sleep_between_slices_after = std::chrono::milliseconds(20);

  bool is_frugal_;
  bool has_moved_ = true;
  bool has_spun_ = false;
  unsigned passes_ = 0;
  Time woke_at_;
  Time idle_since_;
  Duration sleep_after_{};
};

}  // namespace plait
