// TLS for the rendezvous and for outsiders, whose records Python carries.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "bindings/keys.hpp"
#include "crypto/aead.hpp"

namespace plait {
namespace {

nb::bytes bytes_from(std::span<const std::byte> bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

TlsSession* new_client(const std::string& key_name, const nb::bytes& key) {
  return new TlsSession(key_name, key_of(key));
}

TlsSession* new_server(const nb::callable& find_key) {
  return new TlsSession([find_key](std::string_view name) -> std::optional<Key> {
    const nb::object key = find_key(nb::bytes(name.data(), name.size()));
    return key.is_none() ? std::nullopt : std::optional(key_of(nb::cast<nb::bytes>(key)));
  });
}

nb::bytes decrypt(TlsSession& session, const nb::bytes& records) {
  session.incoming().append(span_of(records));
  // A record that was begun earlier may end now.
  std::vector<std::byte> plaintext(session.incoming().size() + 2 * TlsSession::record_bytes);
  return bytes_from(std::span(plaintext).first(session.read(plaintext)));
}

nb::bytes encrypt(TlsSession& session, const nb::bytes& plaintext) {
  if (plaintext.size() > 0 && !session.is_established()) {
    throw nb::value_error("the handshake is not over");
  }
  session.write(span_of(plaintext));
  const nb::bytes records = bytes_from(session.outgoing().bytes());
  session.outgoing().drop(records.size());
  return records;
}

// The nonce is fixed, so a key must seal only one message.
nb::bytes seal_once(const nb::bytes& key, const nb::bytes& message) {
  std::vector<std::byte> sealed(message.size() + Aead::tag_bytes);
  Aead(key_of(key), {}).seal({}, {}, span_of(message), sealed.data());
  return bytes_from(sealed);
}

std::optional<nb::bytes> unseal(const nb::bytes& key, const nb::bytes& sealed) {
  std::vector<std::byte> message(sealed.size());
  if (!Aead(key_of(key), {}).open({}, {}, span_of(sealed), message.data())) return std::nullopt;
  return bytes_from(std::span(message).first(sealed.size() - Aead::tag_bytes));
}

}  // namespace

void bind_crypto(nb::module_& module) {
  module.def("prefer_openssl", openssl::prefer);
  module.def("load_openssl", [] { return openssl::library().OpenSSL_version(0); });
  module.def("seal_once", seal_once);
  module.def("unseal", unseal);
  nb::class_<TlsSession>(module, "TlsSession")
      .def_static("client", new_client)
      .def_static("server", new_server)
      .def("decrypt", decrypt)
      .def("encrypt", encrypt)
      .def_prop_ro("is_established", &TlsSession::is_established)
      .def_prop_ro("has_failed", &TlsSession::has_failed);
}

}  // namespace plait
