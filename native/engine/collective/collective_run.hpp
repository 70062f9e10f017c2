// Runs one collective's program: phase by phase, a slice at a time, its lanes side by side.
//
// Each lane goes through the slices at its own pace, within a window that begins at the oldest
// slice that some lane has not finished. plait/schedule/pipeline.py says why that is safe.
#pragma once

#include "engine/collective/inline_step.hpp"
#include "engine/collective/step_runner.hpp"
#include "engine/collective/widening.hpp"
#include "engine/core/trace.hpp"

namespace plait {

// What all the collectives of a process share.
struct StepTools {
  ThreadPool& threads;
  LocalOps& local_ops;
  StepRunner& runner;
  InlineStep& inline_step;
  Trace* trace;  // or null
};

// One serves a communicator's collectives in turn, so that its memory is reused. It never blocks.
class CollectiveRun {
 public:
  enum class Progress : uint8_t { none, some, finished };

  CollectiveRun(Communicator& communicator, StepTools tools)
      : tools_(tools), context_(communicator, tools.threads) {}

  // `multicast` is the communicator's, or null.
  void begin(CollectiveOp& operation, MulticastChannel* multicast);
  [[nodiscard]] bool has_begun() const { return operation_ != nullptr; }
  // Takes each lane as far as it can go within one slice.
  Progress advance();
  // Tries up to `passes` times to finish a small call that has just begun.
  bool try_inline(int passes);
  // After `revoke`, no peer writes the call's buffers, or takes a result from them.
  void revoke();
  void end();
  void free_memory();

  // A disputed call makes no progress, and is left to the watchdog.
  [[nodiscard]] bool is_disputed() const { return is_disputed_; }
  void dispute() { is_disputed_ = true; }
  // The oldest that is under way.
  [[nodiscard]] uint32_t slice() const { return slice_; }
  [[nodiscard]] std::span<const LaneState> lanes() const { return lanes_; }
  [[nodiscard]] std::vector<Wait> waits() const;
  [[nodiscard]] bool has_more_to_send() const;
  // Null unless this call multicasts.
  [[nodiscard]] const MulticastChannel* multicast() const {
    return has_begun() ? context_.multicast : nullptr;
  }

 private:
  const Program& choose_program(const Program* chosen, MulticastChannel* multicast);
  void begin_phase();
  bool advance_lanes();
  bool advance_lanes_ahead();
  void advance_lane(size_t index);
  void announce_window();
  bool end_slice();
  bool end_multicast();
  [[nodiscard]] bool has_phases_left() const { return phase_ < context_.program->phases.size(); }

  StepTools tools_;
  const CpuProfile& cpu_ = cpu_profile();
  CollectiveOp* operation_ = nullptr;
  bool is_inline_ = false;
  bool is_widened_ = false;
  bool is_disputed_ = false;
  uint32_t phase_ = 0;
  uint32_t slice_ = 0;
  std::vector<LaneState> lanes_;
  StepContext context_;
  Widening widening_;
};

}  // namespace plait
