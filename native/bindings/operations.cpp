// The general way to start an operation, and the object that Python then holds.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/communicator.hpp"

namespace plait {
namespace {

PythonCommunicator& communicator_of(nb::handle object) {
  return *nb::inst_ptr<PythonCommunicator>(object);
}

class PythonOperation {
 public:
  PythonOperation(nb::object owner, std::unique_ptr<OwnedCall> call)
      : owner_(std::move(owner)), call_(std::move(call)) {}
  PythonOperation(PythonOperation&&) = default;
  ~PythonOperation() {
    if (!call_) return;
    if (operation().is_done()) {
      owner().requests().settle_unwaited(*call_);
      return;
    }
    // Python keeps an unfinished one alive, except at exit, when the engine may still be using it.
    (void)call_.release();
    owner_.release();
  }

  bool done() {
    if (!operation().is_done() && !owner().is_inherited_by_fork()) owner().endpoint().poll();
    if (!operation().is_done()) return false;
    owner().requests().unpin(*call_);
    return true;
  }

  bool wait(std::optional<double> limit) {
    if (!operation().is_done()) {
      Endpoint& endpoint = owner().endpoint();
      PythonCaller caller;
      endpoint.wait(operation(), limit ? std::optional(to_duration(*limit)) : std::nullopt, caller);
      caller.finish();
    }
    if (!operation().is_done()) return false;
    owner().requests().settle(*call_);
    if (operation().failure() != nullptr) owner().raise(*operation().failure());
    return true;
  }

  bool wait_passively(double limit) {
    Endpoint& endpoint = owner().endpoint();
    PythonCaller caller;
    endpoint.wait_passively(operation(), to_duration(limit), caller);
    caller.finish();
    return operation().is_done();
  }

  void drop() { owner().requests().drop(*call_); }

  void start_timeout() {
    Endpoint& endpoint = owner().endpoint();
    PythonCaller caller;
    endpoint.start_timeout(operation(), caller);
  }

  std::vector<uint32_t> awaited_ranks() {
    Endpoint& endpoint = owner().endpoint();
    Group& group = owner().group();
    const MessageOp* message = call_->message();
    PythonCaller caller;
    return endpoint.inspect(caller, [&](Engine& /*engine*/) {
      std::vector<uint32_t> ranks;
      for (const Wait& wait :
           message != nullptr ? std::vector{message->wait()} : group.collectives().run().waits()) {
        if (wait.peer != nullptr) ranks.push_back(group.communicator().rank_of(*wait.peer));
      }
      return ranks;
    });
  }

  uint32_t source() {
    const MessageOp* message = call_->message();
    if (message == nullptr || !message->is_done() || message->peer() == nullptr) {
      throw nb::value_error("only a finished receive has a source");
    }
    return message->communicator().rank_of(*message->peer());
  }

 private:
  [[nodiscard]] PythonCommunicator& owner() const { return communicator_of(owner_); }
  [[nodiscard]] Operation& operation() const { return call_->operation(); }

  nb::object owner_;
  std::unique_ptr<OwnedCall> call_;
};

using Self = nb::pointer_and_handle<PythonCommunicator>;
// The extents of one array, or a hash of several arrays' shapes.
using ShapeArgument = std::variant<uint32_t, std::vector<int64_t>>;

Request request_for(Self self, const Call& call, const ShapeArgument& shape,
                    std::optional<double> timeout, bool is_async) {
  const auto* hash = std::get_if<uint32_t>(&shape);
  return {call,
          hash != nullptr ? ArrayShape::from_hash(*hash)
                          : ArrayShape(std::span(std::get<std::vector<int64_t>>(shape))),
          timeout ? to_duration(*timeout) : self.p->timeout(), is_async};
}

std::vector<size_t> tensor_ends_of(const nb::tuple& arrays) {
  std::vector<size_t> ends;
  size_t end = 0;
  for (const nb::handle array : arrays) {
    ends.push_back(end += PyArray_NBYTES(reinterpret_cast<PyArrayObject*>(array.ptr())));
  }
  ends.push_back(end);  // so that an empty list has dot products to share too
  return ends;
}

nb::object start_collective(Self self, uint8_t kind, nb::handle program, const nb::tuple& inputs,
                            const nb::tuple& outputs, const DType& dtype, uint64_t count,
                            const ShapeArgument& shape, uint8_t op, uint32_t root,
                            const std::string& detail,
                            std::optional<std::array<std::vector<size_t>, 2>> offsets,
                            uint64_t detail_hash, uint32_t balance, std::optional<double> timeout,
                            bool is_async) {
  const auto* chosen = nb::cast<const Program*>(program);
  const Call call{Kind{kind}, Operator{op}, root, count, detail_hash, &dtype, chosen->name};
  CollectiveRequest request{request_for(self, call, shape, timeout, is_async),
                            chosen,
                            {{view_of(inputs, dtype), view_of(outputs, dtype)}},
                            detail};
  if (chosen->keeps_scratch) request.buffers.tensor_ends = tensor_ends_of(inputs);
  UnevenBlocks uneven;
  if (offsets) request.buffers.uneven = &(uneven = {std::move(*offsets), balance});
  return start_call(self.h, std::make_unique<OwnedCall>(self.p->communicator(), std::move(request),
                                                        nb::make_tuple(program, inputs, outputs)));
}

nb::object start_message(Self self, uint8_t kind, const nb::tuple& arrays, const DType& dtype,
                         uint64_t count, const ShapeArgument& shape, std::optional<uint32_t> peer,
                         uint32_t tag, std::optional<double> timeout, bool is_async) {
  if (peer && *peer >= self.p->communicator().size()) throw nb::index_error("no such rank");
  const Call call{Kind{kind}, Operator::sum, peer.value_or(any_rank), count, tag, &dtype, nullptr};
  MessageRequest request{request_for(self, call, shape, timeout, is_async), view_of(arrays, dtype)};
  return start_call(
      self.h, std::make_unique<OwnedCall>(self.p->communicator(), std::move(request), arrays));
}

}  // namespace

nb::object start_call(nb::handle communicator, std::unique_ptr<OwnedCall> call) {
  PythonCommunicator& owner = communicator_of(communicator);
  const bool is_async = call->operation().is_async();
  const bool has_pins = is_async && call->pin_storages();
  call->collective() != nullptr ? owner.run(*call->collective()) : owner.run(*call->message());
  // First the object, which will not free a call in flight if anything throws.
  OwnedCall& started = *call;
  PythonOperation operation(nb::borrow(communicator), std::move(call));
  if (is_async) owner.requests().add(started, has_pins);
  return nb::cast(std::move(operation));
}

void bind_operations(nb::module_& module) {
  using nb::arg;
  nb::class_<PythonOperation>(module, "Operation")
      .def("done", &PythonOperation::done)
      .def("wait", &PythonOperation::wait, arg("limit").none())
      .def("wait_passively", &PythonOperation::wait_passively)
      .def("drop", &PythonOperation::drop)
      .def("start_timeout", &PythonOperation::start_timeout)
      .def("awaited_ranks", &PythonOperation::awaited_ranks)
      .def("source", &PythonOperation::source);
  module.def("start_collective", start_collective, arg("communicator"), arg("kind"), arg("program"),
             arg("inputs"), arg("outputs"), arg("dtype"), arg("count"), arg("shape"), arg("op"),
             arg("root"), arg("detail"), arg("offsets").none(), arg("detail_hash"), arg("balance"),
             arg("timeout").none(), arg("is_async"));
  module.def("start_message", start_message, arg("communicator"), arg("kind"), arg("arrays"),
             arg("dtype"), arg("count"), arg("shape"), arg("peer").none(), arg("tag"),
             arg("timeout").none(), arg("is_async"));
}

}  // namespace plait
