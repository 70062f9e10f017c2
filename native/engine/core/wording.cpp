#include "engine/core/wording.hpp"

#include <algorithm>
#include <cstdio>

namespace plait {
namespace {

// Beyond this many, a message only counts ranks; the error's `ranks` has them all.
constexpr size_t max_listed = 16;

std::string seconds(Duration duration) {
  std::array<char, 32> text{};
  (void)std::snprintf(text.data(), text.size(), "%.4g s",
                      std::chrono::duration<double>(duration).count());
  return text.data();
}

template <class Word>
std::string listed(const std::vector<uint32_t>& ranks, const std::string& separator, Word word) {
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), max_listed); ++i) {
    text += (i > 0 ? separator : "") + word(ranks[i]);
  }
  if (ranks.size() > max_listed) {
    text += separator + "and " + std::to_string(ranks.size() - max_listed) + " more";
  }
  return text;
}

std::string numbered(const std::vector<uint32_t>& ranks) {
  return listed(ranks, ", ", [](uint32_t rank) { return "rank " + std::to_string(rank); });
}

std::vector<uint32_t> ranks_of(const TextByRank& texts) {
  std::vector<uint32_t> ranks;
  for (const auto& [rank, text] : texts) ranks.push_back(rank);
  return ranks;
}

// As in "rank 1 (host a, pid 7)".
std::string name_of(const Communicator& communicator, uint32_t rank) {
  return "rank " + std::to_string(rank) + " (" + communicator.peer(rank).label() + ")";
}

std::string lines_of(const Communicator& communicator, const TextByRank& texts) {
  return "\n  " + listed(ranks_of(texts), "\n  ", [&](uint32_t rank) {
           return name_of(communicator, rank) + " " + texts.at(rank);
         });
}

std::string_view usual_words(Cause cause) {
  switch (cause) {
    case Cause::exited: return "exited or was killed";
    // A rank closes its groups as it exits, so its peers cannot tell the two apart.
    case Cause::closed: return "exited or closed the group";
    case Cause::closed_during_call: return "closed the group during a call";
    case Cause::link_failed: return "exited, or its connection was cut";
    case Cause::aborted: return "aborted the group";
    case Cause::interrupted: return "was interrupted in a call";
    case Cause::concurrent_calls:
      return "began a collective while another thread, or the code that a signal interrupted, was "
             "blocked in one on the same group; give each thread a subgroup of its own";
    default: return "failed";
  }
}

}  // namespace

Failure closed_here() { return {Cause::closed_here, "the group is closed", {}}; }

Failure blame(const Communicator& communicator, const Operation* needed_for, Cause cause,
              const std::vector<uint32_t>& ranks, std::string_view what) {
  std::string text =
      listed(ranks, ", ", [&](uint32_t rank) { return name_of(communicator, rank); });
  text.append(" ").append(what.empty() ? usual_words(cause) : what);
  if (needed_for != nullptr) text += "; it was needed for " + needed_for->describe();
  return {cause, text, ranks};
}

Failure blame_gone(const Operation& operation, const std::vector<uint32_t>& ranks) {
  const Communicator& communicator = operation.communicator();
  const Peer& peer = communicator.peer(ranks.front());
  const std::string& fault = peer.fault();
  if (fault.empty())
    return blame(communicator, &operation, peer.has_died() ? Cause::exited : Cause::closed, ranks);
  return blame(communicator, &operation, Cause::unreachable, ranks, "cannot be reached: " + fault);
}

Failure corrupt_link(const Communicator& communicator, const Operation* needed_for, uint32_t rank) {
  const auto end = [&](uint32_t each) {
    return name_of(communicator, each) + communicator.peer(each).address();
  };
  const uint32_t low = std::min(rank, communicator.rank());
  const uint32_t high = std::max(rank, communicator.rank());
  std::string text = "the link between " + end(low) + " and " + end(high) +
                     " failed TLS's integrity check: bytes were altered, replayed or reordered on "
                     "the way";
  if (needed_for != nullptr) text += "; it was needed for " + needed_for->describe();
  return {Cause::corrupt, text, {low, high}};
}

Failure mismatch(const Communicator& communicator, uint32_t sequence, const TextByRank& calls) {
  std::vector<std::pair<std::string, std::vector<uint32_t>>> by_call;
  for (uint32_t rank = 0; rank < communicator.size(); ++rank) {
    const std::string call = calls.contains(rank) ? calls.at(rank) : "has not made this call yet";
    auto same = std::ranges::find(by_call, call, &decltype(by_call)::value_type::first);
    if (same == by_call.end()) same = by_call.insert(same, {call, {}});
    same->second.push_back(rank);
  }
  std::string text = "mismatch: the ranks disagree on this group's collective number " +
                     std::to_string(uint64_t{sequence} + 1);
  for (const auto& [call, ranks] : by_call) text += "\n  " + numbered(ranks) + ": " + call;
  return {Cause::mismatch, text, {}};
}

Failure message_mismatch(const Operation& receive, uint32_t source, const Envelope& envelope) {
  const auto is_sent_as = [&](const DType& dtype) {
    return envelope.dtype == static_cast<uint32_t>(dtype.name.hash);
  };
  const Scalar known = scalar_with_hash(envelope.dtype);
  std::string dtype(known != Scalar::opaque      ? scalar_names[static_cast<size_t>(known)]
                    : is_sent_as(pickle_dtype()) ? "a pickled object, which is for recv_object"
                                                 : "another dtype");
  if (is_sent_as(*receive.call().dtype)) {
    dtype = receive.call().dtype->name.text;
    if (envelope.message_bytes == receive.bytes()) dtype += " in another shape";
  }
  const bool has_buffer = receive.call().count > 0;
  return {
      Cause::mismatch,
      "mismatch: " + receive.describe() +
          (has_buffer ? " holds " + std::to_string(receive.bytes()) + " bytes" : " was called") +
          ", but " + name_of(receive.communicator(), source) + " sent " +
          std::to_string(envelope.message_bytes) + " bytes of " + dtype +
          "; the message is dropped",
      {}};
}

Failure timed_out(const Operation& operation, Duration limit, const TextByRank& late) {
  return {Cause::timeout,
          operation.describe() + " timed out after " + seconds(limit) +
              lines_of(operation.communicator(), late),
          ranks_of(late)};
}

std::string long_wait(const Operation& operation, Duration waited, const TextByRank& late) {
  return operation.describe() + " has waited for " + seconds(waited) +
         lines_of(operation.communicator(), late);
}

}  // namespace plait
