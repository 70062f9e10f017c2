// Reads a program of unrolled steps. It has been verified, or is a built-in that the tests verify.
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "bindings/python.hpp"

namespace plait {
namespace {

template <class Read>
auto read_all(nb::handle items, Read read) {
  std::vector<decltype(read(items))> values;
  for (const nb::handle item : items) values.push_back(read(item));
  return values;
}

uint32_t number_at(nb::handle tuple, size_t index) {
  return nb::cast<uint32_t>(nb::int_(tuple[index]));
}

Channel read_channel(nb::handle peer) {
  return {number_at(peer, 0), static_cast<uint16_t>(number_at(peer, 1))};
}

Step read_step(nb::handle step, uint32_t parts) {
  const auto read_chunks = [parts](nb::handle chunks) {
    return read_all(chunks, [parts](nb::handle chunk) {
      const auto buffer = static_cast<Buffer>(number_at(chunk, 0));
      const uint32_t number = number_at(chunk, 1);
      return buffer == Buffer::scratch ? Chunk{buffer, number, 0}
                                       : Chunk{buffer, number / parts, number % parts};
    });
  };
  const auto read_source = [&](nb::handle source) {
    const bool is_peer = !PyTuple_CheckExact(source.ptr());
    return is_peer ? Source{{}, read_channel(source)} : Source{read_chunks(source), {}};
  };
  return {.sources = read_all(step.attr("sources"), read_source),
          .into = read_chunks(step.attr("into")),
          .to = read_all(step.attr("to"), read_channel),
          .like = read_chunks(step.attr("like")),
          .after = read_all(step.attr("after"),
                            [](nb::handle position) {
                              return Position{number_at(position, 0), number_at(position, 1)};
                            }),
          .action = static_cast<Action>(nb::cast<uint8_t>(nb::int_(step.attr("action"))))};
}

void construct(Program* program, const std::string& name, uint64_t digest, nb::handle phases,
               uint32_t parts, uint32_t scratch_chunks, size_t slice_bytes,
               size_t zero_copy_from_bytes, size_t shared_from_bytes, size_t uncached_from_bytes,
               bool rounds_once, bool keeps_scratch, uint32_t divisor, bool zero_copy,
               bool zero_copy_in_place, uint32_t window) {
  const auto read_lane = [parts](nb::handle lane) {
    return read_all(lane, [parts](nb::handle step) { return read_step(step, parts); });
  };
  new (program) Program{
      .name = &intern_name(name, digest != 0 ? digest : hash_text(name)),
      .phases = read_all(phases, [&](nb::handle phase) { return read_all(phase, read_lane); }),
      .parts = parts,
      .scratch_chunks = scratch_chunks,
      .slice_bytes = slice_bytes,
      .zero_copy_from_bytes = zero_copy_from_bytes,
      .shared_from_bytes = shared_from_bytes,
      .uncached_from_bytes = uncached_from_bytes,
      .rounds_once = rounds_once,
      .keeps_scratch = keeps_scratch,
      .divisor = divisor,
      .allows_zero_copy = zero_copy,
      .allows_zero_copy_in_place = zero_copy_in_place,
      .window = std::max(window, 1U)};
  program->analyse();
}

Program with_multicast(Program program, uint16_t channel, uint32_t window,
                       std::shared_ptr<Program> fallback) {
  program.multicast_channel = channel;
  program.multicast_window = window;
  program.fallback = std::move(fallback);
  program.analyse();
  return program;
}

}  // namespace

void bind_program(nb::module_& module) {
  using nb::arg;
  nb::class_<Program>(module, "Program")
      .def("__init__", construct, arg("name"), arg("digest"), arg("phases"), arg("parts"),
           arg("scratch_chunks"), arg("slice_bytes"), arg("zero_copy_from_bytes"),
           arg("shared_from_bytes"), arg("uncached_from_bytes"), arg("rounds_once"),
           arg("keeps_scratch"), arg("divisor"), arg("zero_copy"), arg("zero_copy_in_place"),
           arg("window") = 1)
      .def("with_multicast", with_multicast, arg("channel"), arg("window"), arg("fallback"));
}

}  // namespace plait
