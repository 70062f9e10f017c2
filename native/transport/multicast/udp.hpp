// Datagrams to and from a multicast address, many in each system call.
#pragma once

#include "system/system.hpp"

namespace plait {

class UdpSockets {
 public:
  // Either may be absent. The sender is connected, and cuts a write of up to `batch` datagrams.
  UdpSockets(Fd sender, Fd receiver, size_t datagram_bytes, size_t batch)
      : sender_(std::move(sender)),
        receiver_(std::move(receiver)),
        datagram_bytes_(datagram_bytes),
        batch_(batch) {}

  // What the system refuses counts as lost on the way.
  void send(std::span<const std::byte> datagrams);
  // Hands over what has arrived, up to a bound, so that a flood cannot hold the thread.
  void receive(const std::function<void(std::span<const std::byte>)>& on_datagram);
  [[nodiscard]] int receiver() const { return receiver_.get(); }

 private:
  Fd sender_;
  Fd receiver_;
  size_t datagram_bytes_;
  size_t batch_;
  Workspace buffers_;
};

}  // namespace plait
