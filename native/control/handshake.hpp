// A new connection between two ranks: the key is proved, the dialler says who calls whom and why,
// and the listener answers yes or no.
//
// Over TCP, TLS proves the key both ways. Over a Unix socket, the kernel has vouched that the other
// end is this user's, and the dialler simply shows the key.
#pragma once

#include <cstdint>

#include "transport/stream.hpp"

namespace plait {

enum class Purpose : uint16_t { control, data };

// What a connection runs on, once it is made.
enum class Carrier : uint16_t { unix_socket, clear_tcp, tls };

struct Identity {
  Key key;
  uint32_t rank;
  uint32_t size;
};

class Handshake {
 public:
  enum class State : uint8_t { reading, introduced, accepted, declined, failed };

  static Handshake listener(const Identity& self, Stream& stream, bool is_local);
  static Handshake dialler(const Identity& self, Stream& stream, uint32_t peer, Purpose purpose,
                           Carrier carrier, uint32_t rail = 0);

  // Reads what has come, and no more than is the handshake's.
  void advance(Stream& stream, Handles& handles);
  // The listener's verdict, once the dialler is `introduced`. A Unix socket also takes `handles`.
  void answer(Stream& stream, bool accept, std::span<const int, 3> handles);

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool dialling() const { return dialling_; }
  // The dialler knows these from the start; the listener, once the dialler is introduced.
  [[nodiscard]] uint32_t peer() const { return dialling_ ? hello_.to : hello_.from; }
  [[nodiscard]] Purpose purpose() const { return hello_.purpose; }
  [[nodiscard]] uint32_t rail() const { return hello_.rail; }
  // Whether the listener may have heard the dialler.
  [[nodiscard]] bool has_said_hello() const { return has_said_hello_; }

 private:
  struct Hello {
    std::array<char, 8> protocol;
    uint32_t from;
    uint32_t to;
    Purpose purpose;
    Carrier carrier;
    uint32_t rail;
    Key key;
  };

  Handshake(const Identity& self, bool dialling) : self_(&self), dialling_(dialling) {}

  void read_hello(Stream& stream);
  void read_answer(Stream& stream, Handles& handles);
  void conclude(Stream& stream, bool is_accepted);

  const Identity* self_;
  bool dialling_;
  bool has_said_hello_ = false;
  State state_ = State::reading;
  Hello hello_{};
  size_t hello_bytes_read_ = 0;
};

}  // namespace plait
