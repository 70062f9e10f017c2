// Why an operation failed. wording.hpp writes the messages.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace plait {

enum class Cause : uint8_t {
  closed_here,  // the communicator is closed on this rank
  misuse,
  mismatch,
  multicast_lost,
  timeout,
  corrupt,  // the link between the failure's two ranks, which both live
  // In the rest, it is the failure's ranks that did so.
  exited,
  closed,
  closed_during_call,
  unreachable,
  link_failed,
  aborted,
  interrupted,
  concurrent_calls,
  exhausted,  // memory, threads or file descriptors
};

// Python reads a cause by its name, and raises the class of plait.errors that stands beside it.
struct CauseInfo {
  std::string_view name;
  std::string_view error_class;
};

constexpr std::array<CauseInfo, 15> causes{{{"closed_here", "UsageError"},
                                            {"misuse", "UsageError"},
                                            {"mismatch", "MismatchError"},
                                            {"multicast_lost", "Error"},
                                            {"timeout", "Timeout"},
                                            {"corrupt", "PeerError"},
                                            {"exited", "PeerError"},
                                            {"closed", "PeerError"},
                                            {"closed_during_call", "PeerError"},
                                            {"unreachable", "PeerError"},
                                            {"link_failed", "PeerError"},
                                            {"aborted", "PeerError"},
                                            {"interrupted", "PeerError"},
                                            {"concurrent_calls", "PeerError"},
                                            {"exhausted", "PeerError"}}};

struct Failure {
  Cause cause;
  std::string message;
  std::vector<uint32_t> ranks;  // of the communicator

  [[nodiscard]] const CauseInfo& info() const { return causes[static_cast<size_t>(cause)]; }
  // Whether its error has `ranks`.
  [[nodiscard]] bool blames_ranks() const {
    return cause == Cause::timeout || info().error_class == "PeerError";
  }
};

}  // namespace plait
