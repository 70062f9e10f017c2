#include "engine/collective/local_ops.hpp"

#include <algorithm>

namespace plait {

void LocalOps::evaluate(const Job& job) {
  const bool by_rows = job.slice.layout.has_gaps();
  size_t in_message = 0;
  for (size_t index = 0; index < job.step.like.size(); ++index) {
    const size_t bytes = job.slice.range_of(job.step.like[index]).bytes;
    threads_.share(bytes, [&](size_t done, size_t end, size_t thread) {
      while (done < end) {
        const ByteRange rest{done, end - done};
        const size_t length = by_rows ? next_run(job, index, rest) : rest.bytes;
        if (length < rest.bytes) prefetch_row(job, index, done + length);
        evaluate_part(job, index, {done, length}, in_message + done, scratch_[thread]);
        done += length;
      }
    });
    in_message += bytes;
  }
}

// Long rows are worked on where they lie, one by one. Short ones are packed, many at a time.
size_t LocalOps::next_run(const Job& job, size_t index, ByteRange rest) {
  constexpr size_t long_row = 1024;
  const auto adjacent = [&](size_t done) {
    size_t bytes = rest.offset + rest.bytes - done;
    const auto limit_by = [&](const std::vector<Chunk>& chunks) {
      if (chunks.empty() || chunks[index].buffer == Buffer::scratch) return;
      const size_t offset = job.slice.range_of(chunks[index]).offset + done;
      bytes = std::min(bytes, job.slice.layout.view_of(chunks[index]).adjacent(offset));
    };
    limit_by(job.step.into);
    for (const Source& source : job.step.sources) limit_by(source.chunks);
    return bytes;
  };
  const size_t row = adjacent(rest.offset);
  // A slice may begin near the end of a long row.
  const bool is_long =
      row >= long_row || row == rest.bytes || adjacent(rest.offset + row) >= long_row;
  return is_long ? row : rest.bytes;
}

// A processor follows a stream of loads, but not its jump to the next row.
void LocalOps::prefetch_row(const Job& job, size_t index, size_t offset) {
  constexpr size_t line = 64;
  constexpr size_t most_bytes = 4096;
  for (const Source& source : job.step.sources) {
    if (source.chunks.empty() || source.chunks[index].buffer == Buffer::scratch) continue;
    const Chunk& chunk = source.chunks[index];
    const View& view = job.slice.layout.view_of(chunk);
    const size_t start = job.slice.range_of(chunk).offset + offset;
    const size_t bytes = std::min(view.adjacent(start), most_bytes);
    const std::byte* row = view.locate(start, bytes);
    for (size_t at = 0; row != nullptr && at < bytes; at += line)
      __builtin_prefetch(row + at, 0, 2);
  }
}

// `part` lies within the slice of the step's chunk `index`.
void LocalOps::evaluate_part(const Job& job, size_t index, ByteRange part, size_t in_message,
                             ThreadScratch& scratch) const {
  const Step& step = job.step;
  const size_t operands = job.is_stored ? 1 : step.sources.size();
  const size_t bytes = part.bytes;
  const auto packing_buffer = [&](size_t slot) {
    return scratch.packed.reserve((operands + 1) * round_up(bytes, 64)) +
           slot * round_up(bytes, 64);
  };

  const Chunk* into = job.is_stored || step.into.empty() ? nullptr : &step.into[index];
  std::byte* place = into != nullptr ? job.slice.locate(*into, part) : nullptr;
  std::byte* sent = job.message != nullptr ? job.message + in_message : nullptr;
  // A strided source that is only copied is packed where it has to go.
  const auto final_place = [&] {
    if (sent != nullptr) return std::exchange(sent, nullptr);
    return place != nullptr ? place : packing_buffer(0);
  };
  if (scratch.operands.size() < operands) scratch.operands.resize(operands);
  for (size_t i = 0; i < operands; ++i) {
    if (!job.is_stored && job.frames[i] != nullptr) {
      scratch.operands[i] = job.frames[i]->at(in_message);
      continue;
    }
    const Chunk& chunk = job.is_stored ? step.into[index] : step.sources[i].chunks[index];
    scratch.operands[i] = job.slice.locate(chunk, part);
    if (scratch.operands[i] == nullptr) {
      std::byte* packed = operands == 1 ? final_place() : packing_buffer(i);
      job.slice.pack(chunk, part, packed);
      scratch.operands[i] = packed;
    }
  }

  const CopyMethod output_copy = job.arithmetic.output_copy;
  const CopyMethod for_reuse = is_non_temporal(output_copy) ? cpu_.cached_copy : output_copy;
  const auto sources = std::span(scratch.operands).first(operands);

  Destinations to{place != sources[0] || operands > 1 ? place : nullptr, sent, for_reuse};
  if (sent != nullptr && (job.message_is_non_temporal || to.first == nullptr)) {
    to = {sent, to.first, job.message_is_non_temporal ? cpu_.uncached_copy : for_reuse};
  } else if (place != nullptr && into->buffer == Buffer::output &&
             std::ranges::count(sources, place) == 0) {
    to.method = output_copy;
  }
  const std::byte* result = sources[0];
  if (operands > 1) {
    if (to.first == nullptr) to.first = packing_buffer(operands);
    reduce(job, sources, bytes, to);
    result = to.first;
  } else if (to.first != nullptr) {
    kernels_.copy(to.first, to.second, result, bytes, to.method);
  }
  if (into != nullptr && place == nullptr) job.slice.unpack(*into, part, result);
}

void LocalOps::reduce(const Job& job, std::span<const std::byte*> sources, size_t bytes,
                      Destinations to) const {
  const bool copies_after = to.second != nullptr && bytes >= 4096 && cpu_.copies_after_reducing;
  job.arithmetic.reducer(
      {sources.data(), sources.size(), to.first, copies_after ? nullptr : to.second, bytes,
       job.arithmetic.divisor_of(job.step, sources.size()), is_non_temporal(to.method)});
  if (copies_after) kernels_.copy(to.second, nullptr, to.first, bytes, CopyMethod::memcpy);
}

void LocalOps::divide_output(Slice slice, uint32_t parts, Reducer reducer, uint32_t divisor) {
  for (Chunk chunk{Buffer::output, 0, 0}; chunk.part < parts; ++chunk.part) {
    const size_t bytes = slice.layout.view_of(chunk).bytes() > 0 ? slice.range_of(chunk).bytes : 0;
    if (bytes == 0) continue;
    threads_.share(bytes, [&](size_t begin, size_t end, size_t thread) {
      const ByteRange part{begin, end - begin};
      std::byte* in_place = slice.locate(chunk, part);
      std::byte* values =
          in_place != nullptr ? in_place : scratch_[thread].packed.reserve(part.bytes);
      if (in_place == nullptr) slice.pack(chunk, part, values);
      reducer({&values, 1, values, nullptr, part.bytes, divisor});
      if (in_place == nullptr) slice.unpack(chunk, part, values);
    });
  }
}

}  // namespace plait
