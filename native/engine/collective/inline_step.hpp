// What `StepRunner` does, for the commonest small call, in a third of the instructions.
//
// It takes calls whose program is simple, whose buffers are flat, and whose blocks fit a cell of
// shared memory. A step that meets anything unusual declines before it has changed anything, and
// `StepRunner` runs it instead.
#pragma once

#include "engine/collective/step_context.hpp"
#include "transport/shm/shm_link.hpp"

namespace plait {

class InlineStep {
 public:
  enum class Result : uint8_t { done, waiting, declined };

  explicit InlineStep(const FrameDemux& demux) : demux_(demux) {}

  static bool suits(const StepContext& context) {
    const Program& program = *context.program;
    const BufferLayout& layout = context.layout;
    return program.is_simple && layout.buffers().uneven == nullptr && !layout.has_gaps() &&
           layout.block_bytes() <= std::min(shm::cell_payload_bytes, program.slice_bytes);
  }

  Result run(StepContext& context, const Step& step) {
    Communicator& communicator = context.communicator;
    const auto bytes = static_cast<uint32_t>(step.like.empty() ? 0 : context.layout.block_bytes());
    const auto address = [&](const Chunk& chunk) {
      return context.layout.view_of(chunk).flat() + chunk.block * size_t{bytes};
    };

    constexpr size_t max_sources = 16;
    std::array<const std::byte*, max_sources> operands;
    std::array<ShmLink*, max_sources> senders;
    size_t operand_count = 0;
    size_t sender_count = 0;
    for (const Source& source : step.sources) {
      if (operand_count == max_sources) return Result::declined;
      if (!source.chunks.empty()) {
        operands[operand_count++] = address(source.chunks.front());
        continue;
      }
      const Peer& peer = communicator.peer(source.from.rank);
      ShmLink* link = shm_link_of(peer);
      if (link == nullptr || demux_.has_unexpected(peer)) return Result::declined;
      const Frame* frame = link->peek();
      if (frame == nullptr) return Result::waiting;
      const FrameHeader& header = frame->header;
      const auto body = header.as<CollectiveHeader>();
      if (header.communicator != communicator.id() || header.kind != FrameKind::collective ||
          body.sequence != context.agreement.sequence() || header.channel != source.from.number ||
          header.bytes != bytes || frame->data == nullptr || !context.agreement.accepts(body)) {
        return Result::declined;
      }
      operands[operand_count++] = frame->data;
      senders[sender_count++] = link;
    }

    FrameHeader header = FrameHeader::of(communicator.id(), context.agreement.header(0), bytes);
    for (const Channel& channel : step.to) {
      const Peer& peer = communicator.peer(channel.rank);
      ShmLink* link = shm_link_of(peer);
      if (link == nullptr || peer.is_gone() || !link->has_room(header)) return Result::declined;
    }

    const std::byte* result = nullptr;
    if (bytes > 0) {
      std::byte* place = step.into.empty() ? nullptr : address(step.into.front());
      result = operands[0];
      if (operand_count > 1) {
        if (place == nullptr) place = message_.data();
        const uint32_t divisor = context.arithmetic.divisor_of(step, operand_count);
        context.arithmetic.reducer(
            {operands.data(), operand_count, place, nullptr, bytes, divisor});
        result = place;
      } else if (place != nullptr && place != result) {
        copy_short(place, result, bytes);
      }
    }

    for (const Channel& channel : step.to) {
      header.channel = channel.number;
      static_cast<ShmLink&>(*communicator.peer(channel.rank).link()).send(header, result);
      communicator.count_sent(Medium::shm, bytes);
    }
    for (size_t i = 0; i < sender_count; ++i) senders[i]->pop();
    communicator.count_received(Medium::shm, sender_count * bytes);
    return Result::done;
  }

 private:
  static ShmLink* shm_link_of(const Peer& peer) {
    Link* link = peer.link();
    return link != nullptr && link->medium() == Medium::shm ? static_cast<ShmLink*>(link) : nullptr;
  }

  const FrameDemux& demux_;
  alignas(64) std::array<std::byte, shm::cell_payload_bytes> message_{};
};

}  // namespace plait
