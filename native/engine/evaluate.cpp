// The arithmetic of a step, once its messages are at hand.
#include <algorithm>

#include "engine/executor.hpp"
#include "kernels/float_mode.hpp"

namespace plait {

namespace {

bool has_gaps(const Task& task) {
  return std::ranges::any_of(
      task.buffers, [](const View& view) { return view.flat() == nullptr && view.bytes() > 0; });
}

}  // namespace

// Writes the step's result to its place, if it has one, and to the outbox, if there is one.
void Executor::evaluate(const Task& task, const Step& step, bool landed, Outbox outbox) {
  if (step.action >= Action::measure) [[unlikely]] {
    const DefaultFloatMode mode;
    step.action >= Action::share ? pass_products(task, step, outbox.message)
                                 : measure_or_blend(task, step);
    return;
  }
  const bool by_rows = has_gaps(task);
  size_t at = 0;
  for (size_t index = 0; index < step.like.size(); ++index) {
    const size_t bytes = piece(task, step.like[index]).bytes;
    hub_.threads.share(bytes, [&](size_t done, size_t end, size_t desk) {
      while (done < end) {
        const Piece rest{done, end - done};
        const size_t length = by_rows ? next_stretch(task, step, index, rest) : rest.bytes;
        evaluate_part(task, step, landed, index, {done, length}, at + done, outbox, desks_[desk]);
        done += length;
      }
    });
    at += bytes;
  }
}

void Executor::evaluate_into_recycled(const Task& task, const Step& step, bool landed,
                                      std::span<std::byte> message) {
  const Time began = Clock::now();
  const bool past_cache = hub_.staging.bypasses_cache(began);
  evaluate(task, step, landed, {message.data(), past_cache});
  // Packing is slow for reasons of its own.
  if (past_cache || !bypasses_cache(cold_copying()) || has_gaps(task)) return;
  const size_t other_streams = step.sources.size() + (step.into.empty() ? 0 : 1);
  hub_.staging.record(began, Clock::now(), message.size(), other_streams);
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
                             Piece part, size_t in_message, Outbox outbox, Desk& desk) const {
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
    return desk.packed.reserve((operands + 1) * round_up(bytes, 64)) + slot * round_up(bytes, 64);
  };

  const Chunk* into = landed || step.into.empty() ? nullptr : &step.into[index];
  std::byte* place = into != nullptr ? place_of(*into) : nullptr;
  std::byte* sent = outbox.message != nullptr ? outbox.message + in_message : nullptr;
  // A strided source that is only copied is packed where it has to go.
  const auto straight_to = [&] {
    if (sent != nullptr) return std::exchange(sent, nullptr);
    return place != nullptr ? place : packing_room(0);
  };
  if (desk.operands.size() < operands) desk.operands.resize(operands);
  for (size_t i = 0; i < operands; ++i) {
    if (!landed && frames_[i] != nullptr) {
      desk.operands[i] = frames_[i]->data + in_message;
      continue;
    }
    const Chunk& chunk = landed ? step.into[index] : step.sources[i].chunks[index];
    desk.operands[i] = place_of(chunk);
    if (desk.operands[i] == nullptr) {
      std::byte* packed = operands == 1 ? straight_to() : packing_room(i);
      task.view_of(chunk).pack(offset_of(chunk), bytes, packed);
      desk.operands[i] = packed;
    }
  }

  const Copying copying = task.context->cursor.copying;
  const Copying for_reuse = bypasses_cache(copying) ? warm_copying() : copying;
  const auto sources = std::span(desk.operands).first(operands);

  // The way of storing applies to the first destination.
  Destinations to{place != sources[0] || operands > 1 ? place : nullptr, sent, for_reuse};
  if (sent != nullptr && (outbox.past_cache || to.first == nullptr)) {
    to = {sent, to.first, outbox.past_cache ? cold_copying() : for_reuse};
  } else if (place != nullptr && into->buffer == Buffer::output &&
             std::ranges::count(sources, place) == 0) {
    to.copying = copying;
  }
  const std::byte* result = sources[0];
  if (operands > 1) {
    if (to.first == nullptr) to.first = packing_room(operands);
    reduce(task, step, sources, bytes, to);
    result = to.first;
  } else if (to.first != nullptr) {
    hub_.kernels->copy(to.first, to.second, result, bytes, to.copying);
  }
  if (into != nullptr && place == nullptr) {
    task.view_of(*into).unpack(offset_of(*into), bytes, result);
  }
}

void Executor::reduce(const Task& task, const Step& step, std::span<const std::byte*> sources,
                      size_t bytes, Destinations to) const {
  const bool averages = step.action == Action::average ||
                        (task.call.op == Operator::avg && task.program->rounds_once);
  const uint32_t terms = task.program->divisor != 0 ? task.program->divisor : sources.size();
  // A Xeon's `rep movsb` takes a reader's lines over without fetching them; its stores do not.
  const bool copies_after =
      to.second != nullptr && bytes >= 4096 && cold_copying() == Copying::interleaved;
  task.context->cursor.reducer({sources.data(), sources.size(), to.first,
                                copies_after ? nullptr : to.second, bytes, averages ? terms : 1,
                                bypasses_cache(to.copying)});
  if (copies_after) hub_.kernels->copy(to.second, nullptr, to.first, bytes, Copying::plain);
}

}  // namespace plait
