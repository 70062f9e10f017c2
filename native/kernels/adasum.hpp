// Adasum's two passes over a pair of vectors, in float64. Compiled as elements.hpp is.
#pragma once

#include "kernels/elements.hpp"
#include "kernels/float_mode.hpp"
#include "kernels/kernels.hpp"

namespace plait {
namespace {  // NOLINT(cert-dcl59-cpp,misc-anonymous-namespace-in-header)

// As many elements as a vector has floats, which is what Float16 converts quickly.
constexpr size_t adasum_width = vector_bytes / sizeof(float);

// N elements, in two vectors that each fit a register: compilers spill one that does not.
template <size_t N>
struct Doubles {
  static constexpr size_t half = (N + 1) / 2;
  using Half = Vector<double, half>;
  Half low;
  Half high;  // zero if N is 1
};

template <class Type, size_t N>
Doubles<N> load_doubles(const std::byte* from) {
  if constexpr (sizeof(typename Type::Stored) < sizeof(typename Type::Wide)) {
    const auto wide = Type::template widen<N>(read<Vector<typename Type::Stored, N>>(from));
    return load_doubles<Plain<float>, N>(reinterpret_cast<const std::byte*>(&wide));
  } else {
    using Half = typename Doubles<N>::Half;
    using Part = Vector<typename Type::Wide, Doubles<N>::half>;
    const auto convert = [](Part part) {
#ifdef __AVX512F__
      // GCC would convert each quarter apart.
      if constexpr (sizeof(Part) == 32) return Half(_mm512_maskz_cvtps_pd(0xff, part));
#elif defined(__AVX2__)
      if constexpr (sizeof(Part) == 16) return Half(_mm256_cvtps_pd(part));
#endif
      return __builtin_convertvector(part, Half);
    };
    Doubles<N> values{};
    values.low = convert(read<Part>(from));
    if constexpr (N > 1) values.high = convert(read<Part>(from + sizeof(Part)));
    return values;
  }
}

template <class Type, size_t N>
void store_doubles(std::byte* into, Doubles<N> values) {
  if constexpr (sizeof(typename Type::Stored) < sizeof(typename Type::Wide)) {
    Vector<float, N> wide;
    store_doubles<Plain<float>>(reinterpret_cast<std::byte*>(&wide), values);
    write(into, Type::template narrow<N>(wide));
  } else {
    using Part = Vector<typename Type::Wide, Doubles<N>::half>;
    write(into, __builtin_convertvector(values.low, Part));
    if constexpr (N > 1) write(into + sizeof(Part), __builtin_convertvector(values.high, Part));
  }
}

// These loops have so many instructions that few of their reads would be under way at once.
inline void read_ahead(const Pairing& pair, size_t at) {
  constexpr size_t ahead = 768;
  __builtin_prefetch(pair.first + at + ahead);
  __builtin_prefetch(pair.second + at + ahead);
}

template <class Type, size_t N>
size_t measure_from(const Pairing pair, size_t at, Products& products, const std::byte* kept,
                    std::byte* into) {
  using Values = Doubles<N>;
  constexpr size_t stride = N * sizeof(typename Type::Stored);
  typename Values::Half ab{};
  typename Values::Half aa{};
  typename Values::Half bb{};
  for (; at + stride <= pair.bytes; at += stride) {
    read_ahead(pair, at);
    const Values a = load_doubles<Type, N>(pair.first + at);
    const Values b = load_doubles<Type, N>(pair.second + at);
    std::memcpy(into + at, kept + at, stride);
    ab += a.low * b.low + a.high * b.high;
    aa += a.low * a.low + a.high * a.high;
    bb += b.low * b.low + b.high * b.high;
  }
  for (size_t i = 0; i < Values::half; ++i) {
    products.both += ab[i];
    products.first += aa[i];
    products.second += bb[i];
  }
  return at;
}

template <class Type>
void measure(const Pairing& pair, Products& products, const std::byte* kept, std::byte* into) {
  const DefaultFloatMode mode;
  const size_t rest = measure_from<Type, adasum_width>(pair, 0, products, kept, into);
  measure_from<Type, 1>(pair, rest, products, kept, into);
}

template <class Type, size_t N>
size_t blend_from(const Pairing pair, size_t at, const Weights weights, std::byte* into) {
  using Values = Doubles<N>;
  constexpr size_t stride = N * sizeof(typename Type::Stored);
  for (; at + stride <= pair.bytes; at += stride) {
    read_ahead(pair, at);
    const Values a = load_doubles<Type, N>(pair.first + at);
    const Values b = load_doubles<Type, N>(pair.second + at);
    Values sum;
    sum.low = a.low * weights.first + b.low * weights.second;
    sum.high = a.high * weights.first + b.high * weights.second;
    store_doubles<Type>(into + at, sum);
  }
  return at;
}

template <class Type>
void blend(const Pairing& pair, Weights weights, std::byte* into) {
  const DefaultFloatMode mode;
  blend_from<Type, 1>(pair, blend_from<Type, adasum_width>(pair, 0, weights, into), weights, into);
}

inline Adasum adasum(Scalar scalar) {
  switch (scalar) {
    case Scalar::float16: return {measure<Float16>, blend<Float16>};
    case Scalar::bfloat16: return {measure<BFloat16>, blend<BFloat16>};
    case Scalar::float32: return {measure<Plain<float>>, blend<Plain<float>>};
    case Scalar::float64: return {measure<Plain<double>>, blend<Plain<double>>};
    default: return {};
  }
}

}  // namespace
}  // namespace plait
