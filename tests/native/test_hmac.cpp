#include <string_view>

#include "bytes.hpp"
#include "check.hpp"
#include "control/hmac.hpp"

namespace plait::testing {
namespace {

// HMAC pads a short key with zeros, so padding it to a digest's length changes nothing.
Digest from_hex(const std::string& text) {
  Digest digest{};
  for (size_t i = 0; i < text.size() / 2; ++i) {
    digest.at(i) = static_cast<std::byte>(std::stoi(text.substr(2 * i, 2), nullptr, 16));
  }
  return digest;
}

bool gives(const std::string& key, std::string_view message, const std::string& expected) {
  return hmac(from_hex(key), std::as_bytes(std::span(message))) == from_hex(expected);
}

TEST(hmac_gives_the_results_of_rfc_4231) {
  CHECK(gives("0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b0b", "Hi There",
              "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7"));
  CHECK(gives("4a656665", "what do ya want for nothing?",
              "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"));
  CHECK(gives(std::string(40, 'a'), std::string(50, '\xdd'),
              "773ea91e36800e46854db8ebd09181a72959098b3ef8c122d9635514ced565fe"));
  CHECK(gives("0102030405060708090a0b0c0d0e0f10111213141516171819", std::string(50, '\xcd'),
              "82558a389a443c0ea4cc819899f2083a85f0faa3e578f8077a2e3ff46729665b"));
  // Cases 6 and 7 have a key of 131 bytes, which HMAC first replaces by this, its SHA-256.
  const std::string hashed = "45ad4b37c6e2fc0a2cfcc1b5da524132ec707615c2cae1dbbc43c97aa521db81";
  CHECK(gives(hashed, "Test Using Larger Than Block-Size Key - Hash Key First",
              "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54"));
  CHECK(gives(hashed,
              "This is a test using a larger than block-size key and a larger than block-size "
              "data. The key needs to be hashed before being used by the HMAC algorithm.",
              "9b09ffa71b942fcb27635fbcd5b0e944bfdc63644f0713938a7f51535c3a35e2"));
}

// Python's hmac module gives this for: key = hmac(key, bytes(range(n))) for n in range(200).
TEST(hmac_pads_messages_of_every_length) {
  Digest key{};
  Bytes message;
  while (message.size() < 200) {
    key = hmac(key, message);
    message.push_back(static_cast<std::byte>(message.size()));
  }
  CHECK(key == from_hex("0ab5c1bac5f8077f292eb5f6f3d3524d2c9ae2e0c49b9c61d6f5dbd62fb5675e"));
}

TEST(digests_that_differ_in_any_bit_are_told_apart) {
  const Digest digest = hmac({}, {});
  CHECK(same_digest(digest, digest));
  for (size_t bit = 0; bit < 8 * digest.size(); ++bit) {
    Digest other = digest;
    other[bit / 8] ^= std::byte{1} << bit % 8;
    CHECK(!same_digest(digest, other));
  }
}

}  // namespace
}  // namespace plait::testing
