// A process's place in a job, and the engine's interface. docs/architecture.md has the map.
//
// Any thread may call any method.
#pragma once

#include "control/connection_manager.hpp"
#include "engine/progress/progress_loop.hpp"

namespace plait {

struct PeerInfo {
  std::string label;
  std::string socket_name;  // empty unless the peer shares memory with this rank
  std::string ip;           // empty if the peer has no TCP listener
  uint16_t port;
  bool is_encrypted = true;  // or else TLS only proves the key
};

struct Membership {
  uint32_t rank;
  Key key;
  std::vector<PeerInfo> peers;
  bool reads_peer_memory = true;
  ProgressLoop::CpuSharing sharing;
  bool traces = false;
  std::string network = "tcp";  // of `network_transports`
  size_t threads = 1;
  std::string advice;  // the last line of a long wait's warning
  NetworkSetup network_setup;
};

// Either name may be empty. Peers learn the addresses before the endpoint exists.
Listeners open_listeners(const std::string& socket_name, const std::string& ip);

class Endpoint final : public std::enable_shared_from_this<Endpoint>,
                       private ConnectionManager::Client {
 public:
  using Outcome = ProgressLoop::Outcome;

  struct GroupStatistics {
    Statistics traffic;
    DatagramCounts datagrams;
    std::optional<uint32_t> lossy_rank;  // for whose sake multicast has been given up
  };

  Endpoint(Listeners listeners, const Membership& membership);
  ~Endpoint();
  [[nodiscard]] bool is_inherited_by_fork() const { return generation_ != fork_generation; }
  // Waits, up to `limit`, until what was sent will arrive even if this process ends.
  void flush(Duration limit, Caller& caller);
  // Tells the peers whether the end of this process, when it comes, is a normal one or a death.
  void say_goodbye(bool is_normal, Caller& caller);
  // For a short while, so that a rank that raises and exits has first told the others why.
  void flush_control_messages(Caller& caller);
  // Lets go of threads, memory and descriptors.
  void close(Caller& caller);

  // `members` are ranks of the job.
  std::unique_ptr<Group> open(uint64_t id, uint32_t rank, std::span<const uint32_t> members,
                              Caller& caller);
  void add_multicast(Group& group, std::unique_ptr<MulticastLink> link, bool is_required,
                     Caller& caller);
  // With `finish`, waits for asynchronous operations. Otherwise they break the communicator.
  void close(Group& group, bool finish, Caller& caller);
  void abort(Group& group, Cause cause, const std::vector<uint32_t>& ranks, Caller& caller);
  // This rank will not make the group's next collective. The others fail it, and show the reason.
  void skip_collective(Group& group, const std::string& reason, Caller& caller);

  // As those of `ProgressLoop`.
  template <class AnyOperation>
  bool run(Group& group, AnyOperation& operation, Caller& caller) {
    return loop_.run(group, operation, caller);
  }
  Outcome wait(Operation& operation, std::optional<Duration> limit, Caller& caller) {
    return loop_.wait(operation, limit ? Clock::now() + *limit : Time::max(), caller);
  }
  void wait_passively(Operation& operation, Duration limit, Caller& caller) {
    loop_.wait_passively(operation, Clock::now() + limit, caller);
  }
  void poll() { loop_.poll(); }
  // For the waits of messaging.hpp.
  ProgressLoop& loop() { return loop_; }
  // Has the timeout of an asynchronous send or receive run from now on, as if it were waited for.
  void start_timeout(Operation& operation, Caller& caller);

  // Returns read(engine), with the lock held.
  template <class Read>
  auto inspect(Caller& caller, const Read& read) {
    return loop_.access(&caller, read);
  }
  GroupStatistics statistics(Group& group, Caller& caller);
  // For `plait status`.
  std::string report() { return loop_.access(nullptr, std::mem_fn(&Engine::report)); }

 private:
  void on_connection(uint32_t peer, bool is_local, PeerConnection connection) override;
  void on_message(uint32_t peer, const ControlMessage& message) override;
  void on_gone(uint32_t peer, const std::string& fault) override;
  void on_corrupt(uint32_t peer) override;
  void on_exception() noexcept override;

  const uint32_t generation_ = fork_generation;
  ControlPlane control_;
  ProgressLoop loop_;
  std::unique_ptr<ConnectionManager> connections_;  // null in a job of one
};

}  // namespace plait
