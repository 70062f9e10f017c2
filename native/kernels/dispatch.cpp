#include <vector>

#include "kernels/kernels.hpp"

namespace plait {

extern const Kernels portable_kernels;
#ifdef PLAIT_AVX
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
#endif

std::span<const Kernels* const> supported_kernels() {
  static const auto* const supported = [] {
    auto* found = new std::vector<const Kernels*>;  // never freed: threads may outlive `main`
#ifdef PLAIT_AVX
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found->push_back(&avx512_kernels);
    }
    if (__builtin_cpu_supports("avx2")) found->push_back(&avx2_kernels);
#endif
    found->push_back(&portable_kernels);
    return found;
  }();
  return *supported;
}

// One core of a Xeon is bound by the latency of memory, and its streaming stores are slow.
Copying cold_copying() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel") ? Copying::interleaved : Copying::past_cache;
#else
  return Copying::plain;
#endif
}

// For long ranges memcpy uses `rep movsb`, which on Zen is five times slower at most alignments.
Copying warm_copying() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel") ? Copying::plain : Copying::looped;
#else
  return Copying::plain;
#endif
}

void copy_warm(std::byte* into, const std::byte* from, size_t bytes) {
  supported_kernels().front()->copy(into, nullptr, from, bytes, warm_copying());
}

}  // namespace plait
