#include "control/handshake.hpp"

#include <bit>

#include "transport/rails.hpp"

namespace plait {
namespace {

// Changes with the wire format, and with the byte order.
constexpr auto rank_protocol = std::bit_cast<std::array<char, 8>>(uint64_t{0x0004'7469'616c'70ff});
constexpr std::string_view rank_key_name = "plait rank";

}  // namespace

Handshake Handshake::listener(const Identity& self, Stream& stream, bool is_local) {
  if (!is_local) {
    stream.start_tls(std::make_unique<TlsSession>([key = self.key](std::string_view name) {
      return name == rank_key_name ? std::optional(key) : std::nullopt;
    }));
  }
  return {self, false};
}

Handshake Handshake::dialler(const Identity& self, Stream& stream, uint32_t peer, Purpose purpose,
                             Carrier carrier, uint32_t rail) {
  Handshake handshake(self, true);
  handshake.hello_ = {rank_protocol, self.rank, peer, purpose, carrier, rail, {}};
  if (carrier == Carrier::unix_socket) {
    handshake.hello_.key = self.key;
    handshake.has_said_hello_ = true;
    stream.write(std::as_bytes(std::span(&handshake.hello_, 1)));
  } else {
    const auto use =
        carrier == Carrier::tls ? TlsSession::Use::privacy : TlsSession::Use::proof_of_key;
    stream.start_tls(std::make_unique<TlsSession>(std::string(rank_key_name), self.key, use));
  }
  return handshake;
}

void Handshake::advance(Stream& stream, Handles& handles) {
  dialling_ ? read_answer(stream, handles) : read_hello(stream);
  if (stream.is_corrupt()) state_ = State::failed;
}

void Handshake::read_hello(Stream& stream) {
  const auto bytes = std::as_writable_bytes(std::span(&hello_, 1));
  hello_bytes_read_ += stream.read(bytes.subspan(hello_bytes_read_));
  if (hello_bytes_read_ < bytes.size()) return;
  const bool has_key = stream.tls() != nullptr
                           ? hello_.carrier == Carrier::clear_tcp || hello_.carrier == Carrier::tls
                           : hello_.carrier == Carrier::unix_socket && hello_.key == self_->key;
  const bool is_valid = has_key && hello_.protocol == rank_protocol && hello_.to == self_->rank &&
                        hello_.from < self_->size && hello_.from != self_->rank &&
                        hello_.purpose <= Purpose::data && hello_.rail < max_rails;
  state_ = is_valid ? State::introduced : State::failed;
}

void Handshake::answer(Stream& stream, bool accept, std::span<const int, 3> handles) {
  const auto verdict = static_cast<std::byte>(accept);
  if (accept && hello_.carrier == Carrier::unix_socket) {
    accept = stream.write(verdict, handles);
  } else {
    stream.write(std::span(&verdict, 1));
  }
  conclude(stream, accept && stream.is_writable());
}

void Handshake::read_answer(Stream& stream, Handles& handles) {
  std::byte verdict{};
  if (stream.read({&verdict, 1}, handles) == 1) {
    conclude(stream, verdict != std::byte{});
  } else if (!has_said_hello_ && stream.tls()->is_established()) {
    has_said_hello_ = true;
    stream.write(std::as_bytes(std::span(&hello_, 1)));
  }
}

void Handshake::conclude(Stream& stream, bool is_accepted) {
  state_ = is_accepted ? State::accepted : State::declined;
  if (is_accepted && hello_.carrier == Carrier::clear_tcp) stream.end_tls();
}

}  // namespace plait
