#include "control/handshake.hpp"

#include <cstring>
#include <utility>

#include "system/system.hpp"

namespace plait {
namespace {

// Changes with the wire format, and reads differently in the other byte order.
constexpr uint64_t protocol = 0x0002'7469'616c'70ff;

struct Challenge {
  uint64_t protocol;
  std::array<std::byte, 16> nonce;
};

struct Hello {
  uint32_t from;
  uint32_t to;
  Purpose purpose;
  std::array<std::byte, 16> nonce;
};

using Answer = uint8_t;

constexpr size_t challenge_end = sizeof(Challenge);
constexpr size_t hello_end = challenge_end + sizeof(Hello) + sizeof(Digest);
constexpr size_t answer_end = hello_end + sizeof(Answer) + sizeof(Digest);

template <class T>
std::span<const std::byte> bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <class T>
T value_at(const std::vector<std::byte>& bytes, size_t offset) {
  T value;
  std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

}  // namespace

Handshake Handshake::listener(const Identity& self) {
  Handshake handshake(self, false);
  Challenge challenge{protocol, {}};
  fill_random(challenge.nonce);
  handshake.say(bytes_of(challenge));
  handshake.expected_ = hello_end;
  return handshake;
}

Handshake Handshake::dialler(const Identity& self, uint32_t peer, Purpose purpose) {
  Handshake handshake(self, true);
  handshake.peer_ = peer;
  handshake.purpose_ = purpose;
  handshake.expected_ = challenge_end;
  return handshake;
}

void Handshake::feed(std::span<const std::byte> bytes) {
  transcript_.insert(transcript_.end(), bytes.begin(), bytes.end());
  if (wanted() > 0) return;
  if (expected_ == challenge_end) {
    on_challenge();
  } else if (expected_ == hello_end) {
    on_hello();
  } else {
    on_answer();
  }
}

void Handshake::on_challenge() {
  if (value_at<Challenge>(transcript_, 0).protocol != protocol) {
    state_ = State::failed;
    return;
  }
  Hello hello{self_->rank, peer_, purpose_, {}};
  fill_random(hello.nonce);
  say(bytes_of(hello));
  sign();
  expected_ = answer_end;
}

void Handshake::on_hello() {
  const auto hello = value_at<Hello>(transcript_, challenge_end);
  if (!signed_by_peer() || hello.to != self_->rank || hello.from >= self_->size ||
      hello.from == self_->rank || hello.purpose > Purpose::data) {
    state_ = State::failed;
    return;
  }
  peer_ = hello.from;
  purpose_ = hello.purpose;
  state_ = State::introduced;
}

void Handshake::answer(bool accept) {
  say(bytes_of(static_cast<Answer>(accept)));
  sign();
  state_ = accept ? State::accepted : State::declined;
}

void Handshake::on_answer() {
  if (!signed_by_peer()) {
    state_ = State::failed;
  } else {
    state_ = value_at<Answer>(transcript_, hello_end) != 0 ? State::accepted : State::declined;
  }
}

std::vector<std::byte> Handshake::take_output() { return std::exchange(output_, {}); }

void Handshake::say(std::span<const std::byte> bytes) {
  transcript_.insert(transcript_.end(), bytes.begin(), bytes.end());
  output_.insert(output_.end(), bytes.begin(), bytes.end());
}

void Handshake::sign() { say(hmac(self_->key, transcript_)); }

bool Handshake::signed_by_peer() const {
  const size_t signed_bytes = transcript_.size() - sizeof(Digest);
  return same_digest(hmac(self_->key, std::span(transcript_).first(signed_bytes)),
                     value_at<Digest>(transcript_, signed_bytes));
}

}  // namespace plait
