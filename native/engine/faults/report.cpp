#include "engine/faults/report.hpp"

namespace plait {
namespace {

// A task farm may have posted thousands of receives.
constexpr size_t max_reported_calls = 256;

std::string json(std::string_view text) {
  constexpr std::string_view digits = "0123456789abcdef";
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || letter == '"' || letter == '\\') {
      quoted += {'\\', 'u', '0', '0', digits[code / 16], digits[code % 16]};
    } else {
      quoted += letter;
    }
  }
  return quoted + '"';
}

std::string json_flag(bool flag) { return flag ? "true" : "false"; }

std::string json_list(const std::vector<std::string>& items, std::string_view brackets = "[]") {
  std::string list(1, brackets.front());
  for (const std::string& item : items) list.append(list.size() > 1 ? "," : "").append(item);
  return list + brackets.back();
}

std::string json_object(std::initializer_list<std::pair<std::string_view, std::string>> fields) {
  std::vector<std::string> items;
  for (const auto& [name, value] : fields) items.push_back(json(name) + ":" + value);
  return json_list(items, "{}");
}

std::string json_ranks(std::span<Peer* const> peers) {
  std::vector<std::string> numbers;
  for (const Peer* peer : peers) numbers.push_back(std::to_string(peer->number()));
  return json_list(numbers);
}

std::string report_call(const Operation& operation, std::span<Peer* const> awaited,
                        const Watchdog& watchdog) {
  const auto milliseconds = [](Duration duration) {
    return std::to_string(std::chrono::duration_cast<std::chrono::milliseconds>(duration).count());
  };
  const auto [age, stall] = watchdog.age_of(operation);
  const auto sequence = operation.sequence();
  return json_object({{"call", json(operation.describe())},
                      {"group", std::to_string(operation.communicator().id())},
                      {"sequence", sequence ? std::to_string(*sequence) : "null"},
                      {"blocks", json_flag(operation.blocks_a_thread())},
                      {"age_ms", milliseconds(age)},
                      {"stall_ms", milliseconds(stall)},
                      {"awaited", json_ranks(awaited)}});
}

std::vector<std::string> report_calls(const CollectiveScheduler& collectives,
                                      const PointToPoint& messages, const Watchdog& watchdog) {
  std::vector<std::string> calls;
  const auto is_reported = [&](const Operation& operation) {
    return calls.size() < max_reported_calls || operation.blocks_a_thread();
  };
  for (const CollectiveQueue* queue : collectives.busy()) {
    std::vector<Peer*> awaited;  // by the first, and so by all that are queued behind it
    for (const Wait& wait : queue->run().waits()) awaited.push_back(wait.peer);
    for (const CollectiveOp* each = queue->first(); each != nullptr; each = each->next()) {
      if (is_reported(*each)) calls.push_back(report_call(*each, awaited, watchdog));
    }
  }
  for (const MessageOp* each : messages.pending()) {
    if (!is_reported(*each)) continue;
    std::vector<Peer*> awaited;
    for (const uint32_t rank : each->partners()) {
      Peer& partner = each->communicator().peer(rank);
      if (each->peer() != nullptr || !partner.is_gone()) awaited.push_back(&partner);
    }
    calls.push_back(report_call(*each, awaited, watchdog));
  }
  return calls;
}

}  // namespace

std::string write_report(const PeerTable& peers, const CommunicatorTable& communicators,
                         const CollectiveScheduler& collectives, const PointToPoint& messages,
                         const Responder& responder, const Watchdog& watchdog) {
  std::vector<std::string> groups;
  for (const Communicator* each : communicators.all()) {
    const Failure* failure = each->failure();
    const bool is_busy = collectives.queue_of(*each) != nullptr;
    groups.push_back(json_object({{"id", std::to_string(each->id())},
                                  {"issued", std::to_string(each->issued())},
                                  {"members", is_busy ? json_ranks(each->members()) : "[]"},
                                  {"failure", json(failure != nullptr ? failure->message : "")}}));
  }
  std::vector<std::string> finished;
  for (const Peer& peer : peers.all()) {
    if (peer.ends_normally()) finished.push_back(std::to_string(peer.number()));
  }
  return json_object({{"last_call", json(responder.last_call())},
                      {"calls", json_list(report_calls(collectives, messages, watchdog))},
                      {"groups", json_list(groups)},
                      {"finished", json_list(finished)}});
}

}  // namespace plait
