#include "engine/messaging.hpp"

#include <algorithm>

namespace plait::messaging {

void wait_any(ProgressLoop& loop, std::span<Operation* const> operations, Time deadline,
              Caller& caller) {
  caller.before_blocking();
  bool has_begun = false;
  const auto is_done = [&](const Engine& /*engine*/) {
    if (!std::exchange(has_begun, true)) std::ranges::for_each(operations, &Operation::add_waiter);
    return std::ranges::any_of(operations, &Operation::is_done);
  };
  loop.wait_until(std::cref(is_done), deadline, caller);
  loop.access(&caller, [&](Engine& /*engine*/) {
    if (has_begun) std::ranges::for_each(operations, &Operation::remove_waiter);
  });
}

bool exchange(ProgressLoop& loop, Group& group, MessageOp& send, MessageOp& receive,
              Caller& caller) {
  if (send.bytes() > PointToPoint::eager_bytes || receive.has_unknown_length())
    caller.before_blocking();
  loop.access(&caller, [&](Engine& engine) { engine.start(group, send); });
  const bool is_interrupted = !loop.run(group, receive, caller) ||
                              (!send.is_done() && loop.wait(send, Time::max(), caller) ==
                                                      ProgressLoop::Outcome::interrupted);
  if (send.is_done()) return !is_interrupted;
  Communicator& communicator = group.communicator();
  loop.update(&caller, &communicator, [&](Engine& engine) {
    if (!send.is_done())
      engine.cancel(send, blame(communicator, nullptr, Cause::interrupted, {communicator.rank()}));
  });
  return !is_interrupted;
}

bool peek(ProgressLoop& loop, Group& group, MessageOp& probe, Caller& caller) {
  const bool is_bereaved = loop.access(&caller, [&](Engine& engine) {
    if (!engine.start(group, probe) || probe.is_done()) return false;
    return probe.peer() != nullptr
               ? probe.peer()->has_died()
               : std::ranges::any_of(group.communicator().members(), &Peer::has_died);
  });
  if (!probe.is_done()) loop.poll();
  // Or a loop that polls for a dead rank's message would never end.
  if (is_bereaved && !probe.is_done())
    loop.update(&caller, nullptr, [](Engine& engine) { engine.review(Clock::now()); });
  return probe.is_done() || !withdraw(loop, probe, {Cause::misuse, {}, {}}, caller);
}

bool withdraw(ProgressLoop& loop, MessageOp& operation, const Failure& failure, Caller& caller) {
  bool has_waiter = false;
  const bool is_withdrawn = loop.access(&caller, [&](Engine& engine) {
    if (operation.is_done() || operation.is_send() || !operation.is_unannounced()) return false;
    has_waiter = operation.is_async() && operation.blocks_a_thread();
    engine.cancel(operation, failure);
    return true;
  });
  if (has_waiter) loop.update(&caller, nullptr, [](Engine& /*engine*/) {});  // it may be asleep
  return is_withdrawn;
}

void begin_signalling(ProgressLoop& loop, Operation& operation, int event_fd, Caller& caller) {
  loop.update(&caller, nullptr, [&](Engine& /*engine*/) {
    operation.add_waiter();
    Completions::signal_on(operation, event_fd);
  });
}

void end_signalling(ProgressLoop& loop, Operation& operation, Caller& caller) {
  loop.access(&caller, [&](Engine& /*engine*/) {
    operation.remove_waiter();
    Completions::signal_on(operation, -1);
  });
}

}  // namespace plait::messaging
