// How each element type is loaded into a vector and stored from one.
//
// Everything here has internal linkage. The file is compiled under several instruction sets, and
// the linker must never substitute one's code for another's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace plait {
namespace {  // NOLINT(cert-dcl59-cpp,misc-anonymous-namespace-in-header)

#ifdef __AVX512F__
constexpr size_t vector_bytes = 64;
#elif defined(__AVX2__)
constexpr size_t vector_bytes = 32;
#else
constexpr size_t vector_bytes = 16;  // SSE2 or NEON
#endif

template <class T, size_t N>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * N)]] = T;
};
template <class T, size_t N>
using Vector = typename VectorOf<T, N>::Type;

template <class V>
V read(const std::byte* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
void write(std::byte* into, V value) {
  std::memcpy(into, &value, sizeof value);
}

// `into` is a multiple of `Piece`, which is 16 or the width of a vector. Call `fence` afterwards.
template <size_t Piece, class V>
void write_non_temporal(std::byte* into, V value) {
#ifdef __x86_64__
  if constexpr (sizeof value % Piece == 0) {
    using Part = Vector<long long, Piece / sizeof(long long)>;
#pragma GCC unroll 4
    for (size_t at = 0; at < sizeof value; at += Piece) {
      const auto part = read<Part>(reinterpret_cast<const std::byte*>(&value) + at);
      if constexpr (Piece == 16) _mm_stream_si128(reinterpret_cast<__m128i*>(into + at), part);
      if constexpr (Piece == 32) _mm256_stream_si256(reinterpret_cast<__m256i*>(into + at), part);
      if constexpr (Piece == 64) _mm512_stream_si512(reinterpret_cast<__m512i*>(into + at), part);
    }
    return;
  }
#endif
  write(into, value);
}

inline void fence() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  template <size_t N>
  static Vector<T, N> widen(Vector<T, N> value) {
    return value;
  }
  template <size_t N>
  static Vector<T, N> narrow(Vector<T, N> value) {
    return value;
  }
};

// Any value but zero counts as one.
template <class T>
struct Logical : Plain<T> {
  template <size_t N>
  static Vector<T, N> widen(Vector<T, N> value) {
    return __builtin_bit_cast(Vector<T, N>, value != 0) & 1;
  }
};
using Boolean = Logical<uint8_t>;

struct BFloat16 {
  using Stored = uint16_t;
  using Wide = float;
  template <size_t N>
  static Vector<float, N> widen(Vector<uint16_t, N> value) {
    return __builtin_bit_cast(Vector<float, N>, __builtin_convertvector(value, Vector<uint32_t, N>)
                                                    << 16);
  }
  template <size_t N>
  static Vector<uint16_t, N> narrow(Vector<float, N> value) {
    const auto bits = __builtin_bit_cast(Vector<uint32_t, N>, value);
    const auto nearest_even = bits + 0x7fff + ((bits >> 16) & 1);
    const auto quiet_nan = bits | 0x400000;
    return __builtin_convertvector((value != value ? quiet_nan : nearest_even) >> 16,
                                   Vector<uint16_t, N>);
  }
};

struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr uint32_t rebias = (127 - 15) << 23;

  template <size_t N>
  static Vector<float, N> widen(Vector<uint16_t, N> value) {
#ifdef __AVX512F__
    if constexpr (N == 16) return _mm512_maskz_cvtph_ps(0xffff, __builtin_bit_cast(__m256i, value));
#elif defined(__F16C__)
    if constexpr (N == 8) return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, value));
#endif
    using Bits = Vector<uint32_t, N>;
    const Bits half = __builtin_convertvector(value, Bits);
    const Bits magnitude = half & 0x7fff;
    const Bits subnormal =
        __builtin_bit_cast(Bits, __builtin_convertvector(magnitude, Vector<float, N>) * 0x1p-24F);
    Bits bits = magnitude < 0x400 ? subnormal : (magnitude << 13) + rebias;
    bits = magnitude >= 0x7c00 ? (magnitude << 13) | 0x7f800000 : bits;
    return __builtin_bit_cast(Vector<float, N>, bits | ((half & 0x8000) << 16));
  }

  template <size_t N>
  static Vector<uint16_t, N> narrow(Vector<float, N> value) {
#ifdef __AVX512F__
    if constexpr (N == 16) {
      return __builtin_bit_cast(Vector<uint16_t, N>, _mm512_maskz_cvtps_ph(0xffff, value, 0));
    }
#elif defined(__F16C__)
    if constexpr (N == 8) return __builtin_bit_cast(Vector<uint16_t, N>, _mm256_cvtps_ph(value, 0));
#endif
    using Bits = Vector<uint32_t, N>;
    const auto bits = __builtin_bit_cast(Bits, value);
    const Bits magnitude = bits & 0x7fffffff;
    // Adding one half leaves the rounded subnormal in the sum's low bits.
    const Bits subnormal =
        __builtin_bit_cast(Bits, __builtin_bit_cast(Vector<float, N>, magnitude) + 0.5F) & 0x7ff;
    const Bits normal = (magnitude - rebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    Bits half = magnitude < 0x38800000 ? subnormal : normal;
    half = magnitude >= 0x47800000 ? Bits{} + 0x7c00 : half;
    half = magnitude > 0x7f800000 ? ((magnitude >> 13) & 0x3ff) | 0x7e00 : half;
    return __builtin_convertvector(half | ((bits >> 16) & 0x8000), Vector<uint16_t, N>);
  }
};

}  // namespace
}  // namespace plait
