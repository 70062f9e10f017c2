// A send, a receive or a probe in flight.
#pragma once

#include "engine/core/operation.hpp"

namespace plait {

// The call's root is the peer, or `any_rank`, and its detail is the tag, or `any_tag`.
struct MessageRequest : Request {
  View buffer;
  bool is_synchronous = false;      // a send that ends only once a receive has matched it
  bool is_loose = false;            // as if the communicator had loose receives
  bool allocates = false;           // a receive with no buffer, of a message of any length
  bool claims = false;              // a probe that sets its message aside
  bool is_peek = false;             // a probe that does not wait
  std::optional<uint32_t> claimed;  // the number of the message, set aside, that a receive is for
};

class MessageOp final : public Operation {
 public:
  MessageOp(Communicator& communicator, const MessageRequest& request)
      : Operation(communicator, request, request.buffer.bytes()),
        request_(request),
        peer_(request.call.root != any_rank ? &communicator.peer(request.call.root) : nullptr) {}

  [[nodiscard]] bool is_send() const { return call().kind == Kind::send; }
  // Null until a receive from any rank is matched.
  [[nodiscard]] Peer* peer() const { return peer_; }
  // Whether no peer knows of it yet, so that it can end without harm to its communicator.
  [[nodiscard]] bool is_unannounced() const { return stage_ == Stage::posted; }
  [[nodiscard]] size_t moved_bytes() const { return moved_bytes_; }

  [[nodiscard]] const MessageRequest& request() const { return request_; }
  // Whether it may turn out to be long, although `bytes` is zero.
  [[nodiscard]] bool has_unknown_length() const { return request_.allocates; }
  // Of the message that a receive or a probe has matched.
  [[nodiscard]] const Envelope& envelope() const { return envelope_; }
  // Holds that message, once a receive that allocates is done.
  Workspace& allocated() { return allocated_; }

  // No peer means any.
  [[nodiscard]] Wait wait() const {
    if (!is_send() || stage_ == Stage::requested) return {peer_, Wait::For::frame};
    return {peer_, stage_ == Stage::draining ? Wait::For::delivery : Wait::For::room};
  }

  [[nodiscard]] std::string describe() const override {
    return plait::describe(call(),
                           request_.allocates && call().dtype != &pickle_dtype() ? "count=any" : "",
                           request_.shape.text());
  }
  [[nodiscard]] std::vector<uint32_t> partners() const override {
    return peer_ != nullptr ? std::vector{communicator().rank_of(*peer_)} : Operation::partners();
  }
  [[nodiscard]] std::optional<uint32_t> sequence() const override { return std::nullopt; }
  [[nodiscard]] bool is_orphaned_by_close(uint32_t /*issued*/) const override {
    return stage_ == Stage::posted || stage_ == Stage::requested;
  }

 private:
  friend class PointToPoint;

  enum class Stage : uint8_t {
    posted,
    requested,  // a send that waits to be cleared
    streaming,
    draining,  // a send whose last parts the peer has yet to take
  };

  [[nodiscard]] const View& destination() const {
    return request_.allocates ? allocated_view_ : request_.buffer;
  }

  const MessageRequest& request_;
  Peer* peer_;
  Stage stage_ = Stage::posted;
  uint32_t number_ = 0;
  Envelope envelope_{};
  Workspace allocated_;
  View allocated_view_;
  size_t moved_bytes_ = 0;
  Ticket ticket_ = 0;
};

}  // namespace plait
