// Sends control messages to a peer, or to all members of a communicator.
#pragma once

#include "control/control_plane.hpp"
#include "engine/core/communicator.hpp"

namespace plait {

class Notifier {
 public:
  Notifier(ControlPlane& control, PeerTable& peers) : control_(control), peers_(peers) {}

  void post(const Peer& peer, const ControlMessage& message) {
    if (!peer.is_gone() && !peer.is_self()) control_.post(peer.number(), message);
  }

  void broadcast(const Communicator& communicator, const ControlMessage& message) {
    for (const Peer* peer : communicator.members()) post(*peer, message);
  }

  // Frames for any peer may hold the room, since links share the memory that they stage in.
  void ask_for_room(Query query) {
    query.needs_room = 1;
    for (const Peer& peer : peers_.all()) {
      Link* link = peer.link();
      if (link != nullptr && (link->holds_room() || !link->is_safe_to_close())) post(peer, {query});
    }
  }

  void say_goodbye(bool is_normal) {
    // Telling a peer may take a new connection, so a large job tells only some that it has none to.
    constexpr uint32_t always_told = 64;
    for (const Peer& peer : peers_.all()) {
      if (peer.link() != nullptr || peer.number() < always_told) post(peer, {Goodbye{is_normal}});
    }
  }

 private:
  ControlPlane& control_;
  PeerTable& peers_;
};

}  // namespace plait
