// A rank's link to itself.
#pragma once

#include <deque>
#include <vector>

#include "transport/link.hpp"

namespace plait {

class SelfLink final : public Link {
 public:
  SelfLink() : Link(Medium::self) {}

  const Frame* peek() override { return queue_.empty() ? nullptr : &queue_.front().frame; }
  bool load() override { return true; }
  bool fetch(std::byte* /*into*/, CopyMethod /*method*/) override { return false; }
  void pop() override { queue_.pop_front(); }

  bool has_room(const FrameHeader& /*header*/) override { return queue_.empty(); }
  Ticket send(const FrameHeader& header, const std::byte* payload) override {
    Queued& queued = queue_.emplace_back();
    queued.payload.reserve(header.bytes + size_t{1});  // so that even an empty frame has `data`
    queued.payload.assign(payload, payload + header.bytes);
    queued.frame = {header, queued.payload.data()};
    return 0;
  }

 private:
  struct Queued {
    Frame frame;
    std::vector<std::byte> payload;
  };
  std::deque<Queued> queue_;
};

}  // namespace plait
