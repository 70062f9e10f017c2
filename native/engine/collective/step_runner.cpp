#include "engine/collective/step_runner.hpp"

#include <algorithm>

#include "transport/store_gauge.hpp"

namespace plait {

StepResult StepRunner::run(StepContext& context, const Step& step, LaneState& lane) {
  Attempt attempt{context, step, {context.layout, lane.slice}, lane, 0};
  for (const Chunk& chunk : step.like) attempt.bytes += attempt.slice.range_of(chunk).bytes;
  // The first slice carries the signature, so it is sent even if it is empty.
  if (attempt.bytes == 0 && lane.slice > 0) return StepResult::done;
  if (step.passes_products()) attempt.bytes = context.adasum.products_bytes();

  if (!lane.is_stored) {
    StepResult found = find_frames(attempt);
    // Looking for one frame may have moved another of the same link. Now all stay where they are.
    if (found == StepResult::done && !step.has_distinct_senders) found = find_frames(attempt);
    if (found != StepResult::done) return found;
    if (!load_frames(attempt)) return StepResult::waiting;
  }
  if (!step.to.empty()) {
    if (!forward(attempt)) return StepResult::waiting;
  } else if (!lane.is_stored) {
    evaluate(attempt, nullptr);
    if (!are_frames_intact(attempt)) return StepResult::waiting;
  }
  if (!std::exchange(lane.is_stored, false)) consume_frames(attempt);
  return StepResult::done;
}

StepResult StepRunner::find_frames(const Attempt& attempt) {
  const std::vector<Source>& sources = attempt.step.sources;
  StepContext& context = attempt.context;
  Agreement& agreement = context.agreement;
  if (frames_.size() < sources.size()) frames_.resize(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    frames_[i] = nullptr;
    if (!sources[i].chunks.empty()) continue;
    const Channel from = sources[i].from;
    Peer& peer = attempt.peer(from);
    const Frame* frame = frames_[i] =
        attempt.is_multicast(from)
            ? context.multicast->find(agreement, from, attempt.bytes)
            : demux_.find(peer, context.communicator.id(), agreement.sequence(),
                          agreement.signature(), from.number);
    if (frame == nullptr) {
      attempt.lane.wait = {&peer, Wait::For::frame};
      return StepResult::waiting;
    }
    if (frame->header.bytes != attempt.bytes ||
        !agreement.accepts(frame->header.as<CollectiveHeader>())) {
      return StepResult::disputed;
    }
  }
  return StepResult::done;
}

bool StepRunner::has_a_piece_a_chunk(const Attempt& attempt, const Frame& frame) {
  auto pieces = frame.is_borrowed ? frame.pieces : decltype(frame.pieces){};
  if (pieces.empty()) return false;
  for (const Chunk& chunk : attempt.step.like) {
    const size_t bytes = attempt.slice.range_of(chunk).bytes;
    if (bytes == 0) continue;
    if (pieces.empty() || pieces.front().size() != bytes) return false;
    pieces = pieces.subspan(1);
  }
  return true;
}

bool StepRunner::load_frames(const Attempt& attempt) {
  const Step& step = attempt.step;
  for (size_t i = 0; i < step.sources.size(); ++i) {
    const Frame* frame = frames_[i];
    if (frame == nullptr || (frame->data != nullptr && !frame->is_borrowed)) continue;
    if (step.like.size() > 1 && has_a_piece_a_chunk(attempt, *frame)) continue;
    Peer& peer = attempt.peer(step.sources[i].from);
    const bool only_stores = step.sources.size() == 1 && step.into.size() == 1;
    std::byte* place = only_stores ? attempt.slice.locate(step.into.front()) : nullptr;
    const bool is_final =
        only_stores && step.to.empty() && step.into.front().buffer == Buffer::output;
    const CopyMethod method =
        is_final ? attempt.context.arithmetic.output_copy : cpu_profile().cached_copy;
    if (!(place != nullptr ? peer.link()->fetch(place, method) : peer.link()->load())) {
      attempt.lane.wait = {&peer, Wait::For::frame};
      return false;
    }
    if (place != nullptr) {
      consume_frames(attempt);
      attempt.lane.is_stored = true;
    }
  }
  return true;
}

// If not, the sender has failed, and news of that will end this call too.
bool StepRunner::are_frames_intact(const Attempt& attempt) {
  for (size_t i = 0; !attempt.lane.is_stored && i < attempt.step.sources.size(); ++i) {
    if (frames_[i] == nullptr || !frames_[i]->is_borrowed) continue;
    Peer& peer = attempt.peer(attempt.step.sources[i].from);
    if (peer.link()->is_intact()) continue;
    attempt.lane.wait = {&peer, Wait::For::frame};
    return false;
  }
  return true;
}

void StepRunner::consume_frames(const Attempt& attempt) {
  StepContext& context = attempt.context;
  for (size_t i = 0; i < attempt.step.sources.size(); ++i) {
    if (frames_[i] == nullptr) continue;
    const Channel from = attempt.step.sources[i].from;
    if (attempt.is_multicast(from)) {
      context.multicast->consume(from.rank);
      continue;
    }
    Peer& peer = attempt.peer(from);
    context.agreement.add_to_balance(frames_[i]->header.as<CollectiveHeader>());
    context.communicator.count_received(peer.link()->medium(), attempt.bytes);
    demux_.consume(peer, frames_[i]);
  }
}

// Evaluates a step that sends, once every link that it sends on has room.
bool StepRunner::forward(const Attempt& attempt) {
  const auto& [context, step, slice, lane, bytes] = attempt;
  const Program& program = *context.program;
  FrameHeader header =
      FrameHeader::of(context.communicator.id(), context.agreement.header(slice.index), bytes);
  const bool multicasts =
      context.multicast != nullptr &&
      std::ranges::count(step.to, program.multicast_channel, &Channel::number) > 0;
  if (multicasts)
    lane.wait = {context.multicast->awaited_peer(program.multicast_window), Wait::For::frame};

  // The message may already lie, in one piece, in the source or in the place that it is stored to.
  const bool from_source = !lane.is_stored && step.sources.size() == 1 && frames_[0] == nullptr;
  const std::vector<Chunk>& home = from_source ? step.sources[0].chunks : step.into;
  const std::byte* message = home.size() == 1 ? slice.locate(home[0]) : nullptr;
  const bool is_shared = context.allows_zero_copy && bytes >= program.shared_from_bytes &&
                         !step.passes_products() && describe_shared(slice, home);
  const bool may_be_lent = context.allows_zero_copy && message != nullptr &&
                           home[0].buffer != Buffer::scratch && !step.passes_products();
  const bool allows_peer_read = may_be_lent && bytes >= program.zero_copy_from_bytes;

  Peer* stager = nullptr;  // any peer whose link needs the message staged; they share the memory
  bool needs_one_piece = false;
  for (const Channel& channel : step.to) {
    Peer& peer = attempt.peer(channel);
    header.channel = channel.number;
    const Link* link = peers_.link_with_room(peer, header);
    if (link == nullptr) {
      if (lane.wait.peer == nullptr) lane.wait = {&peer, Wait::For::room};
    } else if (!is_shared || link->medium() != Medium::shm) {
      needs_one_piece = true;
      if (link->needs_staging(allows_peer_read)) stager = &peer;
    }
  }
  if (lane.wait.peer != nullptr) return false;

  std::byte* assembled = nullptr;
  StoreGauge* gauge = nullptr;
  if (stager != nullptr) {
    message = assembled = stage(attempt, *stager->link());
    if (assembled == nullptr) {
      lane.wait = {stager, Wait::For::room};
      return false;
    }
    if (bytes >= StoreGauge::least_bytes) gauge = stager->link()->gauge_for(assembled);
  } else if (message == nullptr && (needs_one_piece || multicasts)) {
    message = assembled = message_.reserve(bytes);
  }

  // If the peers read the source, they can do so while this rank makes its own copy.
  const bool sends_first = from_source && assembled == nullptr;
  if (gauge != nullptr) {
    evaluate_with_gauge(attempt, assembled, *gauge);
  } else if (!sends_first && !(lane.is_stored && assembled == nullptr)) {
    evaluate(attempt, assembled);
  }
  if (!are_frames_intact(attempt)) {
    if (stager != nullptr) stager->link()->unstage(assembled);
    return false;
  }
  send(attempt, header, {message, may_be_lent && assembled == nullptr, is_shared}, multicasts);
  if (sends_first && !step.into.empty()) evaluate(attempt, nullptr);
  return true;
}

// Returns whether the chunks lie in shared arrays. If so, `shared_payload_` says where.
bool StepRunner::describe_shared(Slice slice, const std::vector<Chunk>& chunks) {
  shared_payload_.clear();
  return !chunks.empty() && std::ranges::all_of(chunks, [&](const Chunk& chunk) {
    if (chunk.buffer == Buffer::scratch) return false;
    const auto [offset, bytes] = slice.range_of(chunk);
    return shared_payload_.append(slice.layout.view_of(chunk), offset, bytes);
  });
}

std::byte* StepRunner::stage(const Attempt& attempt, Link& link) {
  const Step& step = attempt.step;
  if (step.to.size() > 1) return link.stage(attempt.bytes, Staging::many_readers);
  const Frame* head = !attempt.lane.is_stored && step.sources.size() > 1 ? link.peek() : nullptr;
  const bool reduces_head =
      head != nullptr &&
      std::ranges::count(std::span(frames_).first(step.sources.size()), head) > 0;
  return link.stage(attempt.bytes, reduces_head ? Staging::over_head_frame : Staging::one_reader);
}

void StepRunner::send(const Attempt& attempt, FrameHeader header, Payload payload,
                      bool multicasts) {
  StepContext& context = attempt.context;
  const auto [message, is_stable, is_shared] = payload;
  if (multicasts) {
    header.channel = context.program->multicast_channel;
    context.multicast->send(header, message, attempt.step.to);
  }
  for (const Channel& channel : attempt.step.to) {
    if (attempt.is_multicast(channel)) continue;
    Peer& peer = attempt.peer(channel);
    header.channel = channel.number;
    context.communicator.count_sent(peer.link()->medium(), attempt.bytes);
    Link& link = *peer.link();
    const bool sends_place = is_shared && link.medium() == Medium::shm;
    if (sends_place) context.communicator.count_shared(attempt.bytes);
    const Ticket ticket = sends_place ? link.send_shared(header, shared_payload_)
                                      : peers_.send(link, header, message, is_stable);
    if (ticket != 0)
      context.pending_sends.add(peer, ticket, attempt.slice.index, context.program->window);
  }
}

void StepRunner::evaluate(const Attempt& attempt, std::byte* message,
                          bool message_is_non_temporal) {
  const Step& step = attempt.step;
  if (step.passes_products() || step.pairs_vectors()) [[unlikely]] {
    attempt.context.adasum.run(step, attempt.slice, frames_, message);
  } else {
    local_ops_.evaluate({step, attempt.slice, attempt.context.arithmetic, frames_,
                         attempt.lane.is_stored, message, message_is_non_temporal});
  }
}

void StepRunner::evaluate_with_gauge(const Attempt& attempt, std::byte* message,
                                     StoreGauge& gauge) {
  const Time began = Clock::now();
  const bool non_temporal = gauge.wants_non_temporal(began);
  evaluate(attempt, message, non_temporal);
  // Packing is slow for reasons of its own.
  if (non_temporal || !is_non_temporal(cpu_profile().uncached_copy) ||
      attempt.context.layout.has_gaps())
    return;
  const size_t other_streams = attempt.step.sources.size() + (attempt.step.into.empty() ? 0 : 1);
  gauge.record(began, Clock::now(), attempt.bytes, other_streams);
}

}  // namespace plait
