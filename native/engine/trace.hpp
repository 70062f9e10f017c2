// Spans of calls and steps, kept in memory until Python writes them out.
#pragma once

#include <vector>

#include "engine/call.hpp"
#include "system/system.hpp"

namespace plait {

struct Trace {
  static constexpr size_t max_spans = 500'000;
  static constexpr int whole_call = -1;

  struct Span {
    Call call;
    uint64_t context;
    Time begin;
    Time end;
    int lane;
    uint32_t step;
    uint32_t slice;
  };

  void add(const Span& span) { spans.size() < max_spans ? spans.push_back(span) : void(++dropped); }

  std::vector<Span> spans;
  size_t dropped = 0;
};

}  // namespace plait
