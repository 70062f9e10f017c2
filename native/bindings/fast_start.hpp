// Starts a call on the fast path whose arguments have been checked.
#pragma once

#include <algorithm>

#include "bindings/communicator.hpp"
#include "bindings/host_mapping.hpp"
#include "bindings/options.hpp"
#include "bindings/plain.hpp"

namespace plait {

// The group whose method was called, and its communicator, whose `ObjectLock` this thread holds.
struct Callee {
  PyObject* group;
  PyObject* handle;
  PythonCommunicator& owner;

  [[nodiscard]] Communicator& communicator() const { return owner.communicator(); }
};

// The arguments of a method after `self`, as vectorcall passes them.
struct Arguments {
  std::span<PyObject* const> positional;
  PyObject* keywords;

  // Whether read(name, value) takes every keyword.
  template <class Read>
  [[nodiscard]] bool read_keywords(const Read& read) const {
    PyObject* const* values = positional.data() + positional.size();
    for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
      if (!read(PyTuple_GET_ITEM(keywords, i), values[i])) return false;
    }
    return true;
  }
};

// Null where this rank has no such buffer.
struct Buffers {
  const Plain* input = nullptr;
  const Plain* output = nullptr;
  const UnevenBlocks* uneven = nullptr;
  std::string_view detail;
  // Stands for axis 0 where the ranks' inputs differ in it.
  std::optional<npy_intp> compared_rows;

  [[nodiscard]] ArrayShape shape() const {
    if (input == nullptr) return {};
    if (!compared_rows) return input->shape();
    std::array<npy_intp, NPY_MAXDIMS> extents;
    std::ranges::copy(input->extents, extents.begin());
    extents[0] = *compared_rows;
    return ArrayShape(std::span<const npy_intp>(extents.data(), input->extents.size()));
  }
};

// Returns a `Request` for `result`, or without one a `Receipt`.
nb::object make_request(const Callee& callee, std::unique_ptr<OwnedCall> call, nb::handle result);

template <class AnyRequest>
nb::object start_async(const Callee& callee, AnyRequest& request, const Buffers& buffers,
                       nb::handle result) {
  nb::object kept;
  if (buffers.input != nullptr) kept = buffers.input->owner();
  if (buffers.output != nullptr && buffers.output != buffers.input) {
    nb::object output = buffers.output->owner();
    kept = kept.is_valid() ? nb::make_tuple(kept, output) : std::move(output);
  }
  return make_request(
      callee,
      std::make_unique<OwnedCall>(callee.communicator(), std::move(request), std::move(kept)),
      result);
}

// Returns no object if the call has no route, or Python must judge its output.
inline nb::object try_program(const Callee& callee, const Call& call, const Buffers& buffers,
                              const Options& options, nb::handle result) {
  const Routes& routes = callee.owner.routes();
  const Program* program = buffers.uneven != nullptr ? routes.find_uneven(call, options.algorithm)
                                                     : routes.find(call, options.algorithm);
  if (program == nullptr) return {};
  if (buffers.output != nullptr && is_host_memory(buffers.output->data)) [[unlikely]]
    return {};
  CollectiveRequest request;
  request.call = call;
  request.call.algorithm = program->name;
  request.shape = buffers.shape();
  request.timeout = options.timeout;
  request.is_async = options.is_async;
  request.program = program;
  request.buffers.uneven = buffers.uneven;
  request.detail = buffers.detail;
  if (buffers.input != nullptr)
    request.buffers.views[0].point_at(buffers.input->data, buffers.input->bytes().size());
  if (buffers.output != nullptr)
    request.buffers.views[1].point_at(buffers.output->data, buffers.output->bytes().size());
  if (options.is_async) return start_async(callee, request, buffers, result);
  CollectiveOp operation(callee.communicator(), request);
  callee.owner.run(operation);
  return nb::borrow(result);
}

}  // namespace plait
