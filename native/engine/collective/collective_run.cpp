#include "engine/collective/collective_run.hpp"

#include <algorithm>

namespace plait {

void CollectiveRun::begin(CollectiveOp& operation, MulticastChannel* multicast) {
  const CollectiveRequest& request = operation.request();
  const Call& call = request.call;
  const UnevenBlocks* uneven = request.buffers.uneven;
  context_.agreement.begin(operation.number(), call.signature(), request.shape.hash(),
                           uneven != nullptr ? uneven->balance : 0);
  context_.multicast = nullptr;
  const bool wants_multicast = request.program->multicasts();
  const Program& program =
      wants_multicast ? choose_program(request.program, multicast) : *request.program;
  if (wants_multicast && operation.next() == nullptr)
    context_.communicator.set_last_algorithm(program.name);
  context_.program = &program;

  const DType* dtype = call.dtype;
  const CollectiveBuffers* buffers = &request.buffers;
  is_widened_ = Widening::is_needed(operation, program);
  if (is_widened_) [[unlikely]] {
    static const DType& float32 = intern_dtype("float32", sizeof(float));
    dtype = &float32;
    buffers = &widening_.widen(request.buffers, tools_.threads);
  }
  context_.layout.begin(program, *buffers, call.count * dtype->item_bytes,
                        reduces(call.kind) ? dtype->item_bytes : 1);
  context_.allows_zero_copy =
      program.allows_zero_copy && (program.allows_zero_copy_in_place || !buffers->may_overlap());
  const bool averages = call.op == Operator::avg;
  const bool is_uncached = buffers->longest() >= program.uncached_from_bytes;
  context_.arithmetic = {dtype->reducer(call.op), averages && program.rounds_once, program.divisor,
                         is_uncached ? cpu_.uncached_copy : cpu_.cached_copy};
  if (program.keeps_scratch) context_.adasum.begin(dtype->adasum, buffers->tensor_ends.size());
  is_inline_ = InlineStep::suits(context_) && (!averages || program.rounds_once) &&
               tools_.trace == nullptr && !wants_multicast && !is_widened_;
  begin_phase();
  operation_ = &operation;
}

// The signature keeps the name of the algorithm that was chosen, so ranks agree on it although some
// issued the call before the communicator gave multicast up, and some after.
const Program& CollectiveRun::choose_program(const Program* chosen, MulticastChannel* multicast) {
  if (multicast->given_up_for()) return *chosen->fallback;
  context_.multicast = multicast;
  if (multicast->link().is_lossy()) context_.agreement.set_lossy_rank(context_.communicator.rank());
  return *chosen;
}

void CollectiveRun::begin_phase() {
  lanes_.clear();
  if (!has_phases_left()) return;
  for ([[maybe_unused]] const Lane& lane : context_.program->phases[phase_]) lanes_.emplace_back();
}

CollectiveRun::Progress CollectiveRun::advance() {
  CollectiveOp& operation = *operation_;
  const uint64_t progress_before = operation.progress();
  if (context_.multicast != nullptr && context_.multicast->progress()) operation.record_progress();
  bool has_run_all = !has_phases_left();
  if (!has_run_all) {
    const bool is_slice_done =
        context_.program->window > 1 ? advance_lanes_ahead() : advance_lanes();
    if (is_disputed_) return Progress::none;
    has_run_all = is_slice_done && end_slice();
  }
  if (!has_run_all || !context_.pending_sends.are_delivered() || !end_multicast()) {
    return operation.progress() != progress_before ? Progress::some : Progress::none;
  }
  if (is_widened_) widening_.narrow(operation.request().buffers.views[1], tools_.threads);
  return Progress::finished;
}

// Returns whether every lane has finished the oldest slice.
bool CollectiveRun::advance_lanes() {
  bool is_slice_done = true;
  for (size_t lane = 0; lane < lanes_.size() && !is_disputed_; ++lane) {
    advance_lane(lane);
    is_slice_done = is_slice_done && lanes_[lane].slice > slice_;
  }
  return is_slice_done;
}

// Lanes that share a link find each other's frames in their way. Setting one aside costs a copy, so
// that waits until no lane can go on without it.
bool CollectiveRun::advance_lanes_ahead() {
  const uint64_t progress_before = operation_->progress();
  context_.communicator.set_running(operation_->number(), slice_ - 1);  // every frame is early
  const bool is_slice_done = advance_lanes();
  announce_window();
  if (is_slice_done || operation_->progress() != progress_before) return is_slice_done;
  return advance_lanes();
}

// A frame beyond the window stays on its link, which holds the sender back. None that is needed for
// the oldest slice can lie behind it, since the sender's window is no longer.
void CollectiveRun::announce_window() {
  context_.communicator.set_running(operation_->number(), slice_ + context_.program->window - 1);
}

void CollectiveRun::advance_lane(size_t index) {
  const Lane& steps = context_.program->phases[phase_][index];
  LaneState& lane = lanes_[index];
  lane.wait = {};
  if (lane.slice > slice_ && (lane.slice - slice_ == context_.program->window ||
                              context_.layout.is_last_slice(lane.slice - 1))) {
    return;
  }
  for (; lane.next_step < steps.size(); ++lane.next_step) {
    const Step& step = steps[lane.next_step];
    for (const Position& earlier : step.after) {
      if (!lanes_[earlier.lane].has_done(lane.slice, earlier.step)) return;
    }
    const Time began = tools_.trace != nullptr ? Clock::now() : Time{};
    const bool ran_inline = is_inline_ && !lane.is_stored &&
                            tools_.inline_step.run(context_, step) == InlineStep::Result::done;
    const StepResult result =
        ran_inline ? StepResult::done : tools_.runner.run(context_, step, lane);
    if (result != StepResult::done) {
      is_disputed_ = result == StepResult::disputed;
      return;
    }
    if (tools_.trace != nullptr) {
      tools_.trace->add({operation_->call(), context_.communicator.id(), began, Clock::now(),
                         static_cast<int>(index), lane.next_step, lane.slice});
    }
    operation_->record_progress();
  }
  ++lane.slice;
  lane.next_step = 0;
}

// Returns whether that was the last slice of the last phase.
bool CollectiveRun::end_slice() {
  const Program& program = *context_.program;
  const Call& call = operation_->call();
  Communicator& communicator = context_.communicator;
  is_disputed_ = !context_.agreement.is_balanced();
  if (is_disputed_) return false;
  const bool is_last_phase = phase_ + 1 == program.phases.size();
  const bool divides = is_last_phase && call.op == Operator::avg && !program.rounds_once;
  // The proof for zero-copy sends covers one phase, and not the division.
  const bool overwrites = divides || (!is_last_phase && context_.layout.is_last_slice(slice_));
  if (overwrites && context_.pending_sends.may_be_read(slice_)) return false;
  operation_->record_progress();
  if (divides) {
    const uint32_t terms = call.kind == Kind::scan ? communicator.rank() + 1 : communicator.size();
    tools_.local_ops.divide_output({context_.layout, slice_}, program.parts,
                                   context_.arithmetic.reducer, terms);
  }
  if (context_.layout.is_last_slice(slice_++)) {
    if (++phase_ < program.phases.size()) slice_ = 0;
    begin_phase();
  }
  announce_window();
  return !has_phases_left();
}

// Returns whether every multicast message has its credit.
bool CollectiveRun::end_multicast() {
  if (context_.multicast == nullptr) return true;
  if (context_.multicast->awaited_peer() != nullptr) return false;
  if (const auto rank = context_.agreement.lossy_rank()) context_.multicast->give_up_for(*rank);
  return true;
}

bool CollectiveRun::try_inline(int passes) {
  while (is_inline_ && passes-- > 0) {
    bool is_finished = true;
    LaneState* state = lanes_.data();
    for (const Lane& lane : context_.program->phases.front()) {
      uint32_t& next = (state++)->next_step;
      for (auto step = lane.begin() + next; step != lane.end(); ++step, ++next) {
        const InlineStep::Result result = tools_.inline_step.run(context_, *step);
        if (result == InlineStep::Result::declined) return false;
        if (result == InlineStep::Result::waiting) {
          is_finished = false;
          break;
        }
      }
    }
    if (is_finished) return true;
  }
  return false;
}

void CollectiveRun::revoke() {
  for (const Peer* peer : context_.communicator.members()) {
    if (peer->link() != nullptr)
      peer->link()->revoke(context_.communicator.id(), FrameKind::collective);
  }
  context_.pending_sends.clear();
}

void CollectiveRun::end() {
  operation_ = nullptr;
  is_disputed_ = false;
  phase_ = slice_ = 0;
  lanes_.clear();
}

void CollectiveRun::free_memory() {
  context_.layout.free_scratch();
  widening_ = {};
}

std::vector<Wait> CollectiveRun::waits() const {
  std::vector<Wait> waits;
  if (!has_begun()) return waits;
  for (const LaneState& lane : lanes_) {
    if (lane.wait.peer != nullptr) waits.push_back(lane.wait);
  }
  if (waits.empty()) context_.pending_sends.append_waits(waits);
  if (Peer* peer = context_.multicast != nullptr ? context_.multicast->awaited_peer() : nullptr) {
    waits.push_back({peer, Wait::For::frame});
  }
  return waits;
}

bool CollectiveRun::has_more_to_send() const {
  if (!has_begun()) return true;
  const Program& program = *context_.program;
  if (program.phases.size() > 1 || !context_.layout.is_last_slice(0)) return true;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    if (lanes_[i].slice > 0) continue;
    const auto left = std::span(program.phases.front()[i]).subspan(lanes_[i].next_step);
    if (std::ranges::any_of(left, [](const Step& step) { return !step.to.empty(); })) return true;
  }
  return false;
}

}  // namespace plait
