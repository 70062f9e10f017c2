#include "engine/p2p/point_to_point.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "engine/core/wording.hpp"
#include "kernels/cpu_profile.hpp"

namespace plait {
namespace {

constexpr size_t part_bytes = size_t{256} << 10;
constexpr size_t zero_copy_from_bytes = size_t{32} << 10;
constexpr size_t shared_from_bytes = size_t{8} << 10;
constexpr size_t uncached_from_bytes = size_t{8} << 20;
constexpr size_t huge_pages_from_bytes = 2 * huge_page_bytes;
constexpr size_t credit_bytes = size_t{8} << 20;
constexpr size_t return_credit_from_bytes = size_t{1} << 20;

// What an unexpected message costs its receiver, book-keeping included.
size_t charge(size_t bytes) { return bytes + 128; }

uint32_t dtype_hash(const Operation& operation) {
  return static_cast<uint32_t>(operation.call().dtype->name.hash);
}

bool fits_loosely(const Envelope& envelope, const Operation& receive) {
  static const auto raw = static_cast<uint32_t>(intern_dtype("uint8", 1).name.hash);
  const uint32_t own = dtype_hash(receive);
  return envelope.message_bytes % receive.call().dtype->item_bytes == 0 &&
         (envelope.dtype == own || envelope.dtype == raw || own == raw ||
          envelope.message_bytes == 0);
}

void add_once(std::vector<Peer*>& peers, Peer* peer) {
  if (std::ranges::count(peers, peer) == 0) peers.push_back(peer);
}

}  // namespace

bool PointToPoint::matches(const MessageOp& receive, const Arrival& arrival) {
  const Communicator& communicator = receive.communicator();
  const uint64_t tag = receive.call().detail;
  return !receive.is_send() && receive.stage_ == Stage::posted &&
         communicator.id() == arrival.communicator &&
         (tag == arrival.envelope.tag || tag == any_tag) &&
         (arrival.is_claimed ? receive.request_.claimed == arrival.envelope.number
                             : !receive.request_.claimed) &&
         (receive.peer_ == arrival.peer ||
          (receive.peer_ == nullptr && communicator.rank_of(*arrival.peer) < communicator.size()));
}

void PointToPoint::start(MessageOp& operation) {
  pending_.push_back(&operation);
  if (operation.is_send()) return;
  const auto found = std::ranges::find_if(
      unexpected_, [&](const Unexpected& each) { return matches(operation, each.arrival); });
  if (found == unexpected_.end()) {
    if (operation.request_.claimed) {
      fail(operation,
           {Cause::misuse, "that message has been received already, or is another group's", {}});
    } else if (operation.request_.is_peek) {
      // Only a connection shows a peer's death.
      const auto sources = operation.peer_ != nullptr ? std::span<Peer* const>(&operation.peer_, 1)
                                                      : operation.communicator().members();
      for (Peer* source : sources) peers_.link_with_room(*source, {});
    }
  } else if (operation.call().kind == Kind::probe) {
    report(operation, found->arrival);
  } else {
    match(operation, found->arrival, found->payload.data());
    unexpected_.erase(found);
  }
}

bool PointToPoint::progress() {
  bool moved = false;
  to_drain_.clear();
  without_room_.clear();
  for (auto next = pending_.begin(); next != pending_.end();) {
    MessageOp& operation = **next++;  // it may leave the list
    Peer* peer = operation.peer_;
    if (peer == nullptr) {
      for (Peer* member : operation.communicator().members()) add_once(to_drain_, member);
      continue;
    }
    const bool sends = operation.is_send();
    if (!sends || operation.stage_ == Stage::requested || peer->link() == nullptr ||
        credit_[peer->number()].spent > return_credit_from_bytes || peer->is_self()) {
      add_once(to_drain_, peer);
    }
    if (sends && operation.stage_ == Stage::posted) {
      // A later send to the same peer must not overtake one that has no room.
      if (std::ranges::count(without_room_, peer) > 0) continue;
      announce(operation) ? void(moved = true) : without_room_.push_back(peer);
    } else if (sends && operation.stage_ != Stage::requested) {
      moved = stream(operation) || moved;
    }
  }
  for (Peer* peer : to_drain_) moved = demux_.drain(*peer, FrameDemux::LaterSlices::leave) || moved;
  return send_replies() || moved;
}

bool PointToPoint::send_replies() {
  return replies_.remove_if([this](const auto& reply) {
    const auto& [peer, header] = reply;
    if (header.kind == FrameKind::closed && std::ranges::count(without_room_, peer) > 0)
      return false;
    Link* link = peers_.link_with_room(*peer, header);
    if (link != nullptr) peers_.send(*link, header, nullptr);
    return link != nullptr || peer->is_gone();
  }) > 0;
}

// Null if the link has no room.
std::byte* PointToPoint::stage(Link& link, const View& buffer, size_t offset, size_t bytes) {
  std::byte* staged = link.needs_staging(false) ? link.stage(bytes, Staging::one_reader)
                                                : packed_.reserve(bytes + 1);
  if (staged == nullptr || bytes == 0) return staged;
  threads_.share(bytes, [&](size_t begin, size_t end, size_t /*part*/) {
    buffer.pack(offset + begin, end - begin, staged + begin);
  });
  return staged;
}

bool PointToPoint::send_payload(MessageOp& send, const FrameHeader& header) {
  Link* link = peers_.link_with_room(*send.peer_, header);
  if (link == nullptr) return false;
  const View& buffer = send.request_.buffer;
  const bool is_data = header.kind == FrameKind::data;
  Ticket ticket = 0;
  shared_payload_.clear();
  if (is_data && header.bytes >= shared_from_bytes && link->medium() == Medium::shm &&
      shared_payload_.append(buffer, send.moved_bytes_, header.bytes)) {
    ticket = link->send_shared(header, shared_payload_);
    send.communicator().count_shared(header.bytes);
  } else {
    const std::byte* payload = buffer.locate(send.moved_bytes_, header.bytes);
    const bool is_staged =
        link->needs_staging(is_data && header.bytes >= zero_copy_from_bytes) || payload == nullptr;
    if (is_staged) {
      payload = stage(*link, buffer, send.moved_bytes_, header.bytes);
      if (payload == nullptr) return false;
    }
    ticket = peers_.send(*link, header, payload, is_data && !is_staged);
  }
  send.ticket_ = std::max(send.ticket_, ticket);
  send.moved_bytes_ += header.bytes;
  send.communicator().count_sent(link->medium(), header.bytes);
  send.record_progress();
  return true;
}

bool PointToPoint::announce(MessageOp& send) {
  Credit& credit = credit_[send.peer_->number()];
  const size_t bytes = send.bytes();
  const bool is_eager = bytes <= eager_bytes && !send.request_.is_synchronous &&
                        credit.spent + charge(bytes) <= credit_bytes;
  send.number_ = credit.next_number;
  const Envelope envelope{bytes, send.number_, static_cast<uint32_t>(send.call().detail),
                          dtype_hash(send), send.request_.shape.hash()};
  const uint64_t id = send.communicator().id();
  if (!send_payload(send, is_eager ? FrameHeader::of(id, EagerHeader{envelope}, bytes)
                                   : FrameHeader::of(id, RequestToSendHeader{envelope}))) {
    return false;
  }
  ++credit.next_number;
  send.stage_ = Stage::requested;
  if (is_eager) {
    credit.spent += charge(bytes);
    finish(send);
  }
  return true;
}

bool PointToPoint::stream(MessageOp& send) {
  if (const size_t left = send.bytes() - send.moved_bytes_; left > 0) {
    return send_payload(send, FrameHeader::of(send.communicator().id(), DataHeader{send.number_},
                                              std::min(left, part_bytes)));
  }
  send.stage_ = Stage::draining;
  if (!send.peer_->link()->is_delivered(send.ticket_)) return false;
  finish(send);
  return true;
}

bool PointToPoint::on_frame(Peer& peer, const Frame& frame) {
  const FrameHeader& header = frame.header;
  switch (header.kind) {
    case FrameKind::eager:
      return on_arrival({&peer, header.communicator, header.as<EagerHeader>().envelope, true},
                        frame);
    case FrameKind::request_to_send:
      return on_arrival(
          {&peer, header.communicator, header.as<RequestToSendHeader>().envelope, false}, frame);
    case FrameKind::data: return on_data(peer, frame);
    case FrameKind::clear_to_send: on_clear_to_send(peer, header.as<ClearToSendHeader>()); break;
    case FrameKind::credit: {
      size_t& spent = credit_[peer.number()].spent;
      spent -= std::min(spent, header.as<CreditHeader>().bytes);
      break;
    }
    case FrameKind::closed:
      if (Communicator* communicator = communicators_.find(header.communicator)) {
        communicator->set_closed_by(peer, header.as<ClosedHeader>().collectives_issued);
      }
      break;
    default: peer.link()->disconnect("it sent a frame of an unknown kind");
  }
  return true;
}

bool PointToPoint::on_arrival(const Arrival& arrival, const Frame& frame) {
  Link& link = *arrival.peer->link();
  if (frame.header.bytes != (arrival.is_eager ? arrival.envelope.message_bytes : 0)) {
    link.disconnect("it sent a message of two lengths");
    return true;
  }
  const Communicator* communicator = communicators_.find(arrival.communicator);
  if (communicator != nullptr ? communicator->failure() != nullptr
                              : communicators_.is_closed(arrival.communicator)) {
    return_credit(arrival);
    return true;
  }
  if (!link.load()) return false;
  const auto taker = std::ranges::find_if(pending_, [&](const MessageOp* posted) {
    return (posted->call().kind == Kind::recv || posted->request_.claims) &&
           matches(*posted, arrival);
  });
  if (taker != pending_.end() && (*taker)->call().kind == Kind::recv) {
    match(**taker, arrival, frame.data);
    return true;
  }
  unexpected_.push_back({arrival, {frame.data, frame.data + frame.header.bytes}});
  Arrival& kept = unexpected_.back().arrival;
  if (taker != pending_.end()) report(**taker, kept);
  for (auto next = pending_.begin(); next != pending_.end();) {
    MessageOp& probe = **next++;
    if (matches(probe, kept)) report(probe, kept);
  }
  return true;
}

void PointToPoint::report(MessageOp& probe, Arrival& arrival) {
  probe.peer_ = arrival.peer;
  probe.envelope_ = arrival.envelope;
  arrival.is_claimed = probe.request_.claims;
  finish(probe);
}

bool PointToPoint::fits(const MessageOp& receive, const Envelope& envelope) {
  const MessageRequest& request = receive.request_;
  const DType& dtype = *receive.call().dtype;
  const bool is_same_dtype = envelope.dtype == dtype_hash(receive);
  if (&dtype == &any_dtype()) return scalar_with_hash(envelope.dtype) != Scalar::opaque;
  if (is_same_dtype && request.allocates) return true;
  const bool is_loose = request.is_loose || receive.communicator().has_loose_receives();
  if (is_same_dtype && envelope.message_bytes == receive.bytes())
    return is_loose || ArrayShape::match(envelope.shape, request.shape.hash());
  return is_loose && (request.allocates || envelope.message_bytes <= receive.bytes()) &&
         dtype.item_bytes > 0 && fits_loosely(envelope, receive);
}

// False if there is no memory for the message.
bool PointToPoint::allocate(MessageOp& receive) {
  const size_t bytes = receive.envelope_.message_bytes;
  if (bytes > PTRDIFF_MAX / 2) return false;
  std::byte* data = nullptr;
  try {
    data = receive.allocated_.reserve(std::max<size_t>(bytes, 1));
  } catch (const std::bad_alloc&) {
    return false;
  }
  if (bytes >= huge_pages_from_bytes) {
    const size_t skipped = -reinterpret_cast<uintptr_t>(data) % page_bytes();
    madvise(data + skipped, bytes - skipped, MADV_HUGEPAGE);
  }
  receive.allocated_view_.point_at(data, bytes);
  return true;
}

void PointToPoint::match(MessageOp& receive, const Arrival& arrival, const std::byte* payload) {
  const Envelope& envelope = receive.envelope_ = arrival.envelope;
  Communicator& communicator = receive.communicator();
  const size_t bytes = envelope.message_bytes;
  const bool is_fit = fits(receive, envelope);
  const bool is_wanted = is_fit && (!receive.request_.allocates || allocate(receive));
  receive.peer_ = arrival.peer;
  return_credit(arrival);
  if (!arrival.is_eager) {
    const ClearToSendHeader reply{envelope.number, is_wanted ? 1U : 0U};
    replies_.emplace_back(arrival.peer, FrameHeader::of(arrival.communicator, reply));
  }
  if (!is_fit) {
    fail(receive, message_mismatch(receive, communicator.rank_of(*arrival.peer), envelope));
  } else if (!is_wanted) {
    fail(receive, blame(communicator, &receive, Cause::exhausted, {communicator.rank()},
                        "has no memory for a message of " + std::to_string(bytes) + " bytes"));
  } else if (bytes == 0) {
    finish(receive);
  } else if (arrival.is_eager) {
    receive.destination().unpack(0, bytes, payload);
    communicator.count_received(arrival.peer->link()->medium(), bytes);
    finish(receive);
  } else {
    receive.stage_ = Stage::streaming;
    receive.number_ = envelope.number;
    receive.record_progress();
  }
}

void PointToPoint::return_credit(const Arrival& arrival) {
  if (!arrival.is_eager) return;
  size_t& owed = credit_[arrival.peer->number()].owed;
  owed += charge(arrival.envelope.message_bytes);
  if (owed >= return_credit_from_bytes) {
    replies_.emplace_back(arrival.peer, FrameHeader::of(0, CreditHeader{std::exchange(owed, 0)}));
  }
}

// A send that does not fit its receive ends well whatever its size; the receiver has the error.
void PointToPoint::on_clear_to_send(Peer& peer, ClearToSendHeader header) {
  MessageOp* send = find(Kind::send, peer, header.number);
  if (send == nullptr || send->stage_ != Stage::requested) return;
  send->stage_ = Stage::streaming;
  send->record_progress();
  if (header.is_wanted == 0) finish(*send);
}

bool PointToPoint::on_data(Peer& peer, const Frame& frame) {
  MessageOp* receive = find(Kind::recv, peer, frame.header.as<DataHeader>().number);
  if (receive == nullptr) return true;
  Link& link = *peer.link();
  const View& buffer = receive->destination();
  const size_t offset = receive->moved_bytes_;
  const size_t bytes = frame.header.bytes;
  if (bytes == 0 || bytes > receive->envelope_.message_bytes - offset) {
    link.disconnect("it sent more than it announced");
    return true;
  }
  std::byte* place = buffer.locate(offset, bytes);
  if ((frame.data == nullptr || frame.is_borrowed) && place != nullptr) {
    const CpuProfile& cpu = cpu_profile();
    if (!link.fetch(place,
                    buffer.bytes() >= uncached_from_bytes ? cpu.uncached_copy : cpu.cached_copy))
      return false;
  } else {
    if (!link.load()) return false;
    threads_.share(bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      buffer.unpack(offset + begin, end - begin, frame.data + begin);
    });
    if (!link.is_intact()) return false;
  }
  receive->communicator().count_received(link.medium(), bytes);
  receive->moved_bytes_ += bytes;
  receive->record_progress();
  if (receive->moved_bytes_ == receive->envelope_.message_bytes) finish(*receive);
  return true;
}

MessageOp* PointToPoint::find(Kind kind, const Peer& peer, uint32_t number) const {
  const auto found = std::ranges::find_if(pending_, [&](const MessageOp* operation) {
    return operation->call().kind == kind && operation->peer_ == &peer &&
           operation->stage_ != Stage::posted && operation->number_ == number;
  });
  return found == pending_.end() ? nullptr : *found;
}

void PointToPoint::finish(MessageOp& operation) {
  pending_.erase(std::ranges::find(pending_, &operation));
  completions_.finish(operation);
}

void PointToPoint::fail(MessageOp& operation, const Failure& failure) {
  auto copy = std::make_unique<Failure>(failure);
  if (!operation.is_unannounced())
    operation.peer_->link()->revoke(operation.communicator().id(), FrameKind::data);
  pending_.erase(std::ranges::find(pending_, &operation));
  completions_.fail(operation, std::move(copy));
}

void PointToPoint::fail_all(const Communicator& communicator, const Failure& failure) {
  for (auto next = pending_.begin(); next != pending_.end();) {
    MessageOp& operation = **next++;
    if (&operation.communicator() != &communicator) continue;
    fail(operation, failure);
  }
  unexpected_.remove_if([&](const Unexpected& each) {
    if (each.arrival.communicator == communicator.id()) return_credit(each.arrival);
    return each.arrival.communicator == communicator.id();
  });
}

void PointToPoint::announce_closed(Peer& peer, uint64_t communicator, uint32_t issued) {
  replies_.emplace_back(&peer, FrameHeader::of(communicator, ClosedHeader{issued}));
}

}  // namespace plait
