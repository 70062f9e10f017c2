// Both ends of a new connection prove that they hold the job's key. No socket is touched here.
//
//   listener -> dialler   challenge   a nonce
//   dialler -> listener   hello       who calls whom and why, a nonce, and a MAC of all so far
//   listener -> dialler   answer      yes or no, and a MAC of all so far
#pragma once

#include <cstdint>
#include <vector>

#include "control/hmac.hpp"

namespace plait {

enum class Purpose : uint32_t { control, data };

struct Identity {
  Digest key;
  uint32_t rank;
  uint32_t size;
};

class Handshake {
 public:
  enum class State : uint8_t { reading, introduced, accepted, declined, failed };

  static Handshake listener(const Identity& self);
  static Handshake dialler(const Identity& self, uint32_t peer, Purpose purpose);

  // While `reading`: how many bytes `feed` may take. What follows them is not the handshake's.
  [[nodiscard]] size_t wanted() const { return expected_ - transcript_.size(); }
  void feed(std::span<const std::byte> bytes);
  // The listener's verdict, once the dialler is `introduced`.
  void answer(bool accept);
  std::vector<std::byte> take_output();

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool dialling() const { return dialling_; }
  // The dialler knows these from the start; the listener, once the dialler is introduced.
  [[nodiscard]] uint32_t peer() const { return peer_; }
  [[nodiscard]] Purpose purpose() const { return purpose_; }

 private:
  Handshake(const Identity& self, bool dialling) : self_(&self), dialling_(dialling) {}

  void say(std::span<const std::byte> bytes);
  void sign();
  [[nodiscard]] bool signed_by_peer() const;
  void on_challenge();
  void on_hello();
  void on_answer();

  const Identity* self_;
  bool dialling_;
  State state_ = State::reading;
  uint32_t peer_ = 0;
  Purpose purpose_ = Purpose::control;
  size_t expected_ = 0;
  std::vector<std::byte> transcript_;
  std::vector<std::byte> output_;
};

}  // namespace plait
