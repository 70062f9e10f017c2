// What a rank tells `plait status` of itself, as JSON. src/plait/runtime/status.py reads it.
#pragma once

#include "engine/faults/responder.hpp"
#include "engine/faults/watchdog.hpp"

namespace plait {

std::string write_report(const PeerTable& peers, const CommunicatorTable& communicators,
                         const CollectiveScheduler& collectives, const PointToPoint& messages,
                         const Responder& responder, const Watchdog& watchdog);

}  // namespace plait
