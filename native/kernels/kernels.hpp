// The loops that touch every byte, compiled once for each vector width and chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace plait {

enum class Scalar : uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  float128,  // long double, as NumPy names it
  complex64,
  complex128,
  complex256,
  // A value and then an int64 for its place, padded to twice the value's size.
  placed_int64,
  placed_uint64,
  placed_float64,
  placed_float128,
  opaque,  // can be moved but not reduced
};

enum class Operator : uint8_t {
  sum,
  prod,
  min,
  max,
  avg,
  band,
  bor,
  bxor,
  land,
  lor,
  lxor,
  minloc,
  maxloc,
  adasum,
  ring_adasum,
  sum_adasum,
  avg_adasum
};

// Combines the sources from left to right. Half precision is widened to float32 and rounded once.
// No pointer need be aligned, and a destination may be one of the sources.
struct Reduction {
  const std::byte* const* sources;
  size_t operands;
  std::byte* into;
  std::byte* also;  // a second destination, or null
  size_t bytes;
  uint32_t divisor;
  bool non_temporal = false;  // `into` is not to be read soon, and is none of the sources
};

using Reducer = void (*)(const Reduction&);

// Two vectors of Adasum, or parts of them. No pointer need be aligned.
struct Pairing {
  const std::byte* first;
  const std::byte* second;
  size_t bytes;

  [[nodiscard]] Pairing part(size_t begin, size_t end) const {
    return {first + begin, second + begin, end - begin};
  }
};

struct Products {
  double both = 0;
  double first = 0;
  double second = 0;

  Products operator+(const Products& other) const {
    return {both + other.both, first + other.first, second + other.second};
  }
};

struct Weights {
  double first = 1;
  double second = 1;
};

struct Adasum {
  // Adds to the dot products, and copies `kept`, which is one of the pair, to `into`.
  void (*measure)(const Pairing&, Products&, const std::byte* kept, std::byte* into) = nullptr;
  // `into` may be either vector.
  void (*blend)(const Pairing&, Weights, std::byte* into) = nullptr;
};

enum class CopyMethod : uint8_t {
  memcpy,
  vector_loop,
  interleaved,   // four streams at once, which keeps more reads from memory in flight
  non_temporal,  // stores to the first destination bypass the cache
  interleaved_non_temporal,
};

constexpr bool is_non_temporal(CopyMethod how) {
  return how == CopyMethod::non_temporal || how == CopyMethod::interleaved_non_temporal;
}

struct Kernels {
  const char* name;
  // Null where the operator is not defined for the type.
  Reducer (*reducer)(Scalar, Operator);
  // Its functions are null unless the type is a real floating-point one.
  Adasum (*adasum)(Scalar);
  // Copies to `into` and, unless null, to `also`.
  void (*copy)(std::byte* into, std::byte* also, const std::byte* from, size_t bytes,
               CopyMethod how);
  // Convert `count` elements to float32, and back.
  void (*widen_float16)(std::byte* into, const std::byte* from, size_t count);
  void (*narrow_float16)(std::byte* into, const std::byte* from, size_t count);
};

// Those that this processor can run, fastest first.
std::span<const Kernels* const> supported_kernels();

// Copies data that is in a cache, or is about to be read.
void copy_cached(std::byte* into, const std::byte* from, size_t bytes);

}  // namespace plait
