// Objects as messages. src/plait/calls/pickles.py has the layout of one with large buffers.
#pragma once

#include "bindings/python.hpp"

namespace plait {

// `bytes` with the bare pickle, or else a tuple of byte arrays. Throws what pickling raises.
nb::object encode_object(nb::handle object);
// The same, but no object if it cannot be pickled: Python then fails again, and says why.
nb::object try_encoding(nb::handle object);

// Whether the message is a bare pickle, and so short that copying it is the fastest way to load it.
inline bool is_short_pickle(std::span<const std::byte> message) {
  constexpr std::byte protocol_opcode{0x80};
  return !message.empty() && message.size() <= size_t{64} << 10 && message[0] == protocol_opcode;
}

nb::object unpickle(std::span<const std::byte> bare);
// For a message of either form, in a byte array.
nb::object decode_object(nb::handle array);

inline std::span<std::byte> bytes_in(nb::handle bytes) {
  return {reinterpret_cast<std::byte*>(PyBytes_AS_STRING(bytes.ptr())),
          static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

}  // namespace plait
