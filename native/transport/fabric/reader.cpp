#include "transport/fabric/reader.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace plait::fabric {

Reader::Reader(Resources& resources, std::span<const Rail> rails) : resources_(resources) {
  for (const Rail& rail : rails) {
    parts_.push_back({.rail = rail});
    total_speed_ += rail.speed;
  }
}

void Reader::set_endpoints(std::span<const std::byte> names) {
  for (Part& part : parts_) {
    std::memcpy(&part.name, names.data(), sizeof part.name);
    names = names.subspan(sizeof part.name);
    part.peer.reset();
  }
  ++generation_;
  endpoints_set_at_ = Clock::now();
}

bool Reader::start(const Offered& offered, std::span<std::byte> into, const Buffer* buffer) {
  constexpr size_t cache_line = 64;
  size_t begin = 0;
  double speed = 0;
  for (size_t i = 0; i < parts_.size(); ++i) {
    Part& part = parts_[i];
    speed += part.rail.speed;
    const auto share = static_cast<size_t>(static_cast<double>(into.size()) * speed / total_speed_);
    const size_t end = i + 1 < parts_.size() ? share / cache_line * cache_line : into.size();
    part.into = into.subspan(begin, end - begin);
    part.from = {offered.places[i].address + begin, offered.places[i].key};
    begin = end;
    if (part.into.empty() || !resources_.rma(part.rail.own_nic).needs_descriptors()) continue;
    part.lease = resources_.lease(part.rail.own_nic, part.into, abi::read, buffer);
    if (part.lease.region() == nullptr) {
      reset();
      return false;
    }
  }
  for (Part& part : parts_) part.state = part.into.empty() ? State::done : State::reading;
  destination_ = into.data();
  started_in_ = generation_;
  progress();
  return true;
}

bool Reader::post(Part& part) {
  ssize_t result = -ESTALE;  // the offer's keys are not those of the peer's new endpoints
  if (started_in_ == generation_) {
    FabricEndpoint& endpoint = resources_.rma(part.rail.own_nic);
    if (!part.peer) part.peer = endpoint.insert(part.name);
    const Region* region = part.lease.region();
    part.request.owner = &part;
    result = endpoint.read(part.into, region != nullptr ? region->descriptor() : nullptr,
                           *part.peer, part.from, part.request);
  }
  if (result == -EAGAIN) return false;
  result == 0 ? void(part.is_posted = true) : on_read(&part, result);
  return true;
}

bool Reader::progress() {
  bool moved = false;
  for (Part& part : parts_) {
    if (part.state == State::reading && !part.is_posted) moved = post(part) || moved;
  }
  return moved;
}

void Reader::on_read(void* owner, ssize_t result) {
  Part& part = *static_cast<Part*>(owner);
  part.is_posted = false;
  part.result = result;
  part.state = result < 0 ? State::failed : State::done;
  if (result >= 0) part.bytes_read += part.into.size();
}

Reader::State Reader::state() const {
  for (const State first : {State::reading, State::failed, State::idle}) {
    if (std::ranges::count(parts_, first, &Part::state) > 0) return first;
  }
  return State::done;
}

bool Reader::is_in_flight() const { return std::ranges::any_of(parts_, &Part::is_posted); }

bool Reader::is_waiting_to_post() const {
  return std::ranges::any_of(
      parts_, [](const Part& part) { return part.state == State::reading && !part.is_posted; });
}

ReadFailure Reader::failure() const {
  return {started_in_, std::ranges::find(parts_, State::failed, &Part::state)->result};
}

bool Reader::is_stuck() const {
  return started_in_ != generation_ && is_in_flight() &&
         Clock::now() - endpoints_set_at_ > std::chrono::milliseconds(200);
}

void Reader::reset() noexcept {
  for (Part& part : parts_) {
    part.state = State::idle;
    part.is_posted = false;
    part.lease = {};
  }
  destination_ = nullptr;
}

void Reader::before_closing_rma() noexcept {
  if (state() != State::done) reset();
  for (Part& part : parts_) {
    part.lease = {};
    part.peer.reset();
  }
}

void Reader::count(NetworkCounts& counts) const {
  for (const Part& part : parts_) counts.received[part.rail.own_nic] += part.bytes_read;
}

}  // namespace plait::fabric
