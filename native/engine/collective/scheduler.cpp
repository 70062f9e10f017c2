#include "engine/collective/scheduler.hpp"

#include <algorithm>

namespace plait {

void CollectiveScheduler::add_multicast(CollectiveQueue& queue, std::unique_ptr<MulticastLink> link,
                                        bool is_required) {
  queue.multicast_.reset();
  queue.multicast_ = std::make_unique<MulticastChannel>(queue.communicator(), peers_, demux_,
                                                        std::move(link), is_required);
}

void CollectiveScheduler::close(CollectiveQueue& queue) {
  queue.run_.free_memory();
  if (queue.multicast_) queue.multicast_->close();
}

CollectiveQueue* CollectiveScheduler::queue_of(const Communicator& communicator) const {
  const auto found = std::ranges::find_if(
      busy_, [&](const CollectiveQueue* queue) { return &queue->communicator() == &communicator; });
  return found != busy_.end() ? *found : nullptr;
}

bool CollectiveScheduler::has_more_to_send() const {
  return std::ranges::any_of(busy_, [](const CollectiveQueue* queue) {
    return queue->first()->next() != nullptr || queue->run().has_more_to_send();
  });
}

[[gnu::flatten]] bool CollectiveScheduler::try_inline(CollectiveQueue& queue, int passes) {
  queue.run_.begin(*queue.first(), queue.multicast_.get());
  if (!queue.run_.try_inline(passes)) return false;
  completions_.finish(pop(queue));
  return true;
}

bool CollectiveScheduler::progress() {
  bool moved = false;
  // Backwards, because a queue leaves the list when its last collective ends.
  for (size_t i = busy_.size(); i-- > 0;) moved = advance(*busy_[i]) != Progress::none || moved;
  return moved;
}

CollectiveScheduler::Progress CollectiveScheduler::advance(CollectiveQueue& queue) {
  CollectiveRun& run = queue.run_;
  const MulticastChannel* multicast = queue.multicast();
  if (run.is_disputed()) return Progress::none;
  if (!run.has_begun()) run.begin(*queue.first(), queue.multicast_.get());
  const Progress progress = run.advance();
  if (progress != Progress::finished) return progress;
  const bool needed_multicast =
      queue.first()->request().program->multicasts() && multicast->is_required();
  if (const auto rank = needed_multicast ? multicast->given_up_for() : std::nullopt) {
    const std::string loss = "rank " + std::to_string(*rank) + " lost most of the datagrams";
    fail_first(queue, {Cause::multicast_lost, "multicast is required, but " + loss, {}});
  } else {
    completions_.finish(pop(queue));
  }
  return progress;
}

void CollectiveScheduler::fail_first(CollectiveQueue& queue, const Failure& failure) {
  queue.run_.revoke();
  if (queue.multicast_) queue.multicast_->reset();
  auto copy = std::make_unique<Failure>(failure);
  completions_.fail(pop(queue), std::move(copy));
  demux_.drop_stale();
}

CollectiveOp& CollectiveScheduler::pop(CollectiveQueue& queue) {
  CollectiveOp& operation = queue.pop();
  if (queue.first() == nullptr)
    busy_.back() == &queue ? busy_.pop_back() : void(std::erase(busy_, &queue));
  return operation;
}

}  // namespace plait
