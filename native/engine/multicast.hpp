// A group's messages that go to many hosts at once, in datagrams.
//
// The sender multicasts a message, keeps it, and announces it on its link to each receiver. The
// announcement is an ordinary frame with the call's signature, so order, mismatches and deaths are
// handled as ever. A receiver asks on that link for the datagrams that it lacks, and gives credit
// once it has used the message. A sender has only a few messages without credit, and its call ends
// when it has none.
#pragma once

#include "engine/hub.hpp"
#include "transport/datagrams.hpp"
#include "transport/udp.hpp"

namespace plait {

class Multicast {
 public:
  struct Setup {
    DatagramFormat format;
    std::vector<bool> is_source;
    UdpSockets sockets;
    bool required;
  };

  Multicast(Hub& hub, Context& context, Setup setup);

  // Takes in datagrams, credit and requests, and asks for what is lost.
  void progress();
  void on_frame(Peer& peer, const Frame& frame);

  // Null, unless `window` messages already lack credit: then a rank that owes it.
  [[nodiscard]] Peer* debtor(size_t window = 1) const;
  // Multicasts the message, and announces it to those of `to` on the header's channel.
  void send(FrameHeader header, const std::byte* message, std::span<const Channel> to);

  // As `Hub::find` and `Hub::consume`.
  const Frame* find(const Task& task, Channel from, size_t bytes);
  void consume(uint32_t source);
  // The call has failed.
  void forget();

  // What a sleeper must poll, and when it must wake to ask for a lost message.
  [[nodiscard]] pollfd interest() const { return {sockets_.receiver(), POLLIN, 0}; }
  [[nodiscard]] Time wake_at() const { return wake_at_; }

  // Whether this rank has lately lost most of what was sent to it.
  [[nodiscard]] bool is_deaf() const { return deaf_; }
  const bool required;

 private:
  using Message = Reassembly::Message;

  struct Retained {
    uint32_t number;
    Workspace room;
    std::span<const std::byte> datagrams;
    std::vector<Peer*> debtors;
  };

  struct Announced {
    Message* message = nullptr;
    Frame frame;
    Time since;
    bool overdue = false;
  };

  void accept(std::span<const std::byte> datagram, bool is_repair);
  void request_what_is_lost();
  void repair(Peer& peer, uint32_t number, std::span<const std::byte> held);
  void tell(const Peer& peer, FrameKind kind, uint32_t number, std::span<const std::byte> payload);
  void weigh_loss(const Message& message);

  Hub& hub_;
  Context& context_;
  DatagramFormat format_;
  UdpSockets sockets_;

  uint32_t next_number_ = first_message_number;
  std::list<Retained> retained_;
  std::list<Retained> spare_;
  std::vector<std::byte> repairs_;

  Reassembly reassembly_;
  std::vector<Announced> announced_;  // by source
  std::vector<Peer*> listened_;
  Duration silence_;
  bool asked_on_silence_ = false;
  Time heard_at_;
  Time wake_at_ = Time::max();
  size_t messages_weighed_ = 0;
  size_t percent_lost_ = 0;  // summed over those messages
  bool deaf_ = false;
};

}  // namespace plait
