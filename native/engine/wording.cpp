#include "engine/wording.hpp"

#include <algorithm>
#include <cstdio>

#include "engine/hub.hpp"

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

std::vector<uint32_t> ranks_of(const Testimony& testimony) {
  std::vector<uint32_t> ranks;
  for (const auto& [rank, text] : testimony) ranks.push_back(rank);
  return ranks;
}

std::string culprit_lines(const Context& context, const Testimony& culprits) {
  return "\n  " + listed(ranks_of(culprits), "\n  ", [&](uint32_t rank) {
           return name_of(context, rank) + " " + culprits.at(rank);
         });
}

}  // namespace

std::string name_of(const Context& context, uint32_t rank) {
  return "rank " + std::to_string(rank) + " (" + context.members[rank]->label + ")";
}

std::string describe(const Task& task) {
  return describe(task.call, task.detail, task.shape.text());
}

std::string describe(const Transfer& transfer) {
  return describe(transfer.call, {}, transfer.shape.text());
}

Failure lost(const Context& context, const std::string& call, const std::vector<uint32_t>& ranks,
             const std::string& what) {
  const auto name = [&](uint32_t rank) { return name_of(context, rank); };
  const std::string during = call.empty() ? "" : "; it was needed for " + call;
  return {Failure::Type::peer, listed(ranks, ", ", name) + " " + what + during, ranks};
}

Failure mismatch(const Context& context, uint32_t sequence, const Testimony& calls) {
  std::vector<std::pair<std::string, std::vector<uint32_t>>> camps;
  for (uint32_t rank = 0; rank < context.size(); ++rank) {
    const std::string call = calls.contains(rank) ? calls.at(rank) : "has not made this call yet";
    auto camp = std::ranges::find(camps, call, &decltype(camps)::value_type::first);
    if (camp == camps.end()) camp = camps.insert(camp, {call, {}});
    camp->second.push_back(rank);
  }
  std::string text = "mismatch: the ranks disagree on this group's collective number " +
                     std::to_string(uint64_t{sequence} + 1);
  for (const auto& [call, ranks] : camps) text += "\n  " + numbered(ranks) + ": " + call;
  return {Failure::Type::mismatch, text, {}};
}

Failure misfit(const Transfer& receive, uint64_t bytes, uint32_t dtype_hash) {
  const auto hash_of = [](std::string_view name) { return static_cast<uint32_t>(hash_text(name)); };
  const auto* known = std::ranges::find(scalar_names, dtype_hash, hash_of);
  std::string dtype = known != scalar_names.end() ? std::string(*known) : "another dtype";
  if (dtype_hash == hash_of(receive.call.dtype->name.text)) {
    dtype = receive.call.dtype->name.text;
    if (bytes == receive.buffer.bytes()) dtype += " in another shape";
  }
  return {Failure::Type::mismatch,
          "mismatch: " + describe(receive) + " holds " + std::to_string(receive.buffer.bytes()) +
              " bytes, but " + name_of(*receive.context, receive.context->rank_of(receive.peer)) +
              " sent " + std::to_string(bytes) + " bytes of " + dtype + "; the message is dropped",
          {}};
}

Failure timed_out(const Context& context, const std::string& call, Duration limit,
                  const Testimony& culprits) {
  return {Failure::Type::timeout,
          call + " timed out after " + seconds(limit) + culprit_lines(context, culprits),
          ranks_of(culprits)};
}

std::string long_wait(const Context& context, const std::string& call, Duration waited,
                      const Testimony& culprits) {
  return call + " has waited for " + seconds(waited) + culprit_lines(context, culprits);
}

}  // namespace plait
