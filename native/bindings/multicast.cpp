// Gives a communicator its multicast sockets.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "bindings/communicator.hpp"
#include "bindings/keys.hpp"
#include "transport/multicast/udp_multicast.hpp"

namespace plait {
namespace {

Fd duplicate(std::optional<int> fd) {
  if (!fd) return {};
  return Fd::open([&] { return fcntl(*fd, F_DUPFD_CLOEXEC, 0); });
}

void start_multicast(PythonCommunicator& self, uint64_t group, const std::optional<nb::bytes>& key,
                     size_t datagram_bytes, size_t batch, std::optional<int> sender,
                     std::optional<int> receiver, const std::vector<bool>& is_source,
                     bool required) {
  if (datagram_bytes < min_datagram_bytes || is_source.size() != self.communicator().size()) {
    throw nb::value_error("these datagrams or sources cannot serve the group");
  }
  const DatagramFormat format{group, datagram_bytes,
                              key ? std::optional(key_of(*key)) : std::nullopt};
  auto link = std::make_unique<UdpMulticast>(
      self.communicator().rank(), format, is_source,
      UdpSockets(duplicate(sender), duplicate(receiver), datagram_bytes, batch));
  Endpoint& endpoint = self.endpoint();
  PythonCaller caller;
  endpoint.add_multicast(self.group(), std::move(link), required, caller);
}

}  // namespace

void bind_multicast(nb::module_& module) {
  using nb::arg;
  module.attr("DATAGRAM_HEADER_BYTES") = sizeof(DatagramHeader);
  module.attr("DATAGRAM_TAG_BYTES") = Aead::tag_bytes;
  module.def("start_multicast", start_multicast, arg("communicator"), arg("group"),
             arg("key").none(), arg("datagram_bytes"), arg("batch"), arg("sender").none(),
             arg("receiver").none(), arg("is_source"), arg("required"));
}

}  // namespace plait
