// One step on one slice: take the sources, combine them, store the result and send it.
#include <algorithm>

#include "engine/executor.hpp"
#include "engine/multicast.hpp"

namespace plait {
namespace {

Peer& peer_at(const Task& task, Channel channel) { return *task.context->members[channel.rank]; }

bool is_multicast(const Task& task, Channel channel) {
  return channel.number == task.program->multicast_channel;
}

}  // namespace

// Null if the piece is strided.
std::byte* Executor::locate(const Task& task, const Chunk& chunk, Piece piece) {
  if (chunk.buffer != Buffer::scratch) return task.view_of(chunk).locate(piece.offset, piece.bytes);
  const Cursor& cursor = task.context->cursor;
  const size_t earlier = task.program->keeps_scratch ? cursor.slice * task.program->slice_bytes : 0;
  return task.context->scratch.data() + chunk.block * cursor.scratch_stride + earlier;
}

bool Executor::run(Task& task, const Step& step, Cursor::LaneState& lane) {
  const Cursor& cursor = task.context->cursor;
  for (const Position& earlier : step.after) {
    if (cursor.lanes[earlier.lane].next <= earlier.step) return false;
  }
  size_t bytes = 0;
  for (const Chunk& chunk : step.like) bytes += piece(task, chunk).bytes;
  // The first slice carries the signature, so it is sent even if it is empty.
  if (bytes == 0 && cursor.slice > 0) return true;
  if (step.action >= Action::share) bytes = std::span(cursor.products).size_bytes();

  if (!lane.landed &&
      !(gather_frames(task, step, bytes, lane.wait) && load_frames(task, step, lane))) {
    return false;
  }
  if (!step.to.empty()) {
    if (!forward(task, step, bytes, lane)) return false;
  } else if (!lane.landed) {
    evaluate(task, step, false, {});
  }
  if (!std::exchange(lane.landed, false)) consume_frames(task, step);
  return true;
}

bool Executor::gather_frames(Task& task, const Step& step, size_t bytes, Wait& wait) {
  if (frames_.size() < step.sources.size()) frames_.resize(step.sources.size());
  // Looking for one frame may move another that was found before.
  for (uint64_t set_aside = ~hub_.frames_set_aside;
       std::exchange(set_aside, hub_.frames_set_aside) != hub_.frames_set_aside;) {
    for (size_t i = 0; i < step.sources.size(); ++i) {
      const Source& source = step.sources[i];
      frames_[i] = nullptr;
      if (!source.chunks.empty()) continue;
      Peer& peer = peer_at(task, source.from);
      const Frame* frame = frames_[i] =
          is_multicast(task, source.from) ? task.context->multicast->find(task, source.from, bytes)
                                          : hub_.find(peer, task, source.from.number);
      if (frame == nullptr) {
        wait = {&peer, Wait::For::frame};
        return false;
      }
      Cursor& cursor = task.context->cursor;
      if (frame->header.signature != cursor.signature || frame->header.bytes != bytes ||
          !ArrayShape::match(frame->header.shape(), cursor.shape)) {
        task.disputed = true;
        return false;
      }
      cursor.shape |= frame->header.shape();
      if (task.program->multicasts()) {
        cursor.deaf = std::max(cursor.deaf, static_cast<uint32_t>(frame->header.amount));
      }
    }
  }
  return true;
}

bool Executor::load_frames(const Task& task, const Step& step, Cursor::LaneState& lane) {
  for (size_t i = 0; i < step.sources.size(); ++i) {
    if (frames_[i] == nullptr || frames_[i]->data != nullptr) continue;
    Peer& peer = peer_at(task, step.sources[i].from);
    std::byte* place = nullptr;
    if (step.sources.size() == 1 && step.into.size() == 1) {
      const Chunk& into = step.into.front();
      place = locate(task, into, into.buffer == Buffer::scratch ? Piece{} : piece(task, into));
    }
    if (!(place != nullptr ? peer.link->fetch(place) : peer.link->load())) {
      lane.wait = {&peer, Wait::For::frame};
      return false;
    }
    if (place != nullptr) {
      consume_frames(task, step);
      lane.landed = true;
    }
  }
  return true;
}

void Executor::consume_frames(const Task& task, const Step& step) {
  Context& context = *task.context;
  for (size_t i = 0; i < step.sources.size(); ++i) {
    if (frames_[i] == nullptr) continue;
    const Channel from = step.sources[i].from;
    if (is_multicast(task, from)) {
      context.multicast->consume(from.rank);
      continue;
    }
    Peer& peer = peer_at(task, from);
    if (!task.program->multicasts()) context.cursor.imbalance += frames_[i]->header.amount;
    context.traffic.received[static_cast<size_t>(peer.link->transport)] += frames_[i]->header.bytes;
    Hub::consume(peer, frames_[i]);
  }
}

bool Executor::forward(Task& task, const Step& step, size_t bytes, Cursor::LaneState& lane) {
  Context& context = *task.context;
  Cursor& cursor = context.cursor;
  FrameHeader header{
      .context = context.id,
      .signature = cursor.signature,
      .amount = task.uneven != nullptr && cursor.slice == 0 ? task.uneven->balance : 0,
      .sequence = task.sequence,
      .slice = cursor.slice,
      .bytes = static_cast<uint32_t>(bytes),
      .kind = collective_frame,
      .channel = 0};
  const bool multicasts =
      task.program->multicasts() &&
      std::ranges::count(step.to, task.program->multicast_channel, &Channel::number) > 0;
  if (task.program->multicasts()) header.amount = cursor.deaf;
  header.amount |= uint64_t{cursor.shape} << 32;
  if (multicasts) {
    lane.wait = {context.multicast->debtor(task.program->multicast_window), Wait::For::frame};
  }

  // The message may already lie, in one piece, in the source or in the place that it is stored to.
  const bool from_source = !lane.landed && step.sources.size() == 1 && frames_[0] == nullptr;
  const std::vector<Chunk>& home = from_source ? step.sources[0].chunks : step.into;
  const std::byte* message = nullptr;
  bool may_lend = false;
  if (home.size() == 1) {
    const bool in_scratch = home[0].buffer == Buffer::scratch;
    message = locate(task, home[0], in_scratch ? Piece{} : piece(task, home[0]));
    may_lend = message != nullptr && !in_scratch && bytes >= task.program->lend_from_bytes;
  }

  Peer* stager = nullptr;
  for (const Channel& channel : step.to) {
    Peer& peer = peer_at(task, channel);
    header.channel = channel.number;
    Link* link = hub_.link_with_room(peer, header);
    if (link == nullptr) {
      if (lane.wait.peer == nullptr) lane.wait = {&peer, Wait::For::room};
    } else if (link->stages(may_lend)) {
      stager = &peer;
    }
  }
  if (lane.wait.peer != nullptr) return false;

  std::byte* assembled = nullptr;
  if (stager != nullptr) {
    Staging staging = step.to.size() > 1 ? Staging::many_readers : Staging::one_reader;
    if (staging == Staging::one_reader && !lane.landed && step.sources.size() > 1) {
      const auto frames = std::span(frames_).first(step.sources.size());
      const Frame* head = stager->link->peek();
      if (head != nullptr && std::ranges::count(frames, head) > 0)
        staging = Staging::over_head_frame;
    }
    message = assembled = stager->link->stage(bytes, staging);
    if (assembled == nullptr) {
      lane.wait = {stager, Wait::For::room};
      return false;
    }
  } else if (message == nullptr) {
    message = assembled = message_.reserve(bytes);
  }

  // If the peers read the source, they can do so while this rank makes its own copy.
  const bool send_first = from_source && assembled == nullptr;
  if (stager != nullptr && bytes >= StagingGauge::least_bytes &&
      stager->link->recycles(assembled)) {
    evaluate_into_recycled(task, step, lane.landed, {assembled, bytes});
  } else if (!send_first) {
    evaluate(task, step, lane.landed, {assembled});
  }
  if (multicasts) {
    header.channel = task.program->multicast_channel;
    context.multicast->send(header, message, step.to);
  }
  for (const Channel& channel : step.to) {
    if (is_multicast(task, channel)) continue;
    Peer& peer = peer_at(task, channel);
    header.channel = channel.number;
    context.traffic.sent[static_cast<size_t>(peer.link->transport)] += bytes;
    if (const Ticket ticket = hub_.send(*peer.link, header, message); ticket != 0) {
      std::erase_if(cursor.undelivered, [&](const auto& sent) { return sent.first == &peer; });
      cursor.undelivered.emplace_back(&peer, ticket);
    }
  }
  if (send_first && !step.into.empty()) evaluate(task, step, false, {});
  return true;
}

}  // namespace plait
