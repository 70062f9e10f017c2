// Adasum's kernels at every vector width, against plain loops.
#include <cmath>
#include <cstring>

#include "bytes.hpp"
#include "check.hpp"
#include "kernels/kernels.hpp"

namespace plait::testing {
namespace {

// Small whole numbers and halves, which every type holds and every order adds up exactly.
Bytes encoded(Scalar scalar, const std::vector<double>& values) {
  Bytes bytes;
  const auto append = [&](auto value) {
    bytes.resize(bytes.size() + sizeof value);
    std::memcpy(&bytes[bytes.size() - sizeof value], &value, sizeof value);
  };
  for (const double value : values) {
    const auto bits = __builtin_bit_cast(uint32_t, static_cast<float>(value));
    const uint32_t half = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112U << 23)) >> 13;
    if (scalar == Scalar::float64) append(value);
    if (scalar == Scalar::float32) append(bits);
    if (scalar == Scalar::bfloat16) append(static_cast<uint16_t>(bits >> 16));
    if (scalar == Scalar::float16) append(static_cast<uint16_t>(value == 0 ? 0 : half));
  }
  return bytes;
}

void check_adasum(const Kernels& kernels, Scalar scalar, size_t count) {
  current_case = std::string(kernels.name) + ", " + std::to_string(count) + " elements";
  std::vector<double> a;
  std::vector<double> b;
  std::vector<double> blended;
  Products expected{1, 2, 3};
  for (size_t i = 0; i < count; ++i) {
    const double x = a.emplace_back(static_cast<double>(i * 7 % 11) - 4);
    const double y = b.emplace_back(static_cast<double>(i * 5 % 13) + 1);
    expected = {expected.both + x * y, expected.first + x * x, expected.second + y * y};
    blended.push_back(0.5 * x + 3 * y);
  }
  Bytes first = encoded(scalar, a);
  const Bytes second = encoded(scalar, b);
  Bytes kept(second.size());
  const Pairing pair{first.data(), second.data(), first.size()};
  Products products{1, 2, 3};
  kernels.adasum(scalar).measure(pair, products, second.data(), kept.data());
  CHECK(products.both == expected.both && products.first == expected.first &&
        products.second == expected.second && kept == second);
  kernels.adasum(scalar).blend(pair, {0.5, 3}, first.data());
  CHECK(first == encoded(scalar, blended));
}

TEST(kernels_measure_and_blend) {
  for (const Kernels* kernels : supported_kernels()) {
    CHECK(kernels->adasum(Scalar::int32).measure == nullptr);
    for (const Scalar scalar :
         {Scalar::float16, Scalar::bfloat16, Scalar::float32, Scalar::float64}) {
      for (size_t count = 0; count < 70; ++count) check_adasum(*kernels, scalar, count);
    }
  }
}

}  // namespace
}  // namespace plait::testing
