#include "engine/faults/breaker.hpp"

namespace plait {

ControlMessage Breaker::news_of(const Communicator& broken) {
  const Failure& failure = *broken.failure();
  return {Broken{broken.id(), static_cast<uint64_t>(failure.cause)}, failure.message,
          failure.ranks};
}

// The first failure stands. The rest is repeated, in case an exception cut it short.
void Breaker::break_everywhere(Communicator& communicator, const Failure& failure) {
  if (communicator.failure() == nullptr) {
    communicator.set_broken(failure);
    notifier_.broadcast(communicator, news_of(communicator));
  }
  fail_operations(communicator);
}

void Breaker::fail_operations(Communicator& communicator) {
  while (CollectiveQueue* queue = collectives_.queue_of(communicator)) {
    collectives_.fail_first(*queue, *communicator.failure());
  }
  messages_.fail_all(communicator, *communicator.failure());
  demux_.drop_stale();
}

void Breaker::cancel(MessageOp& operation, const Failure& failure) {
  operation.is_unannounced() ? messages_.fail(operation, failure)
                             : break_everywhere(operation.communicator(), failure);
}

void Breaker::on_broken(const Broken& header, const ControlMessage& message) {
  if (header.cause >= causes.size()) return;
  const Failure failure{static_cast<Cause>(header.cause), message.text, message.ranks};
  Communicator* communicator = communicators_.find(header.communicator);
  if (communicator == nullptr) {
    if (!communicators_.is_closed(header.communicator)) {
      broken_before_opening_.try_emplace(header.communicator, failure);
    }
  } else if (communicator->failure() == nullptr) {
    communicator->set_broken(failure);
    fail_operations(*communicator);
  }
}

void Breaker::on_opened(Communicator& communicator) {
  if (const auto news = broken_before_opening_.extract(communicator.id())) {
    communicator.set_broken(news.mapped());
    fail_operations(communicator);
  }
}

}  // namespace plait
