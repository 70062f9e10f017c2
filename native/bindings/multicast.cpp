// Gives a communicator its multicast sockets.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/communicator.hpp"
#include "transport/multicast/udp_multicast.hpp"

namespace plait {
namespace {

Fd duplicate(std::optional<int> fd) {
  if (!fd) return {};
  return Fd::open([&] { return fcntl(*fd, F_DUPFD_CLOEXEC, 0); });
}

void start_multicast(PythonCommunicator& self, uint64_t group, size_t datagram_bytes, size_t batch,
                     std::optional<int> sender, std::optional<int> receiver,
                     const std::vector<bool>& is_source, bool required) {
  if (datagram_bytes < min_datagram_bytes || is_source.size() != self.communicator().size()) {
    throw nb::value_error("these datagrams or sources cannot serve the group");
  }
  auto link = std::make_unique<UdpMulticast>(
      self.communicator().rank(), DatagramFormat{group, datagram_bytes}, is_source,
      UdpSockets(duplicate(sender), duplicate(receiver), datagram_bytes, batch));
  Endpoint& endpoint = self.endpoint();
  PythonCaller caller;
  endpoint.add_multicast(self.group(), std::move(link), required, caller);
}

}  // namespace

void bind_multicast(nb::module_& module) {
  using nb::arg;
  module.attr("DATAGRAM_HEADER_BYTES") = sizeof(DatagramHeader);
  module.def("start_multicast", start_multicast, arg("communicator"), arg("group"),
             arg("datagram_bytes"), arg("batch"), arg("sender").none(), arg("receiver").none(),
             arg("is_source"), arg("required"));
}

}  // namespace plait
