// What all of a process's libfabric links share: NICs, endpoints, buffers and registrations.
#pragma once

#include <bit>
#include <deque>

#include "transport/fabric/protocol.hpp"

namespace plait::fabric {

class FabricLink;

// Memory of plait's own. It is reused, and freed only after the endpoints have closed.
struct Buffer {
  Request request{};
  Workspace memory;
  size_t capacity = 0;
  size_t bytes = 0;
  FabricLink* sender = nullptr;  // null while it waits for a message
  Ticket ticket = 0;             // of the frame that it sends

  [[nodiscard]] std::byte* data() const { return memory.data(); }
  [[nodiscard]] MessageHeader& header() const { return *reinterpret_cast<MessageHeader*>(data()); }
  [[nodiscard]] std::byte* body() const { return data() + sizeof(MessageHeader); }
};

class BufferPool {
 public:
  Buffer& take(size_t bytes);
  void give_back(Buffer& buffer) noexcept { free_[class_of(buffer.capacity)].push_back(&buffer); }

 private:
  // Each has room for a power of two and a header.
  static size_t class_of(size_t bytes) {
    return std::bit_width((std::max(bytes, size_t{4096}) - sizeof(MessageHeader) - 1) >> 12);
  }

  std::deque<Buffer> all_;
  std::array<std::vector<Buffer*>, std::bit_width(max_frame_bytes >> 12)> free_;
};

// A region for as long as a transfer needs it.
struct Lease {
  const Region* lasting = nullptr;
  std::optional<Region> own;

  [[nodiscard]] const Region* region() const { return own ? &*own : lasting; }
};

class Resources {
 public:
  class Client {
   public:
    virtual void on_message(Buffer& message) = 0;
    virtual void on_sent(Buffer& message, ssize_t result) = 0;
    virtual void on_read(void* owner, ssize_t result) = 0;
    // All leases must be given up. Reads in flight will not complete.
    virtual void before_closing_rma() noexcept = 0;

   protected:
    ~Client() = default;
  };

  Resources(Client& client, std::span<const Nic> nics, size_t peers);

  BufferPool& pool() { return pool_; }
  // Both are opened on first use.
  FabricEndpoint& messages(uint32_t nic);
  FabricEndpoint& rma(uint32_t nic);
  void close_rma() noexcept;

  // As `FabricEndpoint::send`.
  ssize_t send(uint32_t nic, Buffer& message, abi::Address to);
  // For RMA. `buffer` is the one that holds the memory, if any. Without one, this may fail.
  Lease lease(uint32_t nic, std::span<const std::byte> memory, uint64_t access,
              const Buffer* buffer);

  // Returns whether anything has completed.
  bool poll(bool has_transfers);
  // As `Transport::take_poll_requests`.
  Duration prepare_to_sleep(std::vector<pollfd>& polled, bool has_transfers);
  [[nodiscard]] uint64_t registrations() const;

 private:
  struct Port {
    explicit Port(Device device) : domain(std::move(device)) {}

    Domain domain;
    std::optional<FabricEndpoint> messages;
    std::optional<FabricEndpoint> rma;
    size_t posted_receives = 0;
  };

  void on_completion(Port& port, Buffer& buffer, ssize_t result);
  void post_receives(Port& port);
  void forget_freed_arrays();

  Client& client_;
  const size_t peers_;
  BufferPool pool_;
  std::deque<Port> ports_;
  size_t sends_in_flight_ = 0;
  unsigned deferrals_ = 0;  // polls in a row that left out the RMA endpoints
  uint64_t frees_seen_ = 0;
};

}  // namespace plait::fabric
