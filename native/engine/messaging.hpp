// The ways to run and to wait that go beyond one thread waiting for one operation.
#pragma once

#include "engine/progress/progress_loop.hpp"

namespace plait::messaging {

// Until one of these asynchronous operations is done, time runs out, or the caller is interrupted.
void wait_any(ProgressLoop& loop, std::span<Operation* const> operations, Time deadline,
              Caller& caller);
// Runs a send and a receive side by side, to their ends. False if interrupted.
bool exchange(ProgressLoop& loop, Group& group, MessageOp& send, MessageOp& receive,
              Caller& caller);
// Runs a probe that does not wait. False if it has been withdrawn, for want of a message.
bool peek(ProgressLoop& loop, Group& group, MessageOp& probe, Caller& caller);
// Fails a receive or a probe, unless it has been matched. Returns whether it did.
bool withdraw(ProgressLoop& loop, MessageOp& operation, const Failure& failure, Caller& caller);
// An event loop waits for an asynchronous operation, whose end is then counted on the eventfd.
void begin_signalling(ProgressLoop& loop, Operation& operation, int event_fd, Caller& caller);
void end_signalling(ProgressLoop& loop, Operation& operation, Caller& caller);

}  // namespace plait::messaging
