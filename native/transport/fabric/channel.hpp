// Messages to and from one peer, in order.
#pragma once

#include "transport/fabric/resources.hpp"

namespace plait::fabric {

class MessageChannel {
 public:
  // `link` is its owner, and `number` that link's among the transport's.
  MessageChannel(Resources& resources, FabricLink& link, uint32_t number, uint32_t nic,
                 Stream stream);

  // A message with room for a body of that length, to be passed to `send`.
  Buffer& compose(MessageKind kind, size_t body_bytes = 0, const FrameHeader& frame = {});
  template <class Body>
  Buffer& compose_with(MessageKind kind, const Body& body, const FrameHeader& frame = {}) {
    Buffer& message = compose(kind, sizeof body, frame);
    std::memcpy(message.body(), &body, sizeof body);
    return message;
  }
  // Queues it if the provider does not take it now.
  void send(Buffer& message);
  void on_sent(Buffer& message, ssize_t result);
  // Returns whether anything moved.
  bool flush();
  // Whether this process must go on driving the provider for the sake of the frames up to that one.
  [[nodiscard]] bool has_unsent(Ticket up_to = UINT64_MAX) const;
  // Drops what is queued, and all that is sent from now on.
  void stop_sending();

  // False if the message is not from the peer.
  bool accept(Buffer& message);
  // The next message in order, which is the caller's to give back, or null.
  Buffer* receive();

  [[nodiscard]] bool is_greeting() const { return !peer_ && !stream_.at_end(); }
  [[nodiscard]] pollfd greeting_poll_request() const { return {stream_.socket().get(), POLLIN, 0}; }
  [[nodiscard]] bool is_corrupt() const { return stream_.is_corrupt(); }
  // Why nothing more can be sent, or empty.
  [[nodiscard]] const std::string& error() const { return error_; }
  // Since when the provider has refused the first queued message.
  [[nodiscard]] std::optional<Time> refused_since() const { return refused_since_; }

 private:
  bool read_greeting();
  void fail(std::string error);

  Resources& resources_;
  FabricLink& link_;
  const uint32_t nic_;
  Stream stream_;
  uint64_t own_token_ = 0;
  Greeting greeting_{};
  size_t greeting_bytes_ = 0;
  std::optional<abi::Address> peer_;

  uint32_t next_to_send_ = 0;
  std::deque<Buffer*> queued_;
  std::vector<const Buffer*> in_flight_;
  bool is_stopped_ = false;
  std::string error_;
  std::optional<Time> refused_since_;

  uint32_t next_to_receive_ = 0;
  std::vector<Buffer*> arrived_;
};

}  // namespace plait::fabric
