// Collectives that the ranks disagree on. Each rank states what it called, so that all can show
// all.
#pragma once

#include "engine/core/wording.hpp"
#include "engine/faults/notifier.hpp"

namespace plait {

class Disputes {
 public:
  Disputes(const CommunicatorTable& communicators, Notifier& notifier)
      : communicators_(communicators), notifier_(notifier) {}

  void state(const Communicator& communicator, uint32_t sequence, const std::string& call) {
    notifier_.broadcast(communicator, {Statement{communicator.id(), sequence}, call});
  }

  void on_statement(const Peer& peer, const Statement& header, const std::string& call) {
    const auto sequence = static_cast<uint32_t>(header.sequence);
    const Communicator* communicator = communicators_.find(header.communicator);
    if (communicator != nullptr ? !communicator->is_over(sequence)
                                : !communicators_.is_closed(header.communicator)) {
      statements_[{header.communicator, sequence}][&peer] = call;
    }
  }

  // What the other ranks have stated so far.
  [[nodiscard]] TextByRank calls(const Communicator& communicator, uint32_t sequence) const {
    TextByRank calls;
    const auto found = statements_.find({communicator.id(), sequence});
    if (found == statements_.end()) return calls;
    for (const auto& [peer, call] : found->second) {
      if (const uint32_t rank = communicator.rank_of(*peer); rank < communicator.size())
        calls[rank] = call;
    }
    return calls;
  }

  void forget(const Communicator& communicator, uint32_t sequence) {
    statements_.erase({communicator.id(), sequence});
  }
  void forget(const Communicator& communicator) {
    std::erase_if(statements_,
                  [&](const auto& entry) { return entry.first.first == communicator.id(); });
  }

 private:
  const CommunicatorTable& communicators_;
  Notifier& notifier_;
  // By communicator and sequence number.
  std::map<std::pair<uint64_t, uint32_t>, std::map<const Peer*, std::string>> statements_;
};

}  // namespace plait
