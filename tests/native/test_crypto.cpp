#include <algorithm>
#include <set>

#include "bytes.hpp"
#include "check.hpp"
#include "crypto/tls.hpp"
#include "transport/multicast/datagrams.hpp"

namespace plait::testing {
namespace {

Bytes take_records(TlsSession& from) {
  Bytes records(from.outgoing().size());
  from.outgoing().take(records);
  return records;
}

Bytes read_records(TlsSession& to, const Bytes& records) {
  to.incoming().append(records);
  Bytes plaintext(to.incoming().size() + TlsSession::record_bytes);
  plaintext.resize(to.read(plaintext));
  return plaintext;
}

struct TlsPair {
  explicit TlsPair(const Key& clients = {}, const std::string& name = "ours")
      : client(name, clients), server([](std::string_view asked) {
          return asked == "ours" ? std::optional(Key{}) : std::nullopt;
        }) {
    for (int trip = 0; trip < 2; ++trip) {
      read_records(server, take_records(client));
      read_records(client, take_records(server));
    }
  }

  Bytes seal(const Bytes& plaintext) {
    client.write(plaintext);
    return take_records(client);
  }

  TlsSession client;
  TlsSession server;
};

TEST(tls_refuses_a_wrong_key_on_both_sides) {
  const TlsPair right;
  CHECK(right.client.is_established() && right.server.is_established());
  const auto is_refused = [](const TlsPair& pair) {
    return pair.client.has_failed() && pair.server.has_failed() && !pair.client.is_established() &&
           !pair.server.is_established();
  };
  CHECK(is_refused(TlsPair(Key{std::byte{1}})));
  CHECK(is_refused(TlsPair({}, "theirs")));
}

TEST(tls_carries_every_length_through_changes_of_key) {
  std::mt19937 random;
  TlsPair pair;
  pair.client.records_per_key = 3;
  constexpr size_t full = TlsSession::max_plaintext;
  for (const size_t length : {size_t{1}, size_t{10}, full - 1, full, full + 1, 9 * full + 5}) {
    const Bytes plaintext = random_bytes(length, random);
    const Bytes records = pair.seal(plaintext);
    CHECK(records.size() % 32 == 0 && read_records(pair.server, records) == plaintext);
  }
  size_t written = 0;
  for (int i = 0; i < 8; ++i) written += pair.seal(Bytes(1)).size();
  CHECK(written == (8 + 2) * 32);  // two of the records change the key
}

TEST(tls_notices_each_flipped_bit_at_the_latest_after_a_filler) {
  const Bytes plaintext(5, std::byte{7});
  for (size_t bit = 0; bit < 8 * 32; bit += bit < 48 ? 1 : 11) {
    current_case = "bit " + std::to_string(bit);
    TlsPair pair;
    Bytes records = pair.seal(plaintext);
    records.at(bit / 8) ^= static_cast<std::byte>(1 << bit % 8);
    CHECK(read_records(pair.server, records).empty());
    pair.client.write_filler();
    CHECK(read_records(pair.server, take_records(pair.client)).empty());
    CHECK(pair.server.has_failed());
  }
  TlsPair pair;
  pair.client.write_filler();
  CHECK(read_records(pair.server, pair.seal(plaintext)) == plaintext);
}

TEST(no_two_datagrams_share_a_key_stream) {
  const DatagramFormat format{7, min_datagram_bytes, Key{}};
  const Bytes zeros(3 * format.payload_bytes());
  std::set<Bytes> streams;
  size_t count = 0;
  Workspace room;
  for (const uint32_t source : {0, 1}) {
    DatagramCodec codec(source);
    for (const int shift : {0, 1, 16, 20, 32, 48}) {
      const auto datagrams = codec.cut(format, uint64_t{1} << shift, zeros, room);
      for (size_t at = 0; at < datagrams.size(); at += format.datagram_bytes, ++count) {
        const auto stream = datagrams.subspan(at + sizeof(DatagramHeader), 16);
        streams.emplace(stream.begin(), stream.end());
      }
    }
  }
  CHECK(count == 36 && streams.size() == count);
}

TEST(a_datagram_is_believed_only_whole_and_in_its_own_place) {
  using Verdict = Reassembly::Verdict;
  const DatagramFormat format{7, min_datagram_bytes, Key{}};
  Reassembly reassembly(format, {true, true});
  Workspace room;
  const Bytes message(9, std::byte{3});
  const auto cut = DatagramCodec(0).cut(format, first_message_number, message, room);
  const Bytes genuine(cut.begin(), cut.end());
  for (size_t bit = 0; bit < 8 * genuine.size(); ++bit) {
    Bytes flipped = genuine;
    flipped[bit / 8] ^= static_cast<std::byte>(1 << bit % 8);
    CHECK(reassembly.accept(flipped, false) > Verdict::duplicate && reassembly.staged().empty());
  }
  CHECK(reassembly.accept(genuine, false) == Verdict::fresh);
  CHECK(std::equal(message.begin(), message.end(), reassembly.staged().front().data.data()));
  CHECK(reassembly.accept(genuine, false) == Verdict::duplicate);
  // Once the numbers that travel have come round, it is still not believed.
  auto number = static_cast<uint32_t>(first_message_number);
  for (int quarter = 0; quarter < 4; ++quarter) {
    reassembly.expect(0, number += 1U << 30, message.size());
  }
  CHECK(reassembly.accept(genuine, false) == Verdict::foreign);
}

}  // namespace
}  // namespace plait::testing
