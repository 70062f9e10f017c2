#include "engine/collective/widening.hpp"

#include <algorithm>

namespace plait {
namespace {

constexpr size_t half_bytes = 2;
constexpr size_t growth = 2;

// Calls convert(offset, bytes, buffer) on pieces of the view that fit the first-level cache.
template <class Convert>
void in_pieces(ThreadPool& threads, const View& view, const Convert& convert) {
  threads.share(view.bytes(), [&](size_t begin, size_t end, size_t /*part*/) {
    std::array<std::byte, 8192> buffer;
    for (; begin < end; begin += buffer.size()) {
      convert(begin, std::min(buffer.size(), end - begin), buffer.data());
    }
  });
}

}  // namespace

const CollectiveBuffers& Widening::widen(const CollectiveBuffers& narrow, ThreadPool& threads) {
  const View& input = narrow.views[0];
  const View& output = narrow.views[1];
  const bool in_place =
      input.flat() != nullptr && input.flat() == output.flat() && input.bytes() == output.bytes();
  const size_t output_offset = in_place ? 0 : round_up(growth * input.bytes(), 64);
  std::byte* wide = memory_.reserve(output_offset + growth * output.bytes() + 1);
  in_pieces(threads, input, [&](size_t offset, size_t bytes, std::byte* buffer) {
    const std::byte* values = input.locate(offset, bytes);
    if (values == nullptr) input.pack(offset, bytes, buffer);
    supported_kernels().front()->widen_float16(
        wide + growth * offset, values != nullptr ? values : buffer, bytes / half_bytes);
  });

  wide_.views[0].point_at(wide, growth * input.bytes());
  wide_.views[1].point_at(wide + output_offset, growth * output.bytes());
  wide_.tensor_ends = narrow.tensor_ends;
  for (size_t& end : wide_.tensor_ends) end *= growth;
  wide_.uneven = nullptr;
  if (narrow.uneven != nullptr) {
    wide_.uneven = &(uneven_ = *narrow.uneven);
    for (auto& offsets : uneven_.offsets) {
      for (size_t& offset : offsets) offset *= growth;
    }
  }
  return wide_;
}

void Widening::narrow(const View& output, ThreadPool& threads) const {
  const std::byte* wide = wide_.views[1].flat();
  in_pieces(threads, output, [&](size_t offset, size_t bytes, std::byte* buffer) {
    std::byte* place = output.locate(offset, bytes);
    supported_kernels().front()->narrow_float16(place != nullptr ? place : buffer,
                                                wide + growth * offset, bytes / half_bytes);
    if (place == nullptr) output.unpack(offset, bytes, buffer);
  });
}

}  // namespace plait
