#include "engine/note.hpp"

#include <algorithm>
#include <cstring>

#include "transport/switchboard.hpp"

namespace plait {
namespace {

constexpr size_t max_ranks = max_note_bytes / 2 / sizeof(uint32_t);
constexpr size_t max_text = max_note_bytes / 4;

template <class T>
void put(std::vector<std::byte>& bytes, const T* values, size_t count) {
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

}  // namespace

std::vector<std::byte> Note::encode() const {
  std::vector<std::byte> bytes;
  const auto count = static_cast<uint32_t>(std::min(ranks.size(), max_ranks));
  put(bytes, &fields, 1);
  put(bytes, &count, 1);
  put(bytes, ranks.data(), count);
  put(bytes, text.data(), std::min(text.size(), max_text));
  return bytes;
}

std::optional<Note> Note::decode(std::span<const std::byte> bytes) {
  Note note;
  uint32_t count = 0;
  if (!take(bytes, note.fields) || note.fields.type > Type::broken || !take(bytes, count) ||
      count > bytes.size() / sizeof(uint32_t)) {
    return std::nullopt;
  }
  note.ranks.resize(count);
  for (uint32_t& rank : note.ranks) take(bytes, rank);
  note.text.assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return note;
}

}  // namespace plait
