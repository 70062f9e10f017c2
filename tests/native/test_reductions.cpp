// Every kernel set that this processor can run, against arithmetic on one element at a time.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <tuple>

#include "bytes.hpp"
#include "check.hpp"
#include "engine/core/call.hpp"

namespace plait::testing {
namespace {

// A format says how to read and write one element.
template <class T>
struct Native {
  using Value = T;
  static constexpr size_t bytes = sizeof(T);
  static T load(const std::byte* from) {
    T value;
    std::memcpy(&value, from, bytes);
    return value;
  }
  static void store(std::byte* into, T value) { std::memcpy(into, &value, bytes); }
};

struct Flag {
  using Value = bool;
  static constexpr size_t bytes = 1;
  static bool load(const std::byte* from) { return *from != std::byte{0}; }
  static void store(std::byte* into, bool value) { *into = static_cast<std::byte>(value); }
};

// From the definition of the format, with none of the kernels' tricks on bits.
template <int FractionBits>
struct Half {
  using Value = float;
  static constexpr size_t bytes = 2;
  static constexpr int one = 1 << FractionBits;
  static constexpr int infinity = 0x8000 - one;
  static constexpr int least_exponent = 1 - (infinity / one / 2);

  static float load(const std::byte* from) {
    const int bits = Native<uint16_t>::load(from);
    const int magnitude = bits & 0x7fff;
    if (magnitude > infinity) return NAN;
    const int binade = std::max(magnitude / one - 1, 0);
    const float value = magnitude == infinity
                            ? INFINITY
                            : std::ldexp(static_cast<float>(magnitude - binade * one),
                                         binade + least_exponent - FractionBits);
    return bits == magnitude ? value : -value;
  }

  static void store(std::byte* into, float value) {
    int bits = std::isnan(value) ? 0x7fff : infinity;
    if (std::isfinite(value)) {
      const int exponent = std::max(std::ilogb(value), least_exponent);
      const double units =
          std::nearbyint(std::ldexp(double{std::abs(value)}, FractionBits - exponent));
      bits = std::min((exponent - least_exponent) * one + static_cast<int>(units), infinity);
    }
    Native<uint16_t>::store(into, bits | (std::signbit(value) ? 0x8000 : 0));
  }
};

template <class T>
struct Pair {
  T real, imaginary;
};

template <class T>
bool is_nan(T value) {
  if constexpr (std::is_class_v<T>) {
    return std::isnan(value.real) || std::isnan(value.imaginary);
  } else {
    return std::is_floating_point_v<T> && std::isnan(static_cast<double>(value));
  }
}

template <class T>
bool is_defined(Operator op) {
  return std::is_integral_v<T> ? op != Operator::avg && op < Operator::minloc : op <= Operator::avg;
}

template <class T>
T combine(Operator op, T a, T b) {
  if (op == Operator::min || op == Operator::max) {
    if (is_nan(a) || is_nan(b)) return is_nan(a) ? a : b;
    if constexpr (std::is_class_v<T>) {
      const bool less = std::tie(a.real, a.imaginary) < std::tie(b.real, b.imaginary);
      return less == (op == Operator::min) ? a : b;
    } else {
      return (op == Operator::min ? a < b : a > b) ? a : b;
    }
  }
  if constexpr (std::is_class_v<T>) {
    if (op != Operator::prod) return {a.real + b.real, a.imaginary + b.imaginary};
    return {a.real * b.real - a.imaginary * b.imaginary,
            a.real * b.imaginary + a.imaginary * b.real};
  } else if constexpr (std::is_floating_point_v<T>) {
    return op == Operator::prod ? a * b : a + b;
  } else {
    const auto x = static_cast<uint64_t>(a);
    const auto y = static_cast<uint64_t>(b);
    switch (op) {
      case Operator::sum: return static_cast<T>(x + y);
      case Operator::prod: return static_cast<T>(x * y);
      case Operator::band: return static_cast<T>(x & y);
      case Operator::bor: return static_cast<T>(x | y);
      case Operator::land: return static_cast<T>(x != 0 && y != 0);
      case Operator::lor: return static_cast<T>(x != 0 || y != 0);
      case Operator::lxor: return static_cast<T>((x != 0) != (y != 0));
      default: return static_cast<T>(x ^ y);
    }
  }
}

template <class T>
T divide(T value, uint32_t divisor) {
  if constexpr (std::is_class_v<T>) {
    return {divide(value.real, divisor), divide(value.imaginary, divisor)};
  } else if constexpr (std::is_floating_point_v<T>) {
    return value / static_cast<T>(divisor);
  } else {
    return value;
  }
}

// Any two NaNs are alike; otherwise the bits must agree.
template <class Format>
bool alike(const std::byte* a, const std::byte* b) {
  return std::memcmp(a, b, Format::bytes) == 0 ||
         (is_nan(Format::load(a)) && is_nan(Format::load(b)));
}

// Every buffer starts `skew` bytes in, and ends where its allocation does, but for a guard byte.
template <class Format>
void compare(Scalar scalar, Operator op, const std::vector<Bytes>& inputs, size_t skew) {
  const size_t bytes = inputs[0].size() - skew;
  const auto divisor = static_cast<uint32_t>(op == Operator::avg ? inputs.size() : 1);
  Bytes expected(bytes);
  for (size_t at = 0; at < bytes; at += Format::bytes) {
    auto value = Format::load(&inputs[0][skew + at]);
    if (op >= Operator::land) value = combine(Operator::lor, value, value);
    for (size_t i = 1; i < inputs.size(); ++i) {
      value = combine(op, value, Format::load(&inputs[i][skew + at]));
    }
    Format::store(&expected[at], divide(value, divisor));
  }
  for (const Kernels* kernels : supported_kernels()) {
    current_case = std::string(kernels->name) + " " +
                   std::string(scalar_names[static_cast<size_t>(scalar)]) + " " +
                   std::string(operator_names[static_cast<size_t>(op)]) + " of " +
                   std::to_string(inputs.size()) + " times " + std::to_string(bytes) + " bytes";
    constexpr std::byte guard{0xa5};
    Bytes in_place = inputs.back();
    in_place.push_back(guard);
    Bytes second(in_place.size(), guard);
    std::vector<const std::byte*> sources;
    for (const Bytes& input : inputs) sources.push_back(input.data() + skew);
    sources.back() = &in_place[skew];
    std::byte* also = skew > 0 ? &second[skew] : nullptr;
    kernels->reducer(scalar,
                     op)({sources.data(), sources.size(), &in_place[skew], also, bytes, divisor});
    for (size_t at = 0; at < bytes; at += Format::bytes) {
      CHECK(alike<Format>(&in_place[skew + at], &expected[at]));
    }
    CHECK(in_place.back() == guard && second.back() == guard);
    if (also != nullptr) {
      CHECK(std::memcmp(also, &in_place[skew], bytes) == 0 && second[skew - 1] == guard);
    }
    Bytes streamed(in_place.size(), guard);
    sources.back() = inputs.back().data() + skew;
    kernels->reducer(scalar, op)(
        {sources.data(), sources.size(), &streamed[skew], nullptr, bytes, divisor, true});
    CHECK(std::memcmp(&streamed[skew], &in_place[skew], bytes + 1) == 0);
  }
}

// Random bits alone would seldom give a false flag, a tie, or two floats of like magnitude.
template <class Format>
Bytes operand(size_t count, size_t skew, std::mt19937& random) {
  using Value = typename Format::Value;
  Bytes bytes = random_bytes(skew + count * Format::bytes, random);
  const auto modest = [&] { return std::normal_distribution<float>()(random); };
  constexpr std::array special{0.0F, -0.0F, 1.0F, INFINITY, -INFINITY, NAN};
  for (size_t at = skew; at < bytes.size(); at += Format::bytes) {
    if (random() % 3 == 0) continue;
    const float number = random() % 8 == 0 ? special[random() % special.size()] : modest();
    if constexpr (std::is_class_v<Value>) {
      Format::store(&bytes[at], {random() % 2 == 0 ? 1 : number, modest()});
    } else if constexpr (std::is_floating_point_v<Value>) {
      Format::store(&bytes[at], number);
    } else if (number < 0) {
      Format::store(&bytes[at], 0);
    }
  }
  return bytes;
}

template <class Format>
void check_every_operator(Scalar scalar) {
  std::mt19937 random(static_cast<unsigned>(scalar));
  for (size_t number = 0; number < static_cast<size_t>(Operator::adasum); ++number) {
    const auto op = static_cast<Operator>(number);
    const bool defined = is_defined<typename Format::Value>(op);
    for (const Kernels* kernels : supported_kernels()) {
      CHECK((kernels->reducer(scalar, op) != nullptr) == defined);
    }
    if (!defined) continue;
    for (const size_t count : {0, 1, 3, 15, 16, 17, 63, 64, 65, 255, 256, 599}) {
      for (const size_t operands : {1, 2, 3, 5}) {
        const size_t skew = random() % 2 * (random() % 64);
        std::vector<Bytes> inputs(operands);
        for (Bytes& input : inputs) input = operand<Format>(count, skew, random);
        compare<Format>(scalar, op, inputs, skew);
      }
    }
  }
}

template <class Format>
void check_every_half(Scalar scalar) {
  std::mt19937 random(1);
  Bytes every(2 * 0x10000);
  Bytes next(every.size());
  for (size_t bits = 0; bits < 0x10000; ++bits) {
    Native<uint16_t>::store(&every[2 * bits], bits);
    Native<uint16_t>::store(&next[2 * bits], bits + 1);
  }
  compare<Format>(scalar, Operator::sum, {every}, 0);
  compare<Format>(scalar, Operator::avg, {every, next}, 0);  // each is a tie
  compare<Format>(scalar, Operator::prod, {every, random_bytes(every.size(), random)}, 0);
}

TEST(kernels_reduce_integers) {
  check_every_operator<Flag>(Scalar::boolean);
  check_every_operator<Native<int8_t>>(Scalar::int8);
  check_every_operator<Native<int16_t>>(Scalar::int16);
  check_every_operator<Native<int32_t>>(Scalar::int32);
  check_every_operator<Native<int64_t>>(Scalar::int64);
  check_every_operator<Native<uint8_t>>(Scalar::uint8);
  check_every_operator<Native<uint16_t>>(Scalar::uint16);
  check_every_operator<Native<uint32_t>>(Scalar::uint32);
  check_every_operator<Native<uint64_t>>(Scalar::uint64);
}

TEST(kernels_reduce_floats) {
  check_every_operator<Half<10>>(Scalar::float16);
  check_every_operator<Half<7>>(Scalar::bfloat16);
  check_every_operator<Native<float>>(Scalar::float32);
  check_every_operator<Native<double>>(Scalar::float64);
  check_every_operator<Native<Pair<float>>>(Scalar::complex64);
  check_every_operator<Native<Pair<double>>>(Scalar::complex128);
}

template <class T>
T reduced(Scalar scalar, Operator op, T a, T b) {
  T result{};
  const std::array sources{reinterpret_cast<const std::byte*>(&a),
                           reinterpret_cast<const std::byte*>(&b)};
  supported_kernels().front()->reducer(scalar, op)(
      {sources.data(), 2, reinterpret_cast<std::byte*>(&result), nullptr, sizeof result, 1});
  return result;
}

TEST(kernels_round_long_doubles_to_nearest_in_any_mode) {
  constexpr long double step = std::numeric_limits<long double>::epsilon();
  constexpr long double next = 1 + step;
  std::fesetround(FE_UPWARD);
  const long double lost = reduced(Scalar::float128, Operator::sum, 1.0L, step / 4);
  const long double kept = reduced(Scalar::float128, Operator::sum, 1.0L, step);
  const bool has_kept_mode = std::fegetround() == FE_UPWARD;
  std::fesetround(FE_TONEAREST);
  CHECK(lost == 1 && kept == next && has_kept_mode);
}

TEST(kernels_pick_the_same_place_in_either_order) {
  struct Placed {
    double value;
    int64_t place;
  };
  const std::array<Placed, 5> best_first{{{NAN, 3}, {NAN, 4}, {-1, 9}, {0.0, 1}, {-0.0, 2}}};
  for (size_t i = 0; i < best_first.size(); ++i) {
    for (size_t j = 0; j < best_first.size(); ++j) {
      const Placed found =
          reduced(Scalar::placed_float64, Operator::minloc, best_first[i], best_first[j]);
      CHECK(found.place == best_first[std::min(i, j)].place);
    }
  }
}

TEST(kernels_round_every_half_to_nearest_even) {
  check_every_half<Half<10>>(Scalar::float16);
  check_every_half<Half<7>>(Scalar::bfloat16);
}

}  // namespace
}  // namespace plait::testing
