// Gives a group its multicast sockets, and reads their counters.
#include "engine/multicast.hpp"

#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/python.hpp"

namespace plait {
namespace {

Fd duplicate(std::optional<int> fd) {
  if (!fd) return {};
  return Fd::open([&] { return fcntl(*fd, F_DUPFD_CLOEXEC, 0); });
}

void start(PythonContext& self, uint64_t group, size_t datagram_bytes, size_t batch,
           std::optional<int> sender, std::optional<int> receiver, std::vector<bool> is_source,
           bool required) {
  if (datagram_bytes < min_datagram_bytes || is_source.size() != self.context.size()) {
    throw nb::value_error("these datagrams or sources cannot serve the group");
  }
  Multicast::Setup setup{{group, datagram_bytes},
                         std::move(is_source),
                         {duplicate(sender), duplicate(receiver), datagram_bytes, batch},
                         required};
  Endpoint& endpoint = self.usable_endpoint();
  PythonCaller caller;
  endpoint.inspect(caller, [&](Hub& hub) {
    self.context.multicast = std::make_shared<Multicast>(hub, self.context, std::move(setup));
  });
}

nb::tuple counters(const PythonContext& self) {
  DatagramCounts counts;
  std::optional<uint32_t> deaf_rank;
  Endpoint& endpoint = self.usable_endpoint();
  PythonCaller caller;
  endpoint.inspect(caller, [&](Hub& /*hub*/) {
    counts = self.context.datagrams;
    deaf_rank = self.context.deaf_rank;
  });
  caller.finish();
  nb::dict named;
  named["sent"] = counts.sent;
  named["received"] = counts.received;
  named["repaired"] = counts.repaired;
  named["duplicate"] = counts.duplicate;
  named["stale"] = counts.stale;
  named["foreign"] = counts.foreign;
  return nb::make_tuple(named, deaf_rank);
}

}  // namespace

void bind_multicast(nb::module_& module) {
  using nb::arg;
  module.attr("DATAGRAM_HEADER_BYTES") = sizeof(DatagramHeader);
  module.def("start_multicast", start, arg("context"), arg("group"), arg("datagram_bytes"),
             arg("batch"), arg("sender").none(), arg("receiver").none(), arg("is_source"),
             arg("required"));
  module.def("multicast_counters", counters);
}

}  // namespace plait
