// A call in flight: a collective, a send or a receive.
#pragma once

#include "engine/core/communicator.hpp"

namespace plait {

// What the caller asked for. It stays alive and unchanged until the operation is done.
struct Request {
  Call call;
  ArrayShape shape;
  Duration timeout{};
  bool is_async = false;  // no thread is bound to wait for it
};

// Why an operation cannot go on.
struct Wait {
  enum class For : uint8_t { frame, room, delivery };
  Peer* peer = nullptr;
  For what = For::frame;
};

class Operation {
 public:
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  // These need no lock. `failure` is null, or may be read once the operation is done.
  [[nodiscard]] Communicator& communicator() const { return communicator_; }
  [[nodiscard]] const Call& call() const { return request_.call; }
  [[nodiscard]] Duration timeout() const { return request_.timeout; }
  [[nodiscard]] bool is_async() const { return request_.is_async; }
  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] bool is_done() const { return is_done_.load(std::memory_order_acquire); }
  [[nodiscard]] const Failure* failure() const { return failure_.get(); }

  // Unique in the process, unlike the operation's address.
  [[nodiscard]] uint64_t id() const { return id_; }
  // As in "allreduce(count=4, dtype=float32, op=sum, algorithm=ring)".
  [[nodiscard]] virtual std::string describe() const = 0;
  // The ranks that it depends on.
  [[nodiscard]] virtual std::vector<uint32_t> partners() const;
  // A collective's number in its communicator; nothing for a send or a receive.
  [[nodiscard]] virtual std::optional<uint32_t> sequence() const = 0;
  // Whether a member that closed the communicator after so many collectives has left it undone.
  [[nodiscard]] virtual bool is_orphaned_by_close(uint32_t issued) const = 0;

  [[nodiscard]] uint64_t progress() const { return progress_; }
  void record_progress() { ++progress_; }

  // A send or a receive may be posted long before it is due, so its timeout runs only during a
  // wait.
  [[nodiscard]] bool is_timed() const {
    return !is_async() || waiters_ > 0 || !is_point_to_point(call().kind);
  }
  [[nodiscard]] bool blocks_a_thread() const { return !is_async() || waiters_ > 0; }
  // Changes whenever the timeout starts anew.
  [[nodiscard]] uint32_t timeout_epoch() const { return timeout_epoch_; }
  void add_waiter() {
    if (!is_timed()) ++timeout_epoch_;
    ++waiters_;
  }
  void remove_waiter() { --waiters_; }

 protected:
  // `bytes` is the length of its longest buffer.
  Operation(Communicator& communicator, const Request& request, size_t bytes)
      : communicator_(communicator), request_(request), bytes_(bytes) {}

 private:
  friend class Completions;

  Communicator& communicator_;
  const Request& request_;
  size_t bytes_;
  uint64_t id_ = 0;
  uint64_t progress_ = 0;
  uint32_t waiters_ = 0;
  uint32_t timeout_epoch_ = 0;
  std::atomic<bool> is_done_ = false;
  bool has_passive_waiter_ = false;
  int event_fd_ = -1;
  std::unique_ptr<Failure> failure_;
  Time started_at_;  // only when tracing
};

inline std::vector<uint32_t> Operation::partners() const {
  std::vector<uint32_t> ranks;
  for (uint32_t rank = 0; rank < communicator_.size(); ++rank) {
    if (rank != communicator_.rank()) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace plait
