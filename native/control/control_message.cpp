#include "control/control_message.hpp"

#include <algorithm>
#include <cstring>

namespace plait {
namespace {

using MessageHeader = decltype(ControlMessage::header);

constexpr size_t max_ranks = max_control_message_bytes / 2 / sizeof(uint32_t);
constexpr size_t max_text = max_control_message_bytes / 4;

template <class T>
void put(std::vector<std::byte>& bytes, const T* values, size_t count = 1) {
  static_assert(std::has_unique_object_representations_v<T>, "padding would leak to the peer");
  const auto raw = std::as_bytes(std::span(values, count));
  bytes.insert(bytes.end(), raw.begin(), raw.end());
}

template <class T>
bool take(std::span<const std::byte>& bytes, T& value) {
  if (bytes.size() < sizeof value) return false;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes = bytes.subspan(sizeof value);
  return true;
}

template <size_t... Types>
bool take_header(std::span<const std::byte>& bytes, uint8_t type, MessageHeader& header,
                 std::index_sequence<Types...> /*unused*/) {
  return ((type == Types && take(bytes, header.emplace<Types>())) || ...);
}

}  // namespace

std::vector<std::byte> ControlMessage::encode() const {
  std::vector<std::byte> bytes{static_cast<std::byte>(header.index())};
  const auto count = static_cast<uint32_t>(std::min(ranks.size(), max_ranks));
  std::visit([&](const auto& fields) { put(bytes, &fields); }, header);
  put(bytes, &count);
  put(bytes, ranks.data(), count);
  put(bytes, text.data(), std::min(text.size(), max_text));
  return bytes;
}

std::optional<ControlMessage> ControlMessage::decode(std::span<const std::byte> bytes) {
  constexpr auto types = std::make_index_sequence<std::variant_size_v<MessageHeader>>();
  ControlMessage message;
  uint8_t type = 0;
  uint32_t count = 0;
  if (!take(bytes, type) || !take_header(bytes, type, message.header, types) ||
      !take(bytes, count) || count > bytes.size() / sizeof(uint32_t)) {
    return std::nullopt;
  }
  message.ranks.resize(count);
  for (uint32_t& rank : message.ranks) take(bytes, rank);
  message.text.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return message;
}

}  // namespace plait
