#include "transport/fabric/fabric_link.hpp"

#include <algorithm>
#include <cstring>

namespace plait::fabric {
namespace {

using namespace std::chrono_literals;

// Each frame that the peer has not released holds one of its buffers, and each offer may hold one
// here.
constexpr uint64_t window_frames = 64;
constexpr size_t window_offers = 16;
constexpr uint64_t release_every = window_frames / 4;
// Messages take the first rail only.
constexpr size_t striped_from_bytes = size_t{32} << 10;
// What a peer sent before it went is under way for no longer than this.
constexpr Duration last_words = 50ms;
constexpr uint32_t max_failed_reads = 4;  // in a row
constexpr Duration warn_of_refusal_after = 10s;

template <class Body>
Body body_of(const Buffer& message) {
  Body body;
  std::memcpy(&body, message.body(), sizeof body);
  return body;
}

}  // namespace

FabricLink::FabricLink(Resources& resources, Agenda& agenda, uint32_t number,
                       std::span<const Rail> rails, Stream stream)
    : Link(Medium::network),
      resources_(resources),
      agenda_(agenda),
      rails_(rails.begin(), rails.end()),
      channel_(resources, *this, number, rails.front().own_nic, std::move(stream)),
      reader_(resources, rails) {
  join_agenda();
}

void FabricLink::join_agenda() {
  if (!is_on_agenda_) agenda_.busy.push_back(this);
  is_on_agenda_ = true;
}

void FabricLink::post(Buffer& message) {
  MessageHeader& header = message.header();
  header.released = static_cast<uint32_t>(popped_told_ = popped_);
  owes_release_ = false;
  if (header.kind != MessageKind::pong) has_unconfirmed_ = header.kind != MessageKind::ping;
  channel_.send(message);
  if (channel_.has_unsent() || !channel_.error().empty()) join_agenda();
}

bool FabricLink::has_window() const {
  return sent_ - released_ < window_frames && offers_.size() < window_offers;
}

bool FabricLink::has_room(const FrameHeader& /*header*/) {
  if (has_window()) return true;
  agenda_.wants_poll = true;
  return false;
}

Ticket FabricLink::send_frame(const FrameHeader& header, const std::byte* payload, bool is_stable) {
  const bool is_striped =
      rails_.size() > 1 && header.kind != FrameKind::eager && header.bytes >= striped_from_bytes;
  if (header.bytes <= max_eager_bytes && !is_striped) {
    Buffer& message = channel_.compose(MessageKind::frame, header.bytes, header);
    if (header.bytes > 0) copy_cached(message.body(), payload, header.bytes);
    message.ticket = ++sent_;
    post(message);
    return is_usable() && !channel_.has_unsent() ? 0 : sent_;
  }
  join_agenda();
  Offer& offer = offers_.emplace_back(Offer{++sent_, header, payload});
  try {
    if (!is_stable) take_copy(offer);
    if (is_usable() && !knows_endpoints_) announce_endpoints(offers_.size() - 1);
    if (is_usable()) expose(offer, MessageKind::offer);
  } catch (const std::exception&) {
    disconnect("this rank could not offer it a frame");  // its numbers would be out of step
    throw;
  }
  return sent_;
}

void FabricLink::take_copy(Offer& offer) {
  offer.copy = &resources_.pool().take(offer.header.bytes);
  copy_cached(offer.copy->data(), offer.payload, offer.header.bytes);
  offer.payload = offer.copy->data();
}

// With the first `earlier` offers, which were made for endpoints that have closed.
void FabricLink::announce_endpoints(size_t earlier) {
  Buffer& message = channel_.compose(MessageKind::endpoints, rails_.size() * sizeof(Name));
  for (size_t i = 0; i < rails_.size(); ++i) {
    const Name name = resources_.rma(rails_[i].own_nic).name();
    std::memcpy(message.body() + i * sizeof name, &name, sizeof name);
  }
  post(message);
  knows_endpoints_ = true;
  ++generation_;
  for (size_t i = 0; i < earlier; ++i) expose(offers_[i], MessageKind::offer_again);
}

// Lets the peer read the payload, and tells it where.
void FabricLink::expose(Offer& offer, MessageKind kind) {
  Offered offered{.number = offer.ticket - 1};
  std::vector<Lease> leases;
  while (leases.size() < rails_.size()) {
    Lease lease =
        resources_.lease(rails_[leases.size()].own_nic, {offer.payload, offer.header.bytes},
                         abi::remote_read, offer.copy);
    if (const Region* region = lease.region()) {
      offered.places[leases.size()] = region->locate(offer.payload);
      leases.push_back(std::move(lease));
    } else {
      leases.clear();
      take_copy(offer);
    }
  }
  offer.leases = std::move(leases);
  post(channel_.compose_with(kind, offered, offer.header));
}

bool FabricLink::is_delivered(Ticket ticket) {
  const bool is_lent = !offers_.empty() && offers_.front().ticket <= ticket;
  if (ticket <= released_ || (is_usable() && !is_lent && !channel_.has_unsent(ticket))) return true;
  agenda_.wants_poll = true;
  return false;
}

void FabricLink::on_released(uint32_t released) {
  released_ = std::min<Ticket>(released_ + (released - static_cast<uint32_t>(released_)), sent_);
  for (; !offers_.empty() && offers_.front().ticket <= released_; offers_.pop_front()) {
    const Offer& offer = offers_.front();
    failed_reads_ = 0;
    offer.copy != nullptr ? resources_.pool().give_back(*offer.copy)
                          : void(zero_copy_bytes_ += offer.header.bytes);
  }
}

// The frames are still delivered, from copies, as those in a socket would be.
void FabricLink::revoke(uint64_t communicator, FrameKind kind) {
  const auto is_meant = [&](const FrameHeader& header) {
    return header.communicator == communicator && header.kind == kind;
  };
  const auto is_lent = [&](const Offer& offer) {
    return offer.copy == nullptr && is_meant(offer.header);
  };
  const bool is_fetching = reader_.state() != Reader::State::idle &&
                           arrivals_.front().loaded == nullptr &&
                           is_meant(arrivals_.front().frame.header);
  if ((is_fetching && reader_.is_in_flight()) ||
      std::ranges::any_of(
          offers_, [&](const Offer& offer) { return is_lent(offer) && !offer.leases.empty(); })) {
    resources_.close_rma();
  }
  if (is_fetching) reader_.reset();
  try {
    for (Offer& offer : offers_) {
      if (is_usable() && is_lent(offer)) take_copy(offer);
    }
  } catch (const std::bad_alloc&) {
    disconnect("no memory");  // short enough to need none
  }
}

void FabricLink::before_closing_rma() noexcept {
  knows_endpoints_ = false;
  for (Offer& offer : offers_) offer.leases.clear();
  reader_.before_closing_rma();
}

void FabricLink::on_sent(Buffer& message, ssize_t result) {
  channel_.on_sent(message, result);
  if (result < 0) join_agenda();
}

bool FabricLink::on_message(Buffer& message) {
  if (!channel_.accept(message)) return false;
  message_bytes_received_ += message.bytes;
  silent_since_.reset();
  while (Buffer* next = channel_.receive()) {
    on_released(next->header().released);
    if (fault().empty() && !handle(*next)) disconnect("it sent a message that cannot be read");
    if (arrivals_.empty() || arrivals_.back().message != next) resources_.pool().give_back(*next);
  }
  return true;
}

// Returns whether the message is well formed.
bool FabricLink::handle(Buffer& message) {
  const MessageHeader& header = message.header();
  const size_t body_bytes = message.bytes - sizeof header;
  switch (header.kind) {
    case MessageKind::frame:
      if (header.frame.bytes != body_bytes) return false;
      arrivals_.push_back({{header.frame, message.body()}, &message});
      return true;
    case MessageKind::offer:
    case MessageKind::offer_again: {
      if (body_bytes != sizeof(Offered) || header.frame.bytes > max_frame_bytes) return false;
      if (header.kind == MessageKind::offer) arrivals_.push_back({{header.frame}, nullptr});
      const auto offered = body_of<Offered>(message);
      if (offered.number < popped_) return true;
      if (offered.number - popped_ >= arrivals_.size()) return false;
      Arrival& arrival = arrivals_[offered.number - popped_];
      arrival.offered = offered;
      arrival.generation = reader_.generation();
      return arrival.generation > 0 && arrival.message == nullptr;
    }
    case MessageKind::endpoints:
      if (body_bytes != rails_.size() * sizeof(Name)) return false;
      reader_.set_endpoints({message.body(), body_bytes});
      return true;
    case MessageKind::read_failed: {
      if (body_bytes != sizeof(ReadFailure)) return false;
      on_read_failed(body_of<ReadFailure>(message));
      return true;
    }
    case MessageKind::ping: post(channel_.compose(MessageKind::pong)); return true;
    case MessageKind::pong: pings_ -= std::min(pings_, 1U); return true;
    case MessageKind::release: return true;
  }
  return false;
}

// A provider may drop a connection for what travelled the other way on it, such as a late read of
// an endpoint that has closed. So the frames are offered again, on new endpoints.
void FabricLink::on_read_failed(ReadFailure failure) {
  const bool was_closed_here = failure.generation != generation_ || !knows_endpoints_;
  if (was_closed_here || offers_.empty()) return;
  if (++failed_reads_ < max_failed_reads) {
    resources_.close_rma();
  } else {
    disconnect("libfabric failed to read from this rank: " + error_text(failure.error));
  }
}

const Frame* FabricLink::peek() {
  if (!arrivals_.empty() && !arrivals_.front().is_dropped) return &arrivals_.front().frame;
  agenda_.wants_poll = true;
  return nullptr;
}

// Returns whether the first frame's payload is there.
bool FabricLink::read_first(std::byte* into, const Buffer* buffer) {
  const Arrival& first = arrivals_.front();
  if (reader_.state() == Reader::State::done && reader_.destination() == into) return true;
  agenda_.wants_poll = true;
  join_agenda();
  if (reader_.state() == Reader::State::done) reader_.reset();
  if (reader_.state() == Reader::State::idle && first.generation == reader_.generation() &&
      is_usable() && !reader_.start(first.offered, {into, first.frame.header.bytes}, buffer)) {
    arrivals_.front().loaded = &resources_.pool().take(first.frame.header.bytes);
  }
  return false;
}

bool FabricLink::load() {
  Arrival& first = arrivals_.front();
  if (first.frame.data != nullptr) return true;
  if (first.loaded == nullptr) {
    if (reader_.state() != Reader::State::idle) return false;  // it is being fetched
    first.loaded = &resources_.pool().take(first.frame.header.bytes);
  }
  if (!read_first(first.loaded->data(), first.loaded)) return false;
  first.frame.data = first.loaded->data();
  return true;
}

bool FabricLink::fetch(std::byte* into, CopyMethod /*method*/) {
  const Arrival& first = arrivals_.front();
  if (first.message == nullptr && first.loaded == nullptr) {
    if (read_first(into, nullptr)) return true;
    if (first.loaded == nullptr) return false;
  }
  if (!load()) return false;
  copy_cached(into, first.frame.data, first.frame.header.bytes);
  return true;
}

// The peer may unregister a released frame, and a read of that would break the connection.
void FabricLink::pop() {
  if (reader_.is_in_flight()) {
    arrivals_.front().is_dropped = true;
  } else {
    release_first();
  }
}

void FabricLink::release_first() {
  const Arrival& first = arrivals_.front();
  const bool was_offered = first.message == nullptr;
  if (was_offered) reader_.reset();
  if (!was_offered) resources_.pool().give_back(*first.message);
  if (first.loaded != nullptr) resources_.pool().give_back(*first.loaded);
  arrivals_.pop_front();
  // The next message says so, if one is sent before the transport's turn.
  if (++popped_ - popped_told_ >= release_every || was_offered) {
    owes_release_ = true;
    join_agenda();
  }
}

bool FabricLink::review_read() {
  if (reader_.state() == Reader::State::idle) return false;
  if (reader_.is_stuck()) resources_.close_rma();
  const bool moved = is_usable() && reader_.progress();
  if (reader_.state() != Reader::State::failed) return moved;
  post(channel_.compose_with(MessageKind::read_failed, reader_.failure()));
  Arrival& first = arrivals_.front();
  if (first.generation == reader_.failure().generation) first.generation = 0;
  reader_.reset();
  return true;
}

void FabricLink::review_peer() {
  if (is_disconnected() || (!is_peer_gone_ && channel_.error().empty())) return;
  const Time now = Clock::now();
  if (!silent_since_) silent_since_ = now;
  if (now - *silent_since_ >= last_words) disconnect();
}

bool FabricLink::progress() {
  bool moved = channel_.flush();
  moved = review_read() || moved;
  if (!arrivals_.empty() && arrivals_.front().is_dropped && !reader_.is_in_flight()) {
    release_first();
    moved = true;
  }
  if (is_usable() && !offers_.empty() && !knows_endpoints_) announce_endpoints(offers_.size());
  if (owes_release_) post(channel_.compose(MessageKind::release));
  review_peer();
  return moved;
}

bool FabricLink::has_transfers() const {
  return !is_disconnected() && (!offers_.empty() || reader_.state() == Reader::State::reading);
}

bool FabricLink::holds_up_peer() const {
  return is_usable() && (!offers_.empty() || owes_release_ || channel_.has_unsent());
}

bool FabricLink::must_retry() const {
  return !is_disconnected() && (is_peer_gone_ || !channel_.error().empty() ||
                                channel_.refused_since() || reader_.is_waiting_to_post());
}

bool FabricLink::leave_agenda_if_idle() {
  const bool has_dropped = !arrivals_.empty() && arrivals_.front().is_dropped;
  is_on_agenda_ = has_transfers() || holds_up_peer() || must_retry() ||
                  (is_usable() && (has_dropped || channel_.is_greeting()));
  return !is_on_agenda_;
}

// A completion says only that a buffer may be reused, so the peer is asked.
bool FabricLink::is_safe_to_close() {
  if (!is_usable() || !channel_.error().empty()) return true;
  if (owes_release_) post(channel_.compose(MessageKind::release));
  if (has_unconfirmed_) {
    post(channel_.compose(MessageKind::ping));
    ++pings_;
  }
  agenda_.wants_poll = true;
  return pings_ == 0 && offers_.empty();
}

void FabricLink::append_poll_requests(std::vector<pollfd>& polled) {
  if (is_usable() && channel_.is_greeting()) polled.push_back(channel_.greeting_poll_request());
}

void FabricLink::on_peer_gone() {
  is_peer_gone_ = true;
  channel_.stop_sending();
  join_agenda();
}

std::string FabricLink::take_warning() {
  const std::optional<Time> since = channel_.refused_since();
  const bool is_refused = since && Clock::now() - *since >= warn_of_refusal_after;
  const bool is_cut = is_disconnected() && !is_peer_gone_ && !channel_.error().empty() &&
                      Clock::now() - silent_since_.value_or(Time{}) >= 4 * last_words;
  if ((!is_refused && !is_cut) || std::exchange(has_warned_, true)) return {};
  return is_cut ? "libfabric cannot send to it: " + channel_.error()
                : "libfabric has found no way to it for 10 s; check the fabric with fi_pingpong";
}

void FabricLink::count(NetworkCounts& counts) const {
  counts.received[rails_.front().own_nic] += message_bytes_received_;
  counts.zero_copy_bytes += zero_copy_bytes_;
  reader_.count(counts);
}

}  // namespace plait::fabric
