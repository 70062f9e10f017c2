// In these frames `slice` is the tag, `signature` the shape and the dtype, `sequence` the sender's
// number for the message and `amount` its length.
#include "engine/messages.hpp"

#include <algorithm>

#include "engine/wording.hpp"

namespace plait {
namespace {

using Stage = Transfer::Stage;

constexpr size_t part_bytes = size_t{256} << 10;
constexpr size_t lend_from_bytes = size_t{32} << 10;
constexpr size_t credit_bytes = size_t{8} << 20;
constexpr size_t repay_from_bytes = size_t{1} << 20;

// What a waiting message costs its receiver, book-keeping included.
size_t charge(size_t bytes) { return bytes + 128; }

bool is_send(const Transfer& transfer) { return transfer.call.kind == Kind::send; }

bool matches(const Transfer& receive, const Peer& peer, const FrameHeader& header) {
  return !is_send(receive) && receive.stage == Stage::unannounced &&
         receive.context->id == header.context && receive.call.detail == header.slice &&
         (receive.peer == &peer ||
          (receive.peer == nullptr && receive.context->rank_of(&peer) < receive.context->size()));
}

FrameHeader header_of(const Transfer& send, FrameKind kind, size_t bytes) {
  return {.context = send.context->id,
          .signature =
              uint64_t{send.shape.hash()} << 32 | static_cast<uint32_t>(send.call.dtype->name.hash),
          .amount = send.buffer.bytes(),
          .sequence = send.number,
          .slice = static_cast<uint32_t>(send.call.detail),
          .bytes = static_cast<uint32_t>(bytes),
          .kind = kind,
          .channel = 0};
}

FrameHeader reply(FrameKind kind, uint64_t context, uint32_t sequence, uint64_t amount) {
  return {context, 0, amount, sequence, 0, 0, kind, 0};
}

bool add_once(std::vector<Peer*>& peers, Peer* peer) {
  if (std::ranges::count(peers, peer) > 0) return false;
  peers.push_back(peer);
  return true;
}

}  // namespace

void Messages::start(Transfer& transfer) {
  transfers_.push_back(&transfer);
  const auto arrival = std::ranges::find_if(arrivals_, [&](const Arrival& waiting) {
    return matches(transfer, *waiting.peer, waiting.header);
  });
  if (arrival == arrivals_.end()) return;
  match(transfer, *arrival->peer, arrival->header, arrival->payload.data());
  arrivals_.erase(arrival);
}

bool Messages::progress() {
  const uint64_t finished_before = hub_.operations_finished;
  bool moved = false;
  listened_.clear();
  blocked_.clear();
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    Transfer& transfer = **next++;  // it may leave the list
    Peer* peer = transfer.peer;
    if (peer == nullptr) {
      for (Peer* member : transfer.context->members) add_once(listened_, member);
      continue;
    }
    const bool sends = is_send(transfer);
    if (!sends || transfer.stage == Stage::offered || credit_[peer].spent > repay_from_bytes ||
        peer->link == nullptr || peer->link->transport == Transport::self) {
      add_once(listened_, peer);
    }
    if (sends && transfer.stage == Stage::unannounced) {
      // A later send to the same peer must not overtake one that has no room.
      if (std::ranges::count(blocked_, peer) > 0) continue;
      announce(transfer) ? void(moved = true) : blocked_.push_back(peer);
    } else if (sends && transfer.stage != Stage::offered) {
      moved = stream(transfer) || moved;
    }
  }
  for (Peer* peer : listened_) moved = hub_.drain(*peer, false) || moved;
  return send_replies() || moved || hub_.operations_finished != finished_before;
}

bool Messages::send_replies() {
  const size_t waiting = replies_.size();
  replies_.remove_if([this](const auto& queued) {
    const auto& [peer, header] = queued;
    if (header.kind == closed_frame && std::ranges::count(blocked_, peer) > 0) return false;
    Link* link = hub_.link_with_room(*peer, header);
    if (link != nullptr) hub_.send(*link, header, nullptr);
    return link != nullptr || peer->gone;
  });
  return replies_.size() != waiting;
}

bool Messages::send_payload(Transfer& send, const FrameHeader& header) {
  Link* link = hub_.link_with_room(*send.peer, header);
  if (link == nullptr) return false;
  const std::byte* payload = send.buffer.locate(send.moved_bytes, header.bytes);
  const bool may_lend =
      header.kind == part_frame && payload != nullptr && header.bytes >= lend_from_bytes;
  if (link->stages(may_lend) || payload == nullptr) {
    std::byte* staged = link->stages(false) ? link->stage(header.bytes, Staging::one_reader)
                                            : packed_.reserve(header.bytes + size_t{1});
    if (staged == nullptr) return false;
    hub_.threads.share(header.bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      if (end > 0) send.buffer.pack(send.moved_bytes + begin, end - begin, staged + begin);
    });
    payload = staged;
  }
  send.ticket = std::max(send.ticket, hub_.send(*link, header, payload));
  send.moved_bytes += header.bytes;
  send.context->traffic.sent[static_cast<size_t>(link->transport)] += header.bytes;
  ++send.moves;
  return true;
}

bool Messages::announce(Transfer& send) {
  Credit& credit = credit_[send.peer];
  const size_t bytes = send.buffer.bytes();
  const bool eager = bytes <= eager_bytes && credit.spent + charge(bytes) <= credit_bytes;
  send.number = credit.next_number;
  if (!send_payload(send,
                    header_of(send, eager ? message_frame : offer_frame, eager ? bytes : 0))) {
    return false;
  }
  ++credit.next_number;
  send.stage = Stage::offered;
  if (eager) {
    credit.spent += charge(bytes);
    finish(send);
  }
  return true;
}

bool Messages::stream(Transfer& send) {
  if (const size_t left = send.buffer.bytes() - send.moved_bytes; left > 0) {
    return send_payload(send, header_of(send, part_frame, std::min(left, part_bytes)));
  }
  send.stage = Stage::draining;
  if (!send.peer->link->delivered(send.ticket)) return false;
  finish(send);
  return true;
}

bool Messages::deliver(Peer& peer, const Frame& frame) {
  const FrameHeader& header = frame.header;
  switch (header.kind) {
    case message_frame:
    case offer_frame: return on_announcement(peer, frame);
    case part_frame: return on_part(peer, frame);
    case accept_frame: on_accept(peer, header); break;
    case credit_frame: credit_[&peer].spent -= std::min(credit_[&peer].spent, header.amount); break;
    case closed_frame:
      if (hub_.context(header.context) != nullptr) peer.closed[header.context] = header.sequence;
      break;
    default: peer.link->sever("it sent a frame of an unknown kind");
  }
  return true;
}

bool Messages::on_announcement(Peer& peer, const Frame& frame) {
  const FrameHeader& header = frame.header;
  if (header.bytes != (header.kind == message_frame ? header.amount : 0)) {
    peer.link->sever("it sent a message of two lengths");
    return true;
  }
  const Context* context = hub_.context(header.context);
  if (context != nullptr ? context->broken.has_value() : hub_.is_closed(header.context)) {
    repay(peer, header);
    return true;
  }
  if (!peer.link->load()) return false;
  const auto receive = std::ranges::find_if(
      transfers_, [&](const Transfer* posted) { return matches(*posted, peer, header); });
  if (receive != transfers_.end()) {
    match(**receive, peer, header, frame.data);
  } else {
    arrivals_.push_back({&peer, header, {frame.data, frame.data + header.bytes}});
  }
  return true;
}

void Messages::match(Transfer& receive, Peer& peer, const FrameHeader& header,
                     const std::byte* payload) {
  const auto dtype_hash = static_cast<uint32_t>(header.signature);
  const bool fits = header.amount == receive.buffer.bytes() &&
                    dtype_hash == static_cast<uint32_t>(receive.call.dtype->name.hash) &&
                    ArrayShape::match(header.signature >> 32, receive.shape.hash());
  receive.peer = &peer;
  repay(peer, header);
  if (header.kind == offer_frame) {
    replies_.emplace_back(&peer,
                          reply(accept_frame, header.context, header.sequence, fits ? 1 : 0));
  }
  if (!fits) {
    finish(receive, misfit(receive, header.amount, dtype_hash));
  } else if (header.kind == offer_frame && header.amount > 0) {
    receive.stage = Stage::streaming;
    receive.number = header.sequence;
    ++receive.moves;
  } else {
    if (header.bytes > 0) receive.buffer.unpack(0, header.bytes, payload);
    receive.context->traffic.received[static_cast<size_t>(peer.link->transport)] += header.bytes;
    finish(receive);
  }
}

void Messages::repay(Peer& peer, const FrameHeader& header) {
  if (header.kind != message_frame) return;
  size_t& owed = credit_[&peer].owed;
  owed += charge(header.bytes);
  if (owed >= repay_from_bytes) {
    replies_.emplace_back(&peer, reply(credit_frame, 0, 0, std::exchange(owed, 0)));
  }
}

// A send that does not fit its receive ends well whatever its size; the receiver has the error.
void Messages::on_accept(Peer& peer, const FrameHeader& header) {
  Transfer* send = find(Kind::send, peer, header.sequence);
  if (send == nullptr || send->stage != Stage::offered) return;
  send->stage = Stage::streaming;
  ++send->moves;
  if (header.amount == 0) finish(*send);
}

bool Messages::on_part(Peer& peer, const Frame& frame) {
  Transfer* receive = find(Kind::recv, peer, frame.header.sequence);
  if (receive == nullptr) return true;
  const size_t bytes = frame.header.bytes;
  if (bytes == 0 || bytes > receive->buffer.bytes() - receive->moved_bytes) {
    peer.link->sever("it sent more than it offered");
    return true;
  }
  std::byte* place = receive->buffer.locate(receive->moved_bytes, bytes);
  if (frame.data == nullptr && place != nullptr) {
    if (!peer.link->fetch(place)) return false;
  } else {
    if (!peer.link->load()) return false;
    hub_.threads.share(bytes, [&](size_t begin, size_t end, size_t /*part*/) {
      receive->buffer.unpack(receive->moved_bytes + begin, end - begin, frame.data + begin);
    });
  }
  receive->context->traffic.received[static_cast<size_t>(peer.link->transport)] += bytes;
  receive->moved_bytes += bytes;
  ++receive->moves;
  if (receive->moved_bytes == receive->buffer.bytes()) finish(*receive);
  return true;
}

Transfer* Messages::find(Kind kind, const Peer& peer, uint32_t number) const {
  const auto found = std::ranges::find_if(transfers_, [&](const Transfer* transfer) {
    return transfer->call.kind == kind && transfer->peer == &peer &&
           transfer->stage != Stage::unannounced && transfer->number == number;
  });
  return found == transfers_.end() ? nullptr : *found;
}

Wait Messages::wait_of(const Transfer& transfer) {
  if (!is_send(transfer) || transfer.stage == Stage::offered)
    return {transfer.peer, Wait::For::frame};
  return {transfer.peer, transfer.stage == Stage::draining ? Wait::For::delivery : Wait::For::room};
}

void Messages::finish(Transfer& transfer, std::optional<Failure> failure) {
  transfers_.erase(std::ranges::find(transfers_, &transfer));
  hub_.finish(transfer, std::move(failure));
}

void Messages::fail(Transfer& transfer, const Failure& failure) { finish(transfer, failure); }

void Messages::abandon(Context& context, const Failure& failure) {
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    Transfer& transfer = **next++;
    if (transfer.context != &context) continue;
    if (transfer.ticket != 0) transfer.peer->link->recall(context.id, part_frame);
    finish(transfer, failure);
  }
  arrivals_.remove_if([&](const Arrival& arrival) {
    if (arrival.header.context == context.id) repay(*arrival.peer, arrival.header);
    return arrival.header.context == context.id;
  });
}

void Messages::announce_closed(Peer& peer, uint64_t context, uint32_t issued) {
  replies_.emplace_back(&peer, reply(closed_frame, context, issued, 0));
}

}  // namespace plait
