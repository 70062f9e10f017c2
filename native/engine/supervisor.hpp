// Looks after operations that are slow: finds mismatches, deaths and stalls, and ends them.
//
// A waiter queries those it waits for and the ranks 1, 2, 4, ... after it. That opens connections
// on which a death shows at once, and if any two ranks disagree then so do two that are adjacent.
// Only a failure or a very long wait makes a rank address the whole group.
#pragma once

#include "engine/executor.hpp"
#include "engine/messages.hpp"
#include "engine/note.hpp"
#include "engine/wording.hpp"

namespace plait {

// One round of asking ranks where they are.
struct RollCall {
  enum class Reason : uint8_t { death, warning, timeout };
  struct Answer {
    uint32_t issued;
    bool in_collective;
    std::string last_call;
  };

  uint32_t number;
  Reason reason;
  Time began;
  Duration limit;               // that ran out, for a timeout
  std::vector<uint32_t> asked;  // ranks of the group
  std::vector<uint32_t> dead;   // before anyone was asked
  std::map<const Peer*, Answer> answers;
};

class Supervisor {
 public:
  Supervisor(Hub& hub, Executor& executor, Messages& messages)
      : hub_(hub), executor_(executor), messages_(messages) {}

  // Returns when it should be called next, at the latest.
  Time review(Time now);
  void on_note(Peer& peer, const Note& note);

  void record(const Operation& operation) {
    last_call_ = operation.call;
    last_context_ = operation.context->id;
  }
  // This rank will not make the group's next collective.
  void refuse(Context& context, const std::string& reason);
  // Ends all of the group's operations, now and to come, and with `tell` those of the other ranks.
  void break_group(Context& context, const Failure& failure, bool tell);
  // Ends an operation before its time. That breaks the group, unless no peer knows of it yet.
  void cancel(Operation& operation, const Failure& failure);
  void ask_for_room(const Note& query);
  void post(const Peer& peer, const Note& note);
  // A thread begins to wait for a detached operation.
  static void add_waiter(Operation& operation);
  // For a group that is opened, and one that is closed.
  void adopt(Context& context);
  void forget(const Context& context);

  std::vector<std::string> warnings;

 private:
  void review_task(Context& context);
  void review_transfer(Transfer& transfer);
  bool review_dispute(Task& task);
  Operation::Watch& watch(Operation& operation);
  bool query_is_due(Operation& operation, bool wants_room);
  bool review_own_fault(const Operation& operation, const Peer& peer);
  bool report_deaths(Transfer& receive, const std::vector<uint32_t>& departed);
  std::optional<Failure> loss(Operation& operation, Wait wait);
  std::optional<Failure> review_stall(Operation& operation, const std::vector<Wait>& waits,
                                      std::optional<Duration> expired);
  void begin_roll_call(Operation& operation, RollCall::Reason reason, Duration limit);
  std::optional<Failure> end_roll_call(Operation& operation, const RollCall& roll_call,
                                       const std::vector<Wait>& waits);
  [[nodiscard]] bool has_expired(Operation& operation);

  void on_query(Peer& peer, const Note::Fields& query);
  void tell_group(const Context& context, const Note& note);
  void wake_by(Time time) { next_review_ = std::min(next_review_, time); }

  Hub& hub_;
  Executor& executor_;
  Messages& messages_;

  Time now_;
  Time next_review_;
  Call last_call_;
  uint64_t last_context_ = 0;
  // What the others said of each disputed collective, by group and sequence number.
  std::map<std::pair<uint64_t, uint32_t>, std::map<const Peer*, std::string>> statements_;
  std::map<uint64_t, Failure> broken_unopened_;
  std::vector<std::weak_ptr<RollCall>> roll_calls_;
  uint32_t roll_call_count_ = 0;
  std::vector<std::pair<const Context*, const Peer*>> queried_;  // in this review
};

}  // namespace plait
