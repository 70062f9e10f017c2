// A group's context, and the general way to start an operation on it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "bindings/python.hpp"
#include "bindings/storage.hpp"

namespace plait {

// An operation, and all that it points to.
struct Flight {
  std::variant<Task, Transfer> either;
  Unevenness uneven;
  std::string detail;
  nb::object owner;
  nb::object kept;
  std::vector<StoragePin> pins;
  std::optional<std::list<Flight*>::iterator> listed;  // in its owner's `requests`
  bool dropped = false;

  Operation& operation() {
    if (Task* task = std::get_if<Task>(&either)) return *task;
    return *std::get_if<Transfer>(&either);
  }
  [[nodiscard]] PythonContext& context() const { return *nb::inst_ptr<PythonContext>(owner); }

  // Pins the storages among these objects, and those behind the arrays.
  void pin(nb::handle objects) {
    if (PyTuple_CheckExact(objects.ptr())) {
      std::vector<nb::handle> pending{objects};
      while (!pending.empty()) {
        const nb::handle next = pending.back();
        pending.pop_back();
        if (!PyTuple_CheckExact(next.ptr())) {
          pin_one(next);
          continue;
        }
        for (const nb::handle item : next) pending.push_back(item);
      }
    } else {
      pin_one(objects);
    }
    if (!pins.empty()) ++context().pinning_requests;
  }

  void pin_one(nb::handle object) {
    if (PyArray_Check(object.ptr()))
      object = PyArray_BASE(reinterpret_cast<PyArrayObject*>(object.ptr()));
    if (StoragePin::applies_to(object)) pins.emplace_back(object);
  }

  void unpin() {
    if (pins.empty()) return;
    --context().pinning_requests;
    pins.clear();
  }

  // It is done, and nothing about it is left to report.
  void settle() {
    unpin();
    if (!listed) return;
    if (operation().failure) ++context().failed_requests_seen;
    context().requests.erase(*std::exchange(listed, std::nullopt));
  }
};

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

class PythonOperation {
 public:
  explicit PythonOperation(std::unique_ptr<Flight> flight) : flight_(std::move(flight)) {}
  PythonOperation(PythonOperation&&) = default;
  // Python keeps an unfinished one alive, except at exit, when the engine may still be using it.
  ~PythonOperation() {
    if (!flight_) return;
    const Operation& operation = flight_->operation();
    if (!operation.done) {
      (void)flight_.release();
      return;
    }
    if (flight_->listed && operation.failure) owner().unreported.push_back(*operation.failure);
    flight_->settle();
  }

  void drop() { flight_->dropped = true; }

  void start_timeout() {
    Endpoint& endpoint = owner().usable_endpoint();
    PythonCaller caller;
    endpoint.start_timeout(flight_->operation(), caller);
  }

  bool done() {
    Endpoint& endpoint = *owner().endpoint;
    if (!flight_->operation().done && !endpoint.inherited_by_fork()) endpoint.poll();
    if (!flight_->operation().done) return false;
    flight_->unpin();
    return true;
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
    flight_->settle();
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
  PythonContext& owner() { return flight_->context(); }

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
  if (detached && flight->kept.is_valid()) flight->pin(flight->kept);
  try {
    self.p->run(operation);
  } catch (...) {
    flight->unpin();
    throw;
  }
  if (detached) flight->listed = self.p->requests.insert(self.p->requests.end(), flight.get());
  return PythonOperation(std::move(flight));
}

// The extents of one array, or a hash of several arrays' shapes.
using ShapeArgument = std::variant<uint32_t, std::vector<int64_t>>;

ArrayShape shape_from(const ShapeArgument& shape) {
  if (const auto* hash = std::get_if<uint32_t>(&shape)) return ArrayShape::from_hash(*hash);
  return ArrayShape(std::span(std::get<std::vector<int64_t>>(shape)));
}

PythonOperation collective(Self self, uint8_t kind, nb::handle program, const nb::tuple& inputs,
                           const nb::tuple& outputs, const DType& dtype, uint64_t count,
                           const ShapeArgument& shape, uint8_t op, uint32_t root,
                           std::string detail,
                           std::optional<std::array<std::vector<size_t>, 2>> offsets,
                           uint64_t detail_hash, uint32_t balance, std::optional<double> timeout,
                           bool detached) {
  auto flight = std::make_unique<Flight>();
  flight->kept = nb::make_tuple(program, inputs, outputs);
  Task& task = std::get<Task>(flight->either);
  task.program = nb::cast<const Program*>(program);
  task.call = {Kind{kind}, Operator{op}, root, count, detail_hash, &dtype, task.program->name};
  task.shape = shape_from(shape);
  task.buffers = {view_of(inputs, dtype), view_of(outputs, dtype)};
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
                         uint64_t count, const ShapeArgument& shape, std::optional<uint32_t> peer,
                         uint32_t tag, std::optional<double> timeout, bool detached) {
  auto flight = std::make_unique<Flight>();
  flight->kept = arrays;
  Transfer& started = flight->either.emplace<Transfer>();
  started.call = {Kind{kind}, Operator::sum, peer.value_or(any_rank), count, tag, &dtype, nullptr};
  started.shape = shape_from(shape);
  started.buffer = view_of(arrays, dtype);
  if (peer) started.peer = self.p->context.members.at(*peer);
  return launch(self, std::move(flight), limit_of(self, timeout), detached);
}

void add_route(PythonContext& self, uint8_t kind, uint8_t precision, uint32_t root, size_t least,
               size_t most, std::shared_ptr<Program> program, std::string name) {
  self.routes(Kind{kind}, Precision{precision}, root)
      .push_back({least, most, std::move(program), std::move(name)});
}

void refuse(PythonContext& self, const std::string& reason) {
  if (self.endpoint->inherited_by_fork()) return;
  ++self.collectives;
  PythonCaller caller;
  self.endpoint->refuse(self.context, reason, caller);
}

void abort(PythonContext& self, const std::vector<uint32_t>& ranks, const std::string& what) {
  Endpoint& endpoint = self.usable_endpoint();
  self.blamed.insert(ranks.begin(), ranks.end());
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
  flight->operation().shape = flat.shape;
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
  const bool is_collective = operation.call.kind < Kind::send;
  // A blocking collective first takes its turn, so that the ranks stay in step.
  const bool reports_after = is_collective && !operation.detached;
  if (!reports_after && may_have_unreported()) [[unlikely]] {
    if (const auto failure = take_unreported(false)) {
      if (is_collective) refuse(*this, "raised the error of an earlier asynchronous call instead");
      raise(*failure);
    }
  }
  if (is_collective) ++collectives;
  PythonCaller caller;
  if (!usable.run(operation, caller)) {
    usable.await_notes(caller);
    caller.resume();
    blamed.insert(context.rank);
  }
  caller.finish();
  if (reports_after && pinning_requests > 0) unpin_finished();
  if (reports_after && may_have_unreported()) raise_unreported(false);
  if (!operation.detached && operation.failure) raise(*operation.failure);
}

void PythonContext::unpin_finished() {
  for (Flight* flight : requests) {
    if (flight->operation().done) flight->unpin();
  }
}

std::optional<Failure> PythonContext::take_unreported(bool held_too) {
  for (auto next = requests.begin(); next != requests.end();) {
    Flight& flight = **next++;
    const Operation& operation = flight.operation();
    if (!operation.done || !(flight.dropped || held_too)) continue;
    if (operation.failure) unreported.push_back(*operation.failure);
    flight.settle();
  }
  while (!unreported.empty()) {
    Failure failure = std::move(unreported.front());
    unreported.pop_front();
    // One death fails many calls, and is news only once.
    const auto is_blamed = [this](uint32_t rank) { return blamed.contains(rank); };
    const bool is_known = !failure.ranks.empty() && std::ranges::all_of(failure.ranks, is_blamed);
    if (failure.is_cancellation || is_known) continue;
    failure.message += "\n(from an earlier asynchronous call, which nobody waited for)";
    return failure;
  }
  return std::nullopt;
}

void PythonContext::raise_unreported(bool held_too) {
  if (const auto failure = take_unreported(held_too)) raise(*failure);
}

void PythonContext::raise(const Failure& failure) {
  blamed.insert(failure.ranks.begin(), failure.ranks.end());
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
      .def("drop", &PythonOperation::drop)
      .def("start_timeout", &PythonOperation::start_timeout)
      .def("awaited_ranks", &PythonOperation::awaited_ranks)
      .def("source", &PythonOperation::source);
  nb::class_<PythonContext>(module, "Context")
      .def(nb::init<std::shared_ptr<Endpoint>, uint64_t, uint32_t, std::vector<uint32_t>, double>())
      .def_ro("collectives", &PythonContext::collectives)
      .def("set_timeout",
           [](PythonContext& self, double seconds) { self.context.timeout = to_duration(seconds); })
      .def("collective", collective, arg("kind"), arg("program"), arg("inputs"), arg("outputs"),
           arg("dtype"), arg("count"), arg("shape"), arg("op"), arg("root"), arg("detail"),
           arg("offsets").none(), arg("detail_hash"), arg("balance"), arg("timeout").none(),
           arg("detached"))
      .def("transfer", transfer, arg("kind"), arg("arrays"), arg("dtype"), arg("count"),
           arg("shape"), arg("peer").none(), arg("tag"), arg("timeout").none(), arg("detached"))
      .def("add_route", add_route)
      .def("route_uneven_alltoall",
           [](PythonContext& self, std::shared_ptr<Program> program) {
             // A call in flight may be using the first.
             if (!self.uneven_alltoall) self.uneven_alltoall = std::move(program);
           })
      .def("raise_unreported", &PythonContext::raise_unreported, arg("held_too"))
      .def_prop_ro("has_unreported",
                   [](const PythonContext& self) {
                     return !self.requests.empty() || !self.unreported.empty();
                   })
      .def("refuse", refuse)
      .def("abort", abort)
      .def("close", close)
      .def("departed", departed)
      .def("stats", stats);
}

}  // namespace plait
