#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "bindings/keys.hpp"
#include "transport/fabric/library.hpp"

namespace plait {
namespace {

using PeerTuple = std::tuple<std::string, std::string, std::string, uint16_t, bool>;
using NicTuple = std::tuple<std::string, std::string, std::string>;
using RailTuple = std::tuple<uint32_t, double, std::string, uint16_t>;

NetworkSetup network_setup(const std::vector<NicTuple>& nics,
                           const std::vector<std::vector<RailTuple>>& rails) {
  NetworkSetup setup;
  for (const auto& [name, ip, provider] : nics) setup.nics.push_back({name, ip, provider});
  for (const std::vector<RailTuple>& to_peer : rails) {
    std::vector<Rail>& made = setup.rails.emplace_back();
    for (const auto& [nic, speed, ip, port] : to_peer) made.push_back({nic, speed, ip, port});
  }
  return setup;
}

std::shared_ptr<Endpoint> join(Listeners& listeners, uint32_t rank, const nb::bytes& key,
                               const std::vector<PeerTuple>& peers, bool peer_memory, bool crowded,
                               bool throttled, bool trace, const std::string& network,
                               size_t threads, const std::string& advice,
                               const std::vector<NicTuple>& nics,
                               const std::vector<std::vector<RailTuple>>& rails) {
  Membership membership{rank,  key_of(key), {},      peer_memory, {crowded, throttled},
                        trace, network,     threads, advice,      network_setup(nics, rails)};
  for (const auto& [label, socket_name, ip, port, is_encrypted] : peers)
    membership.peers.push_back({label, socket_name, ip, port, is_encrypted});
  // A forked child has neither the threads nor the memory that the destructor would let go of.
  return {new Endpoint(std::exchange(listeners, {}), membership), [](const Endpoint* endpoint) {
            if (!endpoint->is_inherited_by_fork()) delete endpoint;
          }};
}

void close_endpoint(Endpoint& endpoint) {
  if (endpoint.is_inherited_by_fork()) return;
  PythonCaller caller;
  endpoint.close(caller);
  caller.finish();
}

void leave(Endpoint& endpoint, double limit, bool is_normal) {
  if (endpoint.is_inherited_by_fork()) return;
  PythonCaller caller;
  endpoint.flush(to_duration(limit), caller);
  is_normal ? endpoint.say_goodbye(true, caller) : endpoint.flush_control_messages(caller);
  caller.finish();
}

// Python's exit handlers cannot see the exit status, by which peers tell a failure from an end.
void close_at_exit(const std::shared_ptr<Endpoint>& endpoint) {
  struct Exiting final : Caller {};
  on_exit(
      [](int status, void* held) {
        Endpoint& exiting = **static_cast<std::shared_ptr<Endpoint>*>(held);
        if (exiting.is_inherited_by_fork()) return;
        Exiting caller;
        if (status != 0) exiting.say_goodbye(false, caller);
        exiting.close(caller);
      },
      new std::shared_ptr(endpoint));
}

// Python's exit handlers cannot change the exit status either.
void fail_at_exit() {
  on_exit(
      [](int status, void* /*unused*/) {
        if (status != 0) return;
        (void)std::fflush(nullptr);
        _exit(EXIT_FAILURE);
      },
      nullptr);
}

nb::tuple take_trace(Endpoint& endpoint) {
  PythonCaller caller;
  const Trace trace = endpoint.inspect(caller, std::mem_fn(&Engine::take_trace));
  caller.finish();
  const auto microseconds = [](Time time) {
    return std::chrono::duration<double, std::micro>(time.time_since_epoch()).count();
  };
  nb::list spans;
  for (const Trace::Span& span : trace.spans()) {
    spans.append(nb::make_tuple(span.lane == Trace::whole_call ? describe(span.call) : "",
                                span.communicator, microseconds(span.begin), microseconds(span.end),
                                span.lane, span.step, span.slice));
  }
  return nb::make_tuple(spans, trace.dropped());
}

nb::tuple network_counts(Endpoint& endpoint) {
  PythonCaller caller;
  const NetworkCounts counts = endpoint.inspect(caller, std::mem_fn(&Engine::network_counts));
  caller.finish();
  return nb::make_tuple(std::vector(counts.received.begin(), counts.received.end()),
                        counts.zero_copy_bytes, counts.registrations);
}

nb::list fabric_devices() {
  nb::list found;
  for (const fabric::Device& device : fabric::devices())
    found.append(nb::make_tuple(device.provider, device.domain, device.ip, device.bits_per_second));
  return found;
}

Listeners listen_at(const std::string& socket_name, const std::vector<std::string>& ips) {
  Listeners listeners = open_listeners(socket_name, ips.at(0));
  for (const std::string& ip : std::span(ips).subspan(1))
    listeners.other_nics.push_back(listen_on(SocketAddress::tcp(ip, 0)));
  return listeners;
}

std::vector<uint16_t> ports_of(const Listeners& listeners) {
  std::vector<uint16_t> ports{port_of(listeners.tcp)};
  for (const Fd& listener : listeners.other_nics) ports.push_back(port_of(listener));
  return ports;
}

}  // namespace

void bind_endpoint(nb::module_& module) {
  using nb::arg;
  nb::list names;
  for (const auto& [name, maker] : network_transports()) names.append(std::string(name));
  module.attr("NETWORKS") = nb::tuple(names);
  module.attr("MAX_RAILS") = max_rails;
  module.def("load_libfabric", fabric::load);
  module.def("fabric_devices", fabric_devices);
  module.def("fail_at_exit", fail_at_exit);
  module.def("segment_bytes", shm::Segment::bytes_for);
  nb::class_<Listeners>(module, "Listeners")
      .def(nb::new_(&listen_at))
      .def_prop_ro("ports", ports_of)
      .def("close", [](Listeners& listeners) { listeners = {}; });
  nb::class_<Endpoint>(module, "Endpoint")
      .def(nb::new_(&join), arg("listeners"), arg("rank"), arg("key"), arg("peers"),
           arg("peer_memory"), arg("crowded"), arg("throttled"), arg("trace"), arg("network"),
           arg("threads"), arg("advice"), arg("nics"), arg("rails"))
      .def_prop_ro("inherited_by_fork", &Endpoint::is_inherited_by_fork)
      .def("leave", leave, arg("limit"), arg("is_normal"))
      .def("close", close_endpoint)
      .def("close_at_exit", close_at_exit)
      .def("network_counts", network_counts)
      .def("take_trace", take_trace);
}

}  // namespace plait
