#include "transport/fabric/objects.hpp"

#include <cerrno>

#include "system/sockets.hpp"

namespace plait::fabric {
namespace {

// More than the operations that can be in flight at once, since verbs cannot tell of an overrun.
constexpr size_t completion_queue_size = 8192;

template <class Object, class Open>
Handle<Object> open_object(const char* what, const Open& open) {
  Object* object = nullptr;
  require(open(&object), what);
  return Handle<Object>(object);
}

int bind_to(abi::Fid& object, abi::Fid& other, uint64_t flags = 0) {
  return object.ops->bind(&object, &other, flags);
}

int control(abi::Fid& object, int command, void* argument = nullptr) {
  return object.ops->control(&object, command, argument);
}

void avoid_bbr_of(const Name& endpoint) noexcept {
  avoid_bbr_at({endpoint.bytes.data(), std::min<size_t>(endpoint.length, endpoint.bytes.size())});
}

}  // namespace

Domain::Domain(Device device) : device_(std::move(device)) {
  abi::Info* info = device_.info.get();
  fabric_ = open_object<abi::Fabric>("open the fabric", [&](abi::Fabric** made) {
    return library().fi_fabric(info->fabric_attr, made, nullptr);
  });
  domain_ = open_object<abi::Domain>("open the device", [&](abi::Domain** made) {
    return fabric_->ops->domain(fabric_.get(), info, made, nullptr);
  });
}

// Random, since whoever guesses a key can read its region.
uint64_t Domain::next_key() {
  uint64_t key = 0;
  if (has_mode(abi::mr_prov_key)) return key;
  fill_random(std::as_writable_bytes(std::span(&key, 1)));
  const size_t key_bytes = device_.info->domain_attr->mr_key_size;
  return key_bytes > 0 && key_bytes < sizeof key ? key % abi::bit(static_cast<int>(8 * key_bytes))
                                                 : key >> 1;
}

FabricEndpoint::FabricEndpoint(Domain& domain, size_t peers, OnCompletion on_completion)
    : domain_(domain), on_completion_(std::move(on_completion)) {
  abi::Domain* parent = domain.domain_.get();
  abi::Info* info = domain.device_.info.get();
  addresses_ = open_object<abi::Av>("open an address vector", [&](abi::Av** made) {
    const int type = info->domain_attr->av_type;
    abi::AvAttr attributes{.type = type != 0 ? type : abi::av_table, .count = peers};
    return parent->ops->av_open(parent, &attributes, made, nullptr);
  });
  bool can_wait = true;
  completions_ = open_object<abi::Cq>("open a completion queue", [&](abi::Cq** made) {
    abi::CqAttr attributes{
        .size = completion_queue_size, .format = abi::cq_format_msg, .wait_obj = abi::wait_fd};
    if (parent->ops->cq_open(parent, &attributes, made, nullptr) == 0) return 0;
    can_wait = false;
    attributes.wait_obj = abi::wait_none;
    return parent->ops->cq_open(parent, &attributes, made, nullptr);
  });
  endpoint_ = open_object<abi::Ep>("open an endpoint", [&](abi::Ep** made) {
    return parent->ops->endpoint(parent, info, made, nullptr);
  });
  require(bind_to(endpoint_->fid, addresses_->fid), "bind an address vector");
  require(bind_to(endpoint_->fid, completions_->fid, abi::send | abi::recv),
          "bind a completion queue");
  require(control(endpoint_->fid, abi::enable), "enable an endpoint");
  if (can_wait && control(completions_->fid, abi::getwait, &wait_fd_) != 0) wait_fd_ = -1;
  if (domain.has_sockets()) avoid_bbr_of(name());
}

ssize_t FabricEndpoint::after_posting(abi::Address peer, ssize_t result) noexcept {
  if (result != 0 || unconnected_.empty()) return result;
  if (const auto connected = unconnected_.extract(peer)) avoid_bbr_of(connected.mapped());
  return result;
}

Name FabricEndpoint::name() const {
  Name name{};
  size_t length = name.bytes.size();
  require(endpoint_->cm->getname(&endpoint_->fid, name.bytes.data(), &length), "name an endpoint");
  name.length = length;
  return name;
}

abi::Address FabricEndpoint::insert(const Name& name) {
  abi::Address address = abi::any_address;
  const int inserted =
      addresses_->ops->insert(addresses_.get(), name.bytes.data(), 1, &address, 0, nullptr);
  require(inserted == 0 ? -EINVAL : inserted, "use a peer's address");
  if (domain_.has_sockets()) unconnected_[address] = name;
  return address;
}

std::optional<Region> FabricEndpoint::try_register(std::span<const std::byte> memory,
                                                   uint64_t access) {
  abi::Domain* parent = domain_.domain_.get();
  abi::Mr* made = nullptr;
  if (parent->mr->reg(&parent->fid, memory.data(), memory.size(), access, 0, domain_.next_key(), 0,
                      &made, nullptr) != 0) {
    return std::nullopt;
  }
  Handle<abi::Mr> region(made);
  if (domain_.has_mode(abi::mr_endpoint) &&
      (bind_to(region->fid, endpoint_->fid) != 0 || control(region->fid, abi::enable) != 0)) {
    return std::nullopt;
  }
  ++domain_.registrations_;
  const auto start = reinterpret_cast<uintptr_t>(memory.data());
  return Region(std::move(region), domain_.has_mode(abi::mr_virt_addr) ? 0 : start);
}

// A refusal is remembered too, since each try may take long.
const Region* FabricEndpoint::register_once(std::span<const std::byte> memory, uint64_t access,
                                            uint64_t owner) {
  const auto [entry, is_new] = regions_.try_emplace({memory.data(), owner});
  std::optional<Region>& region = entry->second;
  if (is_new || (!region && owner == 0)) region = try_register(memory, access);
  return region ? &*region : nullptr;
}

void FabricEndpoint::forget(const std::function<bool(const std::byte*, uint64_t)>& is_freed) {
  std::erase_if(regions_,
                [&](const auto& entry) { return is_freed(entry.first.first, entry.first.second); });
}

bool FabricEndpoint::poll() {
  const auto complete = [this](void* context, ssize_t result) {
    if (context != nullptr) on_completion_(static_cast<Request*>(context)->owner, result);
  };
  std::array<abi::CqEntry, 16> entries;
  const ssize_t count = completions_->ops->read(completions_.get(), entries.data(), entries.size());
  if (count == -EAGAIN) return false;
  if (count == -abi::eavail) {
    abi::CqError error{};
    if (completions_->ops->readerr(completions_.get(), &error, 0) <= 0) return false;
    complete(error.op_context, error.err != 0 ? -std::abs(error.err) : -EIO);
    return true;
  }
  require(count, "read its completions");
  for (const abi::CqEntry& entry : std::span(entries).first(count)) {
    complete(entry.op_context,
             (entry.flags & abi::recv) != 0 ? static_cast<ssize_t>(entry.len) : 0);
  }
  return count > 0;
}

FabricEndpoint::Sleep FabricEndpoint::prepare_to_sleep(std::vector<pollfd>& polled) {
  if (wait_fd_ < 0) return Sleep::briefly;
  abi::Fabric* fabric = domain_.fabric_.get();
  abi::Fid* queue = &completions_->fid;
  const int result = fabric->ops->trywait(fabric, &queue, 1);
  if (result != 0) return result == -EAGAIN ? Sleep::not_now : Sleep::briefly;
  polled.push_back({wait_fd_, POLLIN, 0});
  return Sleep::until_polled;
}

}  // namespace plait::fabric
