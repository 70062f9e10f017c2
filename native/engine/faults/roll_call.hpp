// One round of asking an operation's partners where they are, to tell who holds it up.
#pragma once

#include "engine/core/wording.hpp"
#include "engine/faults/notifier.hpp"

namespace plait {

class RollCall {
 public:
  struct Findings {
    TextByRank late;
    // Ranks that were gone before anyone was asked, if the operation can no longer finish.
    std::vector<uint32_t> dead;
  };

  RollCall(uint32_t number, const Operation& operation, Notifier& notifier);

  void on_status(const Peer& peer, const Status& status, const std::string& last_call);
  [[nodiscard]] bool has_all_answers() const;
  [[nodiscard]] Findings findings(std::span<const Wait> waits, ControlPlane& control) const;

 private:
  struct Answer {
    Status status;
    std::string last_call;
  };

  [[nodiscard]] bool can_answer(uint32_t rank) const;

  uint32_t number_;
  const Communicator& communicator_;
  std::optional<uint32_t> sequence_;
  std::vector<uint32_t> asked_;
  std::vector<uint32_t> dead_;
  std::map<const Peer*, Answer> answers_;
};

}  // namespace plait
