// A group's context, and the general way to start an operation on it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "bindings/python.hpp"

namespace plait {
namespace {

[[noreturn]] void raise_error(const Failure& failure) {
  constexpr std::array classes{"Error", "UsageError", "MismatchError", "PeerError", "Timeout"};
  const nb::object type =
      nb::module_::import_("plait.errors").attr(classes[static_cast<size_t>(failure.type)]);
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(failure.message.data(), std::ssize(failure.message), "replace"));
  const nb::object error =
      failure.type >= Failure::Type::peer ? type(message, failure.ranks) : type(message);
  PyErr_SetObject(type.ptr(), error.ptr());
  throw nb::python_error();
}

// An operation, and all that it points to.
struct Flight {
  std::variant<Task, Transfer> either;
  Unevenness uneven;
  std::string detail;
  nb::object owner;
  nb::object kept;

  Operation& operation() {
    if (Task* task = std::get_if<Task>(&either)) return *task;
    return *std::get_if<Transfer>(&either);
  }
};

class PythonOperation {
 public:
  explicit PythonOperation(std::unique_ptr<Flight> flight) : flight_(std::move(flight)) {}
  PythonOperation(PythonOperation&&) = default;
  // Python keeps an unfinished one alive, except at exit, when the engine may still be using it.
  ~PythonOperation() {
    if (flight_ && !flight_->operation().done) (void)flight_.release();
  }

  bool done() {
    Endpoint& endpoint = *owner().endpoint;
    if (!flight_->operation().done && !endpoint.inherited_by_fork()) endpoint.poll();
    return flight_->operation().done;
  }

  bool wait(std::optional<double> limit) {
    Operation& operation = flight_->operation();
    if (!operation.done) {
      Endpoint& endpoint = owner().usable_endpoint();
      PythonCaller caller;
      endpoint.wait(operation, limit ? std::optional(to_duration(*limit)) : std::nullopt, caller);
      caller.finish();
    }
    if (!operation.done) return false;
    if (operation.failure) owner().raise(*operation.failure);
    return true;
  }

  bool doze(double limit) {
    Operation& operation = flight_->operation();
    Endpoint& endpoint = owner().usable_endpoint();
    PythonCaller caller;
    endpoint.doze(operation, to_duration(limit), caller);
    caller.finish();
    return operation.done;
  }

  std::vector<uint32_t> awaited_ranks() {
    std::vector<uint32_t> ranks;
    Operation& operation = flight_->operation();
    const Context& context = *operation.context;
    Endpoint& endpoint = owner().usable_endpoint();
    PythonCaller caller;
    endpoint.inspect(caller, [&](Hub& /*hub*/) {
      if (const auto* transfer = std::get_if<Transfer>(&flight_->either)) {
        if (transfer->peer != nullptr) ranks.push_back(context.rank_of(transfer->peer));
        return;
      }
      for (const auto& lane : context.cursor.lanes) {
        if (lane.wait.peer != nullptr) ranks.push_back(context.rank_of(lane.wait.peer));
      }
    });
    return ranks;
  }

  uint32_t source() { return owner().context.rank_of(std::get<Transfer>(flight_->either).peer); }

 private:
  PythonContext& owner() { return *nb::inst_ptr<PythonContext>(flight_->owner); }

  std::unique_ptr<Flight> flight_;
};

using Self = nb::pointer_and_handle<PythonContext>;

Duration limit_of(Self self, std::optional<double> timeout) {
  return timeout ? to_duration(*timeout) : self.p->context.timeout;
}

PythonOperation launch(Self self, std::unique_ptr<Flight> flight, Duration timeout, bool detached) {
  flight->owner = nb::borrow(self.h);
  Operation& operation = flight->operation();
  operation.context = &self.p->context;
  operation.timeout = timeout;
  operation.detached = detached;
  self.p->run(operation);
  return PythonOperation(std::move(flight));
}

PythonOperation collective(Self self, uint8_t kind, nb::handle program, const nb::tuple& inputs,
                           const nb::tuple& outputs, const DType& dtype, uint64_t count, uint8_t op,
                           uint32_t root, std::string detail,
                           std::optional<std::array<std::vector<size_t>, 2>> offsets,
                           uint64_t detail_hash, uint64_t balance, std::optional<double> timeout,
                           bool detached) {
  auto flight = std::make_unique<Flight>();
  flight->kept = nb::make_tuple(program, inputs, outputs);
  Task& task = std::get<Task>(flight->either);
  task.program = nb::cast<const Program*>(program);
  task.call = {Kind{kind}, Operator{op}, root, count, detail_hash, &dtype, task.program->name};
  task.buffers = {view_of(inputs), view_of(outputs)};
  task.detail = flight->detail = std::move(detail);
  if (task.call.op >= Operator::adasum) {
    size_t end = 0;
    for (const nb::handle array : inputs) {
      task.tensor_ends.push_back(end +=
                                 PyArray_NBYTES(reinterpret_cast<PyArrayObject*>(array.ptr())));
    }
    task.tensor_ends.push_back(end);  // so that an empty list has dot products to share too
  }
  if (offsets) {
    flight->uneven = {std::move(*offsets), balance};
    task.uneven = &flight->uneven;
  }
  return launch(self, std::move(flight), limit_of(self, timeout), detached);
}

PythonOperation transfer(Self self, uint8_t kind, const nb::tuple& arrays, const DType& dtype,
                         uint64_t count, std::optional<uint32_t> peer, uint32_t tag,
                         std::optional<double> timeout, bool detached) {
  auto flight = std::make_unique<Flight>();
  flight->kept = arrays;
  Transfer& started = flight->either.emplace<Transfer>();
  started.call = {Kind{kind}, Operator::sum, peer.value_or(any_rank), count, tag, &dtype, nullptr};
  started.buffer = view_of(arrays);
  if (peer) started.peer = self.p->context.members.at(*peer);
  return launch(self, std::move(flight), limit_of(self, timeout), detached);
}

void add_route(PythonContext& self, uint8_t kind, bool half, uint32_t root, size_t least,
               size_t most, std::shared_ptr<Program> program, std::string name) {
  self.routes(Kind{kind}, half, root).push_back({least, most, std::move(program), std::move(name)});
}

void refuse(PythonContext& self, const std::string& reason) {
  if (self.endpoint->inherited_by_fork()) return;
  ++self.collectives;
  PythonCaller caller;
  self.endpoint->refuse(self.context, reason, caller);
}

void abort(PythonContext& self, const std::vector<uint32_t>& ranks, const std::string& what) {
  Endpoint& endpoint = self.usable_endpoint();
  PythonCaller caller;
  endpoint.abort(self.context, ranks, what, caller);
  endpoint.await_notes(caller);
}

void close(PythonContext& self, bool finish) {
  if (self.endpoint->inherited_by_fork()) return;
  PythonCaller caller;
  self.endpoint->close(self.context, finish, caller);
  caller.finish();
}

std::vector<uint32_t> departed(const PythonContext& self) {
  std::vector<uint32_t> ranks;
  Endpoint& endpoint = self.usable_endpoint();
  PythonCaller caller;
  endpoint.inspect(caller, [&](Hub& /*hub*/) {
    for (uint32_t rank = 0; rank < self.context.size(); ++rank) {
      if (self.context.members[rank]->gone) ranks.push_back(rank);
    }
  });
  return ranks;
}

nb::dict stats(const PythonContext& self, const nb::str& network) {
  Traffic traffic;
  uint64_t calls = 0;
  const Name* algorithm = nullptr;
  Endpoint& endpoint = self.usable_endpoint();
  PythonCaller caller;
  endpoint.inspect(caller, [&](Hub& /*hub*/) {
    traffic = self.context.traffic;
    calls = self.context.calls;
    algorithm = self.context.last_algorithm;
  });
  caller.finish();
  const auto by_transport = [&](const auto& bytes) {
    nb::dict counts;
    counts["shm"] = bytes[static_cast<size_t>(Transport::shm)];
    counts[network] = bytes[static_cast<size_t>(Transport::network)];
    counts["multicast"] = bytes[static_cast<size_t>(Transport::multicast)];
    return counts;
  };
  nb::dict result;
  result["calls"] = calls;
  result["algorithm"] = algorithm != nullptr ? nb::cast(algorithm->text) : nb::none();
  result["bytes_sent"] = by_transport(traffic.sent);
  result["bytes_received"] = by_transport(traffic.received);
  return result;
}

}  // namespace

nb::object start_detached(nb::handle context, FlatCall flat) {
  const Self self{nb::inst_ptr<PythonContext>(context), context};
  auto flight = std::make_unique<Flight>();
  flight->kept = std::move(flat.kept);
  const auto& [input, output] = flat.buffers;
  if (flat.program != nullptr) {
    Task& task = std::get<Task>(flight->either);
    task.program = flat.program;
    task.detail = flight->detail = flat.detail;
    if (flat.uneven != nullptr) task.uneven = &(flight->uneven = *flat.uneven);
    task.buffers[0].point_at(input.data(), input.size());
    task.buffers[1].point_at(output.data(), output.size());
  } else {
    Transfer& started = flight->either.emplace<Transfer>();
    started.buffer.point_at(input.data(), input.size());
    started.peer = self.p->context.members[flat.call.root];
  }
  flight->operation().call = flat.call;
  return nb::cast(launch(self, std::move(flight), flat.timeout, true));
}

PythonContext::PythonContext(std::shared_ptr<Endpoint> shared, uint64_t id, uint32_t rank,
                             const std::vector<uint32_t>& members, double timeout)
    : endpoint(std::move(shared)) {
  context.id = id;
  context.rank = rank;
  context.timeout = to_duration(timeout);
  Endpoint& usable = usable_endpoint();
  PythonCaller caller;
  usable.open(context, members, caller);
}

PythonContext::~PythonContext() {
  if (endpoint->inherited_by_fork()) return;
  PythonCaller caller;
  endpoint->close(context, false, caller);
}

Endpoint& PythonContext::usable_endpoint() const {
  if (endpoint->inherited_by_fork()) [[unlikely]] {
    raise_error({Failure::Type::usage, "a forked child cannot use its parent's group", {}});
  }
  return *endpoint;
}

void PythonContext::run(Operation& operation) {
  Endpoint& usable = usable_endpoint();
  if (operation.call.kind < Kind::send) ++collectives;
  PythonCaller caller;
  if (!usable.run(operation, caller)) usable.await_notes(caller);
  caller.finish();
  if (!operation.detached && operation.failure) raise(*operation.failure);
}

void PythonContext::raise(const Failure& failure) {
  const bool breaks = failure.type >= Failure::Type::peer;
  if (failure.type == Failure::Type::mismatch || (breaks && !std::exchange(told_of_break_, true))) {
    Endpoint& usable = usable_endpoint();
    PythonCaller caller;
    usable.await_notes(caller);
  }
  raise_error(failure);
}

void bind_context(nb::module_& module) {
  using nb::arg;
  nb::class_<PythonOperation>(module, "Operation")
      .def("done", &PythonOperation::done)
      .def("wait", &PythonOperation::wait, arg("limit").none())
      .def("doze", &PythonOperation::doze)
      .def("awaited_ranks", &PythonOperation::awaited_ranks)
      .def("source", &PythonOperation::source);
  nb::class_<PythonContext>(module, "Context")
      .def(nb::init<std::shared_ptr<Endpoint>, uint64_t, uint32_t, std::vector<uint32_t>, double>())
      .def_ro("collectives", &PythonContext::collectives)
      .def("set_timeout",
           [](PythonContext& self, double seconds) { self.context.timeout = to_duration(seconds); })
      .def("collective", collective, arg("kind"), arg("program"), arg("inputs"), arg("outputs"),
           arg("dtype"), arg("count"), arg("op"), arg("root"), arg("detail"), arg("offsets").none(),
           arg("detail_hash"), arg("balance"), arg("timeout").none(), arg("detached"))
      .def("transfer", transfer, arg("kind"), arg("arrays"), arg("dtype"), arg("count"),
           arg("peer").none(), arg("tag"), arg("timeout").none(), arg("detached"))
      .def("add_route", add_route)
      .def("route_uneven_alltoall",
           [](PythonContext& self, std::shared_ptr<Program> program) {
             // A call in flight may be using the first.
             if (!self.uneven_alltoall) self.uneven_alltoall = std::move(program);
           })
      .def("refuse", refuse)
      .def("abort", abort)
      .def("close", close)
      .def("departed", departed)
      .def("stats", stats);
}

}  // namespace plait
