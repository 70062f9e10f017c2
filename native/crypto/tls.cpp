#include "crypto/tls.hpp"

namespace plait {

struct TlsSession::Callbacks {
  // A copy of a whole number of these is the kernel's fastest; see `WireHeader`.
  static constexpr size_t record_stride = 32;

  static TlsSession& of(openssl::Bio* bio) {
    return *static_cast<TlsSession*>(openssl::library().BIO_get_data(bio));
  }
  static TlsSession& of(const openssl::Ssl* ssl) {
    return of(openssl::library().SSL_get_rbio(ssl));
  }

  // No exception may pass through OpenSSL, so `check` throws it afterwards.
  template <class Work>
  static bool guard(TlsSession& session, const Work& work) noexcept {
    try {
      return work();
    } catch (...) {
      session.thrown_ = std::current_exception();
      return false;
    }
  }

  static int read(openssl::Bio* bio, std::byte* into, size_t bytes, size_t* count) {
    TlsSession& session = of(bio);
    *count = session.incoming_.take({into, bytes});
    session.is_starved_ = *count == 0;
    if (session.is_starved_) session.library_.BIO_set_flags(bio, openssl::bio_flags_retry_read);
    return session.is_starved_ ? 0 : 1;
  }

  static int write(openssl::Bio* bio, const std::byte* from, size_t bytes, size_t* count) {
    TlsSession& session = of(bio);
    return static_cast<int>(guard(session, [&] {
      session.outgoing_.append({from, bytes});
      *count = bytes;
      return true;
    }));
  }

  static long control(openssl::Bio* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
    return command == openssl::bio_ctrl_flush ? 1 : 0;
  }

  static unsigned give_key(TlsSession& session, const char* name, std::byte* into, unsigned room) {
    const bool is_found = guard(session, [&] {
      const std::optional<Key> key = session.find_key_(name);
      if (!key || room < sizeof(Key)) return false;
      session.key_name_ = name;
      std::ranges::copy(*key, into);
      return true;
    });
    return is_found ? sizeof(Key) : 0;
  }

  static unsigned client_key(openssl::Ssl* ssl, const char* /*hint*/, char* name, unsigned max_name,
                             std::byte* key, unsigned max_key) {
    TlsSession& session = of(ssl);
    name[session.key_name_.copy(name, max_name - 1)] = '\0';
    return give_key(session, name, key, max_key);
  }

  static unsigned server_key(openssl::Ssl* ssl, const char* name, std::byte* key,
                             unsigned max_key) {
    return give_key(of(ssl), name, key, max_key);
  }

  // `bytes` includes the byte of the type.
  static size_t padding(openssl::Ssl* ssl, int /*type*/, size_t bytes, void* /*argument*/) {
    const size_t record = bytes - 1 + record_overhead;
    return (of(ssl).fills_records_ ? record_bytes : round_up(record, record_stride)) - record;
  }

  static openssl::SslContext* make_context() {
    const openssl::Library& library = openssl::library();
    openssl::SslContext* context = library.SSL_CTX_new(library.TLS_method());
    const auto set = [&](int option, long value) {
      return library.SSL_CTX_ctrl(context, option, value, nullptr) == 1;
    };
    openssl::require(context != nullptr &&
                         set(openssl::ssl_ctrl_set_min_proto_version, openssl::tls_1_3) &&
                         set(openssl::ssl_ctrl_set_max_proto_version, openssl::tls_1_3) &&
                         library.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") == 1 &&
                         library.SSL_CTX_set_num_tickets(context, 0) == 1,
                     "set up TLS 1.3");
    library.SSL_CTX_clear_options(
        context, openssl::ssl_op_allow_no_dhe_kex | openssl::ssl_op_enable_middlebox_compat);
    library.SSL_CTX_set_psk_client_callback(context, client_key);
    library.SSL_CTX_set_psk_server_callback(context, server_key);
    library.SSL_CTX_set_record_padding_callback(context, padding);
    return context;
  }

  static openssl::BioMethod* make_method() {
    const openssl::Library& library = openssl::library();
    openssl::BioMethod* method = library.BIO_meth_new(openssl::bio_type_source_sink, "plait");
    openssl::require(method != nullptr, "make a BIO");
    library.BIO_meth_set_read_ex(method, read);
    library.BIO_meth_set_write_ex(method, write);
    library.BIO_meth_set_ctrl(method, control);
    return method;
  }
};

TlsSession::TlsSession(std::string key_name, const Key& key, Use use)
    : key_name_(std::move(key_name)), find_key_([key](std::string_view) { return key; }) {
  open();
  // No certificate is trusted, so a server cannot show one in place of the key.
  library_.SSL_set_verify(ssl_.get(), openssl::ssl_verify_peer, nullptr);
  // The system's policy chooses the curve, unless it is to hide nothing: some cost twenty times
  // more.
  if (use == Use::proof_of_key && library_.SSL_ctrl(ssl_.get(), openssl::ssl_ctrl_set_groups_list,
                                                    0, "X25519:P-256:P-384:P-521") != 1) {
    library_.ERR_clear_error();
  }
  library_.SSL_set_connect_state(ssl_.get());
  shake_hands();
}

TlsSession::TlsSession(KeyFinder find_key) : find_key_(std::move(find_key)) {
  open();
  library_.SSL_set_accept_state(ssl_.get());
}

void TlsSession::open() {
  static openssl::SslContext* const context = Callbacks::make_context();
  static const openssl::BioMethod* const method = Callbacks::make_method();
  ssl_.reset(library_.SSL_new(context));
  openssl::Bio* bio = ssl_ ? library_.BIO_new(method) : nullptr;
  openssl::require(bio != nullptr, "make a session");
  library_.BIO_set_data(bio, this);
  library_.BIO_set_init(bio, 1);
  library_.SSL_set_bio(ssl_.get(), bio, bio);
}

// Not by `SSL_get_error`, which would believe what other libraries have left in the error queue.
bool TlsSession::check(int result) {
  const bool is_starved = std::exchange(is_starved_, false);
  if (result == 1 && !thrown_) return true;
  if (is_starved && !thrown_) return false;
  has_failed_ = true;
  library_.ERR_clear_error();
  if (thrown_) std::rethrow_exception(std::exchange(thrown_, nullptr));
  return false;
}

bool TlsSession::shake_hands() {
  if (is_established_ || has_failed_ || !check(library_.SSL_do_handshake(ssl_.get()))) {
    return is_established_;
  }
  is_established_ = library_.SSL_session_reused(ssl_.get()) == 1;  // that is, the key was used
  has_failed_ = !is_established_;
  find_key_ = nullptr;
  return is_established_;
}

size_t TlsSession::read(std::span<std::byte> into) {
  size_t done = 0;
  while (done < into.size() && (may_hold_plaintext_ || !incoming_.empty()) && !has_failed_ &&
         shake_hands()) {
    size_t count = 0;
    if (check(library_.SSL_read_ex(ssl_.get(), &into[done], into.size() - done, &count))) {
      done += count;
    }
    may_hold_plaintext_ = done == into.size();
  }
  return done;
}

void TlsSession::write(std::span<const std::byte> bytes) {
  while (!bytes.empty() && !has_failed_) {
    if (++records_written_ > records_per_key) update_key();
    const size_t count = std::min(bytes.size(), max_plaintext);
    size_t written = 0;
    check(library_.SSL_write_ex(ssl_.get(), bytes.data(), count, &written));
    bytes = bytes.subspan(count);
  }
}

void TlsSession::update_key() {
  records_written_ = 0;
  if (check(library_.SSL_key_update(ssl_.get(), openssl::ssl_key_update_not_requested))) {
    check(library_.SSL_do_handshake(ssl_.get()));
  }
}

// A key update is the one record without data that OpenSSL will send.
void TlsSession::write_filler() {
  fills_records_ = true;
  for (int record = 0; record < 2 && !has_failed_; ++record) update_key();
  fills_records_ = false;
}

}  // namespace plait
