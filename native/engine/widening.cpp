// Partial results may overflow float16 although the final one fits. So a program that stores them
// runs on float32 copies of the buffers, and its output is rounded once, at the end.
#include <algorithm>

#include "engine/executor.hpp"

namespace plait {
namespace {

constexpr size_t half_bytes = 2;
constexpr size_t wide_bytes = 4;

// Calls convert(offset, bytes, buffer) on stretches of the view that fit the first-level cache.
template <class Convert>
void in_stretches(ThreadPool& threads, const View& view, const Convert& convert) {
  threads.share(view.bytes(), [&](size_t begin, size_t end, size_t /*part*/) {
    std::array<std::byte, 8192> buffer;
    for (; begin < end; begin += buffer.size()) {
      convert(begin, std::min(buffer.size(), end - begin), buffer.data());
    }
  });
}

}  // namespace

bool Executor::needs_widening(const Task& task) {
  const Call& call = task.call;
  if (call.dtype->scalar != Scalar::float16 || task.program->rounds_once || !reduces(call.kind)) {
    return false;
  }
  // Adasum of two vectors has no partial result.
  if (call.op == Operator::adasum) return task.context->size() > 2;
  return call.op != Operator::min && call.op != Operator::max;
}

void Executor::widen(Task& task) {
  auto& [input, output] = task.buffers;
  const size_t input_bytes = round_up(input.bytes() / half_bytes * wide_bytes, 64);
  const size_t output_bytes = output.bytes() / half_bytes * wide_bytes;
  const bool in_place =
      input.flat() != nullptr && input.flat() == output.flat() && input.bytes() == output.bytes();
  std::byte* wide = task.context->widened.reserve(input_bytes + (in_place ? 0 : output_bytes) + 1);
  in_stretches(hub_.threads, input, [&](size_t offset, size_t bytes, std::byte* buffer) {
    const std::byte* values = task.buffers[0].locate(offset, bytes);
    if (values == nullptr) task.buffers[0].pack(offset, bytes, buffer);
    hub_.kernels->widen_float16(wide + 2 * offset, values != nullptr ? values : buffer,
                                bytes / half_bytes);
  });

  task.widening = std::make_unique<Widening>(Widening{std::exchange(output, {}), {}});
  output.point_at(in_place ? wide : wide + input_bytes, output_bytes);
  const size_t exact_bytes = 2 * input.bytes();
  (input = {}).point_at(wide, exact_bytes);
  for (size_t& end : task.tensor_ends) end *= 2;
  if (task.uneven == nullptr) return;
  task.uneven = &(task.widening->uneven = *task.uneven);
  for (auto& offsets : task.widening->uneven.offsets) {
    for (size_t& offset : offsets) offset *= 2;
  }
}

void Executor::narrow(const Task& task) {
  const View& output = task.widening->output;
  const std::byte* wide = task.buffers[1].flat();
  in_stretches(hub_.threads, output, [&](size_t offset, size_t bytes, std::byte* buffer) {
    std::byte* place = output.locate(offset, bytes);
    hub_.kernels->narrow_float16(place != nullptr ? place : buffer, wide + 2 * offset,
                                 bytes / half_bytes);
    if (place == nullptr) output.unpack(offset, bytes, buffer);
  });
}

}  // namespace plait
