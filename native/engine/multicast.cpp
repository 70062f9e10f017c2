// In this file's frames, `sequence` is the message's number. An announcement has it as its payload.
#include "engine/multicast.hpp"

#include <algorithm>
#include <cstring>

namespace plait {
namespace {

using namespace std::chrono_literals;

// An announcement can overtake its datagrams, so they count as lost only once none is arriving.
constexpr Duration least_silence = 500us;
constexpr Duration most_silence = 8ms;
constexpr size_t messages_in_a_verdict = 32;
constexpr size_t tolerated_percent = 50;

bool is_set(std::span<const std::byte> bits, size_t index) {
  return index / 8 < bits.size() &&
         (std::to_integer<unsigned>(bits[index / 8]) >> index % 8 & 1U) != 0;
}

}  // namespace

Multicast::Multicast(Hub& hub, Context& context, Setup setup)
    : required(setup.required),
      hub_(hub),
      context_(context),
      format_(setup.format),
      sockets_(std::move(setup.sockets)),
      reassembly_(setup.format, setup.is_source),
      announced_(context.size()),
      silence_(least_silence) {}

void Multicast::progress() {
  const uint64_t received = context_.datagrams.received;
  sockets_.receive([this](std::span<const std::byte> datagram) { accept(datagram, false); });
  if (context_.datagrams.received != received) heard_at_ = Clock::now();
  request_what_is_lost();

  listened_.clear();
  for (const Retained& kept : retained_) {
    listened_.insert(listened_.end(), kept.debtors.begin(), kept.debtors.end());
  }
  for (const Message& message : reassembly_.staged()) {
    if (message.requested && !message.complete())
      listened_.push_back(context_.members[message.source]);
  }
  std::ranges::sort(listened_);
  listened_.erase(std::unique(listened_.begin(), listened_.end()), listened_.end());
  for (Peer* peer : listened_) hub_.drain(*peer, true);
}

void Multicast::accept(std::span<const std::byte> datagram, bool is_repair) {
  DatagramCounts& counts = context_.datagrams;
  const Reassembly::Verdict verdict = reassembly_.accept(datagram, is_repair);
  const bool is_late =
      verdict == Reassembly::Verdict::duplicate || verdict == Reassembly::Verdict::stale;
  if (is_late && std::exchange(asked_on_silence_, false)) {  // it was not lost after all
    silence_ = std::min(2 * silence_, most_silence);
    percent_lost_ = 0;
  }
  switch (verdict) {
    case Reassembly::Verdict::fresh:
      ++(is_repair ? counts.repaired : counts.received);
      if (context_.first != nullptr) ++context_.first->moves;
      break;
    case Reassembly::Verdict::echo: break;
    case Reassembly::Verdict::duplicate: ++counts.duplicate; break;
    case Reassembly::Verdict::stale: ++counts.stale; break;
    case Reassembly::Verdict::foreign: ++counts.foreign;
  }
}

// A gap is asked for at once. Only a request after the announcement is sure to be answered.
void Multicast::request_what_is_lost() {
  wake_at_ = Time::max();
  for (Message& message : reassembly_.staged()) {
    const Peer& peer = *context_.members[message.source];
    if (message.complete() || peer.link == nullptr) continue;
    bool is_lost = message.passed && !message.requested;
    Announced& announced = announced_[message.source];
    if (announced.message == &message && !announced.overdue) {
      const Time due = std::max(heard_at_, announced.since) + silence_;
      if (!is_lost && Clock::now() >= due) is_lost = asked_on_silence_ = true;
      announced.overdue = is_lost;
      if (!is_lost) wake_at_ = std::min(wake_at_, due);
    }
    if (!is_lost) continue;
    message.requested = true;
    tell(peer, request_frame, message.number, std::as_bytes(std::span(message.held)));
  }
}

void Multicast::on_frame(Peer& peer, const Frame& frame) {
  const FrameHeader& header = frame.header;
  const std::span payload(frame.data, header.bytes);
  if (header.kind == request_frame) {
    repair(peer, header.sequence, payload);
  } else if (header.kind == repair_frame) {
    context_.traffic.received[static_cast<size_t>(Transport::network)] += payload.size();
    for (size_t at = 0; at < payload.size(); at += format_.datagram_bytes) {
      accept(payload.subspan(at, std::min(format_.datagram_bytes, payload.size() - at)), true);
    }
  } else {
    for (Retained& kept : retained_) {
      if (!precedes(header.sequence, kept.number)) std::erase(kept.debtors, &peer);
    }
    while (!retained_.empty() && retained_.front().debtors.empty()) {
      spare_.splice(spare_.begin(), retained_, retained_.begin());
    }
    if (context_.first != nullptr) ++context_.first->moves;
  }
}

void Multicast::repair(Peer& peer, uint32_t number, std::span<const std::byte> held) {
  const auto kept = std::ranges::find(retained_, number, &Retained::number);
  if (kept == retained_.end() || std::ranges::count(kept->debtors, &peer) == 0) return;
  repairs_.clear();
  const size_t step = format_.datagram_bytes;
  for (size_t at = 0; at < kept->datagrams.size(); at += step) {
    if (is_set(held, at / step)) continue;
    const auto datagram = kept->datagrams.subspan(at, std::min(step, kept->datagrams.size() - at));
    repairs_.insert(repairs_.end(), datagram.begin(), datagram.end());
  }
  context_.traffic.sent[static_cast<size_t>(Transport::network)] += repairs_.size();
  tell(peer, repair_frame, number, repairs_);
}

// The ranks are on different hosts, and a TCP link queues what it has no room for.
void Multicast::tell(const Peer& peer, FrameKind kind, uint32_t number,
                     std::span<const std::byte> payload) {
  if (peer.link->transport != Transport::network) return;
  const auto bytes = static_cast<uint32_t>(payload.size());
  hub_.send(*peer.link, {context_.id, 0, 0, number, 0, bytes, kind, 0}, payload.data());
}

Peer* Multicast::debtor(size_t window) const {
  return retained_.size() < window ? nullptr : retained_.front().debtors.front();
}

void Multicast::send(FrameHeader header, const std::byte* message, std::span<const Channel> to) {
  if (spare_.empty()) spare_.emplace_front();
  retained_.splice(retained_.end(), spare_, spare_.begin());
  Retained& kept = retained_.back();
  kept.number = next_number_++;
  kept.datagrams = format_.cut(context_.rank, kept.number, {message, header.bytes}, kept.room);
  kept.debtors.clear();
  sockets_.send(kept.datagrams);
  context_.datagrams.sent += format_.count(header.bytes);
  context_.traffic.sent[static_cast<size_t>(Transport::multicast)] += header.bytes;

  header.bytes = sizeof kept.number;
  for (const Channel& channel : to) {
    if (channel.number != header.channel) continue;
    kept.debtors.push_back(context_.members[channel.rank]);
    hub_.send(*kept.debtors.back()->link, header, reinterpret_cast<std::byte*>(&kept.number));
  }
}

const Frame* Multicast::find(const Task& task, Channel from, size_t bytes) {
  Announced& announced = announced_[from.rank];
  if (announced.message == nullptr) {
    Peer& peer = *context_.members[from.rank];
    const Frame* frame = hub_.find(peer, task, from.number);
    if (frame == nullptr || frame->header.signature != context_.cursor.signature) return frame;
    FrameHeader header = frame->header;
    uint32_t number = 0;
    if (header.bytes != sizeof number) peer.link->sever("it announced no multicast message");
    if (header.bytes != sizeof number || (frame->data == nullptr && !peer.link->load())) {
      return nullptr;
    }
    std::memcpy(&number, frame->data, sizeof number);
    Hub::consume(peer, frame);
    Message& message = reassembly_.expect(from.rank, number, bytes);
    header.bytes = static_cast<uint32_t>(bytes);
    announced = {&message, {header, message.data.data()}, Clock::now()};
    ++context_.first->moves;
  }
  return announced.message->complete() ? &announced.frame : nullptr;
}

void Multicast::consume(uint32_t source) {
  const Message& message = *std::exchange(announced_[source].message, nullptr);
  context_.traffic.received[static_cast<size_t>(Transport::multicast)] += message.bytes;
  weigh_loss(message);
  tell(*context_.members[source], multicast_credit_frame, message.number, {});
  reassembly_.release(message);
}

void Multicast::weigh_loss(const Message& message) {
  if (message.bytes == 0) return;
  percent_lost_ += 100 * message.repaired / format_.count(message.bytes);
  if (++messages_weighed_ < messages_in_a_verdict) return;
  deaf_ = deaf_ || percent_lost_ > tolerated_percent * messages_weighed_;
  percent_lost_ = messages_weighed_ = 0;
  silence_ = std::max(silence_ * 3 / 4, least_silence);
}

void Multicast::forget() {
  spare_.splice(spare_.begin(), retained_);
  for (Announced& announced : announced_) {
    if (announced.message != nullptr) reassembly_.release(*announced.message);
    announced = {};
  }
}

}  // namespace plait
