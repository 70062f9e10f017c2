// Reliable multicast over UDP.
//
// The sender keeps each message until all its receivers have given credit for it. A receiver sends
// a negative acknowledgement (NACK) for the datagrams that it lacks, and gets them by unicast.
#pragma once

#include "transport/multicast/datagrams.hpp"
#include "transport/multicast/udp.hpp"
#include "transport/multicast_link.hpp"

namespace plait {

class UdpMulticast final : public MulticastLink {
 public:
  // Datagrams are taken from the ranks for which `is_source` is true.
  UdpMulticast(uint32_t rank, const DatagramFormat& format, const std::vector<bool>& is_source,
               UdpSockets sockets);

  bool progress(UnicastLinks& links) override;
  void on_frame(UnicastLinks& links, uint32_t rank, const Frame& frame) override;

  [[nodiscard]] std::optional<uint32_t> awaited_rank(size_t window) const override;
  uint32_t send(std::span<const std::byte> message, std::span<const uint32_t> receivers) override;

  void expect(uint32_t source, uint32_t number, size_t bytes) override;
  [[nodiscard]] const std::byte* peek(uint32_t source) const override;
  void pop(UnicastLinks& links, uint32_t source) override;
  void reset() override;

  [[nodiscard]] pollfd poll_request() const override { return {sockets_.receiver(), POLLIN, 0}; }
  [[nodiscard]] Time wake_at() const override { return wake_at_; }
  [[nodiscard]] bool is_lossy() const override { return is_lossy_; }
  [[nodiscard]] DatagramCounts counts() const override { return counts_; }

 private:
  using Message = Reassembly::Message;

  struct Retained {
    uint32_t number;
    Workspace memory;
    std::span<const std::byte> datagrams;
    std::vector<uint32_t> awaited_ranks;
  };

  struct Expected {
    Message* message = nullptr;
    Time since;
    bool overdue = false;
  };

  void accept(std::span<const std::byte> datagram, bool is_repair);
  void send_nacks(UnicastLinks& links);
  void repair(UnicastLinks& links, uint32_t rank, uint32_t number, std::span<const std::byte> held);
  void take_credit(uint32_t rank, uint32_t number);
  void record_loss(const Message& message);

  DatagramFormat format_;
  DatagramCodec codec_;
  UdpSockets sockets_;
  DatagramCounts counts_;
  bool has_moved_ = false;

  uint64_t next_number_ = first_message_number;
  std::list<Retained> retained_;
  std::list<Retained> spare_;
  std::vector<std::byte> repairs_;

  Reassembly reassembly_;
  std::vector<Expected> expected_;  // by source
  std::vector<uint32_t> to_drain_;
  Duration nack_delay_;
  bool nack_was_by_timer_ = false;
  Time heard_at_;
  Time wake_at_ = Time::max();
  size_t messages_sampled_ = 0;
  size_t percent_lost_ = 0;  // summed over those messages
  bool is_lossy_ = false;
};

}  // namespace plait
