#include "engine/hub.hpp"

#include <algorithm>

#include "engine/multicast.hpp"

namespace plait {

Context* Hub::context(uint64_t id) const {
  const auto found = contexts.find(id);
  return found == contexts.end() ? nullptr : found->second;
}

std::optional<uint32_t> Hub::issued_by_closed(uint64_t id) const {
  const auto found = std::ranges::find(closed_, id, &std::pair<uint64_t, uint32_t>::first);
  return found == closed_.end() ? std::nullopt : std::optional(found->second);
}

bool Hub::is_closed(uint64_t id) const {
  return context(id) == nullptr && issued_by_closed(id).has_value();
}

void Hub::remember_closed(const Context& context) {
  if (closed_.size() == max_closed) closed_.pop_back();
  closed_.emplace_front(context.id, context.issued);
}

void Hub::request_link(Peer& peer) const {
  if (!std::exchange(peer.link_requested, true)) switchboard->request_link(peer.number);
}

void Hub::note_backlog(Link& link) {
  if (link.has_backlog() && std::ranges::count(backlogged, &link) == 0) backlogged.push_back(&link);
}

bool Hub::flush() {
  bool moved = false;
  for (Link* link : backlogged) moved = link->flush() || moved;
  std::erase_if(backlogged, [](const Link* link) { return !link->has_backlog(); });
  return moved;
}

const Frame* Hub::find(Peer& peer, const Task& task, uint16_t channel) {
  const Context& owner = *task.context;
  const auto is_sought = [&](const FrameHeader& header) {
    return header.context == owner.id && header.kind == collective_frame &&
           header.sequence == task.sequence &&
           (header.channel == channel || header.signature != owner.cursor.signature);
  };
  for (const ParkedFrame& parked : peer.parked) {
    if (is_sought(parked.frame.header)) return &parked.frame;
  }
  if (peer.link == nullptr) return nullptr;
  while (const Frame* frame = peer.link->peek()) {
    if (is_sought(frame->header)) return frame;
    if (!set_aside(peer, *frame, false)) break;
  }
  return nullptr;
}

void Hub::consume(Peer& peer, const Frame* frame) {
  for (auto parked = peer.parked.begin(); parked != peer.parked.end(); ++parked) {
    if (&parked->frame == frame) {
      peer.parked.erase(parked);
      return;
    }
  }
  peer.link->pop();
}

bool Hub::drain(Peer& peer, bool all) {
  if (peer.link == nullptr) return false;
  // Bounded, so that a peer that keeps sending cannot keep this thread here.
  constexpr int max_frames = 256;
  int frames = 0;
  while (frames < max_frames) {
    const Frame* frame = peer.link->peek();
    if (frame == nullptr || !set_aside(peer, *frame, all)) break;
    ++frames;
  }
  return frames > 0;
}

bool Hub::is_stale(const FrameHeader& header) const {
  const Context* owner = context(header.context);
  if (owner == nullptr) return is_closed(header.context);
  return owner->broken || precedes(header.sequence, owner->current());
}

bool Hub::is_early(const FrameHeader& header) const {
  const Context* owner = context(header.context);
  return owner != nullptr && owner->first != nullptr && owner->first->sequence == header.sequence &&
         precedes(owner->cursor.slice, header.slice);
}

bool Hub::set_aside(Peer& peer, const Frame& frame, bool all) {
  const FrameHeader& header = frame.header;
  if (header.kind >= request_frame) {
    const Context* owner = context(header.context);
    if (owner != nullptr && owner->multicast) {
      if (frame.data == nullptr && !peer.link->load()) return false;
      owner->multicast->on_frame(peer, frame);
    }
  } else if (header.kind != collective_frame) {
    if (!on_message(peer, frame)) return false;
  } else if (!is_stale(header)) {
    if ((!all && is_early(header)) || !peer.link->load()) return false;
    Workspace payload;
    copy_warm(payload.reserve(header.bytes + size_t{1}), frame.data, header.bytes);
    peer.parked.push_back({{header, payload.data()}, std::move(payload)});
  }
  peer.link->pop();
  ++frames_set_aside;
  return true;
}

void Hub::drop_stale_frames() {
  for (Peer& peer : peers) {
    peer.parked.remove_if(
        [this](const ParkedFrame& parked) { return is_stale(parked.frame.header); });
  }
}

void Hub::finish(Operation& operation, std::optional<Failure> failure) {
  if (failure) operation.failure = std::make_unique<Failure>(std::move(*failure));
  finish(operation);
}

void Hub::finish(Operation& operation) {
  if (trace) [[unlikely]] {
    trace->add({operation.call, operation.context->id, operation.traced_since, Clock::now(),
                Trace::whole_call, 0, 0});
  }
  ++operations_finished;
  if (operation.failure && operation.detached) ++operation.context->failed_requests;
  const bool dozed_on = operation.dozed_on;
  operation.done.store(true, std::memory_order_release);  // its owner may free it from here on
  if (dozed_on) {
    const std::scoped_lock lock(doze_mutex);
    dozers.notify_all();
  }
}

}  // namespace plait
