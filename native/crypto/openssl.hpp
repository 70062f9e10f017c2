// The part of OpenSSL that plait uses, from version 1.1.1 on.
//
// It is loaded when it is first needed. So a build needs no headers, a wheel carries no copy that
// could go stale, and a job on one host does not wait for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace plait::openssl {

struct Bio;
struct BioMethod;
struct Cipher;
struct CipherContext;
struct Digest;
struct Ssl;
struct SslContext;
struct SslMethod;

constexpr long tls_1_3 = 0x0304;
constexpr int ssl_ctrl_set_groups_list = 92;
constexpr int ssl_ctrl_set_min_proto_version = 123;
constexpr int ssl_ctrl_set_max_proto_version = 124;
constexpr uint64_t ssl_op_allow_no_dhe_kex = uint64_t{1} << 10;
constexpr uint64_t ssl_op_enable_middlebox_compat = uint64_t{1} << 20;
constexpr int ssl_verify_peer = 1;
constexpr int ssl_key_update_not_requested = 0;
constexpr int bio_type_source_sink = 0x0400;
constexpr int bio_ctrl_flush = 11;
constexpr int bio_flags_retry_read = 0x01 | 0x08;
constexpr int evp_ctrl_aead_get_tag = 0x10;
constexpr int evp_ctrl_aead_set_tag = 0x11;
constexpr uint64_t init_no_atexit = 0x0008'0000;

using ClientKeyCallback = unsigned (*)(Ssl*, const char* hint, char* identity,
                                       unsigned max_identity, std::byte* key, unsigned max_key);
using ServerKeyCallback = unsigned (*)(Ssl*, const char* identity, std::byte* key,
                                       unsigned max_key);
using PaddingCallback = size_t (*)(Ssl*, int type, size_t bytes, void* argument);

// Each function's name, result and parameters.
#define PLAIT_OPENSSL_FUNCTIONS(F)                                                            \
  F(OPENSSL_init_ssl, int, uint64_t, const void*)                                             \
  F(OpenSSL_version, const char*, int)                                                        \
  F(ERR_clear_error, void)                                                                    \
  F(TLS_method, const SslMethod*)                                                             \
  F(SSL_CTX_new, SslContext*, const SslMethod*)                                               \
  F(SSL_CTX_ctrl, long, SslContext*, int, long, void*)                                        \
  F(SSL_CTX_clear_options, uint64_t, SslContext*, uint64_t)                                   \
  F(SSL_CTX_set_ciphersuites, int, SslContext*, const char*)                                  \
  F(SSL_CTX_set_num_tickets, int, SslContext*, size_t)                                        \
  F(SSL_CTX_set_psk_client_callback, void, SslContext*, ClientKeyCallback)                    \
  F(SSL_CTX_set_psk_server_callback, void, SslContext*, ServerKeyCallback)                    \
  F(SSL_CTX_set_record_padding_callback, void, SslContext*, PaddingCallback)                  \
  F(SSL_set_verify, void, Ssl*, int, void*)                                                   \
  F(SSL_new, Ssl*, SslContext*)                                                               \
  F(SSL_ctrl, long, Ssl*, int, long, const void*)                                             \
  F(SSL_free, void, Ssl*)                                                                     \
  F(SSL_set_bio, void, Ssl*, Bio*, Bio*)                                                      \
  F(SSL_get_rbio, Bio*, const Ssl*)                                                           \
  F(SSL_set_connect_state, void, Ssl*)                                                        \
  F(SSL_set_accept_state, void, Ssl*)                                                         \
  F(SSL_do_handshake, int, Ssl*)                                                              \
  F(SSL_session_reused, int, const Ssl*)                                                      \
  F(SSL_key_update, int, Ssl*, int)                                                           \
  F(SSL_read_ex, int, Ssl*, void*, size_t, size_t*)                                           \
  F(SSL_write_ex, int, Ssl*, const void*, size_t, size_t*)                                    \
  F(BIO_meth_new, BioMethod*, int, const char*)                                               \
  F(BIO_meth_set_read_ex, int, BioMethod*, int (*)(Bio*, std::byte*, size_t, size_t*))        \
  F(BIO_meth_set_write_ex, int, BioMethod*, int (*)(Bio*, const std::byte*, size_t, size_t*)) \
  F(BIO_meth_set_ctrl, int, BioMethod*, long (*)(Bio*, int, long, void*))                     \
  F(BIO_new, Bio*, const BioMethod*)                                                          \
  F(BIO_set_data, void, Bio*, void*)                                                          \
  F(BIO_get_data, void*, Bio*)                                                                \
  F(BIO_set_init, void, Bio*, int)                                                            \
  F(BIO_set_flags, void, Bio*, int)                                                           \
  F(EVP_aes_128_gcm, const Cipher*)                                                           \
  F(EVP_sha256, const Digest*)                                                                \
  F(EVP_CIPHER_CTX_new, CipherContext*)                                                       \
  F(EVP_CIPHER_CTX_free, void, CipherContext*)                                                \
  F(EVP_CIPHER_CTX_ctrl, int, CipherContext*, int, int, void*)                                \
  F(EVP_CipherInit_ex, int, CipherContext*, const Cipher*, void*, const std::byte*,           \
    const std::byte*, int)                                                                    \
  F(EVP_CipherUpdate, int, CipherContext*, std::byte*, int*, const std::byte*, int)           \
  F(EVP_CipherFinal_ex, int, CipherContext*, std::byte*, int*)                                \
  F(HMAC, std::byte*, const Digest*, const void*, int, const std::byte*, size_t, std::byte*,  \
    unsigned*)

struct Library {
#define PLAIT_DECLARE(name, Result, ...) Result (*name)(__VA_ARGS__);
  PLAIT_OPENSSL_FUNCTIONS(PLAIT_DECLARE)
#undef PLAIT_DECLARE
};

// A file that is linked with OpenSSL, to be tried before the system's library. Call it before any
// thread may call `library`.
void prefer(const std::string& path);
// Throws `std::system_error` if there is none.
const Library& library();
// The same, if a call has failed that only fails for want of memory or of an algorithm.
void require(bool has_succeeded, const char* what);

}  // namespace plait::openssl
