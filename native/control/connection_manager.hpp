// The control thread. It makes and authenticates connections, carries control messages, and notices
// deaths. All its state is the thread's own.
//
// Nothing connects until it is needed. Between ranks of one host, one Unix connection hands over
// the shared memory and then carries control messages. Between hosts, control has a TCP connection,
// which moves to another rail if its own stalls, and data has one on each rail.
#pragma once

#include <bitset>
#include <list>

#include "control/control_plane.hpp"
#include "control/handshake.hpp"
#include "control/message_queues.hpp"
#include "system/sockets.hpp"
#include "transport/transport.hpp"

namespace plait {

struct PeerAddress {
  struct Route {
    SocketAddress to;
    SocketAddress from;  // empty to leave it to the kernel
  };

  SocketAddress local;       // empty unless the peer seems to be on this host
  std::vector<Route> tcp;    // one a rail
  bool is_encrypted = true;  // or else TLS only proves the key
};

class ConnectionManager {
 public:
  // Called on the control thread, with no lock held.
  class Client {
   public:
    // Once a peer, or between hosts once a rail.
    virtual void on_connection(uint32_t peer, bool is_local, PeerConnection connection) = 0;
    virtual void on_message(uint32_t peer, const ControlMessage& message) = 0;
    // Comes after all that the peer sent on any connection but that of its data. `fault` is empty
    // if the peer's process has ended.
    virtual void on_gone(uint32_t peer, const std::string& fault) = 0;
    // Bytes of a control connection were altered on the way, so messages may have been lost.
    virtual void on_corrupt(uint32_t peer) = 0;
    // Called in a `catch` block.
    virtual void on_exception() noexcept = 0;

   protected:
    ~Client() = default;
  };

  struct Setup {
    Identity self;
    std::vector<PeerAddress> addresses;
    Listeners listeners;
    std::array<int, 3> handles;  // this rank's, as in `Handles`
  };

  ConnectionManager(Client& client, ControlPlane& control, Setup setup);
  // No call reaches the client after this.
  ~ConnectionManager();

 private:
  struct Connection {
    Stream stream;
    Handshake handshake;
    bool is_local;
    Time opened;
    bool awaits_handles = false;
    bool is_finished = false;
    Handles handles;
    Inbox inbox;

    [[nodiscard]] bool is_open() const {
      return !is_finished && handshake.state() == Handshake::State::accepted;
    }
    [[nodiscard]] bool is_unidentified() const {
      return !is_finished && !is_open() && !handshake.dialling();
    }
    [[nodiscard]] bool leads_to(uint32_t peer) const {
      return !is_finished && !is_unidentified() && handshake.peer() == peer;
    }
  };

  struct PeerState {
    bool is_watched = false;
    bool wants_link = false;
    std::bitset<max_rails> linked;
    uint32_t control_rail = 0;
    bool is_gone = false;
    unsigned hang_ups = 0;
    bool fails_tls = false;      // since a connection was last made
    unsigned silent_checks = 0;  // in a row, of its host
    Time posted_at;
    Time retry_at;
    Time retry_rails_at;  // those that have failed while others may serve
    Outbox outbox;
  };

  void run();
  void take_requests();
  void serve_peers(Time now);
  void check_host(uint32_t peer, PeerState& state, Time now);
  void dial_and_write(uint32_t peer, PeerState& state, Time now);
  void poll_once(Time now);
  Connection* find(uint32_t peer, Purpose purpose, std::optional<uint32_t> rail = {});
  [[nodiscard]] bool has_several_rails(uint32_t peer) const;
  void leave_stalled_rail(uint32_t peer, PeerState& state);

  void start_dial(uint32_t peer, Purpose purpose, uint32_t rail);
  void on_dial_failed(uint32_t peer, Purpose purpose, bool is_local, int error);
  void accept_all(const Fd& listener, bool is_local);
  void read_handshake(Connection& connection);
  void on_handshake_failed(Connection& connection);
  void establish(Connection& connection);
  void hand_over(Connection& connection);
  void read_messages(Connection& connection);
  void on_hang_up(Connection& connection);
  void redial(Connection& connection);
  void suspect(uint32_t peer);
  void give_up(uint32_t peer, const std::string& fault);

  Client& client_;
  ControlPlane& control_;
  Setup setup_;
  std::map<uint32_t, PeerState> peers_;
  std::list<Connection> connections_;
  Time accept_at_;
  Time check_hosts_at_;
  std::thread thread_;
};

}  // namespace plait
