// One byte stream over a connection on each of several rails, which outlives the loss of some.
//
// It is cut into segments that say where they belong. A writer keeps each until the peer's kernel
// has acknowledged it, since the peer can then read it whatever becomes of the rail. If a rail
// stalls, its segments go again on the others, and the reader drops what it gets twice. A stalled
// rail stays open, so a false alarm costs little, and a rail that comes back is used again.
#pragma once

#include <poll.h>

#include <deque>

#include "transport/rails.hpp"
#include "transport/stream.hpp"

namespace plait {

// Its methods are those of `Stream`.
class StripedStream {
 public:
  void add(Stream stream, const Rail& rail, std::string name);

  size_t read(std::span<std::byte> into);
  void write(std::span<const iovec> parts);
  bool flush();
  // Also looks for stalled rails.
  void write_filler();
  [[nodiscard]] uint64_t written() const { return fresh_.end; }
  [[nodiscard]] uint64_t sent() const {
    return written() - std::min<uint64_t>(unsent(), written());
  }
  [[nodiscard]] size_t unsent() const;

  [[nodiscard]] bool at_end() const { return at_end_; }
  [[nodiscard]] bool is_corrupt() const;
  [[nodiscard]] bool is_writable() const;
  bool is_safe_to_close();
  void stop_writing() { is_peer_gone_ = true; }
  void append_poll_requests(std::vector<pollfd>& polled, bool awaits_input) const;
  std::string take_warning() { return std::exchange(warning_, {}); }
  void count(NetworkCounts& counts) const;

 private:
  struct Range {
    uint64_t begin = 0;
    uint64_t end = 0;

    [[nodiscard]] size_t size() const { return end - begin; }
  };
  // As long as the stride of frames, so that payloads keep their alignment.
  struct SegmentHeader {
    Range range;
    std::array<uint64_t, 2> padding{};
  };
  struct Unacknowledged {
    Range range;
    uint64_t socket_end;
  };
  struct Connection {
    Stream stream;
    uint32_t nic;
    double speed;
    std::string name;

    double load = 0;  // the time that its segments so far take, at its speed
    bool is_stalled = false;
    std::deque<Unacknowledged> unacknowledged;

    ByteQueue input;  // read along with a header
    Range incoming;   // what is left of the segment that is being read
    bool is_drained = false;

    [[nodiscard]] bool is_healthy() const { return !is_stalled && stream.is_writable(); }
  };
  // Bytes that came before their turn.
  struct Early {
    uint64_t end;
    ByteQueue bytes;
  };

  static size_t receive(Connection& from, std::span<std::byte> into);
  bool has_segment(Connection& from);
  size_t read_in_order(std::span<std::byte> into);
  bool set_aside(Connection& from);
  void on_starved();

  Connection* choose(bool is_short);
  bool write_segment();
  void forget_acknowledged();
  void review_rails();

  std::deque<Connection> connections_;
  bool is_peer_gone_ = false;
  Time review_at_;
  std::string warning_;

  ByteQueue kept_;  // it ends where `fresh_` does
  Range fresh_;     // written, and on no rail yet
  std::deque<Range> lost_;
  size_t last_write_bytes_ = 0;

  uint64_t position_ = 0;  // of the reader
  std::vector<Early> early_;
  bool is_malformed_ = false;
  std::optional<Time> all_ended_since_;
  bool at_end_ = false;
};

}  // namespace plait
