#include "transport/multicast/udp_multicast.hpp"

#include <algorithm>

namespace plait {
namespace {

using namespace std::chrono_literals;

// An announcement can overtake its datagrams, so they count as lost only once none is arriving.
constexpr Duration least_nack_delay = 500us;
constexpr Duration most_nack_delay = 8ms;
constexpr size_t messages_in_a_sample = 32;
constexpr size_t tolerated_percent = 50;

bool is_set(std::span<const std::byte> bits, size_t index) {
  return index / 8 < bits.size() &&
         (std::to_integer<unsigned>(bits[index / 8]) >> index % 8 & 1U) != 0;
}

// The links fill in the communicator.
template <class Body>
void send_frame(UnicastLinks& links, uint32_t rank, const Body& body,
                std::span<const std::byte> payload = {}) {
  links.send(rank, FrameHeader::of(0, body, payload.size()), payload.data());
}

}  // namespace

UdpMulticast::UdpMulticast(uint32_t rank, const DatagramFormat& format,
                           const std::vector<bool>& is_source, UdpSockets sockets)
    : format_(format),
      codec_(rank),
      sockets_(std::move(sockets)),
      reassembly_(format, is_source),
      expected_(is_source.size()),
      nack_delay_(least_nack_delay) {}

bool UdpMulticast::progress(UnicastLinks& links) {
  const uint64_t received = counts_.received;
  sockets_.receive([this](std::span<const std::byte> datagram) { accept(datagram, false); });
  if (counts_.received != received) heard_at_ = Clock::now();
  send_nacks(links);

  to_drain_.clear();
  for (const Retained& kept : retained_) {
    to_drain_.insert(to_drain_.end(), kept.awaited_ranks.begin(), kept.awaited_ranks.end());
  }
  for (const Message& message : reassembly_.staged()) {
    if (message.requested && !message.complete()) to_drain_.push_back(message.source);
  }
  std::ranges::sort(to_drain_);
  to_drain_.erase(std::unique(to_drain_.begin(), to_drain_.end()), to_drain_.end());
  for (const uint32_t rank : to_drain_) links.drain(rank);
  return std::exchange(has_moved_, false);
}

void UdpMulticast::accept(std::span<const std::byte> datagram, bool is_repair) {
  const Reassembly::Verdict verdict = reassembly_.accept(datagram, is_repair);
  const bool is_late =
      verdict == Reassembly::Verdict::duplicate || verdict == Reassembly::Verdict::stale;
  if (is_late && std::exchange(nack_was_by_timer_, false)) {  // it was not lost after all
    nack_delay_ = std::min(2 * nack_delay_, most_nack_delay);
    percent_lost_ = 0;
  }
  switch (verdict) {
    case Reassembly::Verdict::fresh:
      ++(is_repair ? counts_.repaired : counts_.received);
      has_moved_ = true;
      break;
    case Reassembly::Verdict::echo: break;
    case Reassembly::Verdict::duplicate: ++counts_.duplicate; break;
    case Reassembly::Verdict::stale: ++counts_.stale; break;
    case Reassembly::Verdict::foreign: ++counts_.foreign;
  }
}

// A gap is asked for at once. Only a NACK after the announcement is sure to be answered.
void UdpMulticast::send_nacks(UnicastLinks& links) {
  wake_at_ = Time::max();
  for (Message& message : reassembly_.staged()) {
    if (message.complete() || !links.is_linked(message.source)) continue;
    bool is_lost = message.passed && !message.requested;
    Expected& expected = expected_[message.source];
    if (expected.message == &message && !expected.overdue) {
      const Time due = std::max(heard_at_, expected.since) + nack_delay_;
      if (!is_lost && Clock::now() >= due) is_lost = nack_was_by_timer_ = true;
      expected.overdue = is_lost;
      if (!is_lost) wake_at_ = std::min(wake_at_, due);
    }
    if (!is_lost) continue;
    message.requested = true;
    send_frame(links, message.source, MulticastNackHeader{message.number},
               std::as_bytes(std::span(message.held)));
  }
}

void UdpMulticast::on_frame(UnicastLinks& links, uint32_t rank, const Frame& frame) {
  const FrameHeader& header = frame.header;
  const std::span payload(frame.data, header.bytes);
  if (header.kind == FrameKind::multicast_nack) {
    repair(links, rank, header.as<MulticastNackHeader>().number, payload);
  } else if (header.kind == FrameKind::multicast_repair) {
    for (size_t at = 0; at < payload.size(); at += format_.datagram_bytes) {
      accept(payload.subspan(at, std::min(format_.datagram_bytes, payload.size() - at)), true);
    }
  } else {
    take_credit(rank, header.as<MulticastCreditHeader>().number);
  }
}

void UdpMulticast::take_credit(uint32_t rank, uint32_t number) {
  for (Retained& kept : retained_) {
    if (!precedes(number, kept.number)) std::erase(kept.awaited_ranks, rank);
  }
  while (!retained_.empty() && retained_.front().awaited_ranks.empty()) {
    spare_.splice(spare_.begin(), retained_, retained_.begin());
  }
  has_moved_ = true;
}

void UdpMulticast::repair(UnicastLinks& links, uint32_t rank, uint32_t number,
                          std::span<const std::byte> held) {
  const auto kept = std::ranges::find(retained_, number, &Retained::number);
  if (kept == retained_.end() || std::ranges::count(kept->awaited_ranks, rank) == 0) return;
  repairs_.clear();
  const size_t step = format_.datagram_bytes;
  for (size_t at = 0; at < kept->datagrams.size(); at += step) {
    if (is_set(held, at / step)) continue;
    const auto datagram = kept->datagrams.subspan(at, std::min(step, kept->datagrams.size() - at));
    repairs_.insert(repairs_.end(), datagram.begin(), datagram.end());
  }
  send_frame(links, rank, MulticastRepairHeader{number}, repairs_);
}

std::optional<uint32_t> UdpMulticast::awaited_rank(size_t window) const {
  if (retained_.size() < window) return std::nullopt;
  return retained_.front().awaited_ranks.front();
}

uint32_t UdpMulticast::send(std::span<const std::byte> message,
                            std::span<const uint32_t> receivers) {
  if (spare_.empty()) spare_.emplace_front();
  Retained& kept = spare_.front();
  kept.number = static_cast<uint32_t>(next_number_);
  kept.datagrams = codec_.cut(format_, next_number_++, message, kept.memory);
  kept.awaited_ranks.assign(receivers.begin(), receivers.end());
  retained_.splice(retained_.end(), spare_, spare_.begin());
  sockets_.send(kept.datagrams);
  counts_.sent += format_.count(message.size());
  return kept.number;
}

void UdpMulticast::expect(uint32_t source, uint32_t number, size_t bytes) {
  expected_[source] = {&reassembly_.expect(source, number, bytes), Clock::now()};
  has_moved_ = true;
}

const std::byte* UdpMulticast::peek(uint32_t source) const {
  const Message& message = *expected_[source].message;
  return message.complete() ? message.data.data() : nullptr;
}

void UdpMulticast::pop(UnicastLinks& links, uint32_t source) {
  const Message& message = *std::exchange(expected_[source].message, nullptr);
  record_loss(message);
  send_frame(links, source, MulticastCreditHeader{message.number});
  reassembly_.release(message);
}

void UdpMulticast::record_loss(const Message& message) {
  if (message.bytes == 0) return;
  percent_lost_ += 100 * message.repaired / format_.count(message.bytes);
  if (++messages_sampled_ < messages_in_a_sample) return;
  is_lossy_ = is_lossy_ || percent_lost_ > tolerated_percent * messages_sampled_;
  percent_lost_ = messages_sampled_ = 0;
  nack_delay_ = std::max(nack_delay_ * 3 / 4, least_nack_delay);
}

void UdpMulticast::reset() {
  spare_.splice(spare_.begin(), retained_);
  for (Expected& expected : expected_) {
    if (expected.message != nullptr) reassembly_.release(*expected.message);
    expected = {};
  }
}

}  // namespace plait
