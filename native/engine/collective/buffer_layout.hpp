// Where a program's chunks lie in a call's buffers and scratch, and the slices that they are cut
// into.
#pragma once

#include "engine/collective/collective_op.hpp"

namespace plait {

struct ByteRange {
  size_t offset;
  size_t bytes;
};

class BufferLayout {
 public:
  // A chunk of a reduction begins at a multiple of `alignment`. The arguments outlive the call.
  void begin(const Program& program, const CollectiveBuffers& buffers, size_t block_bytes,
             size_t alignment) {
    program_ = &program;
    buffers_ = &buffers;
    alignment_ = alignment;
    block_bytes_ = buffers.uneven != nullptr ? longest_block(*buffers.uneven) : block_bytes;
    chunk_bytes_ = chunk_bytes_of(block_bytes_);
    if (program.scratch_chunks == 0) return;
    // Rounding can make a chunk of a shorter block up to a cache line longer.
    const size_t held = program.keeps_scratch ? SIZE_MAX : program.slice_bytes;
    scratch_stride_ = round_up(std::min(chunk_bytes_ + 64, held), 64);
    scratch_.reserve(scratch_stride_ * program.scratch_chunks *
                     std::min<size_t>(program.window, chunk_bytes_ / program.slice_bytes + 1));
  }

  [[nodiscard]] const CollectiveBuffers& buffers() const { return *buffers_; }
  // For a chunk of the input or the output.
  [[nodiscard]] const View& view_of(const Chunk& chunk) const {
    return buffers_->views[static_cast<size_t>(chunk.buffer)];
  }
  [[nodiscard]] bool has_gaps() const {
    return std::ranges::any_of(buffers_->views, [](const View& view) {
      return view.flat() == nullptr && view.bytes() > 0;
    });
  }
  // Of the longest block.
  [[nodiscard]] size_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] bool is_last_slice(uint32_t slice) const {
    return (slice + size_t{1}) * program_->slice_bytes >= chunk_bytes_;
  }

  // Within the view of a chunk of the input or the output.
  [[nodiscard]] ByteRange range_of(const Chunk& chunk, uint32_t slice) const {
    ByteRange block{chunk.block * block_bytes_, block_bytes_};
    size_t stride = chunk_bytes_;
    if (buffers_->uneven != nullptr) {
      const auto& offsets = buffers_->uneven->offsets[static_cast<size_t>(chunk.buffer)];
      block = {offsets[chunk.block], offsets[chunk.block + 1] - offsets[chunk.block]};
      stride = chunk_bytes_of(block.bytes);
    }
    const size_t chunk_end = std::min((chunk.part + 1) * stride, block.bytes);
    const size_t slice_bytes = program_->slice_bytes;
    const size_t start = std::min(chunk.part * stride + slice * slice_bytes, chunk_end);
    return {block.offset + start, std::min(slice_bytes, chunk_end - start)};
  }

  [[nodiscard]] std::byte* scratch_of(const Chunk& chunk, uint32_t slice) const {
    // Each slice of the window has scratch of its own.
    const size_t earlier = program_->keeps_scratch ? slice * program_->slice_bytes
                                                   : scratch_stride_ * program_->scratch_chunks *
                                                         (slice % program_->window);
    return scratch_.data() + chunk.block * scratch_stride_ + earlier;
  }

  void free_scratch() { scratch_ = {}; }

 private:
  static size_t longest_block(const UnevenBlocks& uneven) {
    size_t longest = 0;
    for (const auto& offsets : uneven.offsets) {
      for (size_t i = 1; i < offsets.size(); ++i)
        longest = std::max(longest, offsets[i] - offsets[i - 1]);
    }
    return longest;
  }

  // All of a block's chunks but the last ones have this length. Long ones start on a cache line.
  [[nodiscard]] size_t chunk_bytes_of(size_t block_bytes) const {
    const uint32_t parts = program_->parts;
    if (parts == 1) return block_bytes;
    const size_t share = (block_bytes + parts - 1) / parts;
    return round_up(share, share >= 1024 ? 64 : alignment_);
  }

  const Program* program_ = nullptr;
  const CollectiveBuffers* buffers_ = nullptr;
  size_t alignment_ = 1;
  size_t block_bytes_ = 0;
  size_t chunk_bytes_ = 0;  // of the longest chunk
  size_t scratch_stride_ = 0;
  Workspace scratch_;
};

// One slice of every chunk. A step runs on whichever it is given, so lanes need not be at the same.
struct Slice {
  const BufferLayout& layout;
  uint32_t index;

  [[nodiscard]] ByteRange range_of(const Chunk& chunk) const {
    return layout.range_of(chunk, index);
  }

  // These return null if the bytes are not adjacent in memory. `part` counts from the slice's
  // start.
  [[nodiscard]] std::byte* locate(const Chunk& chunk, ByteRange part) const {
    if (chunk.buffer == Buffer::scratch) return layout.scratch_of(chunk, index) + part.offset;
    return layout.view_of(chunk).locate(range_of(chunk).offset + part.offset, part.bytes);
  }
  [[nodiscard]] std::byte* locate(const Chunk& chunk) const {
    if (chunk.buffer == Buffer::scratch) return layout.scratch_of(chunk, index);
    const ByteRange range = range_of(chunk);
    return layout.view_of(chunk).locate(range.offset, range.bytes);
  }

  // For a chunk of the input or the output.
  void pack(const Chunk& chunk, ByteRange part, std::byte* into) const {
    layout.view_of(chunk).pack(range_of(chunk).offset + part.offset, part.bytes, into);
  }
  void unpack(const Chunk& chunk, ByteRange part, const std::byte* from) const {
    layout.view_of(chunk).unpack(range_of(chunk).offset + part.offset, part.bytes, from);
  }
};

}  // namespace plait
