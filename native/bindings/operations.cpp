// The general way to start an operation, and the object that Python then holds.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/communicator.hpp"
#include "bindings/options.hpp"
#include "engine/messaging.hpp"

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
      const ObjectLock lock(owner_);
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
    const ObjectLock lock(owner_);
    owner().requests().unpin(*call_);
    return true;
  }

  bool wait(std::optional<double> limit) {
    if (!operation().is_done()) {
      Endpoint& endpoint = owner().endpoint();
      PythonCaller caller;
      const MessageOp* message = call_->message();
      if (message != nullptr && message->has_unknown_length()) caller.before_blocking();
      endpoint.wait(operation(), limit ? std::optional(to_duration(*limit)) : std::nullopt, caller);
      caller.finish();
    }
    if (!operation().is_done()) return false;
    const ObjectLock lock(owner_);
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

  void drop() {
    const ObjectLock lock(owner_);
    owner().requests().drop(*call_);
  }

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

  bool cancel() {
    MessageOp* message = call_->message();
    if (message == nullptr || message->is_done()) return is_cancelled();
    Endpoint& endpoint = owner().endpoint();
    const Failure failure{Cause::misuse, message->describe() + " was cancelled", {}};
    const ObjectLock lock(owner_);
    cancellation_ = failure.message;
    PythonCaller caller;
    const bool is_withdrawn = messaging::withdraw(endpoint.loop(), *message, failure, caller);
    caller.finish();
    if (is_withdrawn) owner().requests().settle(*call_);
    return is_cancelled();
  }
  // A thread that waits for the operation may ask before `cancel` has returned.
  [[nodiscard]] bool is_cancelled() const {
    const ObjectLock lock(owner_);
    return operation().is_done() && operation().failure() != nullptr &&
           operation().failure()->message == cancellation_;
  }

  void signal_on(std::optional<int> event_fd) {
    Endpoint& endpoint = owner().endpoint();
    PythonCaller caller;
    event_fd ? messaging::begin_signalling(endpoint.loop(), operation(), *event_fd, caller)
             : messaging::end_signalling(endpoint.loop(), operation(), caller);
  }

  // None unless it is a receive or a probe that has ended well.
  nb::object received() {
    const ObjectLock lock(owner_);
    return has_message() ? call_->delivery().result(*call_->message()) : nb::none();
  }
  nb::object status() {
    const ObjectLock lock(owner_);
    return has_message() ? call_->delivery().status(*call_->message()) : nb::none();
  }

  [[nodiscard]] PythonCommunicator& owner() const { return communicator_of(owner_); }
  [[nodiscard]] Operation& operation() const { return call_->operation(); }

 private:
  [[nodiscard]] bool has_message() const {
    const MessageOp* message = call_->message();
    return message != nullptr && !message->is_send() && message->is_done() &&
           message->failure() == nullptr;
  }

  std::string cancellation_;  // the failure that `cancel` has asked for
  nb::object owner_;
  std::unique_ptr<OwnedCall> call_;
};

// The index of the first that is done, or nothing if time has run out.
std::optional<size_t> wait_any(const std::vector<PythonOperation*>& given,
                               std::optional<double> limit) {
  using namespace std::chrono_literals;
  std::map<Endpoint*, std::vector<Operation*>> by_endpoint;
  const auto first_done = [&] {
    return std::ranges::find_if(given, [](auto* each) { return each->operation().is_done(); });
  };
  if (first_done() == given.end()) {
    for (const PythonOperation* each : given)
      by_endpoint[&each->owner().endpoint()].push_back(&each->operation());
  }
  const Time deadline = limit ? Clock::now() + to_duration(*limit) : Time::max();
  bool may_wait = !by_endpoint.empty();
  while (may_wait) {
    // Groups from before and after a `grow` have different endpoints, which take turns.
    for (const auto& [endpoint, operations] : by_endpoint) {
      PythonCaller caller;
      const Time until = by_endpoint.size() > 1 ? std::min(deadline, Clock::now() + 1ms) : deadline;
      messaging::wait_any(endpoint->loop(), operations, until, caller);
      caller.finish();
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    may_wait = first_done() == given.end() && Clock::now() < deadline;
  }
  const auto found = first_done();
  return found != given.end() ? std::optional<size_t>(found - given.begin()) : std::nullopt;
}

using Self = nb::pointer_and_handle<PythonCommunicator>;
// The extents of one array, or a hash of several arrays' shapes.
using ShapeArgument = std::variant<uint32_t, std::vector<int64_t>>;

Request request_for(Self self, const Call& call, const ShapeArgument& shape,
                    std::optional<double> timeout, bool is_async) {
  const ObjectLock lock(self.h);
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
  if (reduces(Kind{kind}) && chosen->slice_bytes % dtype.item_bytes != 0) {
    raise_error({Cause::misuse,
                 "slices of " + std::to_string(chosen->slice_bytes) +
                     " bytes would cut elements of " + dtype.name.text +
                     "; set PLAIT_SLICE_BYTES to a multiple of " + std::to_string(dtype.item_bytes),
                 {}});
  }
  const Call call{Kind{kind}, Operator{op}, root, count, detail_hash, &dtype, chosen->name};
  CollectiveRequest request{request_for(self, call, shape, timeout, is_async),
                            chosen,
                            {{view_of(inputs, dtype), view_of(outputs, dtype)}},
                            detail};
  if (chosen->keeps_scratch) request.buffers.tensor_ends = tensor_ends_of(inputs);
  UnevenBlocks uneven;
  if (offsets) request.buffers.uneven = &(uneven = {std::move(*offsets), balance});
  const ObjectLock lock(self.h);
  return start_call(self.h, std::make_unique<OwnedCall>(self.p->communicator(), std::move(request),
                                                        nb::make_tuple(program, inputs, outputs)));
}

// A send, a receive or a probe that has yet to start.
struct MessageArguments {
  nb::object communicator;
  MessageRequest request;
  nb::object arrays;
  Delivery delivery;

  [[nodiscard]] PythonCommunicator& owner() const { return communicator_of(communicator); }
};

// A receive without `arrays` allocates.
void make_message(MessageArguments* made, Self self, uint8_t kind, nb::handle arrays,
                  const DType& dtype, uint64_t count, const ShapeArgument& shape,
                  std::optional<uint32_t> peer, std::optional<uint32_t> tag,
                  std::optional<double> timeout, bool is_async, bool synchronous, bool loose,
                  bool claims, std::optional<uint32_t> claimed, nb::handle status,
                  nb::handle numpy_dtype) {
  if (peer && *peer >= self.p->communicator().size()) throw nb::index_error("no such rank");
  if (!status.is_none() && as_status(status.ptr()) == nullptr)
    throw nb::type_error("expected a Status");
  const Call call{Kind{kind}, Operator::sum, peer.value_or(any_rank), count, tag ? *tag : any_tag,
                  &dtype,     nullptr};
  MessageRequest request{request_for(self, call, shape, timeout, is_async)};
  if (!arrays.is_none()) request.buffer = view_of(arrays, dtype);
  request.is_synchronous = synchronous;
  request.is_loose = loose;
  request.allocates = arrays.is_none() && call.kind == Kind::recv;
  request.claims = claims;
  request.claimed = claimed;
  new (made) MessageArguments{nb::borrow(self.h),
                              std::move(request),
                              nb::borrow(arrays),
                              {unless_none(status.ptr()), unless_none(numpy_dtype.ptr())}};
}

nb::object start_message(const MessageArguments& message) {
  auto call =
      std::make_unique<OwnedCall>(message.owner().communicator(), message.request, message.arrays);
  call->delivery() = message.delivery;
  const ObjectLock lock(message.communicator);
  return start_call(message.communicator, std::move(call));
}

nb::object peek(MessageArguments& probe) {
  probe.request.is_peek = true;
  MessageOp operation(probe.owner().communicator(), probe.request);
  const ObjectLock lock(probe.communicator);
  return probe.owner().peek(operation) ? probe.delivery.result(operation) : nb::none();
}

nb::object exchange(const MessageArguments& outgoing, MessageArguments& incoming) {
  MessageOp send(outgoing.owner().communicator(), outgoing.request);
  MessageOp receive(outgoing.owner().communicator(), incoming.request);
  const ObjectLock lock(outgoing.communicator);
  outgoing.owner().exchange(send, receive);
  return incoming.delivery.result(receive);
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
      .def("has_ended", [](const PythonOperation& self) { return self.operation().is_done(); })
      .def("cancel", &PythonOperation::cancel)
      .def("is_cancelled", &PythonOperation::is_cancelled)
      .def("signal_on", &PythonOperation::signal_on, arg("event_fd").none())
      .def("received", &PythonOperation::received)
      .def("status", &PythonOperation::status);
  module.def("wait_any", wait_any, arg("operations"), arg("limit").none());
  nb::class_<MessageArguments>(module, "Message")
      .def("__init__", make_message, arg("communicator"), arg("kind"), arg("arrays").none(),
           arg("dtype"), arg("count"), arg("shape"), arg("peer").none(), arg("tag").none(),
           arg("timeout").none(), arg("is_async"), arg("synchronous") = false, arg("loose") = false,
           arg("claims") = false, arg("claimed").none() = nb::none(),
           arg("status").none() = nb::none(), arg("numpy_dtype").none() = nb::none())
      .def("start", start_message)
      .def("peek", peek)
      .def("exchange", exchange);
  module.def("start_collective", start_collective, arg("communicator"), arg("kind"), arg("program"),
             arg("inputs"), arg("outputs"), arg("dtype"), arg("count"), arg("shape"), arg("op"),
             arg("root"), arg("detail"), arg("offsets").none(), arg("detail_hash"), arg("balance"),
             arg("timeout").none(), arg("is_async"));
}

}  // namespace plait
