// The collectives in flight: a queue for each communicator, whose first one runs.
#pragma once

#include "engine/collective/collective_run.hpp"
#include "engine/core/completions.hpp"

namespace plait {

class CollectiveQueue {
 public:
  CollectiveQueue(Communicator& communicator, StepTools tools)
      : communicator_(communicator), run_(communicator, tools) {}

  [[nodiscard]] Communicator& communicator() const { return communicator_; }
  // Null if the queue is empty.
  [[nodiscard]] CollectiveOp* first() const { return first_; }
  // Nothing can be queued behind a blocking call, so only the last can be one.
  [[nodiscard]] bool has_blocking_call() const { return first_ != nullptr && !last_->is_async(); }
  // Of the first.
  [[nodiscard]] const CollectiveRun& run() const { return run_; }
  void dispute_first() { run_.dispute(); }
  // Null unless the communicator can multicast.
  [[nodiscard]] const MulticastChannel* multicast() const { return multicast_.get(); }

 private:
  friend class CollectiveScheduler;

  void push(CollectiveOp& operation) {
    operation.sequence_ = communicator_.issue();
    if (first_ == nullptr) communicator_.set_running(operation.sequence_, 0);
    (first_ == nullptr ? first_ : last_->next_) = &operation;
    last_ = &operation;
  }

  CollectiveOp& pop() {
    CollectiveOp& operation = *std::exchange(first_, first_->next_);
    first_ != nullptr ? communicator_.set_running(first_->sequence_, 0) : communicator_.set_idle();
    run_.end();
    return operation;
  }

  Communicator& communicator_;
  CollectiveOp* first_ = nullptr;
  CollectiveOp* last_ = nullptr;
  std::unique_ptr<MulticastChannel> multicast_;
  CollectiveRun run_;
};

class CollectiveScheduler {
 public:
  using Progress = CollectiveRun::Progress;

  // `trace` may be null.
  CollectiveScheduler(PeerTable& peers, FrameDemux& demux, Completions& completions,
                      ThreadPool& threads, Trace* trace)
      : peers_(peers),
        demux_(demux),
        completions_(completions),
        local_ops_(threads),
        runner_(peers, demux, local_ops_),
        inline_step_(demux),
        tools_{threads, local_ops_, runner_, inline_step_, trace} {}

  [[nodiscard]] StepTools tools() const { return tools_; }
  void add_multicast(CollectiveQueue& queue, std::unique_ptr<MulticastLink> link, bool is_required);
  // For an empty queue that will not be used again.
  static void close(CollectiveQueue& queue);

  // The queues that are not empty.
  [[nodiscard]] std::span<CollectiveQueue* const> busy() const { return busy_; }
  // Null if the communicator has no collective in flight.
  [[nodiscard]] CollectiveQueue* queue_of(const Communicator& communicator) const;
  [[nodiscard]] bool has_more_to_send() const;

  void enqueue(CollectiveQueue& queue, CollectiveOp& operation) {
    if (queue.first() == nullptr) busy_.push_back(&queue);
    queue.push(operation);
  }
  // Tries up to `passes` times to finish a small call that has just become its queue's first.
  bool try_inline(CollectiveQueue& queue, int passes);
  // Advances the first collective of every queue, and returns whether any moved.
  bool progress();
  Progress advance(CollectiveQueue& queue);
  // Once that has returned, no peer takes a result from the call's buffers.
  void fail_first(CollectiveQueue& queue, const Failure& failure);

 private:
  CollectiveOp& pop(CollectiveQueue& queue);

  PeerTable& peers_;
  FrameDemux& demux_;
  Completions& completions_;
  std::vector<CollectiveQueue*> busy_;
  LocalOps local_ops_;
  StepRunner runner_;
  InlineStep inline_step_;
  StepTools tools_;
};

}  // namespace plait
