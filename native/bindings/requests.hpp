// Calls that outlive the Python frame that made them. Their communicator's `ObjectLock` guards all
// of this. Unpinning calls Python, and so may let another thread in.
#pragma once

#include <set>
#include <variant>

#include "bindings/delivery.hpp"
#include "bindings/storage.hpp"

namespace plait {

// An operation, and all that it points to.
class OwnedCall {
 public:
  // `kept` is an object, or nested tuples of objects, that keep the buffers alive.
  OwnedCall(Communicator& communicator, CollectiveRequest request, nb::object kept);
  OwnedCall(Communicator& communicator, MessageRequest request, nb::object kept);

  [[nodiscard]] Operation& operation() const { return *operation_; }
  // Null if it is the other kind.
  CollectiveOp* collective();
  MessageOp* message();

  Delivery& delivery() { return delivery_; }

  // Returns whether any buffer is a tensor's.
  bool pin_storages();
  void unpin_storages() { std::exchange(pins_, {}); }

 private:
  struct Collective {
    Collective(Communicator& communicator, CollectiveRequest given);

    CollectiveRequest request;
    UnevenBlocks uneven;
    std::string detail;
    CollectiveOp operation;
  };
  struct Message {
    Message(Communicator& communicator, MessageRequest given)
        : request(std::move(given)), operation(communicator, request) {}

    MessageRequest request;
    MessageOp operation;
  };

  void pin(nb::handle object);

  std::variant<Collective, Message> call_;
  Operation* operation_;
  nb::object kept_;
  Delivery delivery_;
  std::vector<StoragePin> pins_;
};

// A communicator's asynchronous calls, from their start until their end has been reported. It sees
// to it that no failure goes untold, and none is told twice.
class RequestLog {
 public:
  explicit RequestLog(const Communicator& communicator) : communicator_(communicator) {}

  void add(OwnedCall& call, bool has_pins);
  // Nobody can wait for the call any more.
  void drop(OwnedCall& call);
  // These are for a call that is done. `settle` says that its failure, if any, has been raised.
  void unpin(OwnedCall& call);
  void settle(OwnedCall& call);
  void settle_unwaited(OwnedCall& call);
  void unpin_finished() {
    if (!pinning_.empty()) unpin_all_finished();
  }

  // One death fails many calls, and is news only once.
  void note_blamed(std::span<const uint32_t> ranks) { blamed_.insert(ranks.begin(), ranks.end()); }

  [[nodiscard]] bool is_empty() const { return is_dropped_.empty() && unreported_.empty(); }
  [[nodiscard]] bool may_have_failure() const {
    return communicator_.failed_requests() != failures_settled_ || !unreported_.empty();
  }
  // Until the exit, only dropped calls count: one that is held may yet be waited for.
  enum class Occasion : uint8_t { call, close, exit };
  std::optional<Failure> take_failure(Occasion occasion);

 private:
  struct Unreported {
    Failure failure;
    // A receive whose senders have left normally. Had this rank been the first to close, that
    // would have cancelled it.
    bool is_unmatched_receive;
  };

  void unpin_all_finished();
  void forget(OwnedCall& call);
  void forget_unwaited(OwnedCall& call);
  [[nodiscard]] bool is_news(const Failure& failure) const;

  const Communicator& communicator_;
  std::unordered_map<OwnedCall*, bool> is_dropped_;  // has every call that is not settled
  std::vector<OwnedCall*> pinning_;
  std::map<uint64_t, Unreported> unreported_;  // by operation, and so in the order of issue
  uint64_t failures_settled_ = 0;
  std::set<uint32_t> blamed_;
};

}  // namespace plait
