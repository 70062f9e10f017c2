// Every operator on every type. Compiled as elements.hpp is.
#pragma once

#include <type_traits>

#include "kernels/adasum.hpp"
#include "kernels/elements.hpp"
#include "kernels/float_mode.hpp"
#include "kernels/kernels.hpp"
#include "kernels/scalar_reductions.hpp"

namespace plait {
namespace {  // NOLINT(cert-dcl59-cpp,misc-anonymous-namespace-in-header)

constexpr size_t unroll = 4;

template <Operator op, class V>
V combine(V a, V b) {
  if constexpr (op == Operator::sum) return a + b;
  if constexpr (op == Operator::prod) return a * b;
  // The comparison is false if `b` is NaN, and `a != a` keeps a NaN in `a`.
  if constexpr (op == Operator::min) return ((a < b) | (a != a)) ? a : b;
  if constexpr (op == Operator::max) return ((a > b) | (a != a)) ? a : b;
  if constexpr (op == Operator::band) return a & b;
  if constexpr (op == Operator::bor) return a | b;
  if constexpr (op == Operator::bxor) return a ^ b;
}

// Reduces `Count` vectors of `N` elements at a time from `at` on, and returns where it stopped.
template <class Type, Operator op, size_t N, size_t Count>
size_t reduce_from(const Reduction job, size_t at) {
  using Stored = Vector<typename Type::Stored, N>;
  using Wide = typename Type::Wide;
  constexpr size_t stride = sizeof(Stored);
  const bool non_temporal =
      Count > 1 && job.non_temporal && reinterpret_cast<uintptr_t>(job.into) % 16 == 0;
  for (; at + Count * stride <= job.bytes; at += Count * stride) {
    Vector<Wide, N> totals[Count];
    const std::byte* from = job.sources[0] + at;
#pragma GCC unroll 4
    for (size_t i = 0; i < Count; ++i) {
      totals[i] = Type::template widen<N>(read<Stored>(from + i * stride));
    }
    for (size_t operand = 1; operand < job.operands; ++operand) {
      from = job.sources[operand] + at;
#pragma GCC unroll 4
      for (size_t i = 0; i < Count; ++i) {
        totals[i] =
            combine<op>(totals[i], Type::template widen<N>(read<Stored>(from + i * stride)));
      }
    }
    if constexpr (op == Operator::sum && std::is_floating_point_v<Wide>) {
      if (job.divisor > 1) {
#pragma GCC unroll 4
        for (auto& total : totals) total /= static_cast<Wide>(job.divisor);
      }
    }
#pragma GCC unroll 4
    for (size_t i = 0; i < Count; ++i) {
      const Stored result = Type::template narrow<N>(totals[i]);
      std::byte* into = job.into + at + i * stride;
      non_temporal ? write_non_temporal<16>(into, result) : write(into, result);
      if (job.also != nullptr) write(job.also + at + i * stride, result);
    }
  }
  if (non_temporal) fence();
  return at;
}

template <class Type, Operator op>
void reduce(const Reduction& job) {
  const DefaultFloatMode mode;
  constexpr size_t width = vector_bytes / sizeof(typename Type::Wide);
  size_t at = 0;
  if (job.bytes >= vector_bytes) {
    at = reduce_from<Type, op, width, unroll>(job, at);
    at = reduce_from<Type, op, width, 1>(job, at);
  }
  reduce_from<Type, op, 1, 1>(job, at);
}

template <class Type>
Reducer for_floats(Operator op) {
  switch (op) {
    case Operator::sum:
    case Operator::avg: return reduce<Type, Operator::sum>;
    case Operator::prod: return reduce<Type, Operator::prod>;
    case Operator::min: return reduce<Type, Operator::min>;
    case Operator::max: return reduce<Type, Operator::max>;
    default: return nullptr;
  }
}

template <class T>
Reducer for_complex(Operator op) {
  return op == Operator::sum || op == Operator::avg ? for_floats<Plain<T>>(op)
                                                    : for_elements<Complex<T>>(op);
}

template <class T>
Reducer for_integers(Operator op) {
  using Wrapping = Plain<std::make_unsigned_t<T>>;
  switch (op) {
    case Operator::sum: return reduce<Wrapping, Operator::sum>;
    case Operator::prod: return reduce<Wrapping, Operator::prod>;
    case Operator::min: return reduce<Plain<T>, Operator::min>;
    case Operator::max: return reduce<Plain<T>, Operator::max>;
    case Operator::band: return reduce<Wrapping, Operator::band>;
    case Operator::bor: return reduce<Wrapping, Operator::bor>;
    case Operator::bxor: return reduce<Wrapping, Operator::bxor>;
    case Operator::land: return reduce<Logical<std::make_unsigned_t<T>>, Operator::band>;
    case Operator::lor: return reduce<Logical<std::make_unsigned_t<T>>, Operator::bor>;
    case Operator::lxor: return reduce<Logical<std::make_unsigned_t<T>>, Operator::bxor>;
    default: return nullptr;
  }
}

inline Reducer for_booleans(Operator op) {
  switch (op) {
    case Operator::sum:
    case Operator::max:
    case Operator::lor:
    case Operator::bor: return reduce<Boolean, Operator::bor>;
    case Operator::prod:
    case Operator::min:
    case Operator::land:
    case Operator::band: return reduce<Boolean, Operator::band>;
    case Operator::lxor:
    case Operator::bxor: return reduce<Boolean, Operator::bxor>;
    default: return nullptr;
  }
}

template <size_t N>
size_t widen_from(std::byte* into, const std::byte* from, size_t at, size_t count) {
  for (; at + N <= count; at += N) {
    write(into + 4 * at, Float16::widen<N>(read<Vector<uint16_t, N>>(from + 2 * at)));
  }
  return at;
}

inline void widen_float16(std::byte* into, const std::byte* from, size_t count) {
  const DefaultFloatMode mode;
  widen_from<1>(into, from, widen_from<vector_bytes / 4>(into, from, 0, count), count);
}

template <size_t N>
size_t narrow_from(std::byte* into, const std::byte* from, size_t at, size_t count) {
  for (; at + N <= count; at += N) {
    write(into + 2 * at, Float16::narrow<N>(read<Vector<float, N>>(from + 4 * at)));
  }
  return at;
}

inline void narrow_float16(std::byte* into, const std::byte* from, size_t count) {
  const DefaultFloatMode mode;
  narrow_from<1>(into, from, narrow_from<vector_bytes / 4>(into, from, 0, count), count);
}

inline Reducer reducer(Scalar scalar, Operator op) {
  if (op >= Operator::adasum) {  // the two-level forms add within a host
    if (adasum(scalar).measure == nullptr) return nullptr;
    op = Operator::sum;
  }
  switch (scalar) {
    case Scalar::boolean: return for_booleans(op);
    case Scalar::int8: return for_integers<int8_t>(op);
    case Scalar::int16: return for_integers<int16_t>(op);
    case Scalar::int32: return for_integers<int32_t>(op);
    case Scalar::int64: return for_integers<int64_t>(op);
    case Scalar::uint8: return for_integers<uint8_t>(op);
    case Scalar::uint16: return for_integers<uint16_t>(op);
    case Scalar::uint32: return for_integers<uint32_t>(op);
    case Scalar::uint64: return for_integers<uint64_t>(op);
    case Scalar::float16: return for_floats<Float16>(op);
    case Scalar::bfloat16: return for_floats<BFloat16>(op);
    case Scalar::float32: return for_floats<Plain<float>>(op);
    case Scalar::float64: return for_floats<Plain<double>>(op);
    case Scalar::float128: return for_long_doubles(op);
    case Scalar::complex64: return for_complex<float>(op);
    case Scalar::complex128: return for_complex<double>(op);
    case Scalar::complex256:
      return op == Operator::sum || op == Operator::avg ? for_long_doubles(op)
                                                        : for_elements<Complex<long double>>(op);
    case Scalar::placed_int64: return for_placed<int64_t>(op);
    case Scalar::placed_uint64: return for_placed<uint64_t>(op);
    case Scalar::placed_float64: return for_placed<double>(op);
    case Scalar::placed_float128: return for_placed<long double>(op);
    default: return nullptr;
  }
}

}  // namespace
}  // namespace plait
