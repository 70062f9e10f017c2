// Python builds the real programs. The native tests need just one.
#pragma once

#include "engine/core/program.hpp"

namespace plait::testing {

inline Program direct_allreduce(uint32_t rank, uint32_t size, size_t slice_bytes,
                                size_t zero_copy_from_bytes) {
  const std::vector<Chunk> input{{Buffer::input, 0, 0}};
  Step send{.sources = {{input, {}}}, .like = input};
  Step reduce{.into = {{Buffer::output, 0, 0}}, .like = input};
  for (uint32_t peer = 0; peer < size; ++peer) {
    if (peer != rank) send.to.push_back({peer, 0});
    reduce.sources.push_back(peer == rank ? Source{input, {}} : Source{{}, {peer, 0}});
  }
  return {.name = &intern_name("direct", hash_text("direct")),
          .phases = {{{send, reduce}}},
          .parts = 1,
          .scratch_chunks = 0,
          .slice_bytes = slice_bytes,
          .zero_copy_from_bytes = zero_copy_from_bytes,
          .shared_from_bytes = 4096,
          .uncached_from_bytes = SIZE_MAX,
          .rounds_once = true,
          .allows_zero_copy = true,
          .is_simple = true};
}

}  // namespace plait::testing
