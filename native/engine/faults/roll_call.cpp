#include "engine/faults/roll_call.hpp"

#include <algorithm>
#include <system_error>

namespace plait {

RollCall::RollCall(uint32_t number, const Operation& operation, Notifier& notifier)
    : number_(number),
      communicator_(operation.communicator()),
      sequence_(operation.sequence()),
      asked_(operation.partners()) {
  for (const uint32_t rank : asked_) {
    const Peer& peer = communicator_.peer(rank);
    if (peer.is_gone()) dead_.push_back(rank);
    notifier.post(peer, {Query{.communicator = communicator_.id(), .roll_call = number}});
  }
}

void RollCall::on_status(const Peer& peer, const Status& status, const std::string& last_call) {
  if (status.roll_call == number_) answers_[&peer] = {status, last_call};
}

bool RollCall::can_answer(uint32_t rank) const {
  return rank != communicator_.rank() && !communicator_.peer(rank).is_gone();
}

bool RollCall::has_all_answers() const {
  return std::ranges::all_of(asked_, [this](uint32_t rank) {
    return !can_answer(rank) || answers_.contains(&communicator_.peer(rank));
  });
}

RollCall::Findings RollCall::findings(std::span<const Wait> waits, ControlPlane& control) const {
  Findings findings;
  TextByRank held_up;  // in an earlier call, and so to blame only if nobody else is
  for (const uint32_t rank : asked_) {
    if (!can_answer(rank)) continue;
    const Peer& peer = communicator_.peer(rank);
    const auto found = answers_.find(&peer);
    if (found == answers_.end()) {
      const int error = control.dial_error(peer.number());
      findings.late[rank] = "is unresponsive" + peer.address() + ": " +
                            (error != 0 ? std::generic_category().message(error)
                                        : "stopped, or cut off from the network");
      continue;
    }
    const auto& [status, last_call] = found->second;
    if (sequence_ && precedes(*sequence_, status.collectives_issued)) continue;
    const bool is_held_up = sequence_ && status.in_collective != 0;
    (is_held_up ? held_up : findings.late)[rank] = "has not arrived; " + last_call;
    // No rank can finish a collective before all have begun it, so the dead did not do their part.
    if (sequence_) findings.dead = dead_;
  }
  if (findings.late.empty()) findings.late = std::move(held_up);
  if (findings.late.empty()) {
    for (const Wait& wait : waits)
      findings.late[communicator_.rank_of(*wait.peer)] = "is still being waited for";
  }
  return findings;
}

}  // namespace plait
