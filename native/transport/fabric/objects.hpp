// libfabric's domain, endpoint and memory region, with what each provider's modes ask for.
#pragma once

#include <poll.h>

#include <functional>
#include <map>
#include <optional>
#include <span>

#include "transport/fabric/library.hpp"

namespace plait::fabric {

struct Close {
  template <class Object>
  void operator()(Object* object) const {
    object->fid.ops->close(&object->fid);
  }
};
template <class Object>
using Handle = std::unique_ptr<Object, Close>;

// How a peer names a byte of registered memory.
struct RemoteAddress {
  uint64_t address;
  uint64_t key;
};

// Registered memory. It must go before its endpoint.
class Region {
 public:
  Region(Handle<abi::Mr> region, uint64_t origin) : region_(std::move(region)), origin_(origin) {}

  [[nodiscard]] void* descriptor() const { return region_->mem_desc; }
  [[nodiscard]] RemoteAddress locate(const std::byte* data) const {
    return {reinterpret_cast<uintptr_t>(data) - origin_, region_->key};
  }

 private:
  Handle<abi::Mr> region_;
  uint64_t origin_;  // zero where peers give virtual addresses instead of offsets
};

class Domain {
 public:
  explicit Domain(Device device);

  [[nodiscard]] bool has_mode(int mr_mode) const {
    return (device_.info->domain_attr->mr_mode & mr_mode) != 0;
  }
  [[nodiscard]] bool has_sockets() const { return device_.provider.starts_with("tcp"); }
  [[nodiscard]] uint64_t registrations() const { return registrations_; }

 private:
  friend class FabricEndpoint;

  uint64_t next_key();

  Device device_;
  Handle<abi::Fabric> fabric_;
  Handle<abi::Domain> domain_;
  uint64_t registrations_ = 0;
};

// An endpoint's address.
struct Name {
  uint64_t length;
  std::array<std::byte, 64> bytes;
};

// Passed with each operation, and given back with its completion. The provider may write to it.
struct Request {
  abi::Context context;
  void* owner;
};

// Closing it is the only way to stop its operations: after that, none touches memory or completes.
class FabricEndpoint {
 public:
  // `result` is the length of a received message, or a negative error.
  using OnCompletion = std::function<void(void* owner, ssize_t result)>;

  FabricEndpoint(Domain& domain, size_t peers, OnCompletion on_completion);

  [[nodiscard]] Name name() const;
  abi::Address insert(const Name& name);

  // Whether memory that only this process accesses must be registered too.
  [[nodiscard]] bool needs_descriptors() const { return domain_.has_mode(abi::mr_local); }
  // Nothing if the provider refuses, as it may for read-only pages or beyond `ulimit -l`.
  std::optional<Region> try_register(std::span<const std::byte> memory, uint64_t access);
  // For memory that stays mapped until `forget`. `owner` tells it from earlier memory there.
  const Region* register_once(std::span<const std::byte> memory, uint64_t access, uint64_t owner);
  void forget(const std::function<bool(const std::byte* data, uint64_t owner)>& is_freed);

  // These return zero, -EAGAIN for "poll, and try again", or another negative error.
  ssize_t send(std::span<const std::byte> message, void* descriptor, abi::Address to,
               Request& request) {
    return after_posting(to, endpoint_->msg->send(endpoint_.get(), message.data(), message.size(),
                                                  descriptor, to, &request));
  }
  ssize_t receive(std::span<std::byte> into, void* descriptor, Request& request) {
    return endpoint_->msg->recv(endpoint_.get(), into.data(), into.size(), descriptor,
                                abi::any_address, &request);
  }
  ssize_t read(std::span<std::byte> into, void* descriptor, abi::Address peer, RemoteAddress from,
               Request& request) {
    return after_posting(
        peer, endpoint_->rma->read(endpoint_.get(), into.data(), into.size(), descriptor, peer,
                                   from.address, from.key, &request));
  }

  // Drives the provider, and returns whether anything has completed.
  bool poll();
  enum class Sleep : uint8_t { until_polled, not_now, briefly };
  Sleep prepare_to_sleep(std::vector<pollfd>& polled);

 private:
  ssize_t after_posting(abi::Address peer, ssize_t result) noexcept;

  Domain& domain_;
  // With the provider tcp, the peers to which it may not have a socket yet.
  std::map<abi::Address, Name> unconnected_;
  OnCompletion on_completion_;
  int wait_fd_ = -1;
  // They are closed from the last to the first.
  Handle<abi::Av> addresses_;
  Handle<abi::Cq> completions_;
  Handle<abi::Ep> endpoint_;
  std::map<std::pair<const std::byte*, uint64_t>, std::optional<Region>> regions_;
};

}  // namespace plait::fabric
