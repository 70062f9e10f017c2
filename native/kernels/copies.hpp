// Long copies, with ordinary or non-temporal stores. Compiled as elements.hpp is.
#pragma once

#include "kernels/elements.hpp"
#include "kernels/kernels.hpp"

namespace plait {
namespace {  // NOLINT(cert-dcl59-cpp,misc-anonymous-namespace-in-header)

constexpr size_t line = 64;
using Part = Vector<long long, vector_bytes / sizeof(long long)>;

// Copies two lines from each of `Streams` stretches by turns, and returns where it stopped.
template <size_t Streams, bool NonTemporal>
size_t sweep(std::byte* into, std::byte* also, const std::byte* from, size_t at, size_t bytes) {
  constexpr size_t turn = 2 * line;
  constexpr size_t lead = (Streams == 1 ? 24 : 4) * line;
  constexpr bool prefetches = NonTemporal || Streams > 1;
  const size_t share = (bytes - at) / Streams;
  // Stretches lie an odd number of KiB apart, or they would crowd into the same sets of the cache.
  const size_t stretch = Streams == 1 ? share / turn * turn : (share - 1024) / 2048 * 2048 + 1024;
  for (size_t start = at; start < at + stretch; start += turn) {
    for (size_t stream = 0; stream < Streams; ++stream) {
      for (size_t ahead = lead; prefetches && ahead < lead + turn; ahead += line) {
        __builtin_prefetch(from + start + stream * stretch + ahead);
      }
#pragma GCC unroll 8
      for (size_t part = 0; part < turn; part += sizeof(Part)) {
        const size_t i = start + stream * stretch + part;
        const auto value = read<Part>(from + i);
        NonTemporal ? write_non_temporal<vector_bytes>(into + i, value) : write(into + i, value);
        if (also != nullptr) write(also + i, value);
      }
    }
  }
  if (NonTemporal) fence();
  return at + Streams * stretch;
}

inline void copy_bytes(std::byte* into, std::byte* also, const std::byte* from, size_t begin,
                       size_t end) {
  if (also != nullptr) std::memcpy(also + begin, from + begin, end - begin);
  std::memcpy(into + begin, from + begin, end - begin);
}

inline void copy(std::byte* into, std::byte* also, const std::byte* from, size_t bytes,
                 CopyMethod how) {
  size_t at = 0;
  if (how != CopyMethod::memcpy && bytes >= 32 * line) {
    at = -reinterpret_cast<uintptr_t>(into) % line;
    copy_bytes(into, also, from, 0, at);
    // Several stretches at once gain only if each is in a page of its own.
    if (bytes >= 32768 &&
        (how == CopyMethod::interleaved || how == CopyMethod::interleaved_non_temporal)) {
      at = is_non_temporal(how) ? sweep<4, true>(into, also, from, at, bytes)
                                : sweep<4, false>(into, also, from, at, bytes);
    }
    at = is_non_temporal(how) ? sweep<1, true>(into, also, from, at, bytes)
                              : sweep<1, false>(into, also, from, at, bytes);
  }
  copy_bytes(into, also, from, at, bytes);
}

}  // namespace
}  // namespace plait
