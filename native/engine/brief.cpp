// The steps of step.cpp for the commonest small call, in a third of the instructions.
//
// A task is brief if its program is simple, its buffers are flat and a block fits a cell of shared
// memory. A step that meets anything unusual declines before it has changed anything, and step.cpp
// runs it instead.
#include "engine/executor.hpp"
#include "transport/shm_link.hpp"

namespace plait {
namespace {

ShmLink* shm_link_of(const Peer& peer) {
  const bool shared = peer.link != nullptr && peer.link->transport == Transport::shm;
  return shared ? static_cast<ShmLink*>(peer.link.get()) : nullptr;
}

bool is_flat(const View& view) { return view.flat() != nullptr || view.bytes() == 0; }

}  // namespace

bool Executor::is_brief(const Task& task) const {
  const Program& program = *task.program;
  const size_t bytes = task.context->cursor.block_bytes;
  return program.simple && bytes <= std::min(shm::cell_payload_bytes, program.slice_bytes) &&
         task.uneven == nullptr && is_flat(task.buffers[0]) && is_flat(task.buffers[1]) &&
         (task.call.op != Operator::avg || program.rounds_once) && hub_.trace == nullptr &&
         !task.wanted_multicast && !task.widening;
}

inline Executor::Attempt Executor::attempt_brief(Task& task, const Step& step) {
  Context& context = *task.context;
  Cursor& cursor = context.cursor;
  const auto bytes = static_cast<uint32_t>(step.like.empty() ? 0 : cursor.block_bytes);
  const auto address = [&](const Chunk& chunk) {
    return task.buffers[static_cast<size_t>(chunk.buffer)].flat() + chunk.block * size_t{bytes};
  };

  constexpr size_t max_sources = 16;
  std::array<const std::byte*, max_sources> operands;
  std::array<ShmLink*, max_sources> senders;
  size_t operand_count = 0;
  size_t sender_count = 0;
  for (const Source& source : step.sources) {
    if (operand_count == max_sources) return Attempt::declined;
    if (!source.chunks.empty()) {
      operands[operand_count++] = address(source.chunks.front());
      continue;
    }
    const Peer& peer = *context.members[source.from.rank];
    ShmLink* link = shm_link_of(peer);
    if (link == nullptr || !peer.parked.empty()) return Attempt::declined;
    const Frame* frame = link->peek();
    if (frame == nullptr) return Attempt::waiting;
    const FrameHeader& header = frame->header;
    if (header.context != context.id || header.kind != collective_frame ||
        header.sequence != task.sequence || header.channel != source.from.number ||
        header.signature != cursor.signature || header.bytes != bytes || frame->data == nullptr ||
        !ArrayShape::match(header.shape(), cursor.shape)) {
      return Attempt::declined;
    }
    cursor.shape |= header.shape();
    operands[operand_count++] = frame->data;
    senders[sender_count++] = link;
  }

  FrameHeader header{context.id,
                     cursor.signature,
                     uint64_t{cursor.shape} << 32,
                     task.sequence,
                     0,
                     bytes,
                     collective_frame,
                     0};
  for (const Channel& channel : step.to) {
    const Peer& peer = *context.members[channel.rank];
    ShmLink* link = shm_link_of(peer);
    if (link == nullptr || peer.gone || !link->has_room(header)) return Attempt::declined;
  }

  const std::byte* result = nullptr;
  if (bytes > 0) {
    std::byte* place = step.into.empty() ? nullptr : address(step.into.front());
    result = operands[0];
    if (operand_count > 1) {
      if (place == nullptr) place = message_.reserve(bytes);
      const auto divisor = static_cast<uint32_t>(task.call.op == Operator::avg ? operand_count : 1);
      cursor.reducer({operands.data(), operand_count, place, nullptr, bytes, divisor});
      result = place;
    } else if (place != nullptr && place != result) {
      copy_short(place, result, bytes);
    }
  }

  constexpr auto shm = static_cast<size_t>(Transport::shm);
  for (const Channel& channel : step.to) {
    header.channel = channel.number;
    static_cast<ShmLink&>(*context.members[channel.rank]->link).send(header, result);
    context.traffic.sent[shm] += bytes;
  }
  for (size_t i = 0; i < sender_count; ++i) senders[i]->pop();
  context.traffic.received[shm] += sender_count * bytes;
  return Attempt::done;
}

bool Executor::run_brief(Task& task, const Step& step) {
  return attempt_brief(task, step) == Attempt::done;
}

[[gnu::flatten]] bool Executor::sprint(Task& task, int passes) {
  Context& context = *task.context;
  begin(task);
  if (!context.cursor.brief) return false;
  while (passes-- > 0) {
    bool finished = true;
    Cursor::LaneState* state = context.cursor.lanes.data();
    for (const Lane& lane : task.program->phases.front()) {
      uint32_t& next = (state++)->next;
      for (auto step = lane.begin() + next; step != lane.end(); ++step, ++next) {
        const Attempt attempt = attempt_brief(task, *step);
        if (attempt == Attempt::declined) return false;
        if (attempt == Attempt::waiting) {
          finished = false;
          break;
        }
      }
    }
    if (finished) {
      retire(context);
      return true;
    }
  }
  return false;
}

}  // namespace plait
