#include "kernels/cpu_profile.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace plait {
namespace {

#ifdef __x86_64__

// One core of a Xeon is bound by the latency of memory, and its non-temporal stores are slow. Its
// `rep movsb` takes over a reader's cache lines without fetching them, which plain stores do not.
constexpr CpuProfile intel{.name = "Intel",
                           .uncached_copy = CopyMethod::interleaved,
                           .copies_after_reducing = true,
                           .uncached_from_bytes = size_t{4} << 20,
                           .adasum_uncached_from_bytes = size_t{4} << 20,
                           .cached_message_bytes = size_t{128} << 10,
                           .stages_slowly = true,
                           .peer_read_rate = 3e9};

// It copies four streams a quarter to a third faster than one.
constexpr CpuProfile zen2{.name = "Zen 2 or earlier",
                          .uncached_copy = CopyMethod::interleaved_non_temporal,
                          .cached_copy = CopyMethod::interleaved,
                          .stages_slowly = true};

// memcpy uses `rep movsb` for long ranges, which at most alignments is five times slower than a
// loop.
constexpr CpuProfile zen3{.name = "Zen 3 or 4",
                          .uncached_copy = CopyMethod::non_temporal,
                          .cached_copy = CopyMethod::vector_loop};

// `rep movsb` is the faster here, above all on lines that another die holds.
constexpr CpuProfile zen5{.name = "Zen 5 or later", .uncached_copy = CopyMethod::non_temporal};

const CpuProfile& detect() {
  constexpr unsigned zen3_family = 0x19;
  constexpr unsigned zen5_family = 0x1a;
  if (__builtin_cpu_is("intel")) return intel;
  unsigned signature = 0;
  unsigned unused = 0;
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  const unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
  return family < zen3_family ? zen2 : family < zen5_family ? zen3 : zen5;
}

#else

constexpr CpuProfile generic{.name = "generic"};

const CpuProfile& detect() { return generic; }

#endif

}  // namespace

const CpuProfile& cpu_profile() {
  static const CpuProfile& profile = detect();
  return profile;
}

}  // namespace plait
