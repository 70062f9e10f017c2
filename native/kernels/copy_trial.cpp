#include "kernels/copy_trial.hpp"

#include <sched.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <stdexcept>

namespace plait {
namespace {

class TrialPair {
 public:
  TrialPair(const CopyTrial& trial, std::span<std::byte> memory, Time deadline)
      : trial_(trial), deadline_(deadline) {
    constexpr size_t page = CopyTrial::page_bytes;
    for (size_t side = 0; side < 2; ++side) {
      std::byte* start = memory.data() + side * (memory.size() / 2 / page * page);
      // An allocator's header puts a long array this far into its page.
      constexpr size_t header_bytes = 16;
      sides_[side].stage = start;
      sides_[side].input = start + CopyTrial::most_slice_bytes + header_bytes;
      sides_[side].output = sides_[side].input + round_up(trial.bytes, page) + trial.skew;
    }
  }

  void run(size_t side, int runs) {
    Side& own = sides_[side];
    std::byte* stage = own.stage;
    for (int turn = 1; turn <= runs && fill(own.input, turn) && meet(side); ++turn) {
      const Time began = Clock::now();
      for (size_t at = 0; at < trial_.bytes / 2; at += trial_.slice_bytes) {
        if (!move_slice(side, at, stage)) return;
      }
      if (!meet(side)) return;
      own.took = Clock::now() - began;
    }
  }

  void give_up() { has_failed_ = true; }

  [[nodiscard]] std::optional<Duration> result() const {
    if (has_failed_) return std::nullopt;
    return std::max(sides_[0].took, sides_[1].took);
  }

 private:
  struct Side {
    alignas(128) std::atomic<uint32_t> meetings = 0;
    alignas(128) std::byte* input = nullptr;
    std::byte* output = nullptr;
    std::byte* stage = nullptr;
    Duration took{};
  };

  bool goes_on() {
    if (Clock::now() > deadline_) give_up();
    return !has_failed_;
  }

  // A caller has usually just written its input. Short pieces keep memset's stores in the cache.
  bool fill(std::byte* input, int value) {
    for (size_t at = 0; at < trial_.bytes && goes_on(); at += trial_.slice_bytes) {
      std::memset(input + at, value, trial_.slice_bytes);
    }
    return !has_failed_;
  }

  uint32_t arrive(size_t side) { return ++sides_[side].meetings; }

  bool await_peer(size_t side, uint32_t meeting) {
    constexpr Duration longest_spin = std::chrono::microseconds(200);
    const Time began = Clock::now();
    while (sides_[1 - side].meetings < meeting && goes_on()) {
      Clock::now() - began < longest_spin ? relax_cpu() : std::this_thread::yield();
    }
    return !has_failed_;
  }

  bool meet(size_t side) { return await_peer(side, arrive(side)); }

  // As in a link, the reader of a buffer writes its next message there.
  bool swap_stages(size_t side, uint32_t meeting, std::byte*& stage) {
    stage = stage == sides_[0].stage ? sides_[1].stage : sides_[0].stage;
    return await_peer(side, meeting);
  }

  void copy(std::byte* into, const std::byte* from, CopyMethod how) const {
    kernels_.copy(into, nullptr, from, trial_.slice_bytes, how);
  }

  bool move_slice(size_t side, size_t at, std::byte*& stage) {
    const Side& own = sides_[side];
    const size_t kept = side * (trial_.bytes / 2) + at;
    const size_t traded = (1 - side) * (trial_.bytes / 2) + at;
    if (trial_.pattern == TrialPattern::mapped || trial_.pattern == TrialPattern::peer_read) {
      copy(own.output + kept, own.input + kept, trial_.output_copy);
      read_from_peer(own.output + traded, sides_[1 - side].input + kept);
      return goes_on();
    }
    const bool reduces = trial_.pattern == TrialPattern::allreduce;
    copy(stage, own.input + traded, trial_.staging_copy);
    const uint32_t meeting = arrive(side);
    if (!reduces) copy(own.output + kept, own.input + kept, trial_.output_copy);
    if (!swap_stages(side, meeting, stage)) return false;
    if (reduces) {
      add_to_both(own.input + kept, stage);
      if (!swap_stages(side, arrive(side), stage)) return false;
    }
    copy((reduces ? own.input : own.output) + traded, stage, trial_.output_copy);
    return goes_on();
  }

  void read_from_peer(std::byte* into, std::byte* from) {
    if (trial_.pattern == TrialPattern::mapped) {
      copy(into, from, trial_.output_copy);
      return;
    }
    // The kernel pins and copies this process's pages as it does another's.
    const iovec local{into, trial_.slice_bytes};
    const iovec remote{from, trial_.slice_bytes};
    const ssize_t count = process_vm_readv(getpid(), &local, 1, &remote, 1, 0);
    if (count != static_cast<ssize_t>(trial_.slice_bytes)) give_up();
  }

  void add_to_both(std::byte* place, std::byte* stage) const {
    const std::array<const std::byte*, 2> sources{place, stage};
    std::byte* also = trial_.copies_after_reducing ? nullptr : stage;
    const Reducer add = kernels_.reducer(Scalar::uint32, Operator::sum);
    add({sources.data(), sources.size(), place, also, trial_.slice_bytes, 1});
    if (also == nullptr) copy(stage, place, CopyMethod::memcpy);
  }

  std::array<Side, 2> sides_;
  const Kernels& kernels_ = *supported_kernels().front();
  CopyTrial trial_;
  Time deadline_;
  std::atomic<bool> has_failed_ = false;
};

// Where the core is not to be had, the thread stays where it is.
void move_thread_to(int core) {
  if (core < 0 || core >= CPU_SETSIZE) return;
  cpu_set_t only{};
  CPU_SET(core, &only);
  sched_setaffinity(0, sizeof only, &only);
}

}  // namespace

std::optional<Duration> time_trial(const CopyTrial& trial, std::span<std::byte> memory,
                                   std::span<const int> cores, int runs, Time deadline) {
  if (cores.size() != 2 || runs < 1 || trial.slice_bytes == 0 || trial.slice_bytes % 64 != 0 ||
      trial.slice_bytes > CopyTrial::most_slice_bytes || trial.bytes % CopyTrial::page_bytes != 0 ||
      trial.bytes % (2 * trial.slice_bytes) != 0 || trial.skew >= CopyTrial::page_bytes ||
      trial.bytes > memory.size() || CopyTrial::memory_for(trial.bytes) > memory.size()) {
    throw std::invalid_argument("a trial needs two cores, and whole slices that fit its memory");
  }
  TrialPair pair(trial, memory, deadline);
  const auto start = [&](size_t side) {
    return start_thread("plait-trial", [&, side] {
      move_thread_to(cores[side]);
      pair.run(side, runs);
    });
  };
  std::thread first = start(0);
  try {
    start(1).join();
  } catch (...) {
    pair.give_up();
    first.join();
    throw;
  }
  first.join();
  return pair.result();
}

}  // namespace plait
