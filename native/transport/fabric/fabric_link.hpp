// Frames over libfabric. protocol.hpp has the design.
#pragma once

#include "transport/fabric/channel.hpp"
#include "transport/fabric/reader.hpp"

namespace plait::fabric {

// What links ask of their transport's next `progress`.
struct Agenda {
  bool wants_poll = false;
  std::vector<FabricLink*> busy;
};

class FabricLink final : public Link {
 public:
  FabricLink(Resources& resources, Agenda& agenda, uint32_t number, std::span<const Rail> rails,
             Stream stream);

  const Frame* peek() override;
  bool load() override;
  bool fetch(std::byte* into, CopyMethod method) override;
  void pop() override;

  bool has_room(const FrameHeader& header) override;
  Ticket send(const FrameHeader& header, const std::byte* payload) override {
    return send_frame(header, payload, false);
  }
  Ticket send_stable(const FrameHeader& header, const std::byte* payload) override {
    return send_frame(header, payload, true);
  }
  [[nodiscard]] bool lends_payloads() const override { return true; }
  bool is_delivered(Ticket ticket) override;
  void revoke(uint64_t communicator, FrameKind kind) override;

  bool holds_room() override { return is_usable() && !has_window(); }
  bool is_safe_to_close() override;
  void append_poll_requests(std::vector<pollfd>& polled) override;
  void on_peer_gone() override;
  [[nodiscard]] bool is_corrupt() const override { return channel_.is_corrupt(); }
  std::string take_warning() override;
  void count(NetworkCounts& counts) const override;

  // For the transport. It returns false if the message is not from the peer.
  bool on_message(Buffer& message);
  void on_sent(Buffer& message, ssize_t result);
  void before_closing_rma() noexcept;
  // Returns whether anything moved.
  bool progress();
  // Whether `progress` has nothing to do. If so, the link must be taken off the agenda.
  bool leave_agenda_if_idle();
  [[nodiscard]] bool has_transfers() const;
  // Whether the peer may be waiting for this process's `progress`.
  [[nodiscard]] bool holds_up_peer() const;
  // Whether it waits for something that no descriptor shows.
  [[nodiscard]] bool must_retry() const;

 private:
  struct Offer {
    Ticket ticket;
    FrameHeader header;
    const std::byte* payload;
    Buffer* copy = nullptr;     // which holds the payload, unless that is the caller's
    std::vector<Lease> leases;  // one a rail, or none while the peer cannot read it
  };
  struct Arrival {
    Frame frame;
    Buffer* message;
    uint64_t generation = 0;  // of the endpoints that an offer is good for, and else zero
    Offered offered{};
    Buffer* loaded = nullptr;
    bool is_dropped = false;  // while it was being read
  };

  [[nodiscard]] bool is_usable() const { return !is_peer_gone_ && !is_disconnected(); }
  [[nodiscard]] bool has_window() const;
  void join_agenda();
  void post(Buffer& message);
  Ticket send_frame(const FrameHeader& header, const std::byte* payload, bool is_stable);
  void take_copy(Offer& offer);
  void announce_endpoints(size_t earlier);
  void expose(Offer& offer, MessageKind kind);
  void on_released(uint32_t released);
  bool handle(Buffer& message);
  void on_read_failed(ReadFailure failure);
  bool read_first(std::byte* into, const Buffer* buffer);
  void release_first();
  bool review_read();
  void review_peer();

  Resources& resources_;
  Agenda& agenda_;
  const std::vector<Rail> rails_;
  MessageChannel channel_;
  Reader reader_;
  bool is_on_agenda_ = false;
  bool is_peer_gone_ = false;
  std::optional<Time> silent_since_;  // after the peer has gone
  bool has_warned_ = false;
  uint64_t message_bytes_received_ = 0;
  uint64_t zero_copy_bytes_ = 0;

  Ticket sent_ = 0;      // frames
  Ticket released_ = 0;  // of them, by the peer
  std::deque<Offer> offers_;
  uint64_t generation_ = 0;  // how often the peer has been told of RMA endpoints
  bool knows_endpoints_ = false;
  uint32_t failed_reads_ = 0;
  bool has_unconfirmed_ = false;  // messages since the last ping
  unsigned pings_ = 0;            // that are unanswered

  std::deque<Arrival> arrivals_;
  uint64_t popped_ = 0;
  uint64_t popped_told_ = 0;
  bool owes_release_ = false;
};

}  // namespace plait::fabric
