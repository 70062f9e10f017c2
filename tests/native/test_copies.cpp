// Each copy is compared over its whole buffer, so a write beside the range fails too.
#include <algorithm>

#include "bytes.hpp"
#include "check.hpp"
#include "kernels/kernels.hpp"
#include "kernels/short_copy.hpp"

namespace plait::testing {
namespace {

constexpr std::byte blank{0xa5};

Bytes framed(std::span<const std::byte> content, size_t offset) {
  Bytes bytes(offset + content.size() + 64, blank);
  std::ranges::copy(content, &bytes[offset]);
  return bytes;
}

void check_copy(const Kernels& kernels, CopyMethod how, std::span<const std::byte> from,
                size_t offset) {
  current_case = std::string(kernels.name) + ", mode " + std::to_string(static_cast<int>(how)) +
                 ", " + std::to_string(from.size()) + " bytes at " + std::to_string(offset);
  const Bytes expected = framed(from, offset);
  Bytes alone(expected.size(), blank);
  Bytes first = alone;
  Bytes second(from.size() + 5 + 64, blank);
  kernels.copy(&alone[offset], nullptr, from.data(), from.size(), how);
  kernels.copy(&first[offset], &second[5], from.data(), from.size(), how);
  CHECK(alone == expected && first == expected && second == framed(from, 5));
}

TEST(kernels_copy_in_every_mode_and_alignment) {
  std::mt19937 random(1);
  for (const size_t bytes :
       {0, 1, 63, 2047, 2048, 2049, 2111, 2560, 3071, 20'011, 32'768, 33'333}) {
    const Bytes source = random_bytes(bytes + 3, random);
    for (const Kernels* kernels : supported_kernels()) {
      for (const CopyMethod how :
           {CopyMethod::memcpy, CopyMethod::vector_loop, CopyMethod::interleaved,
            CopyMethod::non_temporal, CopyMethod::interleaved_non_temporal}) {
        for (size_t offset = 0; offset < 64; ++offset) {
          check_copy(*kernels, how, std::span(source).last(bytes), offset);
        }
      }
    }
  }
}

TEST(short_copies_of_every_length) {
  std::mt19937 random(1);
  for (size_t bytes = 1; bytes <= 80; ++bytes) {
    current_case = std::to_string(bytes) + " bytes";
    const Bytes source = random_bytes(bytes, random);
    Bytes target(9 + bytes + 64, blank);
    copy_short(&target[9], source.data(), bytes);
    CHECK(target == framed(source, 9));
  }
}

}  // namespace
}  // namespace plait::testing
