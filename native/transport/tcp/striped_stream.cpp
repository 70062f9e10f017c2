#include "transport/tcp/striped_stream.hpp"

#include <algorithm>

#include "system/sockets.hpp"

namespace plait {
namespace {

using namespace std::chrono_literals;

// A shorter write takes the fastest rail whole.
constexpr size_t stripe_from_bytes = size_t{16} << 10;
constexpr size_t max_segment_bytes = size_t{128} << 10;
constexpr size_t segment_read_ahead = 4096;
// It bounds what a reader must set aside while a rail stalls unnoticed.
constexpr size_t max_unacknowledged_bytes = size_t{32} << 20;
constexpr size_t forget_from_bytes = size_t{256} << 10;
constexpr Duration rail_review_gap = 50ms;
// The control thread may be about to add a connection on which the peer has written already.
constexpr Duration late_connection = 1s;

}  // namespace

void StripedStream::add(Stream stream, const Rail& rail, std::string name) {
  connections_.push_back({std::move(stream), rail.own_nic, rail.speed, std::move(name)});
  all_ended_since_.reset();
}

size_t StripedStream::receive(Connection& from, std::span<std::byte> into) {
  if (!from.input.empty()) return from.input.take(into);
  if (from.is_drained) return 0;
  const size_t count = from.stream.read(into);
  from.is_drained = count < into.size();
  return count;
}

bool StripedStream::has_segment(Connection& from) {
  if (from.incoming.size() > 0) return true;
  SegmentHeader header;
  if (from.input.size() < sizeof header && !from.is_drained) {
    const size_t count = from.stream.read(from.input.room(segment_read_ahead));
    from.input.commit(count);
    from.is_drained = count < segment_read_ahead;
  }
  if (from.input.size() < sizeof header || is_malformed_) return false;
  from.input.take(std::as_writable_bytes(std::span(&header, 1)));
  const Range range = header.range;
  is_malformed_ = range.end <= range.begin || range.size() > max_segment_bytes;
  if (!is_malformed_) from.incoming = range;
  return !is_malformed_;
}

size_t StripedStream::read_in_order(std::span<std::byte> into) {
  std::erase_if(early_, [this](const Early& early) { return early.end <= position_; });
  for (auto& [end, bytes] : early_) {
    if (end - bytes.size() > position_) continue;
    bytes.drop(bytes.size() - (end - position_));
    return bytes.take(into);
  }
  for (Connection& from : connections_) {
    if (!has_segment(from) || from.incoming.begin != position_) continue;
    const size_t count = receive(from, into.first(std::min(into.size(), from.incoming.size())));
    from.incoming.begin += count;
    if (count > 0) return count;
  }
  return 0;
}

// What is wanted may have been sent again behind this. The copy is made only when the reader would
// otherwise wait.
bool StripedStream::set_aside(Connection& from) {
  if (!has_segment(from) || from.incoming.begin == position_) return false;
  if (from.is_drained && from.input.empty()) return false;
  auto early = std::ranges::find_if(early_, [&](const Early& each) {
    return each.end == from.incoming.begin && each.bytes.size() < max_segment_bytes;
  });
  if (early == early_.end()) early = early_.insert(early, {from.incoming.begin});
  const size_t count = receive(from, early->bytes.room(from.incoming.size()));
  early->bytes.commit(count);
  early->end = from.incoming.begin += count;
  if (early->bytes.empty()) early_.erase(early);
  return count > 0;
}

size_t StripedStream::read(std::span<std::byte> into) {
  for (Connection& each : connections_) each.is_drained = each.stream.at_end();
  size_t done = 0;
  while (done < into.size()) {
    const size_t count = read_in_order(into.subspan(done));
    done += count;
    position_ += count;
    if (count == 0 &&
        std::ranges::none_of(connections_, [this](Connection& each) { return set_aside(each); })) {
      break;
    }
  }
  if (done == 0) on_starved();
  return done;
}

void StripedStream::on_starved() {
  flush();
  const auto ended = static_cast<size_t>(
      std::ranges::count_if(connections_, [](const auto& each) { return each.stream.at_end(); }));
  if (ended == connections_.size() && !all_ended_since_) all_ended_since_ = Clock::now();
  at_end_ = is_corrupt() || (ended > 0 && is_peer_gone_) ||
            (all_ended_since_ && Clock::now() - *all_ended_since_ >= late_connection);
}

void StripedStream::write(std::span<const iovec> parts) {
  if (!is_writable()) return;
  if (kept_.size() >= forget_from_bytes) forget_acknowledged();
  last_write_bytes_ = 0;
  for (const iovec& part : parts) last_write_bytes_ += part.iov_len;
  kept_.room(last_write_bytes_);  // so that all is kept, or nothing
  for (const iovec& part : parts)
    kept_.append({static_cast<const std::byte*>(part.iov_base), part.iov_len});
  fresh_.end += last_write_bytes_;
  while (write_segment()) {
  }
}

// A rail whose socket is full is passed over, so the others make up for a wrong speed.
StripedStream::Connection* StripedStream::choose(bool is_short) {
  Connection* best = nullptr;
  for (Connection& each : connections_) {
    if (!each.is_healthy() || each.stream.unsent() > 0) continue;
    if (best == nullptr || (is_short ? each.speed > best->speed : each.load < best->load))
      best = &each;
  }
  return best;
}

bool StripedStream::write_segment() {
  const bool is_lost = !lost_.empty();
  Range& pending = is_lost ? lost_.front() : fresh_;
  if (pending.size() == 0) return false;
  const auto is_too_far = [&] { return kept_.size() - fresh_.size() > max_unacknowledged_bytes; };
  if (!is_lost && is_too_far()) forget_acknowledged();
  const bool is_short = std::max(last_write_bytes_, pending.size()) < stripe_from_bytes;
  Connection* to = is_lost || !is_too_far() ? choose(is_short) : nullptr;
  if (to == nullptr) return false;

  double speed = 0;
  for (const Connection& each : connections_) speed += each.is_healthy() ? each.speed : 0;
  const double share = is_short ? 1 : to->speed / speed;
  const size_t stripe =
      std::min(std::max(last_write_bytes_, pending.size()), 2 * max_segment_bytes);
  const size_t fair =
      round_up(static_cast<size_t>(share * static_cast<double>(stripe)) + 1, sizeof(SegmentHeader));
  const size_t bytes = std::min({fair, max_segment_bytes, pending.size()});
  SegmentHeader header{{pending.begin, pending.begin + bytes}};
  const auto payload = kept_.bytes().last(fresh_.end - pending.begin);

  // Nothing may throw after the write.
  auto& unacknowledged = to->unacknowledged;
  if (unacknowledged.empty() || unacknowledged.back().range.end != pending.begin ||
      unacknowledged.back().range.size() >= stripe_from_bytes) {
    unacknowledged.push_back({{pending.begin, pending.begin}, 0});
  }
  to->stream.write(std::array{iovec{&header, sizeof header},
                              iovec{const_cast<std::byte*>(payload.data()), bytes}});
  unacknowledged.back().range.end = pending.begin += bytes;
  unacknowledged.back().socket_end = to->stream.is_writable() ? to->stream.written() : UINT64_MAX;
  if (is_lost && pending.size() == 0) lost_.pop_front();

  // A rail that has been passed over catches up by no more than a few segments.
  to->load += static_cast<double>(bytes) / to->speed;
  for (Connection& each : connections_)
    each.load = std::max(each.load, to->load - 2 * max_segment_bytes / to->speed);
  return true;
}

void StripedStream::forget_acknowledged() {
  uint64_t keep_from = fresh_.begin;
  for (const Range& range : lost_) keep_from = std::min(keep_from, range.begin);
  for (Connection& each : connections_) {
    auto& segments = each.unacknowledged;
    const uint64_t acknowledged = segments.empty() ? 0 : each.stream.acknowledged();
    while (!segments.empty() && segments.front().socket_end <= acknowledged) segments.pop_front();
    for (const auto& segment : segments) keep_from = std::min(keep_from, segment.range.begin);
  }
  kept_.drop(kept_.size() - (fresh_.end - keep_from));
}

void StripedStream::review_rails() {
  const Time now = Clock::now();
  if (now < review_at_ || is_peer_gone_) return;
  review_at_ = now + rail_review_gap;
  forget_acknowledged();
  for (Connection& each : connections_) {
    Stream& stream = each.stream;
    const bool is_broken = !stream.is_writable() || stream.is_reset();
    if (each.is_stalled) {
      stream.flush();
      each.is_stalled = is_broken || stream.acknowledged() < stream.written();
    } else if (!each.unacknowledged.empty() && (is_broken || has_stalled(stream.socket()))) {
      for (const auto& segment : each.unacknowledged) {
        if (segment.range.size() > 0) lost_.push_back(segment.range);
      }
      each.unacknowledged.clear();
      each.is_stalled = true;
      if (!is_broken)
        warning_ = "nothing gets through on " + each.name + "; the other NICs take over";
    }
  }
}

bool StripedStream::flush() {
  if (kept_.empty()) return false;
  review_rails();
  bool moved = false;
  for (Connection& each : connections_) moved = (each.is_healthy() && each.stream.flush()) || moved;
  while (!is_peer_gone_ && write_segment()) moved = true;
  return moved;
}

void StripedStream::write_filler() {
  flush();
  for (Connection& each : connections_) {
    if (each.is_healthy()) each.stream.write_filler();
  }
}

size_t StripedStream::unsent() const {
  size_t bytes = fresh_.size();
  for (const Range& range : lost_) bytes += range.size();
  for (const Connection& each : connections_) {
    if (!each.is_stalled && !each.unacknowledged.empty())
      bytes += each.stream.is_writable() ? each.stream.unsent() : 1;
  }
  return bytes;
}

bool StripedStream::is_corrupt() const {
  return is_malformed_ || std::ranges::any_of(connections_, [](const auto& each) {
           return each.stream.is_corrupt();
         });
}

bool StripedStream::is_writable() const {
  return !is_peer_gone_ && !is_corrupt() && std::ranges::any_of(connections_, [](const auto& each) {
    return each.stream.is_writable();
  });
}

bool StripedStream::is_safe_to_close() {
  flush();
  forget_acknowledged();
  return kept_.empty() || !is_writable() ||
         std::ranges::all_of(connections_, [](const auto& each) { return each.stream.is_reset(); });
}

void StripedStream::append_poll_requests(std::vector<pollfd>& polled, bool awaits_input) const {
  for (const Connection& each : connections_) {
    each.stream.append_poll_requests(polled, awaits_input, each.is_healthy() && !is_peer_gone_);
  }
}

void StripedStream::count(NetworkCounts& counts) const {
  for (const Connection& each : connections_) counts.received[each.nic] += each.stream.received();
}

}  // namespace plait
