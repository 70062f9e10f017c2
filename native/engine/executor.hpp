// Runs the programs of collectives, a slice at a time, and never blocks.
#pragma once

#include "engine/hub.hpp"
#include "engine/shared_adasum.hpp"

namespace plait {

class Executor {
 public:
  explicit Executor(Hub& hub) : hub_(hub), adasum_(hub.threads) {}

  // Groups that have a task.
  [[nodiscard]] const std::vector<Context*>& busy() const { return busy_; }

  void enqueue(Task& task);
  // Whether any task has yet to send something.
  [[nodiscard]] bool owes_peers() const;
  // Takes each group's first task as far as it can go within one slice.
  bool progress();
  bool advance(Context& context);
  // Tries up to `passes` times to finish a brief task that has just become its group's first.
  bool sprint(Task& task, int passes);
  // Ends the group's first task. Once it has, no peer uses the task's buffers.
  void fail_first(Context& context, const Failure& failure);

 private:
  struct Piece {
    size_t offset;
    size_t bytes;
  };

  // Where a step's result is to be sent from.
  struct Outbox {
    std::byte* message = nullptr;
    bool past_cache = false;
  };
  struct Destinations {
    std::byte* first;
    std::byte* second;
    Copying copying;
  };
  // What one thread needs to work on its part of a step.
  struct alignas(128) Desk {
    std::vector<const std::byte*> operands;
    Workspace packed;
  };

  void begin(Task& task);
  static void begin_slice(const Task& task);
  bool end_slice(Task& task);
  static void choose_carrier(Task& task);
  static bool end_multicast(Task& task);
  void retire(Context& context);

  static bool needs_widening(const Task& task);
  void widen(Task& task);
  void narrow(const Task& task);

  static Piece piece(const Task& task, const Chunk& chunk);
  static std::byte* locate(const Task& task, const Chunk& chunk, Piece piece);

  enum class Attempt : uint8_t { done, waiting, declined };
  [[nodiscard]] bool is_brief(const Task& task) const;
  Attempt attempt_brief(Task& task, const Step& step);
  bool run_brief(Task& task, const Step& step);

  bool run(Task& task, const Step& step, Cursor::LaneState& lane);
  bool gather_frames(Task& task, const Step& step, size_t bytes, Wait& wait);
  bool load_frames(const Task& task, const Step& step, Cursor::LaneState& lane);
  void consume_frames(const Task& task, const Step& step);
  bool forward(Task& task, const Step& step, size_t bytes, Cursor::LaneState& lane);
  void evaluate(const Task& task, const Step& step, bool landed, Outbox outbox);
  void evaluate_into_recycled(const Task& task, const Step& step, bool landed,
                              std::span<std::byte> message);
  static size_t next_stretch(const Task& task, const Step& step, size_t index, Piece rest);
  void evaluate_part(const Task& task, const Step& step, bool landed, size_t index, Piece part,
                     size_t in_message, Outbox outbox, Desk& desk) const;
  void reduce(const Task& task, const Step& step, std::span<const std::byte*> sources, size_t bytes,
              Destinations to) const;
  void average_slice(const Task& task);

  void pass_products(const Task& task, const Step& step, std::byte* message);
  void measure_or_blend(const Task& task, const Step& step);
  void on_tensor(const Task& task, const Step& step, size_t index, size_t tensor, Piece part,
                 size_t in_message);

  Hub& hub_;
  SharedAdasum adasum_;
  std::vector<Context*> busy_;

  // Good for one step only.
  std::vector<const Frame*> frames_;  // by source; null for a local one
  std::vector<Desk> desks_;
  Workspace message_;
};

}  // namespace plait
