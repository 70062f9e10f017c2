// The order of things: tasks, phases, slices and lanes. step.cpp runs a single step.
#include "engine/executor.hpp"

#include <algorithm>

#include "engine/multicast.hpp"

namespace plait {
namespace {

// All of a block's chunks but the last ones have this length. Long ones start on a cache line.
size_t chunk_bytes(const Task& task, size_t block_bytes) {
  const uint32_t parts = task.program->parts;
  if (parts == 1) return block_bytes;
  const size_t share = (block_bytes + parts - 1) / parts;
  if (share >= 1024) return round_up(share, 64);
  return reduces(task.call.kind) ? round_up(share, task.context->cursor.dtype->item_bytes) : share;
}

}  // namespace

void Executor::enqueue(Task& task) {
  Context& context = *task.context;
  task.sequence = context.issued++;
  if (context.first == nullptr) {
    busy_.push_back(&context);
    context.first = &task;
  } else {
    context.last->next = &task;
  }
  context.last = &task;
}

bool Executor::progress() {
  bool moved = false;
  // Backwards, because a group leaves the list when its last task ends.
  for (size_t i = busy_.size(); i-- > 0;) moved = advance(*busy_[i]) || moved;
  return moved;
}

bool Executor::owes_peers() const {
  return std::ranges::any_of(busy_, [](const Context* context) {
    const Cursor& cursor = context->cursor;
    if (!cursor.begun || context->first->next != nullptr) return true;
    const Program& program = *context->first->program;
    if (program.phases.size() > 1 || cursor.chunk_bytes > program.slice_bytes) return true;
    for (size_t i = 0; i < cursor.lanes.size(); ++i) {
      const auto left = std::span(program.phases.front()[i]).subspan(cursor.lanes[i].next);
      if (std::ranges::any_of(left, [](const Step& step) { return !step.to.empty(); })) return true;
    }
    return false;
  });
}

// The signature keeps the name of the algorithm that was chosen, so ranks agree on it although some
// issued the call before the group gave multicast up, and some after.
void Executor::choose_carrier(Task& task) {
  Context& context = *task.context;
  task.wanted_multicast = true;
  if (context.deaf_rank) {
    task.program = task.program->fallback.get();
    if (context.last == &task) context.last_algorithm = task.program->name;
  } else {
    context.cursor.deaf = context.multicast->is_deaf() ? context.rank + 1 : 0;
  }
}

// Returns whether the task is over.
bool Executor::end_multicast(Task& task) {
  Context& context = *task.context;
  if (context.multicast->debtor() != nullptr) return false;
  if (context.cursor.deaf != 0) context.deaf_rank = context.cursor.deaf - 1;
  if (context.deaf_rank && context.multicast->required) {
    const std::string rank = std::to_string(*context.deaf_rank);
    task.failure = std::make_unique<Failure>(
        Failure{Failure::Type::network,
                "multicast is required, but rank " + rank + " lost most of the datagrams",
                {}});
  }
  return true;
}

void Executor::begin(Task& task) {
  if (task.program->multicasts()) [[unlikely]] {
    choose_carrier(task);
  }
  Cursor& cursor = task.context->cursor;
  const Program& program = *task.program;
  const Call& call = task.call;
  cursor.begun = true;
  cursor.signature = call.signature();
  cursor.shape = task.shape.hash();
  cursor.dtype = call.dtype;
  if (needs_widening(task)) [[unlikely]] {
    static const DType& float32 = intern_dtype("float32", sizeof(float));
    cursor.dtype = &float32;
    widen(task);
  }
  cursor.reducer = cursor.dtype->reducer(call.op);
  cursor.block_bytes = call.count * cursor.dtype->item_bytes;
  cursor.imbalance = 0;
  if (task.uneven != nullptr) {
    cursor.imbalance = task.uneven->balance;
    cursor.block_bytes = 0;
    for (const auto& offsets : task.uneven->offsets) {
      for (size_t i = 1; i < offsets.size(); ++i) {
        cursor.block_bytes = std::max(cursor.block_bytes, offsets[i] - offsets[i - 1]);
      }
    }
  }
  cursor.chunk_bytes = chunk_bytes(task, cursor.block_bytes);
  const bool cold = task.longest_buffer() >= program.cold_from_bytes;
  cursor.copying = cold ? cold_copying() : warm_copying();
  cursor.brief = is_brief(task);
  if (program.scratch_chunks > 0) {
    // Rounding can make a chunk of a shorter block up to a line longer.
    const size_t held = program.keeps_scratch ? SIZE_MAX : program.slice_bytes;
    cursor.scratch_stride = round_up(std::min(cursor.chunk_bytes + 64, held), 64);
    task.context->scratch.reserve(cursor.scratch_stride * program.scratch_chunks);
  }
  if (program.keeps_scratch) {
    cursor.products.assign(task.tensor_ends.size(), {});
    cursor.weights.resize(task.tensor_ends.size());
  }
  begin_slice(task);
}

void Executor::begin_slice(const Task& task) {
  Cursor& cursor = task.context->cursor;
  const auto& phases = task.program->phases;
  cursor.lanes.clear();
  if (cursor.phase == phases.size()) return;
  for ([[maybe_unused]] const Lane& lane : phases[cursor.phase]) cursor.lanes.emplace_back();
}

bool Executor::advance(Context& context) {
  Task& task = *context.first;
  Cursor& cursor = context.cursor;
  if (task.disputed) return false;
  if (!cursor.begun) begin(task);
  if (desks_.empty()) desks_.resize(hub_.threads.size());

  const uint64_t moves_before = task.moves;
  if (task.program->multicasts()) context.multicast->progress();
  if (cursor.phase < task.program->phases.size()) {
    const Phase& phase = task.program->phases[cursor.phase];
    bool slice_done = true;
    for (size_t i = 0; i < phase.size(); ++i) {
      Cursor::LaneState& lane = cursor.lanes[i];
      lane.wait = {};
      while (lane.next < phase[i].size()) {
        const Time began = hub_.trace ? Clock::now() : Time{};
        const Step& step = phase[i][lane.next];
        const bool ran = cursor.brief && !lane.landed && run_brief(task, step);
        if (!ran && !run(task, step, lane)) break;
        if (hub_.trace) {
          hub_.trace->add({task.call, context.id, began, Clock::now(), static_cast<int>(i),
                           lane.next, cursor.slice});
        }
        ++lane.next;
        ++task.moves;
      }
      if (task.disputed) return false;
      slice_done = slice_done && lane.next == phase[i].size();
    }
    if (!slice_done || !end_slice(task)) return task.moves != moves_before;
  }
  std::erase_if(cursor.undelivered,
                [](const auto& sent) { return sent.first->link->delivered(sent.second); });
  if (!cursor.undelivered.empty() || (task.wanted_multicast && !end_multicast(task))) {
    return task.moves != moves_before;
  }
  if (task.widening) narrow(task);
  retire(context);
  return true;
}

// Returns whether that was the last slice of the last phase.
bool Executor::end_slice(Task& task) {
  Cursor& cursor = task.context->cursor;
  const Program& program = *task.program;
  ++task.moves;
  if (cursor.imbalance != 0) {
    task.disputed = true;
    return false;
  }
  const bool last_phase = cursor.phase + 1 == program.phases.size();
  if (last_phase && task.call.op == Operator::avg && !program.rounds_once) average_slice(task);
  if (++cursor.slice * program.slice_bytes >= cursor.chunk_bytes) {
    if (++cursor.phase == program.phases.size()) return true;
    cursor.slice = 0;
  }
  begin_slice(task);
  return false;
}

void Executor::average_slice(const Task& task) {
  const Context& context = *task.context;
  const View& output = task.buffers[1];
  const uint32_t terms = task.call.kind == Kind::scan ? context.rank + 1 : context.size();
  for (uint32_t part = 0; output.bytes() > 0 && part < task.program->parts; ++part) {
    const Piece slice = piece(task, {Buffer::output, 0, part});
    if (slice.bytes == 0) continue;
    hub_.threads.share(slice.bytes, [&](size_t begin, size_t end, size_t desk) {
      const size_t offset = slice.offset + begin;
      const size_t bytes = end - begin;
      std::byte* in_place = output.locate(offset, bytes);
      std::byte* values = in_place != nullptr ? in_place : desks_[desk].packed.reserve(bytes);
      if (in_place == nullptr) output.pack(offset, bytes, values);
      context.cursor.reducer({&values, 1, values, nullptr, bytes, terms});
      if (in_place == nullptr) output.unpack(offset, bytes, values);
    });
  }
}

Executor::Piece Executor::piece(const Task& task, const Chunk& chunk) {
  const Cursor& cursor = task.context->cursor;
  Piece block{chunk.block * cursor.block_bytes, cursor.block_bytes};
  size_t stride = cursor.chunk_bytes;
  if (task.uneven != nullptr) {
    const auto& offsets = task.uneven->offsets[static_cast<size_t>(chunk.buffer)];
    block = {offsets[chunk.block], offsets[chunk.block + 1] - offsets[chunk.block]};
    stride = chunk_bytes(task, block.bytes);
  }
  const size_t chunk_end = std::min((chunk.part + 1) * stride, block.bytes);
  const size_t slice_bytes = task.program->slice_bytes;
  const size_t start = std::min(chunk.part * stride + cursor.slice * slice_bytes, chunk_end);
  return {block.offset + start, std::min(slice_bytes, chunk_end - start)};
}

void Executor::fail_first(Context& context, const Failure& failure) {
  for (const auto& [peer, ticket] : context.cursor.undelivered) {
    peer->link->recall(context.id, collective_frame);
  }
  context.cursor.undelivered.clear();
  if (context.multicast) context.multicast->forget();
  context.first->failure = std::make_unique<Failure>(failure);
  retire(context);
  hub_.drop_stale_frames();
}

void Executor::retire(Context& context) {
  Task& task = *context.first;
  context.first = task.next;
  context.cursor.begun = false;
  context.cursor.phase = context.cursor.slice = 0;
  context.cursor.lanes.clear();
  if (context.first == nullptr) {
    busy_.back() == &context ? busy_.pop_back() : void(std::erase(busy_, &context));
  }
  hub_.finish(task);
}

}  // namespace plait
