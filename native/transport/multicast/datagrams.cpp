#include "transport/multicast/datagrams.hpp"

#include <algorithm>
#include <cstring>

namespace plait {

std::span<const std::byte> DatagramFormat::cut(uint32_t source, uint32_t number,
                                               std::span<const std::byte> message,
                                               Workspace& room) const {
  const size_t datagrams = count(message.size());
  const size_t bytes = message.size() + datagrams * sizeof(DatagramHeader);
  std::byte* start = room.reserve(bytes);
  DatagramHeader header{
      group, source, number, static_cast<uint32_t>(message.size()), 0, header.current_version};
  for (size_t index = 0; index < datagrams; ++index) {
    const auto rest = message.subspan(index * payload_bytes());
    std::byte* datagram = start + index * datagram_bytes;
    header.index = static_cast<uint16_t>(index);
    std::memcpy(datagram, &header, sizeof header);
    std::memcpy(datagram + sizeof header, rest.data(), std::min(rest.size(), payload_bytes()));
  }
  return {start, bytes};
}

Reassembly::Reassembly(DatagramFormat format, const std::vector<bool>& is_source)
    : format_(format) {
  for (const bool heard : is_source) sources_.push_back({heard});
}

Reassembly::Verdict Reassembly::accept(std::span<const std::byte> datagram, bool is_repair) {
  DatagramHeader header;
  if (datagram.size() <= sizeof header) return Verdict::foreign;
  std::memcpy(&header, datagram.data(), sizeof header);
  const auto payload = datagram.subspan(sizeof header);
  const size_t offset = header.index * format_.payload_bytes();
  if (header.group != format_.group || header.version != DatagramHeader::current_version ||
      header.source >= sources_.size() || header.message_bytes > max_multicast_bytes ||
      offset >= header.message_bytes ||
      payload.size() != std::min(format_.payload_bytes(), header.message_bytes - offset)) {
    return Verdict::foreign;
  }
  const Source& source = sources_[header.source];
  if (!source.heard) return Verdict::echo;  // of this host's own
  if (header.number - source.oldest >= max_ahead) return Verdict::stale;

  Message* message = find(header.source, header.number);
  if (message == nullptr) {
    if (staged_.size() >= max_staged) return Verdict::stale;
    message = &add(header.source, header.number);
  }
  if (message->held.empty()) set_length(*message, header.message_bytes);
  if (message->bytes != header.message_bytes) return Verdict::foreign;
  uint8_t& bits = message->held[header.index / 8];
  const auto bit = static_cast<uint8_t>(1U << header.index % 8);
  if ((bits & bit) != 0) return Verdict::duplicate;
  bits |= bit;
  --message->missing;
  message->repaired += is_repair ? 1 : 0;
  std::memcpy(message->data.data() + offset, payload.data(), payload.size());
  message->passed = message->passed || offset + payload.size() == message->bytes;
  pass_over_earlier(header.source, header.number);
  return Verdict::fresh;
}

void Reassembly::pass_over_earlier(uint32_t source, uint32_t number) {
  Source& state = sources_[source];
  if (precedes(number, state.unseen)) return;
  for (uint32_t earlier = state.oldest; earlier != number; ++earlier) {
    Message* message = find(source, earlier);
    if (message == nullptr && staged_.size() < max_staged) message = &add(source, earlier);
    if (message != nullptr) message->passed = true;
  }
  state.unseen = number + 1;
}

Reassembly::Message& Reassembly::expect(uint32_t source, uint32_t number, size_t bytes) {
  drop_before(source, number);
  Message* found = find(source, number);
  Message& message = found != nullptr ? *found : add(source, number);
  if (message.held.empty() || message.bytes != bytes) set_length(message, bytes);
  message.announced = true;
  return message;
}

Reassembly::Message* Reassembly::find(uint32_t source, uint32_t number) {
  const auto found = std::ranges::find_if(staged_, [&](const Message& message) {
    return message.source == source && message.number == number;
  });
  return found == staged_.end() ? nullptr : &*found;
}

// At the front, where the datagrams that follow find it first.
Reassembly::Message& Reassembly::add(uint32_t source, uint32_t number) {
  if (spare_.empty()) spare_.emplace_front();
  staged_.splice(staged_.begin(), spare_, spare_.begin());
  Message& message = staged_.front();
  message.held.clear();
  message = {source, number, 0, 1, std::move(message.held), std::move(message.data)};
  return message;
}

void Reassembly::set_length(Message& message, size_t bytes) const {
  message.bytes = bytes;
  message.missing = format_.count(bytes);
  message.held.assign(message.missing / 8 + 1, 0);
  message.data.reserve(bytes + 1);
}

void Reassembly::drop_before(uint32_t source, uint32_t number) {
  Source& state = sources_[source];
  state.oldest = number;
  if (state.unseen - number > max_ahead) state.unseen = number;
  for (auto next = staged_.begin(); next != staged_.end();) {
    const auto message = next++;
    if (message->source == source && message->number - number >= max_ahead) {
      spare_.splice(spare_.begin(), staged_, message);
    }
  }
}

}  // namespace plait
