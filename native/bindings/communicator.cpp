#include "bindings/communicator.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "engine/messaging.hpp"

namespace plait {
namespace {

using Occasion = RequestLog::Occasion;

Endpoint& usable(Endpoint& endpoint) {
  if (endpoint.is_inherited_by_fork()) [[unlikely]] {
    raise_error({Cause::misuse, "a forked child cannot use its parent's group", {}});
  }
  return endpoint;
}

std::unique_ptr<Group> open_group(Endpoint& endpoint, uint64_t id, uint32_t rank,
                                  std::span<const uint32_t> members) {
  PythonCaller caller;
  return endpoint.open(id, rank, members, caller);
}

std::vector<uint32_t> departed(const PythonCommunicator& self) {
  Endpoint& endpoint = self.endpoint();
  PythonCaller caller;
  return endpoint.inspect(caller, [&](Engine& /*engine*/) {
    std::vector<uint32_t> ranks;
    for (uint32_t rank = 0; rank < self.communicator().size(); ++rank) {
      if (self.communicator().peer(rank).is_gone()) ranks.push_back(rank);
    }
    return ranks;
  });
}

nb::tuple stats(const PythonCommunicator& self, const nb::str& network) {
  Endpoint& endpoint = self.endpoint();
  PythonCaller caller;
  const auto [traffic, datagrams, lossy_rank] = endpoint.statistics(self.group(), caller);
  caller.finish();
  const auto by_medium = [&](const auto& bytes) {
    nb::dict counts;
    counts["shm"] = bytes[static_cast<size_t>(Medium::shm)];
    counts[network] = bytes[static_cast<size_t>(Medium::network)];
    counts["multicast"] = bytes[static_cast<size_t>(Medium::multicast)];
    return counts;
  };
  nb::dict calls;
  calls["calls"] = traffic.calls;
  calls["algorithm"] =
      traffic.last_algorithm != nullptr ? nb::cast(traffic.last_algorithm->text) : nb::none();
  calls["bytes_sent"] = by_medium(traffic.sent);
  calls["bytes_received"] = by_medium(traffic.received);
  calls["bytes_shared"] = traffic.shared;
  nb::dict multicast;
  multicast["sent"] = datagrams.sent;
  multicast["received"] = datagrams.received;
  multicast["repaired"] = datagrams.repaired;
  multicast["duplicate"] = datagrams.duplicate;
  multicast["stale"] = datagrams.stale;
  multicast["foreign"] = datagrams.foreign;
  return nb::make_tuple(calls, multicast, lossy_rank);
}

void add_route(PythonCommunicator& self, uint8_t kind, uint8_t precision, uint32_t root,
               size_t least, size_t most, std::shared_ptr<Program> program, std::string name,
               bool takes_uneven) {
  self.routes().add(Kind{kind}, Precision{precision}, root,
                    {least, most, std::move(program), std::move(name), takes_uneven});
}

}  // namespace

PythonCommunicator::PythonCommunicator(std::shared_ptr<Endpoint> endpoint, uint64_t id,
                                       uint32_t rank, const std::vector<uint32_t>& members,
                                       double timeout)
    : endpoint_(std::move(endpoint)),
      group_(open_group(usable(*endpoint_), id, rank, members)),
      timeout_(to_duration(timeout)),
      requests_(group_->communicator()) {}

PythonCommunicator::~PythonCommunicator() {
  if (is_inherited_by_fork()) {
    (void)group_.release();  // its descriptors are closed, and their numbers may be in new use
    return;
  }
  PythonCaller caller;
  endpoint_->close(*group_, false, caller);
}

Endpoint& PythonCommunicator::endpoint() const { return usable(*endpoint_); }

template <class Run>
void PythonCommunicator::enter_engine(const Run& run) {
  PythonCaller caller;
  if (!run(caller)) [[unlikely]] {
    endpoint_->flush_control_messages(caller);
    caller.resume();
    requests_.note_blamed(std::array{communicator().rank()});
  }
  caller.finish();
}

// A blocking collective takes its turn before an earlier failure is raised, and an asynchronous one
// gives its turn up. Either way the ranks stay in step.
void PythonCommunicator::run(CollectiveOp& operation) {
  usable(*endpoint_);
  if (operation.is_async() && requests_.may_have_failure()) [[unlikely]] {
    if (const auto failure = requests_.take_failure(Occasion::call)) {
      skip_collective("raised the error of an earlier asynchronous call instead");
      raise(*failure);
    }
  }
  ++collectives_;
  enter_engine([&](Caller& caller) { return endpoint_->run(*group_, operation, caller); });
  if (operation.is_async()) return;
  requests_.unpin_finished();
  if (requests_.may_have_failure()) raise_unreported(Occasion::call);
  if (operation.failure() != nullptr) raise(*operation.failure());
}

void PythonCommunicator::run(MessageOp& operation) {
  usable(*endpoint_);
  if (requests_.may_have_failure()) raise_unreported(Occasion::call);
  enter_engine([&](Caller& caller) {
    if (operation.has_unknown_length() && !operation.is_async()) caller.before_blocking();
    return endpoint_->run(*group_, operation, caller);
  });
  if (!operation.is_async() && operation.failure() != nullptr) raise(*operation.failure());
}

bool PythonCommunicator::peek(MessageOp& probe) {
  usable(*endpoint_);
  if (requests_.may_have_failure()) raise_unreported(Occasion::call);
  PythonCaller caller;
  const bool has_ended = messaging::peek(endpoint_->loop(), *group_, probe, caller);
  caller.finish();
  if (has_ended && probe.failure() != nullptr) raise(*probe.failure());
  return has_ended;
}

void PythonCommunicator::exchange(MessageOp& send, MessageOp& receive) {
  usable(*endpoint_);
  if (requests_.may_have_failure()) raise_unreported(Occasion::call);
  enter_engine([&](Caller& caller) {
    return messaging::exchange(endpoint_->loop(), *group_, send, receive, caller);
  });
  if (receive.failure() != nullptr) raise(*receive.failure());
  if (send.failure() != nullptr) raise(*send.failure());
}

void PythonCommunicator::skip_collective(const std::string& reason) {
  if (is_inherited_by_fork()) return;
  ++collectives_;
  PythonCaller caller;
  endpoint_->skip_collective(*group_, reason, caller);
}

void PythonCommunicator::abort(const std::vector<uint32_t>& ranks, std::string_view cause) {
  const auto* found = std::ranges::find(causes, cause, &CauseInfo::name);
  if (found == causes.end()) throw nb::value_error("unknown cause");
  usable(*endpoint_);
  requests_.note_blamed(ranks);
  PythonCaller caller;
  endpoint_->abort(*group_, static_cast<Cause>(found - causes.begin()), ranks, caller);
  endpoint_->flush_control_messages(caller);
}

void PythonCommunicator::close(bool finish) {
  if (is_inherited_by_fork()) return;
  PythonCaller caller;
  endpoint_->close(*group_, finish, caller);
  caller.finish();
}

void PythonCommunicator::raise_unreported(Occasion occasion) {
  if (is_inherited_by_fork()) return;
  if (const auto failure = requests_.take_failure(occasion)) raise(*failure);
}

// The process may exit on the error, so the other ranks are first told the cause.
void PythonCommunicator::raise(const Failure& failure) {
  requests_.note_blamed(failure.ranks);
  if (failure.cause == Cause::mismatch ||
      (!failure.ranks.empty() && !std::exchange(has_raised_break_, true))) {
    Endpoint& own = endpoint();
    PythonCaller caller;
    own.flush_control_messages(caller);
  }
  raise_error(failure);
}

void bind_communicator(nb::module_& module) {
  using Self = PythonCommunicator;
  const nb::lock_self locked;
  nb::class_<Self>(module, "Communicator")
      .def(nb::init<std::shared_ptr<Endpoint>, uint64_t, uint32_t, std::vector<uint32_t>, double>())
      .def_prop_ro("collectives", &Self::collectives, locked)
      .def_prop_ro(
          "has_requests", [](Self& self) { return !self.requests().is_empty(); }, locked)
      .def("set_timeout", &Self::set_timeout, locked)
      .def("loosen_receives", [](Self& self) { self.communicator().loosen_receives(); })
      .def("add_route", add_route, locked)
      .def(
          "route_uneven_alltoall",
          [](Self& self, std::shared_ptr<Program> program) {
            self.routes().add_uneven_alltoall(std::move(program));
          },
          locked)
      .def(
          "raise_unreported",
          [](Self& self, bool at_exit) {
            self.raise_unreported(at_exit ? Occasion::exit : Occasion::close);
          },
          nb::arg("at_exit"), locked)
      .def("skip_collective", &Self::skip_collective, locked)
      .def("abort", &Self::abort, locked)
      .def("close", &Self::close)
      .def("departed", departed)
      .def("stats", stats);
}

}  // namespace plait
