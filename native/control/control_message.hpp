// What ranks tell each other on their control connections, where nothing queues behind data.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace plait {

constexpr size_t max_control_message_bytes = size_t{1} << 16;

// From a rank that waits: if we disagree, or the communicator is broken or closed, say so.
struct Query {
  uint64_t communicator = 0;
  uint64_t signature = 0;
  uint32_t sequence = 0;
  uint32_t slice = 0;
  uint32_t roll_call = 0;  // unless zero, answer with a `Status` that has this number
  uint16_t in_collective = 0;
  uint8_t needs_room = 0;   // so empty your end of our link
  uint8_t doubts_link = 0;  // so see `Link::expose_loss`
};

// The text describes the sender's last call.
struct Status {
  uint32_t roll_call = 0;
  uint32_t collectives_issued = 0;
  uint32_t in_collective = 0;
};

// The ranks disagree on this collective, and the text is what the sender called.
struct Statement {
  uint64_t communicator = 0;
  uint64_t sequence = 0;
};

// The communicator is broken. The text and the ranks are the failure's.
struct Broken {
  uint64_t communicator = 0;
  uint64_t cause = 0;
};

// The sender's process is about to end. A later one overrides an earlier one.
struct Goodbye {
  uint8_t is_normal = 0;
};

struct ControlMessage {
  std::variant<Query, Status, Statement, Broken, Goodbye> header;
  std::string text;
  std::vector<uint32_t> ranks;

  // Cuts the text and the ranks to fit `max_control_message_bytes`.
  [[nodiscard]] std::vector<std::byte> encode() const;
  static std::optional<ControlMessage> decode(std::span<const std::byte> bytes);
};

}  // namespace plait
