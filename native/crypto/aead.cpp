#include "crypto/aead.hpp"

#include <climits>

namespace plait {

Aead::Aead(const Key& key, std::span<const std::byte> context)
    : library_(&openssl::library()),
      cipher_(library_->EVP_CIPHER_CTX_new(), library_->EVP_CIPHER_CTX_free) {
  Key derived;
  openssl::require(
      cipher_ &&
          library_->HMAC(library_->EVP_sha256(), key.data(), sizeof key, context.data(),
                         context.size(), derived.data(), nullptr) != nullptr &&
          library_->EVP_CipherInit_ex(cipher_.get(), library_->EVP_aes_128_gcm(), nullptr,
                                      derived.data(), nullptr, 1) == 1,
      "set up AES-128-GCM");
}

bool Aead::run(bool encrypts, const Nonce& nonce, std::span<const std::byte> header,
               std::span<const std::byte> from, std::byte* to) {
  const auto update = [&](std::span<const std::byte> input, std::byte* output) {
    int written = 0;
    return input.empty() ||
           library_->EVP_CipherUpdate(cipher_.get(), output, &written, input.data(),
                                      static_cast<int>(input.size())) == 1;
  };
  return from.size() <= INT_MAX &&
         library_->EVP_CipherInit_ex(cipher_.get(), nullptr, nullptr, nullptr, nonce.data(),
                                     encrypts ? 1 : 0) == 1 &&
         update(header, nullptr) && update(from, to);
}

void Aead::seal(const Nonce& nonce, std::span<const std::byte> header,
                std::span<const std::byte> plaintext, std::byte* sealed) {
  std::byte* tag = sealed + plaintext.size();
  int written = 0;
  openssl::require(run(true, nonce, header, plaintext, sealed) &&
                       library_->EVP_CipherFinal_ex(cipher_.get(), tag, &written) == 1 &&
                       library_->EVP_CIPHER_CTX_ctrl(cipher_.get(), openssl::evp_ctrl_aead_get_tag,
                                                     tag_bytes, tag) == 1,
                   "encrypt");
}

bool Aead::open(const Nonce& nonce, std::span<const std::byte> header,
                std::span<const std::byte> sealed, std::byte* plaintext) {
  if (sealed.size() < tag_bytes) return false;
  const auto ciphertext = sealed.first(sealed.size() - tag_bytes);
  auto* tag = const_cast<std::byte*>(sealed.last(tag_bytes).data());
  int written = 0;
  const bool is_genuine =
      run(false, nonce, header, ciphertext, plaintext) &&
      library_->EVP_CIPHER_CTX_ctrl(cipher_.get(), openssl::evp_ctrl_aead_set_tag, tag_bytes,
                                    tag) == 1 &&
      library_->EVP_CipherFinal_ex(cipher_.get(), plaintext + ciphertext.size(), &written) == 1;
  if (!is_genuine) library_->ERR_clear_error();
  return is_genuine;
}

}  // namespace plait
