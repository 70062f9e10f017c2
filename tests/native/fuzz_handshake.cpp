// A go-between cuts up and alters what a dialler and a listener say to each other. Neither may
// believe one that lacks the key, and under TLS neither may read what the other did not write.
#include <fuzzer/FuzzedDataProvider.h>
#include <sys/socket.h>

#include <algorithm>

#include "check.hpp"
#include "control/handshake.hpp"

namespace plait {
namespace {

using State = Handshake::State;

// One side's stream, and the go-between's end of its socket.
struct Side {
  Side() {
    std::array<int, 2> ends{};
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    stream = Stream(Fd::open([&] { return ends[0]; }));
    far = Stream(Fd::open([&] { return ends[1]; }));
  }

  Stream stream;
  Stream far;
  Handles handles;
};

// Returns whether it has changed nothing.
bool relay(Side& from, Side& to, FuzzedDataProvider& input, const std::function<void()>& on_bytes) {
  std::vector<std::byte> said(8192);
  said.resize(from.far.read(said));
  std::vector<std::byte> heard = said;
  if (input.ConsumeBool()) {
    // Changes are by exclusive or, since what is said differs from run to run.
    const auto start = input.ConsumeIntegralInRange<size_t>(0, said.size());
    const auto mask = input.ConsumeBytes<std::byte>(input.ConsumeIntegral<uint8_t>());
    heard.resize(std::max(heard.size(), start + mask.size()));
    for (size_t i = 0; i < mask.size(); ++i) heard[start + i] ^= mask[i];
  }
  for (std::span<const std::byte> rest = heard; !rest.empty();) {
    const size_t count = rest.size() - input.ConsumeIntegralInRange<size_t>(0, rest.size() - 1);
    to.far.write(rest.first(count));
    on_bytes();
    rest = rest.subspan(count);
  }
  return heard == said;
}

void meet(FuzzedDataProvider& input) {
  const auto small = [&] { return input.ConsumeIntegralInRange<uint32_t>(0, 3); };
  const Identity host{{}, 0, 3};
  const Identity guest{{static_cast<std::byte>(input.ConsumeBool())}, (small() + 1) % 4, 3};
  const uint32_t called = small();
  const auto purpose = static_cast<Purpose>(small());
  const auto carrier =
      input.PickValueInArray({Carrier::tls, Carrier::clear_tcp, Carrier::unix_socket});
  const bool is_local = carrier == Carrier::unix_socket;
  const bool accepts = !input.ConsumeBool();
  const bool entitled = guest.key == host.key && called == host.rank && guest.rank != host.rank &&
                        guest.rank < host.size && purpose <= Purpose::data;

  Side near;
  Side away;
  Handshake listener = Handshake::listener(host, near.stream, is_local);
  Handshake dialler = Handshake::dialler(guest, away.stream, called, purpose, carrier);
  bool faithful = true;
  for (int trip = 0; trip < 2; ++trip) {
    faithful &= relay(away, near, input, [&] {
      if (listener.state() == State::reading) listener.advance(near.stream, near.handles);
      if (listener.state() != State::introduced) return;
      CHECK(listener.peer() < host.size && listener.peer() != host.rank);
      listener.answer(near.stream, accepts, std::array{2, 2, 2});
    });
    faithful &= relay(near, away, input, [&] {
      if (dialler.state() == State::reading) dialler.advance(away.stream, away.handles);
    });
  }
  if (is_local && !faithful) return;  // nobody can come between the ends of a Unix socket
  const State verdict = accepts ? State::accepted : State::declined;
  const auto is_undecided = [](State state) {
    return state == State::reading || state == State::failed;
  };
  if (!is_undecided(listener.state())) {
    CHECK(entitled && listener.peer() == guest.rank && listener.purpose() == purpose);
  }
  CHECK(is_undecided(dialler.state()) || (entitled && dialler.state() == verdict));
  if (faithful) CHECK(entitled ? dialler.state() == verdict : listener.state() == State::failed);
}

}  // namespace
}  // namespace plait

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  plait::meet(input);
  return 0;
}
