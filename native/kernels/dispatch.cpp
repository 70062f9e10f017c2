#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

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

#ifdef __x86_64__
namespace {

constexpr unsigned zen3_family = 0x19;
constexpr unsigned zen5_family = 0x1a;

bool is_amd_before(unsigned family) {
  static const unsigned own_family = [] {
    unsigned signature = 0;
    unsigned unused = 0;
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    return (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
  }();
  return !__builtin_cpu_is("intel") && own_family < family;
}

}  // namespace
#endif

// One core of a Xeon is bound by the latency of memory, and its streaming stores are slow. A Zen 2
// streams well, but copies one stretch a quarter slower than four.
Copying cold_copying() {
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return Copying::interleaved;
  return is_amd_before(zen3_family) ? Copying::interleaved_past_cache : Copying::past_cache;
#else
  return Copying::plain;
#endif
}

// For long ranges memcpy uses `rep movsb`. Up to Zen 4 that is five times slower than a loop at
// most alignments. From Zen 5 on it is the faster, above all on lines that another die holds.
// A Zen 2 fetches such lines a third faster from four stretches than from one.
Copying warm_copying() {
#ifdef __x86_64__
  if (is_amd_before(zen3_family)) return Copying::interleaved;
  return is_amd_before(zen5_family) ? Copying::looped : Copying::plain;
#else
  return Copying::plain;
#endif
}

void copy_warm(std::byte* into, const std::byte* from, size_t bytes) {
  supported_kernels().front()->copy(into, nullptr, from, bytes, warm_copying());
}

}  // namespace plait
