// The reductions that take one element at a time. Compiled as elements.hpp is.
#pragma once

#include <limits>
#include <type_traits>

#include "kernels/elements.hpp"
#include "kernels/float_mode.hpp"
#include "kernels/kernels.hpp"

namespace plait {
namespace {  // NOLINT(cert-dcl59-cpp,misc-anonymous-namespace-in-header)

template <class T>
struct Complex {
  T real, imaginary;

  [[nodiscard]] bool is_nan() const { return real != real || imaginary != imaginary; }
  // Lexicographic, as in NumPy.
  bool operator<(const Complex& other) const {
    return real < other.real || (real == other.real && imaginary < other.imaginary);
  }
};

template <class T>
struct Placed {
  T value;
  int64_t place;
};

// These write padding as zeros, so that all ranks get the same bytes.
template <class T>
void store(std::byte* into, T value) {
  constexpr size_t used = std::numeric_limits<T>::digits == 64 && sizeof(T) > 10 ? 10 : sizeof(T);
  std::memcpy(into, &value, used);
  std::memset(into + used, 0, sizeof(T) - used);
}

template <class T>
void store(std::byte* into, Complex<T> value) {
  store(into, value.real);
  store(into + sizeof(T), value.imaginary);
}

template <class T>
void store(std::byte* into, Placed<T> pair) {
  std::memset(into, 0, sizeof pair);
  store(into, pair.value);
  store(into + sizeof(T), pair.place);
}

template <Operator op>
long double fold(long double a, long double b) {
  if constexpr (op == Operator::sum) return a + b;
  if constexpr (op == Operator::prod) return a * b;
  return a != a || (op == Operator::min ? a < b : a > b) ? a : b;
}

template <Operator op, class T>
Complex<T> fold(Complex<T> a, Complex<T> b) {
  if constexpr (op == Operator::prod) {
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  }
  return !a.is_nan() && (b.is_nan() || (op == Operator::min ? b < a : a < b)) ? b : a;
}

// NaN wins, as in `min` and `max`, and of equal values the one with the lower place.
template <Operator op, class T>
Placed<T> fold(Placed<T> a, Placed<T> b) {
  const auto beats = [](T x, T y) {
    return (x != x && y == y) || (op == Operator::minloc ? x < y : x > y);
  };
  return beats(b.value, a.value) || (!beats(a.value, b.value) && b.place < a.place) ? b : a;
}

template <class Element, Operator op>
void reduce_each(const Reduction& job) {
  constexpr bool has_long_double = alignof(Element) > alignof(double);
  [[maybe_unused]] const std::conditional_t<has_long_double, DefaultLongDoubleMode,
                                            DefaultFloatMode> mode;
  for (size_t at = 0; at < job.bytes; at += sizeof(Element)) {
    auto total = read<Element>(job.sources[0] + at);
    for (size_t operand = 1; operand < job.operands; ++operand) {
      total = fold<op>(total, read<Element>(job.sources[operand] + at));
    }
    if constexpr (op == Operator::sum) {
      if (job.divisor > 1) total /= job.divisor;
    }
    store(job.into + at, total);
    if (job.also != nullptr) store(job.also + at, total);
  }
}

// The product, the minimum and the maximum.
template <class Element>
Reducer for_elements(Operator op) {
  switch (op) {
    case Operator::prod: return reduce_each<Element, Operator::prod>;
    case Operator::min: return reduce_each<Element, Operator::min>;
    case Operator::max: return reduce_each<Element, Operator::max>;
    default: return nullptr;
  }
}

inline Reducer for_long_doubles(Operator op) {
  return op == Operator::sum || op == Operator::avg ? reduce_each<long double, Operator::sum>
                                                    : for_elements<long double>(op);
}

template <class T>
Reducer for_placed(Operator op) {
  switch (op) {
    case Operator::minloc: return reduce_each<Placed<T>, Operator::minloc>;
    case Operator::maxloc: return reduce_each<Placed<T>, Operator::maxloc>;
    default: return nullptr;
  }
}

}  // namespace
}  // namespace plait
