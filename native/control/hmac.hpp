// HMAC-SHA-256 (RFC 2104, FIPS 180-4). It is here so that the build needs no system library.
#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace plait {

using Digest = std::array<std::byte, 32>;

Digest hmac(const Digest& key, std::span<const std::byte> message);

// Takes the same time wherever the two differ.
bool same_digest(const Digest& a, const Digest& b);

}  // namespace plait
