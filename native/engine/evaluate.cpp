// The arithmetic of a step, once its messages are at hand.
#include <algorithm>

#include "engine/executor.hpp"

namespace plait {

// Writes the step's result to its place, if it has one, and to `message`, if that is not null.
void Executor::evaluate(const Task& task, const Step& step, bool landed, std::byte* message) {
  if (step.action >= Action::measure) [[unlikely]] {
    step.action >= Action::share ? pass_products(task, step, message)
                                 : measure_or_blend(task, step);
    return;
  }
  const bool has_gaps = std::ranges::any_of(
      task.buffers, [](const View& view) { return view.flat() == nullptr && view.bytes() > 0; });
  size_t at = 0;
  for (size_t index = 0; index < step.like.size(); ++index) {
    const size_t bytes = piece(task, step.like[index]).bytes;
    for (size_t done = 0; done < bytes;) {
      const Piece rest{done, bytes - done};
      const size_t length = has_gaps ? next_stretch(task, step, index, rest) : rest.bytes;
      evaluate_part(task, step, landed, index, {done, length}, at + done, message);
      done += length;
    }
    at += bytes;
  }
}

// Long rows are worked on where they lie, one by one. Short ones are packed, many at a time.
size_t Executor::next_stretch(const Task& task, const Step& step, size_t index, Piece rest) {
  constexpr size_t long_row = 1024;
  const auto adjacent = [&](size_t done) {
    size_t bytes = rest.offset + rest.bytes - done;
    const auto limit_by = [&](const std::vector<Chunk>& chunks) {
      if (chunks.empty() || chunks[index].buffer == Buffer::scratch) return;
      const size_t offset = piece(task, chunks[index]).offset + done;
      bytes = std::min(bytes, task.view_of(chunks[index]).adjacent(offset));
    };
    limit_by(step.into);
    for (const Source& source : step.sources) limit_by(source.chunks);
    return bytes;
  };
  const size_t row = adjacent(rest.offset);
  // A slice may begin near the end of a long row.
  const bool is_long =
      row >= long_row || row == rest.bytes || adjacent(rest.offset + row) >= long_row;
  return is_long ? row : rest.bytes;
}

// `part` lies within the slice of the step's chunk `index`.
void Executor::evaluate_part(const Task& task, const Step& step, bool landed, size_t index,
                             Piece part, size_t in_message, std::byte* message) {
  const Cursor& cursor = task.context->cursor;
  const size_t operands = landed ? 1 : step.sources.size();
  const size_t bytes = part.bytes;
  const auto offset_of = [&](const Chunk& chunk) {
    return piece(task, chunk).offset + part.offset;
  };
  const auto place_of = [&](const Chunk& chunk) {
    return chunk.buffer == Buffer::scratch ? locate(task, chunk, {}) + part.offset
                                           : locate(task, chunk, {offset_of(chunk), bytes});
  };
  const auto packing_room = [&](size_t slot) {
    return packed_.reserve((operands + 1) * round_up(bytes, 64)) + slot * round_up(bytes, 64);
  };

  const Chunk* into = landed || step.into.empty() ? nullptr : &step.into[index];
  std::byte* place = into != nullptr ? place_of(*into) : nullptr;
  std::byte* sent = message != nullptr ? message + in_message : nullptr;
  // A strided source that is only copied is packed where it has to go.
  const auto straight_to = [&] {
    if (sent != nullptr) return std::exchange(sent, nullptr);
    return place != nullptr ? place : packing_room(0);
  };
  for (size_t i = 0; i < operands; ++i) {
    if (!landed && frames_[i] != nullptr) {
      operands_[i] = frames_[i]->data + in_message;
      continue;
    }
    const Chunk& chunk = landed ? step.into[index] : step.sources[i].chunks[index];
    operands_[i] = place_of(chunk);
    if (operands_[i] == nullptr) {
      std::byte* packed = operands == 1 ? straight_to() : packing_room(i);
      task.view_of(chunk).pack(offset_of(chunk), bytes, packed);
      operands_[i] = packed;
    }
  }

  // Several stretches at once gain only if each is in a page of its own.
  const bool is_row = cursor.copying == Copying::interleaved && bytes < 32768;
  const Copying copying = is_row ? Copying::looped : cursor.copying;
  const Copying for_reuse = copying == Copying::past_cache ? warm_copying() : copying;
  const std::byte* result = operands_[0];
  if (operands > 1) {
    std::byte* first = place != nullptr ? place : std::exchange(sent, nullptr);
    if (first == nullptr) first = packing_room(operands);
    const bool averages = step.action == Action::average ||
                          (task.call.op == Operator::avg && task.program->rounds_once);
    // A Xeon's `rep movsb` takes a reader's lines over without fetching them; its stores do not.
    const bool copies_after =
        sent != nullptr && bytes >= 4096 && cold_copying() == Copying::interleaved;
    cursor.reducer({operands_.data(), operands, first, copies_after ? nullptr : sent, bytes,
                    averages ? static_cast<uint32_t>(operands) : 1});
    if (copies_after) hub_.kernels->copy(sent, nullptr, first, bytes, Copying::plain);
    result = first;
  } else if (place != nullptr && place != result) {
    hub_.kernels->copy(place, sent, result, bytes,
                       into->buffer == Buffer::output ? copying : for_reuse);
  } else if (sent != nullptr) {
    hub_.kernels->copy(sent, nullptr, result, bytes, for_reuse);
  }
  if (into != nullptr && place == nullptr)
    task.view_of(*into).unpack(offset_of(*into), bytes, result);
}

}  // namespace plait
