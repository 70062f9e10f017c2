// Whatever datagrams come, the staging area stays bounded, and a message can still be repaired.
// With a key, only the source's own are believed.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstring>

#include "check.hpp"
#include "transport/multicast/datagrams.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace plait;
  FuzzedDataProvider input(data, size);
  DatagramFormat format{7, sizeof(DatagramHeader) + 8};
  if (input.ConsumeBool()) {
    format.key.emplace();
    format.datagram_bytes += format.tag_bytes();
  }
  DatagramCodec codec(0);
  Reassembly reassembly(format, {true, false, true});
  uint64_t next = first_message_number;
  Workspace room;
  while (input.remaining_bytes() > 0) {
    const auto choice = input.ConsumeIntegralInRange(0, 7);
    if (choice == 0) {
      reassembly.accept(std::as_bytes(std::span<const uint8_t>(
                            input.ConsumeBytes<uint8_t>(input.ConsumeIntegralInRange(0, 40)))),
                        false);
    } else if (choice < 7) {
      // Nearly right, or it would never pass the first check.
      const DatagramHeader header{
          format.group,
          input.ConsumeIntegralInRange<uint32_t>(0, 3),
          static_cast<uint32_t>(next + input.ConsumeIntegralInRange(-2, 40)),
          input.ConsumeIntegralInRange<uint32_t>(0, 40),
          input.ConsumeIntegralInRange<uint16_t>(0, 6),
          DatagramHeader::current_version};
      std::vector datagram(sizeof header + format.tag_bytes() + input.ConsumeIntegralInRange(0, 9),
                           std::byte{1});
      std::memcpy(datagram.data(), &header, sizeof header);
      const Reassembly::Verdict verdict = reassembly.accept(datagram, false);
      CHECK(!format.key || verdict > Reassembly::Verdict::duplicate);
    } else {
      next += input.ConsumeIntegralInRange(0, 2);
      const std::vector sent(input.ConsumeIntegralInRange(0, 40), std::byte{1});
      const Reassembly::Message& message = reassembly.expect(0, next, sent.size());
      const auto datagrams = codec.cut(format, next++, sent, room);
      for (size_t at = 0; at < datagrams.size(); at += format.datagram_bytes) {
        const size_t bytes = std::min(format.datagram_bytes, datagrams.size() - at);
        CHECK(reassembly.accept(datagrams.subspan(at, bytes), true) <=
              Reassembly::Verdict::duplicate);
      }
      CHECK(message.complete() && message.bytes == sent.size());
      CHECK(std::equal(sent.begin(), sent.end(), message.data.data()));
      reassembly.release(message);
    }
    CHECK(reassembly.staged().size() <= Reassembly::max_staged);
  }
  return 0;
}
