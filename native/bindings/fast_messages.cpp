#include "bindings/fast_messages.hpp"

#include "bindings/pickles.hpp"

namespace plait {
namespace {

// Fills in all but the data. False if the peer is not a rank.
bool address(const Callee& callee, Kind kind, const Options& options, MessageRequest& request) {
  uint32_t rank = any_rank;
  if (options.peer == nullptr || options.peer == Py_None
          ? kind == Kind::send
          : !read_below(options.peer, callee.communicator().size(), rank)) {
    return false;
  }
  request.call = {kind, Operator::sum, rank, 0, options.tag, &any_dtype(), nullptr};
  request.timeout = options.timeout;
  request.is_async = options.is_async;
  request.is_synchronous = options.is_synchronous;
  request.is_loose = options.is_loose;
  request.is_peek = options.is_peek;
  request.claims = options.claims;
  request.claimed = options.claimed;
  return true;
}

bool attach(const Plain& data, MessageRequest& request) {
  if (data.dtype == nullptr) return false;
  request.call.count = data.count;
  request.call.dtype = data.dtype;
  request.shape = data.shape();
  request.buffer.point_at(data.data, data.bytes().size());
  return true;
}

// `kept` keeps the buffer of an asynchronous call alive.
nb::object run(const Callee& callee, MessageRequest& request, const Options& options,
               nb::object kept) {
  const bool is_send = request.call.kind == Kind::send;
  Delivery delivery(options.status, nullptr);
  if (request.is_async) {
    auto call =
        std::make_unique<OwnedCall>(callee.communicator(), std::move(request), std::move(kept));
    call->delivery() = std::move(delivery);
    return make_request(callee, std::move(call), is_send ? Py_None : nullptr);
  }
  MessageOp operation(callee.communicator(), request);
  if (!request.is_peek) {
    callee.owner.run(operation);
  } else if (!callee.owner.peek(operation)) {
    return nb::none();
  }
  return is_send ? nb::none() : delivery.result(operation);
}

bool read_tag(PyObject* value, bool may_be_any, uint64_t& tag) {
  uint32_t number = 0;
  const bool is_number = read_below(value, 1ULL << 32, number);
  tag = is_number ? number : any_tag;
  return is_number || (may_be_any && value == Py_None);
}

bool read_opposite(PyObject* value, bool& flag) {
  flag = value == Py_False;
  return PyBool_Check(value);
}

bool read_status(PyObject* value, Options& options) {
  options.status = unless_none(value);
  return value == Py_None || as_status(value) != nullptr;
}

bool read_message_option(Kind kind, bool is_object, PyObject* name, PyObject* value,
                         Options& options) {
  const bool is_send = kind == Kind::send;
  if (name == words.tag) return read_tag(value, !is_send, options.tag);
  if (name == words.async_op) return read_flag(value, options.is_async);
  if (name == words.timeout) return read_timeout(value, options);
  if (name == (is_send ? words.destination : words.source))
    return std::exchange(options.peer, value) == nullptr;
  if (is_send) return name == words.synchronous && read_flag(value, options.is_synchronous);
  if (name == words.status) return read_status(value, options);
  if (kind == Kind::recv)
    return name == words.exact && !is_object && read_opposite(value, options.is_loose);
  if (name == words.block) return read_opposite(value, options.is_peek);
  return name == words.claim && read_flag(value, options.claims);
}

}  // namespace

nb::object try_message(const Callee& callee, Kind kind, PyObject* x, const Options& options) {
  MessageRequest request;
  if (!address(callee, kind, options, request)) return {};
  request.allocates = kind == Kind::recv && x == Py_None;
  if (kind == Kind::probe || request.allocates) return run(callee, request, options, {});
  const Plain data(x, kind == Kind::recv);
  if (!attach(data, request)) return {};
  return run(callee, request, options, options.is_async ? data.owner() : nb::object());
}

nb::object try_object_message(const Callee& callee, Kind kind, PyObject* object,
                              const Options& options) {
  MessageRequest request;
  if (!address(callee, kind, options, request)) return {};
  request.call.dtype = &pickle_dtype();
  request.allocates = kind == Kind::recv;
  if (request.allocates) return run(callee, request, options, {});
  const nb::object message = try_encoding(object);
  if (!message.is_valid()) return {};
  if (PyBytes_Check(message.ptr())) {
    request.buffer.point_at(bytes_in(message).data(), bytes_in(message).size());
  } else {
    request.buffer = view_of(message, pickle_dtype());
  }
  request.call.count = request.buffer.bytes();
  return run(callee, request, options, message);
}

nb::object try_sendrecv(const Callee& callee, PyObject* x, const Options& sending, PyObject* out,
                        const Options& receiving) {
  MessageRequest outgoing;
  MessageRequest incoming;
  const Plain input(x, false);
  if (!address(callee, Kind::send, sending, outgoing) || !attach(input, outgoing) ||
      !address(callee, Kind::recv, receiving, incoming)) {
    return {};
  }
  incoming.allocates = out == Py_None;
  if (!incoming.allocates) {
    const Plain output(out, true);
    if (!attach(output, incoming) || output.overlaps(input)) return {};
  }
  MessageOp send(callee.communicator(), outgoing);
  MessageOp receive(callee.communicator(), incoming);
  callee.owner.exchange(send, receive);
  return Delivery(receiving.status, nullptr).result(receive);
}

nb::object try_message(const Callee& callee, Kind kind, bool is_object, Arguments arguments) {
  const size_t data = kind == Kind::probe || (kind == Kind::recv && is_object) ? 0 : 1;
  const std::span positional = arguments.positional;
  if (positional.size() != data && positional.size() != data + 1) return {};
  Options options{.timeout = callee.owner.timeout()};
  if (positional.size() > data) options.peer = positional[data];
  const auto read = [&](PyObject* name, PyObject* value) {
    return read_message_option(kind, is_object, name, value, options);
  };
  if (!arguments.read_keywords(read) || (options.is_peek && options.is_async)) return {};
  PyObject* x = data > 0 ? positional[0] : nullptr;
  return is_object ? try_object_message(callee, kind, x, options)
                   : try_message(callee, kind, x, options);
}

nb::object try_sendrecv(const Callee& callee, Arguments arguments) {
  const std::span positional = arguments.positional;
  if (positional.size() != 3 && positional.size() != 4) return {};
  Options sending{.peer = positional[1]};
  Options receiving{.peer = positional.size() == 4 ? positional[3] : nullptr,
                    .timeout = callee.owner.timeout()};
  const auto read = [&](PyObject* name, PyObject* value) {
    if (name == words.send_tag) return read_tag(value, false, sending.tag);
    if (name == words.recv_tag) return read_tag(value, true, receiving.tag);
    return name != words.tag && name != words.async_op &&
           read_message_option(Kind::recv, false, name, value, receiving);
  };
  if (!arguments.read_keywords(read)) return {};
  sending.timeout = receiving.timeout;
  return try_sendrecv(callee, positional[0], sending, positional[2], receiving);
}

}  // namespace plait
