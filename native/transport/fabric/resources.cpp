#include "transport/fabric/resources.hpp"

#include <algorithm>
#include <cerrno>

#include "memory/shared_heap.hpp"

namespace plait::fabric {
namespace {

using namespace std::chrono_literals;

constexpr size_t receives_kept_posted = 16;
constexpr unsigned max_deferrals = 8;
constexpr size_t max_sends_in_flight = 4096;
// Registering commits and pins memory, so a vast array is registered in parts, as they are used.
constexpr size_t max_region_bytes = size_t{256} << 20;
constexpr uint64_t rma_access = abi::read | abi::remote_read;

Device find_device(const Nic& nic) {
  for (Device& device : devices()) {
    if (device.provider == nic.provider && device.domain == nic.name && device.ip == nic.ip)
      return std::move(device);
  }
  throw std::runtime_error("libfabric no longer has the device " + nic.name);
}

const Region& region_of(FabricEndpoint& endpoint, const Buffer& buffer, uint64_t access) {
  const Region* region = endpoint.register_once({buffer.data(), buffer.capacity}, access, 0);
  if (region == nullptr)
    throw std::runtime_error("libfabric cannot register memory (see `ulimit -l`)");
  return *region;
}

void* descriptor_of(FabricEndpoint& endpoint, const Buffer& buffer) {
  return endpoint.needs_descriptors()
             ? region_of(endpoint, buffer, abi::send | abi::recv).descriptor()
             : nullptr;
}

}  // namespace

Buffer& BufferPool::take(size_t bytes) {
  const size_t size_class = class_of(bytes);
  std::vector<Buffer*>& free = free_.at(size_class);
  if (free.empty()) {
    free.reserve(all_.size() + 1);  // so that giving back cannot fail
    Buffer fresh{.capacity = (size_t{4096} << size_class) + sizeof(MessageHeader)};
    fresh.memory.reserve(fresh.capacity);
    free.push_back(&all_.emplace_back(std::move(fresh)));
  }
  Buffer& buffer = *free.back();
  free.pop_back();
  buffer.request.owner = &buffer;
  buffer.bytes = bytes;
  buffer.sender = nullptr;
  buffer.ticket = 0;
  return buffer;
}

Resources::Resources(Client& client, std::span<const Nic> nics, size_t peers)
    : client_(client), peers_(peers) {
  for (const Nic& nic : nics) ports_.emplace_back(find_device(nic));
  if (!ports_.empty()) messages(0);  // so that init raises if it cannot be had
}

FabricEndpoint& Resources::messages(uint32_t nic) {
  Port& port = ports_.at(nic);
  if (port.messages) return *port.messages;
  FabricEndpoint& opened =
      port.messages.emplace(port.domain, peers_, [this, &port](void* owner, ssize_t result) {
        on_completion(port, *static_cast<Buffer*>(owner), result);
      });
  post_receives(port);
  return opened;
}

FabricEndpoint& Resources::rma(uint32_t nic) {
  Port& port = ports_.at(nic);
  if (port.rma) return *port.rma;
  return port.rma.emplace(port.domain, peers_,
                          [this](void* owner, ssize_t result) { client_.on_read(owner, result); });
}

void Resources::close_rma() noexcept {
  client_.before_closing_rma();
  for (Port& port : ports_) port.rma.reset();
}

void Resources::post_receives(Port& port) {
  while (port.messages && port.posted_receives < receives_kept_posted) {
    Buffer& buffer = pool_.take(max_message_bytes);
    const ssize_t result = port.messages->receive(
        {buffer.data(), buffer.bytes}, descriptor_of(*port.messages, buffer), buffer.request);
    if (result != 0) pool_.give_back(buffer);
    if (result == -EAGAIN) return;
    require(result, "post a receive");
    ++port.posted_receives;
  }
}

ssize_t Resources::send(uint32_t nic, Buffer& message, abi::Address to) {
  if (sends_in_flight_ == max_sends_in_flight) return -EAGAIN;
  FabricEndpoint& endpoint = messages(nic);
  const ssize_t result = endpoint.send({message.data(), message.bytes},
                                       descriptor_of(endpoint, message), to, message.request);
  if (result == 0) ++sends_in_flight_;
  return result;
}

void Resources::on_completion(Port& port, Buffer& buffer, ssize_t result) {
  if (buffer.sender != nullptr) {
    --sends_in_flight_;
    client_.on_sent(buffer, result);
    return;
  }
  --port.posted_receives;
  if (result < static_cast<ssize_t>(sizeof(MessageHeader))) {
    pool_.give_back(buffer);  // cut off, which its sender learns, or a stranger's
    return;
  }
  buffer.bytes = result;
  client_.on_message(buffer);
}

Lease Resources::lease(uint32_t nic, std::span<const std::byte> memory, uint64_t access,
                       const Buffer* buffer) {
  FabricEndpoint& endpoint = rma(nic);
  if (buffer != nullptr) return {&region_of(endpoint, *buffer, rma_access)};
  if (const auto array = SharedHeap::instance().array_at(memory.data(), memory.size())) {
    const size_t start =
        (memory.data() - array->memory.data()) / max_region_bytes * max_region_bytes;
    const auto rest = array->memory.subspan(start);
    const auto part = rest.first(std::min(rest.size(), max_region_bytes + max_frame_bytes));
    if (const Region* region = endpoint.register_once(part, rma_access, array->serial))
      return {region};
  }
  // Nothing tells plait when this memory is freed, so its region ends with the transfer.
  return {.own = endpoint.try_register(memory, access)};
}

// Their pages stay pinned until then.
void Resources::forget_freed_arrays() {
  SharedHeap& heap = SharedHeap::instance();
  if (std::exchange(frees_seen_, heap.frees()) == frees_seen_) return;
  for (Port& port : ports_) {
    if (!port.rma) continue;
    port.rma->forget([&](const std::byte* data, uint64_t serial) {
      return serial != 0 && !heap.holds(data, serial);
    });
  }
}

bool Resources::poll(bool has_transfers) {
  forget_freed_arrays();
  bool moved = false;
  for (Port& port : ports_) {
    post_receives(port);
    if (port.messages) moved = port.messages->poll() || moved;
  }
  // An offer that has come is read first. In software, serving the peer's read takes so long that
  // the two would otherwise run one after the other.
  deferrals_ = moved && deferrals_ < max_deferrals ? deferrals_ + 1 : 0;
  for (Port& port : ports_) {
    if (port.rma && has_transfers && deferrals_ == 0) moved = port.rma->poll() || moved;
  }
  return moved;
}

Duration Resources::prepare_to_sleep(std::vector<pollfd>& polled, bool has_transfers) {
  Duration longest = 50ms;  // cxi's descriptor can miss an event
  const auto prepare = [&](FabricEndpoint& endpoint) {
    const FabricEndpoint::Sleep sleep = endpoint.prepare_to_sleep(polled);
    if (sleep == FabricEndpoint::Sleep::briefly) longest = std::min<Duration>(longest, 1ms);
    if (sleep == FabricEndpoint::Sleep::not_now) longest = {};
  };
  for (Port& port : ports_) {
    if (port.messages) prepare(*port.messages);
    if (port.rma && has_transfers) prepare(*port.rma);
  }
  return longest;
}

uint64_t Resources::registrations() const {
  uint64_t count = 0;
  for (const Port& port : ports_) count += port.domain.registrations();
  return count;
}

}  // namespace plait::fabric
