// Adasum's dot products and weights, and the steps that use them. `Action` in
// plait/schedule/steps.py says what each does.
#pragma once

#include "engine/collective/buffer_layout.hpp"
#include "kernels/threaded_adasum.hpp"

namespace plait {

class AdasumState {
 public:
  explicit AdasumState(ThreadPool& threads) : threaded_(threads) {}

  void begin(const Adasum& kernels, size_t tensors) {
    kernels_ = kernels;
    products_.assign(tensors, {});
    weights_.resize(tensors);
  }

  // The length of a message of dot products.
  [[nodiscard]] size_t products_bytes() const { return std::span(products_).size_bytes(); }

  // `frames` has one for each of the step's sources, or null for a local one. The step's message is
  // written to `message`, unless that is null.
  void run(const Step& step, Slice slice, std::span<const Frame* const> frames, std::byte* message);

 private:
  void pass_products(const Step& step, std::span<const Frame* const> frames, std::byte* message);
  void measure_or_blend(const Step& step, Slice slice, std::span<const Frame* const> frames,
                        size_t index, size_t tensor, ByteRange part, size_t in_message);

  ThreadedAdasum threaded_;
  Adasum kernels_;
  std::vector<Products> products_;  // by tensor
  std::vector<Weights> weights_;
  Workspace packed_;
};

}  // namespace plait
