// A process's place in a job. It owns the links, drives all groups, and does the waiting.
//
// One lock guards everything. Any waiter advances every group, and a progress thread advances
// what nobody waits for.
#pragma once

#include <condition_variable>

#include "engine/supervisor.hpp"
#include "transport/registry.hpp"

namespace plait {

// The thread that calls the engine.
class Caller {
 public:
  // The call may take a while, so the caller should let go of what other threads need.
  virtual void before_blocking() {}
  // Called now and then during a wait, without the engine's lock. True ends the wait.
  virtual bool is_interrupted(const std::vector<std::string>& /*warnings*/) { return false; }

 protected:
  ~Caller() = default;
};

struct PeerCard {
  std::string label;
  std::string socket_name;  // empty unless the peer is on this host and memory may be shared
  std::string ip;           // empty if the peer has no TCP listener
  uint16_t port;
};

struct Membership {
  uint32_t rank;
  Digest key;
  std::vector<PeerCard> cards;
  bool peer_memory;
  bool crowded;  // ranks outnumber the cores that they may run on
  bool trace;
  std::string transport = "tcp";  // of registry.hpp
  size_t threads = 1;
  bool throttled = false;  // waiting awake would use up a CPU quota
};

class Endpoint final : private Switchboard::Client {
 public:
  enum class Outcome : uint8_t { done, out_of_time, interrupted };

  // Opens the listeners. They are answered from `join` on.
  Endpoint(const std::string& socket_name, const std::string& ip);
  ~Endpoint();
  [[nodiscard]] uint16_t port() const { return port_of(tcp_listener_); }
  void join(const Membership& membership);
  // Lets go of threads and descriptors.
  void close(Caller& caller);
  // Waits, up to `limit`, until what was sent is safe, and goes on answering peers.
  void flush(Duration limit, Caller& caller);
  // Tells the peers whether the end of this process, when it comes, is a normal one or a death.
  void announce_end(bool is_normal, Caller& caller);
  [[nodiscard]] bool inherited_by_fork() const { return generation_ != fork_generation; }

  void open(Context& context, std::span<const uint32_t> members, Caller& caller);
  // With `finish`, waits for the operations that were started and left. Others are ended.
  void close(Context& context, bool finish, Caller& caller);
  // Breaks the group. `what` is what the ranks did, as in "aborted the group".
  void abort(Context& context, const std::vector<uint32_t>& ranks, const std::string& what,
             Caller& caller);
  void refuse(Context& context, const std::string& reason, Caller& caller);

  // Starts an operation, and waits for it unless it is detached. False if it was interrupted.
  bool run(Operation& operation, Caller& caller);
  Outcome wait(Operation& operation, std::optional<Duration> limit, Caller& caller);
  // Sleeps until a detached operation is done, and leaves the work to other threads.
  void doze(Operation& operation, Duration limit, Caller& caller);
  // The timeout of a detached send or receive runs only while it is waited for, or after this.
  void start_timeout(Operation& operation, Caller& caller);
  // Advances what can be advanced, unless another thread is at it.
  void poll();
  // For a short while, so that a rank that raises and exits has first told the others why.
  void await_notes(Caller& caller);

  // Calls `read` with the lock held.
  void inspect(Caller& caller, const std::function<void(Hub&)>& read);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void on_socket(uint32_t peer, Fd socket) override;
  void on_neighbour(uint32_t peer, ShmHandles handles) override;
  void on_note(uint32_t peer, std::span<const std::byte> note) override;
  void on_gone(uint32_t peer, const std::string& fault) override;
  void on_exception() noexcept override;

  Lock acquire(Caller* caller);
  static Failure closed_group() { return {Failure::Type::usage, "the group is closed", {}, true}; }
  // Runs `work`. If that throws, the groups that have calls in flight break, and the lock is held.
  template <class Work>
  void guarded(Lock& lock, const Work& work) noexcept {
    try {
      work();
    } catch (const std::exception&) {
      if (!lock) lock = acquire(nullptr);
      break_busy_groups(nullptr);
    }
  }
  void break_busy_groups(Context* also) noexcept;
  void end_operations(Context& context, bool finish, Lock& lock, Caller& caller);
  bool start(Operation& operation, bool brief);
  void break_for_concurrent_call(Task& task);
  [[nodiscard]] bool has_work() const {
    return !executor_.busy().empty() || messages_.active() || !hub_.backlogged.empty();
  }
  bool progress();
  template <class Done>
  Outcome drive(Lock& lock, Caller* caller, Time deadline, const Done& done);
  template <class Done>
  Outcome attend(Lock& lock, Caller& caller, Time deadline, const Done& done);
  Outcome drive_until(Lock& lock, Caller& caller, Time deadline, const std::function<bool()>& done);
  [[nodiscard]] bool is_amid_slices() const;
  void let_others_in(Lock& lock);
  void yield(Lock& lock);
  bool sleep(Lock& lock, Time until);
  void rouse();
  void after_change();
  void hand_over(bool urgent);
  void run_progress_thread();

  const uint32_t generation_;
  Fd local_listener_;
  Fd tcp_listener_;
  Doorbell doorbell_;
  std::unique_ptr<SharedMemory> shared_memory_;
  std::map<uint32_t, uint32_t> neighbours_;  // each one's position on the host
  LinkMaker make_link_ = nullptr;
  bool crowded_ = false;
  bool throttled_ = false;
  bool closed_ = false;

  // Freed when an allocation fails, so that the failure can be reported.
  static constexpr size_t spare_memory_bytes = size_t{1} << 20;
  Workspace spare_memory_;

  std::mutex mutex_;
  std::atomic<int> contenders_ = 0;
  Hub hub_;
  Executor executor_{hub_};
  Messages messages_{hub_};
  Supervisor supervisor_{hub_, executor_, messages_};
  unsigned passes_without_messages_ = 0;

  Time caller_woke_at_;
  // Of the threads that sleep, one polls; the others wait for it to wake.
  int waiters_ = 0;
  int followers_ = 0;
  bool polling_ = false;
  bool poller_roused_ = false;
  std::condition_variable poller_woke_;

  std::mutex nap_mutex_;
  std::condition_variable nap_ended_;
  std::atomic<bool> unattended_ = false;
  std::atomic<Duration> nap_{Duration::max()};  // how long the progress thread sleeps at a time
  std::atomic<bool> wants_short_naps_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread progress_thread_;
};

}  // namespace plait
