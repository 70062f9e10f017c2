#include "engine/endpoint.hpp"

#include <algorithm>

namespace plait {
namespace {

using namespace std::chrono_literals;

Engine::Setup engine_setup(const Membership& membership) {
  Engine::Setup setup{
      .rank = membership.rank,
      .reads_peer_memory = membership.reads_peer_memory,
      .splits_copies = !membership.sharing.is_crowded,
      .network = network_transports().at(membership.network)(membership.network_setup),
      .threads = membership.threads,
      .traces = membership.traces,
      .advice = membership.advice};
  for (const PeerInfo& info : membership.peers) {
    const auto number = static_cast<uint32_t>(setup.peers.size());
    setup.peers.emplace_back(
        number, info.label,
        info.ip.empty() ? "" : " at " + info.ip + " port " + std::to_string(info.port));
    if (!info.socket_name.empty()) setup.neighbours.push_back(number);
  }
  return setup;
}

}  // namespace

Listeners open_listeners(const std::string& socket_name, const std::string& ip) {
  Listeners listeners;
  if (!socket_name.empty()) listeners.local = listen_on(SocketAddress::abstract(socket_name));
  if (!ip.empty()) listeners.tcp = listen_on(SocketAddress::tcp(ip, 0));
  return listeners;
}

Endpoint::Endpoint(Listeners listeners, const Membership& membership)
    : loop_(engine_setup(membership), control_, membership.sharing) {
  const auto size = static_cast<uint32_t>(membership.peers.size());
  if (size == 1) {
    control_.stop();
    control_.close_descriptors();
    return;
  }
  ConnectionManager::Setup setup{.self = {membership.key, membership.rank, size}};
  const NetworkSetup& network = membership.network_setup;
  const bool connects_each_rail = loop_.access(nullptr, std::mem_fn(&Engine::connects_each_rail));
  for (const PeerInfo& info : membership.peers) {
    const auto rails = network.rails_to(static_cast<uint32_t>(setup.addresses.size()));
    PeerAddress& address = setup.addresses.emplace_back();
    for (const Rail& rail : connects_each_rail ? rails : rails.first(0)) {
      if (rail.peer_ip.empty()) continue;
      address.tcp.push_back({SocketAddress::tcp(rail.peer_ip, rail.peer_port),
                             SocketAddress::tcp(network.nics.at(rail.own_nic).ip, 0)});
    }
    if (address.tcp.empty() && !info.ip.empty())
      address.tcp.push_back({SocketAddress::tcp(info.ip, info.port)});
    address.is_encrypted = info.is_encrypted;
    if (!info.socket_name.empty()) address.local = SocketAddress::abstract(info.socket_name);
  }
  if (!setup.addresses[membership.rank].tcp.empty()) {
    setup.listeners.tcp = std::move(listeners.tcp);
    setup.listeners.other_nics = std::move(listeners.other_nics);
  }
  if (const ShmTransport* shared_memory =
          loop_.access(nullptr, std::mem_fn(&Engine::shared_memory))) {
    setup.listeners.local = std::move(listeners.local);
    setup.handles = {shared_memory->segment_fd(), shared_memory->heap_fd(), loop_.doorbell_fd()};
  }
  ConnectionManager::Client& client = *this;
  connections_ = std::make_unique<ConnectionManager>(client, control_, std::move(setup));
}

Endpoint::~Endpoint() {
  struct Nobody final : Caller {
  } nobody;
  close(nobody);
}

void Endpoint::flush(Duration limit, Caller& caller) {
  caller.before_blocking();
  const Time deadline = Clock::now() + limit;
  // No event tells that a socket's data has been acknowledged, so this looks again and again.
  for (Duration pause = 1ms; Clock::now() < deadline; pause += pause / 4) {
    if (loop_.wait_until(&Engine::is_safe_to_close, Clock::now() + pause, caller) !=
        Outcome::out_of_time)
      return;
    loop_.update(&caller, nullptr, &Engine::ask_peers_for_room);
  }
}

void Endpoint::say_goodbye(bool is_normal, Caller& caller) {
  loop_.update(&caller, nullptr, [&](Engine& engine) { engine.say_goodbye(is_normal); });
  flush_control_messages(caller);
}

void Endpoint::flush_control_messages(Caller& caller) {
  caller.before_blocking();
  const Time deadline = Clock::now() + 200ms;
  while (!control_.is_flushed() && Clock::now() < deadline) std::this_thread::sleep_for(100us);
}

void Endpoint::close(Caller& caller) {
  caller.before_blocking();
  if (!loop_.stop(caller)) return;
  connections_.reset();
  control_.close_descriptors();
  loop_.shut_down();
}

std::unique_ptr<Group> Endpoint::open(uint64_t id, uint32_t rank, std::span<const uint32_t> members,
                                      Caller& caller) {
  return loop_.access(&caller, [&](Engine& engine) { return engine.open(id, rank, members); });
}

void Endpoint::add_multicast(Group& group, std::unique_ptr<MulticastLink> link, bool is_required,
                             Caller& caller) {
  loop_.access(&caller,
               [&](Engine& engine) { engine.add_multicast(group, std::move(link), is_required); });
}

void Endpoint::close(Group& group, bool finish, Caller& caller) {
  Communicator& communicator = group.communicator();
  bool was_closing = false;
  bool waits = false;
  loop_.update(&caller, &communicator, [&](Engine& engine) {
    was_closing = communicator.is_closing();
    if (was_closing) return;
    const std::vector<Operation*> left = engine.begin_closing(group);
    waits = finish && !left.empty() && std::ranges::all_of(left, &Operation::is_async);
    if (waits) std::ranges::for_each(left, &Operation::add_waiter);
    if (!waits) engine.end_operations(group);
  });
  if (was_closing) return;
  if (waits) {
    loop_.wait_until([&](const Engine& engine) { return engine.operations_of(group).empty(); },
                     Time::max(), caller);
    loop_.update(&caller, &communicator, [&](Engine& engine) { engine.end_operations(group); });
  }
  loop_.update(&caller, nullptr, [&](Engine& engine) { engine.finish_closing(group); });
}

void Endpoint::abort(Group& group, Cause cause, const std::vector<uint32_t>& ranks,
                     Caller& caller) {
  Communicator& communicator = group.communicator();
  const Failure failure = blame(communicator, nullptr, cause, ranks);
  loop_.update(&caller, &communicator,
               [&](Engine& engine) { engine.abort(communicator, failure); });
}

void Endpoint::skip_collective(Group& group, const std::string& reason, Caller& caller) {
  Communicator& communicator = group.communicator();
  loop_.update(&caller, &communicator,
               [&](Engine& engine) { engine.skip_collective(communicator, reason); });
}

void Endpoint::start_timeout(Operation& operation, Caller& caller) {
  loop_.access(&caller, [&](Engine& /*engine*/) { operation.add_waiter(); });
}

Endpoint::GroupStatistics Endpoint::statistics(Group& group, Caller& caller) {
  return loop_.access(&caller, [&](Engine& /*engine*/) {
    GroupStatistics statistics{.traffic = group.communicator().statistics()};
    if (const MulticastChannel* multicast = group.collectives().multicast()) {
      statistics.datagrams = multicast->counts();
      statistics.lossy_rank = multicast->given_up_for();
    }
    return statistics;
  });
}

void Endpoint::on_connection(uint32_t peer, bool is_local, PeerConnection connection) {
  loop_.update(nullptr, nullptr, [&](Engine& engine) {
    engine.on_connection(peer, is_local, std::move(connection));
  });
}

void Endpoint::on_message(uint32_t peer, const ControlMessage& message) {
  loop_.update(nullptr, nullptr, [&](Engine& engine) { engine.on_message(peer, message); });
}

void Endpoint::on_gone(uint32_t peer, const std::string& fault) {
  loop_.update(nullptr, nullptr, [&](Engine& engine) { engine.on_gone(peer, fault); });
}

void Endpoint::on_corrupt(uint32_t peer) {
  loop_.update(nullptr, nullptr, [&](Engine& engine) { engine.on_corrupt(peer); });
}

void Endpoint::on_exception() noexcept {
  loop_.update(nullptr, nullptr, [](Engine& engine) { engine.recover_from_exception(nullptr); });
}

}  // namespace plait
