#include "engine/faults/responder.hpp"

namespace plait {

void Responder::on_query(Peer& peer, const Query& query) {
  const Communicator* communicator = communicators_.find(query.communicator);
  CollectiveQueue* queue = communicator != nullptr ? collectives_.queue_of(*communicator) : nullptr;
  const bool is_same_call =
      query.in_collective != 0 && queue != nullptr && queue->first()->number() == query.sequence;
  if (is_same_call && queue->first()->call().signature() != query.signature) queue->dispute_first();
  // A sender that is merely ahead in the same call is meant to wait.
  if (query.needs_room != 0 &&
      !(is_same_call && communicator->is_later_slice(query.sequence, query.slice))) {
    demux_.drain(peer, FrameDemux::LaterSlices::take);
  }

  const std::optional<uint32_t> issued = communicators_.issued_by(query.communicator);
  if (communicator != nullptr && communicator->failure() != nullptr) {
    notifier_.post(peer, Breaker::news_of(*communicator));
  } else if (issued && (communicator == nullptr || communicator->is_closing()) &&
             query.needs_room == 0) {
    messages_.announce_closed(peer, query.communicator, *issued);
  }
  if (query.roll_call != 0) {
    notifier_.post(peer, {Status{query.roll_call, issued.value_or(0), queue != nullptr ? 1U : 0U},
                          describe_last_call(query.communicator)});
  }
}

std::string Responder::describe_last_call(uint64_t communicator) const {
  if (last_call_.dtype == nullptr) return "it has made no call yet";
  return "its last call was " + describe(last_call_) +
         (last_communicator_ != communicator ? " on another group" : "");
}

}  // namespace plait
