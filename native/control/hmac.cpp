#include "control/hmac.hpp"

#include <bit>
#include <cstdint>
#include <vector>

namespace plait {
namespace {

constexpr size_t block_bytes = 64;

// The standard's constants: the first 32 fractional bits of a root of each of the first primes.
template <size_t Count>
constexpr std::array<uint32_t, Count> roots_of_primes(int degree) {
  std::array<uint32_t, Count> fractions{};
  unsigned prime = 1;
  for (uint32_t& fraction : fractions) {
    for (unsigned factor = 0; factor != prime;) {
      ++prime;
      for (factor = 2; prime % factor != 0;) ++factor;
    }
    uint64_t root = 0;
    for (uint64_t bit = uint64_t{1} << 35; bit != 0; bit >>= 1) {
      __uint128_t power = 1;
      for (int i = 0; i < degree; ++i) power *= root | bit;
      if (power <= __uint128_t{prime} << (32 * degree)) root |= bit;
    }
    fraction = static_cast<uint32_t>(root);
  }
  return fractions;
}

using HashState = std::array<uint32_t, 8>;
constexpr HashState initial_state = roots_of_primes<8>(2);
constexpr auto round_constants = roots_of_primes<64>(3);

void compress(HashState& state, const std::byte* block) {
  using std::rotr;
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < block_bytes; ++i) {
    words[i / 4] = words[i / 4] << 8 | std::to_integer<uint32_t>(block[i]);
  }
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t far = words[i - 15];
    const uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  HashState next = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const uint32_t left = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                          round_constants[i] + words[i];
    const uint32_t right = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {left + right, a, b, c, d + left, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

// SHA-256 of the padded key followed by the message.
Digest keyed_hash(const Digest& key, std::byte pad, std::span<const std::byte> message) {
  std::vector<std::byte> bytes(block_bytes, pad);
  for (size_t i = 0; i < key.size(); ++i) bytes[i] ^= key[i];
  bytes.insert(bytes.end(), message.begin(), message.end());
  const uint64_t bits = bytes.size() * 8;
  bytes.push_back(std::byte{0x80});
  while ((bytes.size() + sizeof bits) % block_bytes != 0) bytes.push_back(std::byte{0});
  for (int shift = 56; shift >= 0; shift -= 8)
    bytes.push_back(static_cast<std::byte>(bits >> shift));

  HashState state = initial_state;
  for (size_t at = 0; at < bytes.size(); at += block_bytes) compress(state, &bytes[at]);
  Digest digest;
  for (size_t i = 0; i < digest.size(); ++i) {
    digest[i] = static_cast<std::byte>(state[i / 4] >> (24 - 8 * (i % 4)));
  }
  return digest;
}

}  // namespace

Digest hmac(const Digest& key, std::span<const std::byte> message) {
  return keyed_hash(key, std::byte{0x5c}, keyed_hash(key, std::byte{0x36}, message));
}

bool same_digest(const Digest& a, const Digest& b) {
  volatile std::byte difference{};
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == std::byte{};
}

}  // namespace plait
