// Spans of calls and steps, kept in memory until Python writes them out.
#pragma once

#include <vector>

#include "engine/core/call.hpp"
#include "system/system.hpp"

namespace plait {

class Trace {
 public:
  static constexpr int whole_call = -1;

  struct Span {
    Call call;
    uint64_t communicator;
    Time begin;
    Time end;
    int lane;
    uint32_t step;
    uint32_t slice;
  };

  void add(const Span& span) noexcept {
    try {
      spans_.size() < max_spans ? spans_.push_back(span) : void(++dropped_);
    } catch (const std::bad_alloc&) {
      ++dropped_;
    }
  }
  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }
  [[nodiscard]] size_t dropped() const { return dropped_; }

 private:
  static constexpr size_t max_spans = 500'000;

  std::vector<Span> spans_;
  size_t dropped_ = 0;
};

}  // namespace plait
