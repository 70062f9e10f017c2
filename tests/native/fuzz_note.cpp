// Any bytes are refused, or decode to a note that encodes to them again.
#include <algorithm>

#include "check.hpp"
#include "engine/note.hpp"
#include "transport/switchboard.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace plait;
  const auto bytes = std::as_bytes(std::span(data, size));
  const std::optional<Note> note = Note::decode(bytes);
  if (!note) return 0;
  CHECK(note->fields.type <= Note::Type::broken);
  const std::vector<std::byte> encoded = note->encode();
  CHECK(encoded.size() <= max_note_bytes && Note::decode(encoded).has_value());
  const bool may_be_cut = size > max_note_bytes / 4;
  CHECK(may_be_cut || std::ranges::equal(encoded, bytes));
  return 0;
}
