// The steps that Adasum adds: `Action` in plait/schedule/steps.py says what each does.
#include <algorithm>
#include <cstring>

#include "engine/executor.hpp"

namespace plait {
namespace {

// A vector this short keeps a weight of 1, so that adasum(0, b) is b.
constexpr double least_squared_norm = 0x1p-511;

double weight(double product, double squared_norm) {
  return squared_norm < least_squared_norm ? 1 : 1 - product / (2 * squared_norm);
}

}  // namespace

void Executor::pass_products(const Task& task, const Step& step, std::byte* message) {
  Cursor& cursor = task.context->cursor;
  std::vector<Products>& products = cursor.products;
  if (message != nullptr) std::memcpy(message, products.data(), std::span(products).size_bytes());
  for (size_t i = 0; !step.sources.empty() && i < products.size(); ++i) {
    Products theirs;
    std::memcpy(&theirs, frames_[0]->data + i * sizeof theirs, sizeof theirs);
    products[i] = (step.action == Action::share ? products[i] : Products{}) + theirs;
  }
  for (size_t i = 0; step.action == Action::settle && i < products.size(); ++i) {
    const auto [both, first, second] = std::exchange(products[i], {});
    cursor.weights[i] = {weight(both, first), weight(both, second)};
  }
}

void Executor::measure_or_blend(const Task& task, const Step& step) {
  size_t in_message = 0;
  for (size_t index = 0; index < step.like.size(); ++index) {
    const Piece whole = piece(task, step.like[index]);
    auto end = std::ranges::upper_bound(task.tensor_ends, whole.offset);
    for (size_t done = 0; done < whole.bytes; ++end) {
      const size_t bytes = std::min(whole.bytes, *end - whole.offset) - done;
      const auto tensor = static_cast<size_t>(end - task.tensor_ends.begin());
      if (bytes > 0) on_tensor(task, step, index, tensor, {done, bytes}, in_message + done);
      done += bytes;
    }
    in_message += whole.bytes;
  }
}

// `part` is what the slice of the step's chunk `index` has of the tensor.
void Executor::on_tensor(const Task& task, const Step& step, size_t index, size_t tensor,
                         Piece part, size_t in_message) {
  Cursor& cursor = task.context->cursor;
  const size_t offset = piece(task, step.like[index]).offset + part.offset;
  const auto place_of = [&](const Chunk& chunk) {
    std::byte* place = locate(task, chunk, {offset, part.bytes});
    return chunk.buffer == Buffer::scratch ? place + part.offset : place;
  };
  const auto room = [&](size_t slot) {
    return desks_.front().packed.reserve(2 * part.bytes) + slot * part.bytes;
  };
  const auto operand = [&](size_t i) -> const std::byte* {
    if (frames_[i] != nullptr) return frames_[i]->data + in_message;
    const Chunk& chunk = step.sources[i].chunks[index];
    if (const std::byte* place = place_of(chunk)) return place;
    task.view_of(chunk).pack(offset, part.bytes, room(i));
    return room(i);
  };
  const Pairing pair{operand(0), operand(1), part.bytes};
  const Adasum& kernels = cursor.dtype->adasum;
  std::byte* into = place_of(step.into[index]);
  if (step.action == Action::measure) {
    const std::byte* message = frames_[0] != nullptr ? pair.first : pair.second;
    adasum_.measure(kernels, pair, cursor.products[tensor], message, into);
    return;
  }
  adasum_.blend(kernels, pair, cursor.weights[tensor], into != nullptr ? into : room(0));
  if (into == nullptr) task.buffers[1].unpack(offset, part.bytes, room(0));
}

}  // namespace plait
