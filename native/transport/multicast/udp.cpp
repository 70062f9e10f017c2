#include "transport/multicast/udp.hpp"

#include <netinet/udp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

// glibc 2.28 lacks their numbers, though the kernel may have the options.
#ifndef UDP_SEGMENT
#define UDP_SEGMENT 103
#endif
#ifndef UDP_GRO
#define UDP_GRO 104
#endif

namespace plait {
namespace {

constexpr size_t read_bytes = size_t{64} << 10;
constexpr unsigned reads_in_a_call = 16;
constexpr int max_calls = 32;

// The kernel may join datagrams of one length into a read, and then says which length.
size_t datagram_bytes_in(msghdr& read, size_t bytes) {
  const cmsghdr* control = CMSG_FIRSTHDR(&read);
  int length = 0;
  if (control != nullptr && control->cmsg_level == SOL_UDP && control->cmsg_type == UDP_GRO) {
    std::memcpy(&length, CMSG_DATA(control), sizeof length);
  }
  return length > 0 ? length : bytes;
}

}  // namespace

void UdpSockets::send(std::span<const std::byte> datagrams) {
  while (sender_ && !datagrams.empty()) {
    const size_t bytes = std::min(datagrams.size(), batch_ * datagram_bytes_);
    const bool refused = ::send(sender_.get(), datagrams.data(), bytes, MSG_DONTWAIT) < 0;
    if (refused && batch_ > 1 && (errno == EIO || errno == EINVAL)) {
      batch_ = 1;  // the NIC has no segmentation offload
      const int off = 0;
      setsockopt(sender_.get(), SOL_UDP, UDP_SEGMENT, &off, sizeof off);
    } else {
      datagrams = datagrams.subspan(bytes);
    }
  }
}

void UdpSockets::receive(const std::function<void(std::span<const std::byte>)>& on_datagram) {
  if (!receiver_) return;
  std::byte* buffers = buffers_.reserve(reads_in_a_call * read_bytes);
  struct Slot {
    iovec part;
    alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(sizeof(int))> control;
  };
  std::array<Slot, reads_in_a_call> slots;
  std::array<mmsghdr, reads_in_a_call> reads{};
  int count = reads_in_a_call;
  for (int call = 0; call < max_calls && count == reads_in_a_call; ++call) {
    for (size_t i = 0; i < reads.size(); ++i) {
      slots[i].part = {buffers + i * read_bytes, read_bytes};
      reads[i].msg_hdr.msg_iov = &slots[i].part;
      reads[i].msg_hdr.msg_iovlen = 1;
      reads[i].msg_hdr.msg_control = slots[i].control.data();
      reads[i].msg_hdr.msg_controllen = slots[i].control.size();
    }
    count = recvmmsg(receiver_.get(), reads.data(), reads.size(), MSG_DONTWAIT, nullptr);
    for (int i = 0; i < count; ++i) {
      const std::span<const std::byte> read(buffers + i * read_bytes, reads[i].msg_len);
      const size_t step = datagram_bytes_in(reads[i].msg_hdr, read.size());
      for (size_t at = 0; at < read.size(); at += step) {
        on_datagram(read.subspan(at, std::min(step, read.size() - at)));
      }
    }
  }
}

}  // namespace plait
