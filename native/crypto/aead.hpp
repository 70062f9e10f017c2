// AES-128-GCM, for messages that travel outside a TLS session.
#pragma once

#include <memory>
#include <span>

#include "crypto/key.hpp"
#include "crypto/openssl.hpp"

namespace plait {

class Aead {
 public:
  static constexpr size_t tag_bytes = 16;
  using Nonce = std::array<std::byte, 12>;

  // Each `context` gives a key of its own, under which no nonce may be sealed twice.
  Aead(const Key& key, std::span<const std::byte> context);

  // Writes the ciphertext and then the tag, which also covers `header`.
  void seal(const Nonce& nonce, std::span<const std::byte> header,
            std::span<const std::byte> plaintext, std::byte* sealed);
  // If it returns false, what it has written means nothing.
  [[nodiscard]] bool open(const Nonce& nonce, std::span<const std::byte> header,
                          std::span<const std::byte> sealed, std::byte* plaintext);

 private:
  bool run(bool encrypts, const Nonce& nonce, std::span<const std::byte> header,
           std::span<const std::byte> from, std::byte* to);

  const openssl::Library* library_;
  std::unique_ptr<openssl::CipherContext, void (*)(openssl::CipherContext*)> cipher_;
};

}  // namespace plait
