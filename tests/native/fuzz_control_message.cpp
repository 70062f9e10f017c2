// Any bytes are refused, or decode to a control message that encodes to them again.
#include <algorithm>

#include "check.hpp"
#include "control/control_message.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace plait;
  const auto bytes = std::as_bytes(std::span(data, size));
  const std::optional<ControlMessage> message = ControlMessage::decode(bytes);
  if (!message) return 0;
  CHECK(message->header.index() == data[0]);
  const std::vector<std::byte> encoded = message->encode();
  CHECK(encoded.size() <= max_control_message_bytes && ControlMessage::decode(encoded).has_value());
  const bool may_be_cut = size > max_control_message_bytes / 4;
  CHECK(may_be_cut || std::ranges::equal(encoded, bytes));
  return 0;
}
