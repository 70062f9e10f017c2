// The control thread. It makes and vets connections, carries notes and notices deaths.
//
// Nothing connects until it is needed. Between ranks of one host, one Unix connection hands over
// the shared memory and then carries notes. Between hosts, notes and data have a TCP connection
// each, so that a note never queues behind data.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/handshake.hpp"
#include "transport/shm.hpp"
#include "transport/sockets.hpp"

namespace plait {

constexpr size_t max_note_bytes = size_t{1} << 16;

struct PeerAddress {
  SocketAddress local;  // empty unless the peer seems to be on this host
  SocketAddress tcp;
};

class Switchboard {
 public:
  // Called on the control thread, with no lock held.
  class Client {
   public:
    virtual void on_socket(uint32_t peer, Fd socket) = 0;
    virtual void on_neighbour(uint32_t peer, ShmHandles handles) = 0;
    virtual void on_note(uint32_t peer, std::span<const std::byte> note) = 0;
    // Comes after all that the peer sent on any connection but its data socket.
    // `fault` is empty if the peer's process has ended.
    virtual void on_gone(uint32_t peer, const std::string& fault) = 0;
    // Called in a `catch` block.
    virtual void on_exception() noexcept = 0;

   protected:
    ~Client() = default;
  };

  struct Setup {
    Identity self;
    std::vector<PeerAddress> addresses;
    Fd local_listener;
    Fd tcp_listener;
    std::array<int, 2> handles;  // this rank's segment and doorbell
  };

  Switchboard(Client& client, Setup setup);
  ~Switchboard() { stop(); }
  // No call reaches the client after this.
  void stop();

  void request_link(uint32_t peer) { request({peer, true, {}}); }
  // Posting also makes this rank watch the peer's life from then on.
  void post(uint32_t peer, std::vector<std::byte> note) { request({peer, false, std::move(note)}); }
  // Whether every note has been handed to the kernel, or its peer is gone.
  [[nodiscard]] bool all_posted();
  // Why the peer cannot be dialled at present, as an errno, or zero.
  [[nodiscard]] int obstacle(uint32_t peer);
  // Whether this process has for a while had no file descriptor for a new connection.
  [[nodiscard]] bool lacks_descriptors();
  // Frees a few, so that some peers can be told of that.
  void release_spare_descriptors();

 private:
  struct Request {
    uint32_t peer;
    bool link;
    std::vector<std::byte> note;
  };

  struct Connection {
    Fd socket;
    Handshake handshake;
    bool local;
    Time opened;
    bool awaits_handles = false;
    bool finished = false;
    int error = 0;  // of a send; a later read only sees the end of the stream
    Handles handles;
    std::vector<std::byte> inbox;

    [[nodiscard]] bool open() const {
      return !finished && handshake.state() == Handshake::State::accepted;
    }
    [[nodiscard]] bool stranger() const { return !finished && !open() && !handshake.dialling(); }
  };

  struct Line {
    bool watched = false;
    bool wants_link = false;
    bool linked = false;
    bool gone = false;
    unsigned hang_ups = 0;
    unsigned silent_checks = 0;  // in a row, of its host
    Time posted_at;
    Time retry_at;
    std::deque<std::vector<std::byte>> outbox;  // notes, each after its length
    size_t outbox_sent = 0;                     // bytes of the first
  };

  void request(Request request);
  void run();
  void run_once();
  void check_host(uint32_t peer, Line& line, Time now);
  void record_descriptors(int error);
  bool take_requests();
  void tend(uint32_t peer, Line& line, Time now);
  void poll_once(Time now);
  Connection* find(uint32_t peer, std::optional<Purpose> purpose);

  void start_dial(uint32_t peer, Purpose purpose);
  void dial_failed(uint32_t peer, bool local, int error);
  void accept_all(const Fd& listener, bool local);
  void read_handshake(Connection& connection);
  bool send_handshake(Connection& connection, bool with_handles);
  void establish(Connection& connection);
  void take_handles(Connection& connection);
  void read_notes(Connection& connection);
  void hung_up(Connection& connection, int error);
  void drop(Connection& connection);
  void suspect(uint32_t peer);
  void give_up(uint32_t peer, const std::string& fault);

  Client& client_;
  Setup setup_;
  Doorbell doorbell_;

  std::mutex mutex_;  // guards the next six
  std::vector<Request> requests_;
  std::map<uint32_t, int> obstacles_;
  std::array<Doorbell, 2> spare_descriptors_;
  std::optional<Time> lacks_descriptors_since_;
  bool posting_ = false;
  bool stopping_ = false;

  std::map<uint32_t, Line> lines_;
  std::list<Connection> connections_;
  Time accept_at_;
  Time check_hosts_at_;
  std::thread thread_;
};

}  // namespace plait
