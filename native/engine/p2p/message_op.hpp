// A send or a receive in flight.
#pragma once

#include "engine/core/operation.hpp"

namespace plait {

// The call's root is the peer, or `any_rank`, and its detail is the tag.
struct MessageRequest : Request {
  View buffer;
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

  // No peer means any.
  [[nodiscard]] Wait wait() const {
    if (!is_send() || stage_ == Stage::requested) return {peer_, Wait::For::frame};
    return {peer_, stage_ == Stage::draining ? Wait::For::delivery : Wait::For::room};
  }

  [[nodiscard]] std::string describe() const override {
    return plait::describe(call(), {}, request_.shape.text());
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

  const MessageRequest& request_;
  Peer* peer_;
  Stage stage_ = Stage::posted;
  uint32_t number_ = 0;
  size_t message_bytes_ = 0;  // of a receive that is streaming
  size_t moved_bytes_ = 0;
  Ticket ticket_ = 0;
};

}  // namespace plait
