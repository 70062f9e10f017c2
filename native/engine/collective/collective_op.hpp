// A collective in flight.
#pragma once

#include "engine/core/operation.hpp"
#include "engine/core/program.hpp"

namespace plait {

// Where the blocks of an uneven call lie in its input and output, in bytes.
struct UnevenBlocks {
  std::array<std::vector<size_t>, 2> offsets;
  // Over all ranks, these add up to zero if every sender and its receiver agree on their count.
  uint32_t balance = 0;
};

struct CollectiveBuffers {
  std::array<View, 2> views;  // by `Buffer`
  const UnevenBlocks* uneven = nullptr;
  std::vector<size_t> tensor_ends;  // for Adasum, in bytes

  [[nodiscard]] size_t longest() const { return std::max(views[0].bytes(), views[1].bytes()); }
  [[nodiscard]] bool may_overlap() const {
    const auto& [input, output] = views;
    if (input.bytes() == 0 || output.bytes() == 0) return false;
    return input.flat() == nullptr || output.flat() == nullptr ||
           (input.flat() < output.flat() + output.bytes() &&
            output.flat() < input.flat() + input.bytes());
  }
};

struct CollectiveRequest : Request {
  const Program* program = nullptr;
  CollectiveBuffers buffers;
  std::string_view detail;  // stands for the count in messages
};

class CollectiveOp final : public Operation {
 public:
  CollectiveOp(Communicator& communicator, const CollectiveRequest& request)
      : Operation(communicator, request, request.buffers.longest()), request_(request) {}

  [[nodiscard]] const CollectiveRequest& request() const { return request_; }
  [[nodiscard]] uint32_t number() const { return sequence_; }
  // The one that was issued after it on the communicator, or null.
  [[nodiscard]] CollectiveOp* next() const { return next_; }

  [[nodiscard]] std::string describe() const override {
    return plait::describe(call(), request_.detail, request_.shape.text());
  }
  [[nodiscard]] std::optional<uint32_t> sequence() const override { return sequence_; }
  [[nodiscard]] bool is_orphaned_by_close(uint32_t issued) const override {
    return !precedes(sequence_, issued);
  }

 private:
  friend class CollectiveQueue;

  const CollectiveRequest& request_;
  uint32_t sequence_ = 0;
  CollectiveOp* next_ = nullptr;
};

}  // namespace plait
