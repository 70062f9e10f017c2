// A communicator's multicast link as steps use it: like a channel, with frames.
//
// A message is announced to each receiver by an ordinary frame, whose payload is its number.
#pragma once

#include "engine/collective/agreement.hpp"
#include "engine/core/frame_demux.hpp"
#include "engine/core/program.hpp"
#include "transport/multicast_link.hpp"

namespace plait {

class MulticastChannel final : public MulticastReceiver, private UnicastLinks {
 public:
  MulticastChannel(Communicator& communicator, PeerTable& peers, FrameDemux& demux,
                   std::unique_ptr<MulticastLink> link, bool is_required);
  MulticastChannel(const MulticastChannel&) = delete;
  MulticastChannel& operator=(const MulticastChannel&) = delete;
  ~MulticastChannel() { communicator_.set_multicast_receiver(nullptr); }

  [[nodiscard]] const MulticastLink& link() const { return *link_; }
  bool progress() { return link_->progress(*this); }
  void on_frame(Peer& peer, const Frame& frame) override;

  // Null, unless `window` messages already lack credit: then a peer that owes it.
  [[nodiscard]] Peer* awaited_peer(size_t window = 1) const;
  // Multicasts the message, and announces it to those of `to` on the header's channel.
  void send(FrameHeader header, const std::byte* message, std::span<const Channel> to);

  // As those of `FrameDemux`.
  const Frame* find(const Agreement& agreement, Channel from, size_t bytes);
  void consume(uint32_t source);
  // The call has failed.
  void reset();

  // Closes the sockets. Only the counts and `given_up_for` may be asked for afterwards.
  void close();
  [[nodiscard]] DatagramCounts counts() const { return link_ ? link_->counts() : final_counts_; }

  [[nodiscard]] bool is_required() const { return is_required_; }
  // The rank for whose sake the communicator has given multicast up, if it has.
  [[nodiscard]] std::optional<uint32_t> given_up_for() const { return given_up_for_; }
  void give_up_for(uint32_t rank) { given_up_for_ = rank; }

 private:
  [[nodiscard]] bool is_linked(uint32_t rank) const override;
  void send(uint32_t rank, FrameHeader header, const std::byte* payload) override;
  void drain(uint32_t rank) override;

  Communicator& communicator_;
  PeerTable& peers_;
  FrameDemux& demux_;
  std::unique_ptr<MulticastLink> link_;
  DatagramCounts final_counts_;
  bool is_required_;
  std::optional<uint32_t> given_up_for_;
  std::vector<std::optional<Frame>> announced_;  // by source
  std::vector<uint32_t> receivers_;
};

}  // namespace plait
