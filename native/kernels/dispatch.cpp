#include <vector>

#include "kernels/cpu_profile.hpp"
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

void copy_cached(std::byte* into, const std::byte* from, size_t bytes) {
  supported_kernels().front()->copy(into, nullptr, from, bytes, cpu_profile().cached_copy);
}

}  // namespace plait
