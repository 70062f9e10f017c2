// The other processes of the job, and the one link to each that all communicators share.
#pragma once

#include <vector>

#include "system/system.hpp"
#include "transport/link.hpp"

namespace plait {

class Peer {
 public:
  // `label` names its host and process. `address` is as in " at 10.0.0.2 port 4000", or empty.
  Peer(uint32_t number, std::string label, std::string address)
      : number_(number), label_(std::move(label)), address_(std::move(address)) {}

  // Its rank in the job's first communicator.
  [[nodiscard]] uint32_t number() const { return number_; }
  [[nodiscard]] const std::string& label() const { return label_; }
  [[nodiscard]] const std::string& address() const { return address_; }

  // Null until the first frame is sent either way.
  [[nodiscard]] Link* link() const { return link_.get(); }
  [[nodiscard]] bool is_self() const { return link_ != nullptr && link_->medium() == Medium::self; }
  void attach(std::unique_ptr<Link> link) { link_ = std::move(link); }
  // Why this process could not make the link, through no fault of the peer's.
  [[nodiscard]] const std::string& local_error() const { return local_error_; }
  void set_local_error(std::string error) { local_error_ = std::move(error); }

  [[nodiscard]] bool is_gone() const { return is_gone_; }
  // Why it is gone, unless its process has ended.
  [[nodiscard]] const std::string& fault() const { return fault_; }
  void set_gone(const std::string& fault) {
    is_gone_ = true;
    if (link_ != nullptr) link_->on_peer_gone();
    fault_ = fault;
  }
  [[nodiscard]] bool has_died() const { return is_gone_ && !ends_normally_; }
  [[nodiscard]] bool ends_normally() const { return ends_normally_; }
  void set_ends_normally(bool ends_normally) { ends_normally_ = ends_normally; }

 private:
  friend class PeerTable;

  std::unique_ptr<Link> link_;
  uint32_t number_;
  bool is_gone_ = false;
  bool ends_normally_ = false;
  bool is_link_requested_ = false;
  std::string label_;
  std::string address_;
  std::string fault_;
  std::string local_error_;
};

class PeerTable {
 public:
  // `request_link` is called at most once a peer.
  PeerTable(std::vector<Peer> peers, std::function<void(uint32_t)> request_link)
      : peers_(std::move(peers)), request_link_(std::move(request_link)) {}

  [[nodiscard]] std::span<Peer> all() { return peers_; }
  [[nodiscard]] std::span<const Peer> all() const { return peers_; }
  Peer& at(uint32_t number) { return peers_.at(number); }

  // The peer's link, if it can take this frame now. Asks for a link if there is none.
  Link* link_with_room(Peer& peer, const FrameHeader& header) {
    Link* link = peer.link();
    if (link == nullptr && !std::exchange(peer.is_link_requested_, true))
      request_link_(peer.number());
    return link != nullptr && !peer.is_gone() && link->has_room(header) ? link : nullptr;
  }
  // As `Link::send` or `send_stable`. What the link has to queue is sent on by `flush`.
  Ticket send(Link& link, const FrameHeader& header, const std::byte* payload,
              bool is_stable = false) {
    const Ticket ticket =
        is_stable ? link.send_stable(header, payload) : link.send(header, payload);
    if (ticket != 0) watch_backlog(link);
    return ticket;
  }
  // As `Link::expose_loss`.
  void expose_loss(const Peer& peer);
  [[nodiscard]] bool has_backlog() const { return !backlogged_.empty(); }
  // Returns whether anything moved.
  bool flush();

  [[nodiscard]] bool is_safe_to_close() const;
  void close();

 private:
  void watch_backlog(Link& link);

  std::vector<Peer> peers_;
  std::function<void(uint32_t)> request_link_;
  std::vector<Link*> backlogged_;
};

}  // namespace plait
