// The words of every failure that the engine reports.
#pragma once

#include <map>

#include "engine/context.hpp"

namespace plait {

// What each of some ranks said or is, by rank.
using Testimony = std::map<uint32_t, std::string>;

// As in "rank 1 (host a, pid 7)".
std::string name_of(const Context& context, uint32_t rank);
std::string describe(const Task& task);
std::string describe(const Transfer& transfer);

// `what` is done by these ranks, as in "exited".
Failure lost(const Context& context, const std::string& call, const std::vector<uint32_t>& ranks,
             const std::string& what);
Failure mismatch(const Context& context, uint32_t sequence, const Testimony& calls);
Failure misfit(const Transfer& receive, uint64_t bytes, uint32_t dtype_hash);
Failure timed_out(const Context& context, const std::string& call, Duration limit,
                  const Testimony& culprits);
std::string long_wait(const Context& context, const std::string& call, Duration waited,
                      const Testimony& culprits);

}  // namespace plait
