// Threads that share the work on a long range of bytes with the thread that has it.
//
// A thread gets the same part of every range, so that it finds its lines in its own cache. The
// caller takes back a part that has not been begun, and so never waits for a thread to wake.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <exception>

#include "system/system.hpp"

namespace plait {

// For one caller at a time.
class ThreadPool {
 public:
  // Parts begin at multiples of this. A shorter one would not repay handing it over.
  static constexpr size_t grain = size_t{32} << 10;

  ThreadPool() = default;
  explicit ThreadPool(size_t threads) : ThreadPool() { resize(threads); }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { resize(1); }

  // The caller counts as one.
  void resize(size_t threads);
  [[nodiscard]] size_t size() const { return helpers_.size() + 1; }

  // Calls work(begin, end, part) on ranges that make up `bytes`. `part` is below `size()`.
  // What a part throws is thrown here, once all parts have ended.
  template <class Work>
  void share(size_t bytes, const Work& work) {
    if (bytes < 2 * grain || helpers_.empty()) {
      work(size_t{0}, bytes, size_t{0});
      return;
    }
    run({&work,
         [](const void* erased, size_t begin, size_t end, size_t part) {
           (*static_cast<const Work*>(erased))(begin, end, part);
         },
         bytes, std::min(size(), bytes / grain)});
  }

 private:
  struct Job {
    const void* work;
    void (*call)(const void* work, size_t begin, size_t end, size_t part);
    size_t bytes;
    size_t parts;

    [[nodiscard]] std::exception_ptr run(size_t part) const noexcept;
  };

  enum class State : uint32_t { idle, asleep, offered, working, dismissed };
  struct alignas(128) Helper {
    std::atomic<State> state = State::idle;
    Job job{};
    std::exception_ptr error;
    std::thread thread;

    void tell(State news);
    void serve(size_t part);
  };

  void run(const Job& job);

  std::deque<Helper> helpers_;
};

}  // namespace plait
