// One end of a TLS 1.3 connection. It knows no socket: its owner carries the records.
//
// The ends prove a pre-shared key to each other, and agree on fresh keys by Diffie-Hellman. So
// there are no certificates, and a listener learns nothing even if it knows the pre-shared key.
#pragma once

#include <exception>
#include <optional>
#include <string_view>

#include "crypto/key.hpp"
#include "crypto/openssl.hpp"
#include "system/byte_queue.hpp"

namespace plait {

class TlsSession {
 public:
  // The key of that name, if there is one.
  using KeyFinder = std::function<std::optional<Key>(std::string_view name)>;

  static constexpr size_t record_bytes = size_t{16} << 10;
  static constexpr size_t record_overhead = 5 + 1 + 16;  // the header, the type and the tag
  static constexpr size_t max_plaintext = record_bytes - record_overhead;

  enum class Use : uint8_t { privacy, proof_of_key };

  // A client. The key's name travels in the clear.
  TlsSession(std::string key_name, const Key& key, Use use = Use::privacy);
  // A server.
  explicit TlsSession(KeyFinder find_key);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;

  // Records that have come from the peer, and those that are to go there.
  ByteQueue& incoming() { return incoming_; }
  ByteQueue& outgoing() { return outgoing_; }

  // Takes the handshake as far as the incoming records allow, and returns `is_established`.
  bool shake_hands();
  // Returns how many bytes it has written. Fewer than were asked for means that no more have come.
  size_t read(std::span<std::byte> into);
  // Once it is established.
  void write(std::span<const std::byte> bytes);
  // Writes more than a record's worth that holds no data. If the last records were lost, or one's
  // length was raised, the peer then fails instead of waiting for the rest.
  void write_filler();

  [[nodiscard]] bool is_established() const { return is_established_; }
  // The peer has another key, or one of the two has read what the other did not write.
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  // For a server, empty until a client has named a key that it has.
  [[nodiscard]] const std::string& key_name() const { return key_name_; }

  // Tests lower it.
  uint64_t records_per_key = uint64_t{1} << 23;  // AES-GCM is good for 2^24.5: RFC 8446, 5.5

 private:
  struct Callbacks;

  void open();
  void update_key();
  bool check(int result);

  const openssl::Library& library_ = openssl::library();
  ByteQueue incoming_;
  ByteQueue outgoing_;
  std::string key_name_;
  KeyFinder find_key_;
  std::exception_ptr thrown_;  // in a callback
  uint64_t records_written_ = 0;
  bool is_established_ = false;
  bool has_failed_ = false;
  bool is_starved_ = false;
  bool may_hold_plaintext_ = false;
  bool fills_records_ = false;
  std::unique_ptr<openssl::Ssl, void (*)(openssl::Ssl*)> ssl_{nullptr, library_.SSL_free};
};

}  // namespace plait
