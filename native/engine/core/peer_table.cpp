#include "engine/core/peer_table.hpp"

#include <algorithm>

namespace plait {

void PeerTable::watch_backlog(Link& link) {
  if (link.has_backlog() && std::ranges::count(backlogged_, &link) == 0)
    backlogged_.push_back(&link);
}

void PeerTable::expose_loss(const Peer& peer) {
  if (peer.link() == nullptr) return;
  peer.link()->expose_loss();
  watch_backlog(*peer.link());
}

bool PeerTable::flush() {
  bool moved = false;
  for (Link* link : backlogged_) moved = link->flush() || moved;
  std::erase_if(backlogged_, [](const Link* link) { return !link->has_backlog(); });
  return moved;
}

bool PeerTable::is_safe_to_close() const {
  return std::ranges::all_of(peers_, [](const Peer& peer) {
    return peer.link() == nullptr || peer.is_gone() || peer.link()->is_safe_to_close();
  });
}

void PeerTable::close() {
  backlogged_.clear();
  for (Peer& peer : peers_) {
    peer.link_.reset();
    peer.is_gone_ = true;
  }
}

}  // namespace plait
