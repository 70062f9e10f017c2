#include "transport/multicast/datagrams.hpp"

#include <algorithm>
#include <cstring>

namespace plait {
namespace {

constexpr uint64_t messages_per_key = uint64_t{1} << 20;

Aead::Nonce nonce_of(uint64_t number, uint16_t index) {
  Aead::Nonce nonce{};
  std::memcpy(nonce.data(), &number, sizeof number);
  std::memcpy(&nonce[sizeof number], &index, sizeof index);
  return nonce;
}

}  // namespace

Aead& DatagramCodec::cipher_for(const Key& key, uint64_t number) {
  if (const uint64_t epoch = number / messages_per_key; !cipher_ || epoch != epoch_) {
    const std::array<uint64_t, 2> context{source_, epoch};
    cipher_.emplace(key, std::as_bytes(std::span(context)));
    epoch_ = epoch;
  }
  return *cipher_;
}

std::span<const std::byte> DatagramCodec::cut(const DatagramFormat& format, uint64_t number,
                                              std::span<const std::byte> message, Workspace& room) {
  const size_t datagrams = format.count(message.size());
  const size_t bytes = message.size() + datagrams * (sizeof(DatagramHeader) + format.tag_bytes());
  std::byte* start = room.reserve(bytes);
  DatagramHeader header{format.group,
                        source_,
                        static_cast<uint32_t>(number),
                        static_cast<uint32_t>(message.size()),
                        0,
                        header.current_version};
  for (size_t index = 0; index < datagrams; ++index) {
    const auto rest = message.subspan(index * format.payload_bytes());
    const auto payload = rest.first(std::min(rest.size(), format.payload_bytes()));
    std::byte* datagram = start + index * format.datagram_bytes;
    header.index = static_cast<uint16_t>(index);
    std::memcpy(datagram, &header, sizeof header);
    if (format.key) {
      cipher_for(*format.key, number)
          .seal(nonce_of(number, header.index), {datagram, sizeof header}, payload,
                datagram + sizeof header);
    } else {
      std::memcpy(datagram + sizeof header, payload.data(), payload.size());
    }
  }
  return {start, bytes};
}

const std::byte* DatagramCodec::open(const DatagramFormat& format, uint64_t number, uint16_t index,
                                     std::span<const std::byte> datagram, Workspace& room) {
  const auto body = datagram.subspan(sizeof(DatagramHeader));
  if (!format.key) return body.data();
  std::byte* payload = room.reserve(format.datagram_bytes);
  const bool is_genuine =
      cipher_for(*format.key, number)
          .open(nonce_of(number, index), datagram.first(sizeof(DatagramHeader)), body, payload);
  return is_genuine ? payload : nullptr;
}

Reassembly::Reassembly(const DatagramFormat& format, const std::vector<bool>& is_source)
    : format_(format) {
  for (const bool heard : is_source) {
    sources_.push_back({heard, DatagramCodec(static_cast<uint32_t>(sources_.size()))});
  }
}

Reassembly::Verdict Reassembly::accept(std::span<const std::byte> datagram, bool is_repair) {
  DatagramHeader header;
  if (datagram.size() <= sizeof header + format_.tag_bytes()) return Verdict::foreign;
  std::memcpy(&header, datagram.data(), sizeof header);
  const size_t bytes = datagram.size() - sizeof header - format_.tag_bytes();
  const size_t offset = header.index * format_.payload_bytes();
  if (header.group != format_.group || header.version != DatagramHeader::current_version ||
      header.source >= sources_.size() || header.message_bytes > max_multicast_bytes ||
      offset >= header.message_bytes ||
      bytes != std::min(format_.payload_bytes(), header.message_bytes - offset)) {
    return Verdict::foreign;
  }
  Source& source = sources_[header.source];
  if (!source.heard) return Verdict::echo;  // of this host's own
  const uint32_t ahead = header.number - static_cast<uint32_t>(source.oldest);
  if (ahead >= max_ahead) return Verdict::stale;
  const std::byte* payload =
      source.codec.open(format_, source.oldest + ahead, header.index, datagram, opened_);
  if (payload == nullptr) return Verdict::foreign;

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
  std::memcpy(message->data.data() + offset, payload, bytes);
  message->passed = message->passed || offset + bytes == message->bytes;
  pass_over_earlier(header.source, header.number);
  return Verdict::fresh;
}

void Reassembly::pass_over_earlier(uint32_t source, uint32_t number) {
  Source& state = sources_[source];
  if (precedes(number, state.unseen)) return;
  for (auto earlier = static_cast<uint32_t>(state.oldest); earlier != number; ++earlier) {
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
  state.oldest += static_cast<int32_t>(number - static_cast<uint32_t>(state.oldest));
  if (state.unseen - number > max_ahead) state.unseen = number;
  for (auto next = staged_.begin(); next != staged_.end();) {
    const auto message = next++;
    if (message->source == source && message->number - number >= max_ahead) {
      spare_.splice(spare_.begin(), staged_, message);
    }
  }
}

}  // namespace plait
