// Descriptors, memory, threads and time, in forms that a fork cannot turn against the parent.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <utility>

namespace plait {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

[[noreturn]] void throw_errno(const char* what);

// Closed in a forked child, so that a child cannot hide its parent's death from the peers.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  // No fork happens between `create` and the registration of its result, which may be -1.
  static Fd open(const std::function<int()>& create);
  static Fd require(const char* what, const std::function<int()>& create);

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Wakes a thread that polls it.
class Doorbell {
 public:
  Doorbell();
  explicit Doorbell(Fd fd) : fd_(std::move(fd)) {}
  void ring() const;
  void clear() const;
  [[nodiscard]] int fd() const { return fd_.get(); }

 private:
  Fd fd_;
};

constexpr size_t huge_page_bytes = size_t{2} << 20;
size_t page_bytes();

// Maps a file to read and write, on a huge page's boundary if it is that long. Null on failure.
std::byte* map_shared(int fd, uint64_t offset, size_t bytes);
// Has shared pages come from this thread's NUMA node, whichever process touches them first.
// A policy that the user has set, as with numactl, is left to apply.
void prefer_local_node(std::byte* data, size_t bytes);

// A shared mapping that a forked child does not inherit.
class Mapping {
 public:
  Mapping(int fd, uint64_t offset, size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();
  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  size_t bytes_;
};

// Uninitialised memory on a cache line's boundary. Growing it discards what it holds.
class Workspace {
 public:
  std::byte* reserve(size_t bytes) {
    if (bytes > capacity_) grow(bytes);
    return data();
  }
  [[nodiscard]] std::byte* data() const { return memory_ ? memory_.get() + skipped_ : nullptr; }

 private:
  void grow(size_t bytes);

  std::unique_ptr<std::byte[]> memory_;
  size_t skipped_ = 0;
  size_t capacity_ = 0;
};

// Grows by one in each forked child.
extern uint32_t fork_generation;

// The thread takes no signals: they belong to the application's threads.
std::thread start_thread(const char* name, std::function<void()> body);

// For a `catch` block: what this process did, as in "ran out of memory".
std::string describe_current_exception();

// Whether the page may be written. Nothing in it changes.
bool is_writable(void* address);

void fill_random(std::span<std::byte> bytes);

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// For counters that wrap.
constexpr bool precedes(uint32_t a, uint32_t b) { return static_cast<int32_t>(a - b) < 0; }

inline void relax_cpu() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace plait
