// Reads the payload of one offered frame at a time, with a part on each rail.
#pragma once

#include "transport/fabric/resources.hpp"

namespace plait::fabric {

class Reader {
 public:
  enum class State : uint8_t { idle, reading, done, failed };

  Reader(Resources& resources, std::span<const Rail> rails);

  // The peer's RMA endpoints, one for each rail.
  void set_endpoints(std::span<const std::byte> names);
  // How often they have been set.
  [[nodiscard]] uint64_t generation() const { return generation_; }

  // When idle. `buffer` is the one that holds `into`, if any. Without one, this may refuse.
  bool start(const Offered& offered, std::span<std::byte> into, const Buffer* buffer);
  // Returns whether anything moved.
  bool progress();
  // `owner` is that of a read's `Request`.
  static void on_read(void* owner, ssize_t result);

  [[nodiscard]] State state() const;
  [[nodiscard]] const std::byte* destination() const { return destination_; }
  [[nodiscard]] ReadFailure failure() const;
  // Whether the provider may yet write to the destination.
  [[nodiscard]] bool is_in_flight() const;
  [[nodiscard]] bool is_waiting_to_post() const;
  // Whether it has waited too long for endpoints that the peer has closed.
  [[nodiscard]] bool is_stuck() const;
  // Back to idle. Nothing may be in flight, unless the RMA endpoints are about to close.
  void reset() noexcept;
  void before_closing_rma() noexcept;
  void count(NetworkCounts& counts) const;

 private:
  struct Part {
    Rail rail;
    Name name{};
    std::optional<abi::Address> peer;
    uint64_t bytes_read = 0;

    Request request{};
    State state = State::idle;
    bool is_posted = false;
    ssize_t result = 0;
    std::span<std::byte> into;
    RemoteAddress from{};
    Lease lease;
  };

  bool post(Part& part);

  Resources& resources_;
  std::vector<Part> parts_;
  double total_speed_ = 0;
  uint64_t generation_ = 0;
  Time endpoints_set_at_;

  std::byte* destination_ = nullptr;
  uint64_t started_in_ = 0;  // a generation
};

}  // namespace plait::fabric
