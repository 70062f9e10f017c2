#include "transport/stream.hpp"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>

namespace plait {
namespace {

struct HandleMessage {
  static constexpr size_t handle_bytes = std::tuple_size_v<Handles> * sizeof(int);

  explicit HandleMessage(std::span<const std::byte> bytes)
      : part{const_cast<std::byte*>(bytes.data()), bytes.size()} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(handle_bytes)> control{};
};

bool is_transient(int error) { return error == EAGAIN || error == EINTR || error == ENOBUFS; }

}  // namespace

size_t Stream::after_read(ssize_t count) {
  if (count > 0) return count;
  if (count < 0 && is_transient(errno)) return 0;
  if (count < 0 && error_ == 0) error_ = errno;
  at_end_ = true;
  return 0;
}

size_t Stream::after_write(ssize_t count) {
  if (count >= 0) return count;
  if (is_transient(errno)) return 0;
  if (error_ == 0) error_ = errno;
  is_writable_ = false;
  return 0;
}

size_t Stream::read(std::span<std::byte> into) {
  return after_read(recv(socket_.get(), into.data(), into.size(), MSG_DONTWAIT));
}

size_t Stream::write(std::span<const iovec> parts) {
  if (!is_writable_) return 0;
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return after_write(sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL));
}

size_t Stream::read(std::span<std::byte> into, Handles& handles) {
  HandleMessage message(into);
  size_t count = 0;
  // Inside `Fd::open`, so that no fork comes before the descriptors are registered.
  Fd::open([&] {
    count = after_read(recvmsg(socket_.get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC));
    const cmsghdr* rights = count > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      std::array fds{-1, -1, -1};
      std::memcpy(fds.data(), CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
      for (size_t i = 0; i < fds.size(); ++i) handles[i] = Fd::open([&] { return fds[i]; });
    }
    return -1;
  });
  return count;
}

size_t Stream::write(std::span<const std::byte> bytes, std::span<const int> handles) {
  HandleMessage message(bytes);
  if (handles.empty()) return write(std::span(&message.part, 1));
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(HandleMessage::handle_bytes);
  std::memcpy(CMSG_DATA(rights), handles.data(), HandleMessage::handle_bytes);
  return after_write(sendmsg(socket_.get(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL));
}

bool Stream::is_reset() const {
  pollfd state{socket_.get(), 0, 0};
  return poll(&state, 1, 0) > 0;
}

bool Stream::is_all_acknowledged() const {
  int unacknowledged = 0;
  ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return unacknowledged == 0;
}

void Stream::shut_down() { shutdown(socket_.get(), SHUT_RDWR); }

}  // namespace plait
