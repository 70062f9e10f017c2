#include "engine/core/frame_demux.hpp"

namespace plait {

const Frame* FrameDemux::find(Peer& peer, uint64_t communicator, uint32_t sequence,
                              uint64_t signature, uint16_t channel) {
  const auto is_sought = [&](const FrameHeader& header) {
    if (header.communicator != communicator || header.kind != FrameKind::collective) return false;
    const auto body = header.as<CollectiveHeader>();
    return body.sequence == sequence && (header.channel == channel || body.signature != signature);
  };
  for (const Unexpected& unexpected : unexpected_[peer.number()]) {
    if (is_sought(unexpected.frame.header)) return &unexpected.frame;
  }
  if (peer.link() == nullptr) return nullptr;
  while (const Frame* frame = peer.link()->peek()) {
    if (is_sought(frame->header)) return frame;
    if (!divert(peer, *frame, LaterSlices::leave)) break;
  }
  return nullptr;
}

void FrameDemux::consume(Peer& peer, const Frame* frame) {
  std::list<Unexpected>& queue = unexpected_[peer.number()];
  for (auto unexpected = queue.begin(); unexpected != queue.end(); ++unexpected) {
    if (&unexpected->frame == frame) {
      queue.erase(unexpected);
      return;
    }
  }
  peer.link()->pop();
}

bool FrameDemux::drain(Peer& peer, LaterSlices later_slices) {
  if (peer.link() == nullptr) return false;
  // Bounded, so that a peer that keeps sending cannot keep this thread here.
  constexpr int max_frames = 256;
  int frames = 0;
  while (frames < max_frames) {
    const Frame* frame = peer.link()->peek();
    if (frame == nullptr || !divert(peer, *frame, later_slices)) break;
    ++frames;
  }
  return frames > 0;
}

bool FrameDemux::is_stale(const FrameHeader& header) const {
  const Communicator* owner = communicators_.find(header.communicator);
  if (owner == nullptr) return communicators_.is_closed(header.communicator);
  return owner->failure() != nullptr || owner->is_over(header.as<CollectiveHeader>().sequence);
}

// Takes the frame at the head of the peer's link off it, unless it has to stay for now.
bool FrameDemux::divert(Peer& peer, const Frame& frame, LaterSlices later_slices) {
  bool is_taken = false;
  switch (frame.header.kind) {
    case FrameKind::collective: is_taken = keep_collective(peer, frame, later_slices); break;
    case FrameKind::multicast_nack:
    case FrameKind::multicast_repair:
    case FrameKind::multicast_credit: is_taken = deliver_multicast(peer, frame); break;
    default: is_taken = on_message_(peer, frame);
  }
  if (is_taken) peer.link()->pop();
  has_diverted_ = has_diverted_ || is_taken;
  return is_taken;
}

bool FrameDemux::keep_collective(Peer& peer, const Frame& frame, LaterSlices later_slices) {
  const FrameHeader& header = frame.header;
  if (is_stale(header)) return true;
  const auto body = header.as<CollectiveHeader>();
  const Communicator* owner = communicators_.find(header.communicator);
  const bool is_later = owner != nullptr && owner->is_later_slice(body.sequence, body.slice);
  if ((is_later && later_slices == LaterSlices::leave) || !peer.link()->load()) return false;
  Workspace payload;
  copy_cached(payload.reserve(header.bytes + size_t{1}), frame.data, header.bytes);
  if (!peer.link()->is_intact()) return false;
  unexpected_[peer.number()].push_back({{header, payload.data()}, std::move(payload)});
  return true;
}

bool FrameDemux::deliver_multicast(Peer& peer, const Frame& frame) {
  const Communicator* owner = communicators_.find(frame.header.communicator);
  if (owner == nullptr || owner->multicast_receiver() == nullptr) return true;
  if (frame.data == nullptr && !peer.link()->load()) return false;
  owner->multicast_receiver()->on_frame(peer, frame);
  return true;
}

void FrameDemux::drop_stale() {
  for (std::list<Unexpected>& queue : unexpected_) {
    queue.remove_if([this](const Unexpected& each) { return is_stale(each.frame.header); });
  }
}

void FrameDemux::clear() {
  for (std::list<Unexpected>& queue : unexpected_) queue.clear();
}

}  // namespace plait
