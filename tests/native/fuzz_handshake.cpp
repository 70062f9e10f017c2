// A go-between cuts up and alters what a dialler and a listener say to each other. Neither may
// believe the other unless it has heard exactly what was said, under the same key.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>

#include "check.hpp"
#include "control/handshake.hpp"

namespace plait {
namespace {

using State = Handshake::State;

// Returns whether all that `to` heard was what `from` said.
bool relay(Handshake& from, Handshake& to, FuzzedDataProvider& input) {
  const std::vector<std::byte> said = from.take_output();
  std::vector<std::byte> heard = said;
  if (input.ConsumeBool()) {
    // Changes are by exclusive or, since nonces make what is said differ from run to run.
    const auto start = input.ConsumeIntegral<uint8_t>();
    const auto mask = input.ConsumeBytes<std::byte>(input.ConsumeIntegral<uint8_t>());
    heard.resize(std::max(heard.size(), start + mask.size()));
    for (size_t i = 0; i < mask.size(); ++i) heard[start + i] ^= mask[i];
  }
  if (to.state() != State::reading) return false;
  heard.resize(to.wanted());
  for (std::span<const std::byte> rest = heard; !rest.empty();) {
    CHECK(to.state() == State::reading && to.wanted() == rest.size());
    const size_t count = rest.size() - input.ConsumeIntegralInRange<size_t>(0, rest.size() - 1);
    to.feed(rest.first(count));
    rest = rest.subspan(count);
  }
  return heard == said;
}

void meet(FuzzedDataProvider& input) {
  const auto small = [&] { return input.ConsumeIntegralInRange<uint32_t>(0, 3); };
  const Identity host{{}, 0, 3};
  const Identity guest{{static_cast<std::byte>(input.ConsumeBool())}, small(), 3};
  const uint32_t called = small();
  const auto purpose = static_cast<Purpose>(small());
  const bool entitled = guest.key == host.key && called == host.rank && guest.rank != host.rank &&
                        guest.rank < host.size && purpose <= Purpose::data;

  Handshake listener = Handshake::listener(host);
  Handshake dialler = Handshake::dialler(guest, called, purpose);
  bool faithful = relay(listener, dialler, input);
  faithful = relay(dialler, listener, input) && faithful;
  const bool introduced = entitled && faithful;
  CHECK(listener.state() == (introduced ? State::introduced : State::failed));
  if (introduced) {
    CHECK(listener.peer() == guest.rank && listener.purpose() == purpose);
    listener.answer(input.ConsumeBool());
  }
  faithful = relay(listener, dialler, input) && introduced;
  CHECK(dialler.state() == (faithful ? listener.state() : State::failed));
}

}  // namespace
}  // namespace plait

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  plait::meet(input);
  return 0;
}
