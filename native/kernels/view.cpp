#include "kernels/view.hpp"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "kernels/kernels.hpp"

namespace plait {
namespace {

struct Strided {
  std::byte* data;
  ptrdiff_t stride;
};

template <size_t Bytes>
void copy_runs_of(Strided into, Strided from, size_t runs, size_t run_bytes) {
  for (ptrdiff_t i = 0; i < static_cast<ptrdiff_t>(runs); ++i) {
    std::memcpy(into.data + i * into.stride, from.data + i * from.stride,
                Bytes != 0 ? Bytes : run_bytes);
  }
}

void copy_runs(Strided into, Strided from, size_t runs, size_t run_bytes) {
  if (run_bytes >= 2048) {
    for (ptrdiff_t i = 0; i < static_cast<ptrdiff_t>(runs); ++i) {
      copy_cached(into.data + i * into.stride, from.data + i * from.stride, run_bytes);
    }
    return;
  }
  switch (run_bytes) {
    case 1: copy_runs_of<1>(into, from, runs, run_bytes); break;
    case 2: copy_runs_of<2>(into, from, runs, run_bytes); break;
    case 4: copy_runs_of<4>(into, from, runs, run_bytes); break;
    case 8: copy_runs_of<8>(into, from, runs, run_bytes); break;
    default: copy_runs_of<0>(into, from, runs, run_bytes);
  }
}

std::byte* address_of_run(std::byte* data, std::span<const View::Axis> axes, size_t run) {
  for (const auto& axis : axes) {
    data += static_cast<ptrdiff_t>(run % axis.extent) * axis.stride;
    run /= axis.extent;
  }
  return data;
}

}  // namespace

void View::append(std::byte* data, size_t item_bytes, std::span<const Axis> axes) {
  Box box{bytes_, item_bytes, data, item_bytes, {}};
  for (size_t i = axes.size(); i-- > 0;) {
    const Axis& axis = axes[i];
    box.bytes *= axis.extent;
    if (axis.extent == 1) continue;
    if (box.axes.empty() && axis.stride == static_cast<ptrdiff_t>(box.run_bytes)) {
      box.run_bytes *= axis.extent;
    } else if (!box.axes.empty() &&
               axis.stride ==
                   box.axes.back().stride * static_cast<ptrdiff_t>(box.axes.back().extent)) {
      box.axes.back().extent *= axis.extent;
    } else {
      box.axes.push_back(axis);
    }
  }
  if (box.bytes == 0) return;
  bytes_ += box.bytes;
  flat_ = boxes_.empty() && box.axes.empty() && fields_ == nullptr ? data : nullptr;
  boxes_.push_back(std::move(box));
}

const View::Box& View::box_at(size_t offset) const {
  return *std::prev(std::ranges::upper_bound(boxes_, offset, {}, &Box::start));
}

std::byte* View::locate_in_boxes(size_t offset, size_t bytes) const {
  if (bytes == 0 || fields_ != nullptr) return nullptr;
  const Box& box = box_at(offset);
  const size_t within = (offset - box.start) % box.run_bytes;
  if (within + bytes > box.run_bytes) return nullptr;
  return address_of_run(box.data, box.axes, (offset - box.start) / box.run_bytes) + within;
}

size_t View::adjacent(size_t offset) const {
  if (flat_ != nullptr) return bytes_ - offset;
  const Box& box = box_at(offset);
  return box.run_bytes - (offset - box.start) % box.run_bytes;
}

// Calls move(memory, position in the range, runs, bytes a run) for each stretch of equal runs.
template <class Move>
void View::for_each_row(size_t offset, size_t bytes, Move move) const {
  if (flat_ != nullptr) {
    move(Strided{flat_ + offset, 0}, 0, 1, bytes);
    return;
  }
  for (size_t done = 0; done < bytes;) {
    const Box& box = box_at(offset + done);
    const size_t run = (offset + done - box.start) / box.run_bytes;
    const size_t within = (offset + done - box.start) % box.run_bytes;
    const size_t run_bytes = std::min(box.run_bytes - within, bytes - done);
    Strided memory{address_of_run(box.data, box.axes, run) + within, 0};
    size_t runs = 1;
    if (run_bytes == box.run_bytes && !box.axes.empty()) {
      const Axis& row = box.axes.front();
      runs = std::min(row.extent - run % row.extent, (bytes - done) / run_bytes);
      memory.stride = row.stride;
    }
    move(memory, done, runs, run_bytes);
    done += runs * run_bytes;
  }
}

// Calls move(memory, position in the range, bytes) for each field, or part of one, in the range.
template <class Move>
void View::for_each_field(size_t offset, size_t bytes, Move move) const {
  const size_t item_bytes = fields_->item_bytes;
  for_each_row(offset, bytes, [&](Strided memory, size_t at, size_t runs, size_t run_bytes) {
    for (size_t run = 0; run < runs; ++run) {
      const size_t first = offset + at + run * run_bytes;
      std::byte* data = memory.data + static_cast<ptrdiff_t>(run) * memory.stride;
      for (size_t item = first - first % item_bytes; item < first + run_bytes; item += item_bytes) {
        for (const auto& [from, to] : fields_->ranges) {
          const size_t begin = std::max(item + from, first);
          const size_t end = std::min(item + to, first + run_bytes);
          if (begin < end) move(data + (begin - first), begin - offset, end - begin);
        }
      }
    }
  });
}

size_t View::list_rows(size_t offset, size_t bytes, std::span<Rows> into) const {
  if (fields_ != nullptr) return 0;
  size_t used = 0;
  for_each_row(offset, bytes, [&](Strided memory, size_t /*at*/, size_t runs, size_t run_bytes) {
    if (used < into.size()) into[used] = {memory.data, memory.stride, runs, run_bytes};
    ++used;
  });
  return used <= into.size() ? used : 0;
}

void View::pack(size_t offset, size_t bytes, std::byte* into) const {
  if (fields_ != nullptr) [[unlikely]] {
    std::fill_n(into, bytes, std::byte{});
    for_each_field(offset, bytes, [into](const std::byte* field, size_t at, size_t length) {
      std::memcpy(into + at, field, length);
    });
    return;
  }
  for_each_row(offset, bytes, [into](Strided memory, size_t at, size_t runs, size_t run_bytes) {
    copy_runs({into + at, static_cast<ptrdiff_t>(run_bytes)}, memory, runs, run_bytes);
  });
}

void View::unpack(size_t offset, size_t bytes, const std::byte* from) const {
  if (fields_ != nullptr) [[unlikely]] {
    for_each_field(offset, bytes, [from](std::byte* field, size_t at, size_t length) {
      std::memcpy(field, from + at, length);
    });
    return;
  }
  auto* packed = const_cast<std::byte*>(from);
  for_each_row(offset, bytes, [packed](Strided memory, size_t at, size_t runs, size_t run_bytes) {
    copy_runs(memory, {packed + at, static_cast<ptrdiff_t>(run_bytes)}, runs, run_bytes);
  });
}

}  // namespace plait
