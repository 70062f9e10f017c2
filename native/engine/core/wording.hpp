// The message of every failure that the engine reports.
#pragma once

#include "engine/core/operation.hpp"

namespace plait {

// What each of some ranks called, or why it is late.
using TextByRank = std::map<uint32_t, std::string>;

Failure closed_here();
// The ranks did what the cause says, or `what` if that is given, as in "ran out of memory".
// `needed_for` may be null.
Failure blame(const Communicator& communicator, const Operation* needed_for, Cause cause,
              const std::vector<uint32_t>& ranks, std::string_view what = {});
// For ranks that are gone.
Failure blame_gone(const Operation& operation, const std::vector<uint32_t>& ranks);
// Of this rank's link to that one.
Failure corrupt_link(const Communicator& communicator, const Operation* needed_for, uint32_t rank);
Failure mismatch(const Communicator& communicator, uint32_t sequence, const TextByRank& calls);
Failure message_mismatch(const Operation& receive, uint32_t source, const Envelope& envelope);
Failure timed_out(const Operation& operation, Duration limit, const TextByRank& late);
std::string long_wait(const Operation& operation, Duration waited, const TextByRank& late);

}  // namespace plait
