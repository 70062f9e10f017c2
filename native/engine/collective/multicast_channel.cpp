#include "engine/collective/multicast_channel.hpp"

namespace plait {

MulticastChannel::MulticastChannel(Communicator& communicator, PeerTable& peers, FrameDemux& demux,
                                   std::unique_ptr<MulticastLink> link, bool is_required)
    : communicator_(communicator),
      peers_(peers),
      demux_(demux),
      link_(std::move(link)),
      is_required_(is_required),
      announced_(communicator.size()) {
  communicator.set_multicast_receiver(this);
}

void MulticastChannel::on_frame(Peer& peer, const Frame& frame) {
  if (frame.header.kind == FrameKind::multicast_repair) {
    communicator_.count_received(Medium::network, frame.header.bytes);
  }
  link_->on_frame(*this, communicator_.rank_of(peer), frame);
}

Peer* MulticastChannel::awaited_peer(size_t window) const {
  const std::optional<uint32_t> rank = link_->awaited_rank(window);
  return rank ? &communicator_.peer(*rank) : nullptr;
}

void MulticastChannel::send(FrameHeader header, const std::byte* message,
                            std::span<const Channel> to) {
  receivers_.clear();
  for (const Channel& channel : to) {
    if (channel.number == header.channel) receivers_.push_back(channel.rank);
  }
  const uint32_t number = link_->send({message, header.bytes}, receivers_);
  communicator_.count_sent(Medium::multicast, header.bytes);
  header.bytes = sizeof number;
  for (const uint32_t rank : receivers_) {
    peers_.send(*communicator_.peer(rank).link(), header,
                reinterpret_cast<const std::byte*>(&number));
  }
}

const Frame* MulticastChannel::find(const Agreement& agreement, Channel from, size_t bytes) {
  std::optional<Frame>& announced = announced_[from.rank];
  if (!announced) {
    Peer& peer = communicator_.peer(from.rank);
    const Frame* frame = demux_.find(peer, communicator_.id(), agreement.sequence(),
                                     agreement.signature(), from.number);
    if (frame == nullptr ||
        frame->header.as<CollectiveHeader>().signature != agreement.signature()) {
      return frame;
    }
    uint32_t number = 0;
    if (frame->header.bytes != sizeof number) {
      peer.link()->disconnect("it announced no multicast message");
      return nullptr;
    }
    if (frame->data == nullptr && !peer.link()->load()) return nullptr;
    std::memcpy(&number, frame->data, sizeof number);
    link_->expect(from.rank, number, bytes);
    announced = {frame->header, nullptr};
    announced->header.bytes = static_cast<uint32_t>(bytes);
    demux_.consume(peer, frame);
  }
  announced->data = link_->peek(from.rank);
  return announced->data != nullptr ? &*announced : nullptr;
}

void MulticastChannel::consume(uint32_t source) {
  if (const auto frame = std::exchange(announced_[source], std::nullopt)) {
    communicator_.count_received(Medium::multicast, frame->header.bytes);
    link_->pop(*this, source);
  }
}

void MulticastChannel::reset() {
  link_->reset();
  std::ranges::fill(announced_, std::nullopt);
}

void MulticastChannel::close() {
  communicator_.set_multicast_receiver(nullptr);
  final_counts_ = counts();
  link_.reset();
}

bool MulticastChannel::is_linked(uint32_t rank) const {
  return communicator_.peer(rank).link() != nullptr;
}

// The ranks are on different hosts, and such a link queues what it has no room for.
void MulticastChannel::send(uint32_t rank, FrameHeader header, const std::byte* payload) {
  Link& link = *communicator_.peer(rank).link();
  if (link.medium() != Medium::network) return;
  if (header.kind == FrameKind::multicast_repair)
    communicator_.count_sent(Medium::network, header.bytes);
  header.communicator = communicator_.id();
  peers_.send(link, header, payload);
}

void MulticastChannel::drain(uint32_t rank) {
  demux_.drain(communicator_.peer(rank), FrameDemux::LaterSlices::take);
}

}  // namespace plait
