// However a stream is cut up, and whether its frames are loaded, fetched or dropped, a link finds
// the frames that a plain walk over the whole stream finds.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstring>

#include "wire.hpp"

namespace plait::testing {
namespace {

class Reader {
 public:
  explicit Reader(FuzzedDataProvider& input) : input_(input), link_(wire_.connect()) {
    for (int frames = input.ConsumeIntegralInRange(0, 6); frames > 0; --frames) {
      if (input.ConsumeBool()) {
        wire_.queue(input.ConsumeBytes<std::byte>(input.ConsumeIntegral<uint8_t>()));
      } else {
        wire_.queue_frame({.communicator = wire_.stream().size(), .bytes = length()});
      }
    }
  }

  void read_all() {
    for (auto rest = wire_.stream(); true;) {
      const Frame* frame = nullptr;
      const bool found = eventually([&] { return (frame = link_->peek()) != nullptr; });
      WireHeader wire{};
      if (rest.size() >= sizeof wire) std::memcpy(&wire, rest.data(), sizeof wire);
      const FrameHeader& header = wire.frame;
      CHECK(link_->is_disconnected() ==
            (header.bytes > max_frame_bytes || wire.lead >= WireHeader::stride));
      CHECK(found == (!link_->is_disconnected() && rest.size() >= sizeof wire + wire.lead));
      if (!found) return;
      CHECK(std::memcmp(&frame->header, &header, sizeof header) == 0);
      rest = rest.subspan(sizeof wire + wire.lead);
      read_payload(*frame, rest);
      link_->pop();
      rest = rest.subspan(std::min<size_t>(header.bytes + wire.tail(), rest.size()));
    }
  }

 private:
  // Short ones are likeliest, and the longest exceed a frame.
  uint32_t length() {
    const uint32_t most = (1U << input_.ConsumeIntegralInRange(0, 20)) + 1;
    return input_.ConsumeIntegralInRange<uint32_t>(0, most);
  }

  // False if it still fails when the whole stream has had time to arrive.
  template <class Attempt>
  bool eventually(Attempt attempt) {
    for (int spare_turns = 16; !attempt(); spare_turns -= wire_.all_released() ? 1 : 0) {
      if (spare_turns == 0 || link_->is_disconnected()) return false;
      wire_.release(input_.remaining_bytes() > 0 ? length() : SIZE_MAX);
    }
    return true;
  }

  void read_payload(const Frame& frame, std::span<const std::byte> rest) {
    enum Way { drop, abandon, load, fetch };
    const int way = input_.ConsumeIntegralInRange<int>(drop, fetch);
    if (way == drop) return;
    const size_t bytes = frame.header.bytes;
    const std::byte* payload = frame.data;
    Workspace place;
    bool complete = true;
    if (payload == nullptr && way == load) {
      complete = eventually([&] { return link_->load(); });
      payload = frame.data;
    } else if (payload == nullptr) {
      payload = place.reserve(bytes);
      const auto attempt = [&] { return link_->fetch(place.data(), CopyMethod::memcpy); };
      if (way == abandon && !attempt()) return;
      complete = eventually(attempt);
    }
    CHECK(complete == (bytes <= rest.size()));
    CHECK(!complete || std::memcmp(payload, rest.data(), bytes) == 0);
  }

  FuzzedDataProvider& input_;
  Wire wire_;
  std::unique_ptr<TcpLink> link_;
};

}  // namespace
}  // namespace plait::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  plait::testing::Reader(input).read_all();
  return 0;
}
