// A communicator as Python holds it. The `ObjectLock` of its Python object guards its fields, and
// those of its operations.
#pragma once

#include "bindings/requests.hpp"
#include "bindings/routes.hpp"

namespace plait {

class PythonCommunicator {
 public:
  PythonCommunicator(std::shared_ptr<Endpoint> endpoint, uint64_t id, uint32_t rank,
                     const std::vector<uint32_t>& members, double timeout);
  ~PythonCommunicator();

  // Raises in a forked child.
  [[nodiscard]] Endpoint& endpoint() const;
  [[nodiscard]] bool is_inherited_by_fork() const { return endpoint_->is_inherited_by_fork(); }
  [[nodiscard]] Group& group() const { return *group_; }
  [[nodiscard]] Communicator& communicator() const { return group_->communicator(); }
  Routes& routes() { return routes_; }
  RequestLog& requests() { return requests_; }
  [[nodiscard]] Duration timeout() const { return timeout_; }
  void set_timeout(double seconds) { timeout_ = to_duration(seconds); }
  // Those that were made or skipped.
  [[nodiscard]] uint64_t collectives() const { return collectives_; }

  // These run an operation and raise if it fails, or start an asynchronous one.
  void run(CollectiveOp& operation);
  void run(MessageOp& operation);
  // False if it has found no message.
  bool peek(MessageOp& probe);
  void exchange(MessageOp& send, MessageOp& receive);
  void skip_collective(const std::string& reason);
  void abort(const std::vector<uint32_t>& ranks, std::string_view cause);
  void close(bool finish);

  [[noreturn]] void raise(const Failure& failure);
  void raise_unreported(RequestLog::Occasion occasion);

 private:
  // `run(caller)` returns false if it was interrupted.
  template <class Run>
  void enter_engine(const Run& run);

  std::shared_ptr<Endpoint> endpoint_;
  std::unique_ptr<Group> group_;
  Duration timeout_;
  uint64_t collectives_ = 0;
  bool has_raised_break_ = false;
  RequestLog requests_;
  Routes routes_;
};

// Starts a call on the Python object `communicator`, which this thread has locked, and returns its
// `_engine.Operation`.
nb::object start_call(nb::handle communicator, std::unique_ptr<OwnedCall> call);

}  // namespace plait
