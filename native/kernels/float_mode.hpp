// Results must not depend on the calling thread's flush-to-zero, rounding or trapping mode.
#pragma once

#include <cstdint>

namespace plait {

// Selects IEEE 754's default mode while it lives. Always inlined, since the kernels are compiled
// for several instruction sets and must share no code.
class DefaultFloatMode {
 public:
  [[gnu::always_inline]] DefaultFloatMode() : saved_(read()) {
    if (differs()) [[unlikely]] {
      write(default_mode);
    }
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  [[gnu::always_inline]] ~DefaultFloatMode() {
    if (differs()) [[unlikely]] {
      write(saved_);
    }
  }

 private:
#ifdef __x86_64__
  using Register = uint32_t;  // MXCSR
  static constexpr Register default_mode = 0x1f80;
  static constexpr Register status_flags = 0x3f;

  [[gnu::always_inline]] static Register read() { return __builtin_ia32_stmxcsr(); }
  [[gnu::always_inline]] static void write(Register mode) {
    asm volatile("ldmxcsr %0" : : "m"(mode) : "memory");
  }
#else
  using Register = uint64_t;  // FPCR
  static constexpr Register default_mode = 0;
  static constexpr Register status_flags = 0;

  [[gnu::always_inline]] static Register read() {
    Register mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  [[gnu::always_inline]] static void write(Register mode) {
    asm volatile("msr fpcr, %0" : : "r"(mode) : "memory");
  }
#endif

  [[nodiscard, gnu::always_inline]] bool differs() const {
    return (saved_ & ~status_flags) != default_mode;
  }

  Register saved_;
};

// The same for long double, which on x86 has a unit and a mode of its own.
class DefaultLongDoubleMode {
#ifdef __x86_64__
 public:
  [[gnu::always_inline]] DefaultLongDoubleMode() {
    asm volatile("fnstcw %0; fldcw %1" : "=m"(saved_) : "m"(default_mode) : "memory");
  }
  DefaultLongDoubleMode(const DefaultLongDoubleMode&) = delete;
  DefaultLongDoubleMode& operator=(const DefaultLongDoubleMode&) = delete;
  [[gnu::always_inline]] ~DefaultLongDoubleMode() {
    asm volatile("fldcw %0" : : "m"(saved_) : "memory");
  }

 private:
  static constexpr uint16_t default_mode = 0x37f;
  uint16_t saved_ = 0;
#else
  DefaultFloatMode mode_;
#endif
};

}  // namespace plait
