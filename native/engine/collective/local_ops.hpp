// The copies and reductions of a step, once its messages have arrived.
#pragma once

#include "engine/collective/buffer_layout.hpp"
#include "kernels/cpu_profile.hpp"
#include "system/thread_pool.hpp"

namespace plait {

// How one call combines and stores its data.
struct Arithmetic {
  Reducer reducer = nullptr;
  bool averages_each_step = false;  // as its reductions give final values
  uint32_t divisor = 0;             // of an average, if it is not the number of terms
  CopyMethod output_copy = CopyMethod::memcpy;

  [[nodiscard]] uint32_t divisor_of(const Step& step, size_t terms) const {
    if (!averages_each_step && step.action != Action::average) return 1;
    return divisor != 0 ? divisor : static_cast<uint32_t>(terms);
  }
};

class LocalOps {
 public:
  struct Job {
    const Step& step;
    Slice slice;
    const Arithmetic& arithmetic;
    std::span<const Frame* const> frames;  // by source; null for a local one
    bool is_stored = false;                // the result is in its place, and only has to be sent
    std::byte* message = nullptr;          // where the result is to be sent from, if anywhere
    bool message_is_non_temporal = false;
  };

  explicit LocalOps(ThreadPool& threads) : threads_(threads), scratch_(threads.size()) {}

  // Writes the step's result to its place, if it has one, and to the message, if there is one.
  void evaluate(const Job& job);
  // Divides the slice of each of the output's chunks.
  void divide_output(Slice slice, uint32_t parts, Reducer reducer, uint32_t divisor);

 private:
  struct Destinations {
    std::byte* first;
    std::byte* second;
    CopyMethod method;  // for the first
  };
  struct alignas(128) ThreadScratch {
    std::vector<const std::byte*> operands;
    Workspace packed;
  };

  static size_t next_run(const Job& job, size_t index, ByteRange rest);
  static void prefetch_row(const Job& job, size_t index, size_t offset);
  void evaluate_part(const Job& job, size_t index, ByteRange part, size_t in_message,
                     ThreadScratch& scratch) const;
  void reduce(const Job& job, std::span<const std::byte*> sources, size_t bytes,
              Destinations to) const;

  ThreadPool& threads_;
  const Kernels& kernels_ = *supported_kernels().front();
  const CpuProfile& cpu_ = cpu_profile();
  std::vector<ThreadScratch> scratch_;
};

}  // namespace plait
