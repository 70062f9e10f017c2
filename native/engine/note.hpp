// What ranks tell each other on the control path.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace plait {

struct Note {
  enum class Type : uint8_t {
    query,      // I wait for you: if we disagree, or the group is broken or closed, say so
    status,     // answers a query that has a roll call's number
    statement,  // the collective `sequence` is disputed, and `text` is what I called
    leaving,    // I end normally
    failing,    // I end with an error after all
    broken,     // the group is broken
  };

  struct Fields {
    uint64_t context = 0;
    uint64_t signature = 0;
    uint32_t sequence = 0;  // in a status, how many collectives have been issued
    uint32_t slice = 0;
    uint32_t roll_call = 0;
    Type type = Type::query;
    uint8_t in_collective = 0;
    uint8_t wants_room = 0;
    uint8_t timed_out = 0;
  };

  Fields fields;
  std::vector<uint32_t> ranks;
  std::string text;

  // Cuts the text and the ranks to fit `max_note_bytes`.
  [[nodiscard]] std::vector<std::byte> encode() const;
  static std::optional<Note> decode(std::span<const std::byte> bytes);
};

}  // namespace plait
