#include "engine/collective/adasum_state.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/float_mode.hpp"

namespace plait {
namespace {

// A vector this short keeps a weight of 1, so that adasum(0, b) is b.
constexpr double least_squared_norm = 0x1p-511;

double weight(double product, double squared_norm) {
  return squared_norm < least_squared_norm ? 1 : 1 - product / (2 * squared_norm);
}

}  // namespace

void AdasumState::run(const Step& step, Slice slice, std::span<const Frame* const> frames,
                      std::byte* message) {
  const DefaultFloatMode mode;
  if (step.passes_products()) {
    pass_products(step, frames, message);
    return;
  }
  const std::vector<size_t>& tensor_ends = slice.layout.buffers().tensor_ends;
  size_t in_message = 0;
  for (size_t index = 0; index < step.like.size(); ++index) {
    const ByteRange whole = slice.range_of(step.like[index]);
    auto end = std::ranges::upper_bound(tensor_ends, whole.offset);
    for (size_t done = 0; done < whole.bytes; ++end) {
      const size_t bytes = std::min(whole.bytes, *end - whole.offset) - done;
      const auto tensor = static_cast<size_t>(end - tensor_ends.begin());
      if (bytes > 0)
        measure_or_blend(step, slice, frames, index, tensor, {done, bytes}, in_message + done);
      done += bytes;
    }
    in_message += whole.bytes;
  }
}

void AdasumState::pass_products(const Step& step, std::span<const Frame* const> frames,
                                std::byte* message) {
  if (message != nullptr) std::memcpy(message, products_.data(), products_bytes());
  for (size_t i = 0; !step.sources.empty() && i < products_.size(); ++i) {
    Products theirs;
    std::memcpy(&theirs, frames[0]->data + i * sizeof theirs, sizeof theirs);
    products_[i] = (step.action == Action::share ? products_[i] : Products{}) + theirs;
  }
  for (size_t i = 0; step.action == Action::settle && i < products_.size(); ++i) {
    const auto [both, first, second] = std::exchange(products_[i], {});
    weights_[i] = {weight(both, first), weight(both, second)};
  }
}

// `part` is what the slice of the step's chunk `index` has of the tensor.
void AdasumState::measure_or_blend(const Step& step, Slice slice,
                                   std::span<const Frame* const> frames, size_t index,
                                   size_t tensor, ByteRange part, size_t in_message) {
  const auto packing_buffer = [&](size_t slot) {
    return packed_.reserve(2 * part.bytes) + slot * part.bytes;
  };
  const auto operand = [&](size_t i) -> const std::byte* {
    if (frames[i] != nullptr) return frames[i]->at(in_message);
    const Chunk& chunk = step.sources[i].chunks[index];
    if (const std::byte* place = slice.locate(chunk, part)) return place;
    slice.pack(chunk, part, packing_buffer(i));
    return packing_buffer(i);
  };
  const Pairing pair{operand(0), operand(1), part.bytes};
  std::byte* into = slice.locate(step.into[index], part);
  if (step.action == Action::measure) {
    const std::byte* message = frames[0] != nullptr ? pair.first : pair.second;
    threaded_.measure(kernels_, pair, products_[tensor], message, into);
    return;
  }
  threaded_.blend(kernels_, pair, weights_[tensor], into != nullptr ? into : packing_buffer(0));
  if (into == nullptr) slice.unpack(step.into[index], part, packing_buffer(0));
}

}  // namespace plait
