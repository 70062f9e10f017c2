// The life of an endpoint and of its groups. waiting.cpp runs operations and waits for them.
#include "engine/endpoint.hpp"

#include <algorithm>

#include "transport/self.hpp"

namespace plait {

using namespace std::chrono_literals;

namespace {

struct Nobody final : Caller {};

// Beyond these ranks, a process announces its end only to peers that it has exchanged data with.
constexpr uint32_t always_told_of_end = 64;

}  // namespace

Endpoint::Endpoint(const std::string& socket_name, const std::string& ip)
    : generation_(fork_generation) {
  if (!socket_name.empty()) local_listener_ = listen_on(SocketAddress::abstract(socket_name));
  if (!ip.empty()) tcp_listener_ = listen_on(SocketAddress::tcp(ip, 0));
  hub_.on_message = [this](Peer& peer, const Frame& frame) {
    return messages_.deliver(peer, frame);
  };
}

Endpoint::~Endpoint() {
  Nobody nobody;
  close(nobody);
}

void Endpoint::join(const Membership& membership) {
  const auto size = static_cast<uint32_t>(membership.cards.size());
  Switchboard::Setup setup{.self = {membership.key, membership.rank, size}};
  hub_.peers = std::vector<Peer>(size);
  for (uint32_t number = 0; number < size; ++number) {
    const PeerCard& card = membership.cards[number];
    hub_.peers[number].number = number;
    hub_.peers[number].label = card.label;
    if (!card.ip.empty())
      hub_.peers[number].address = " at " + card.ip + " port " + std::to_string(card.port);
    PeerAddress& address = setup.addresses.emplace_back();
    if (!card.ip.empty()) address.tcp = SocketAddress::tcp(card.ip, card.port);
    if (!card.socket_name.empty()) {
      address.local = SocketAddress::abstract(card.socket_name);
      neighbours_.emplace(number, neighbours_.size());
    }
  }
  hub_.peers.at(membership.rank).link = std::make_unique<SelfLink>();
  make_link_ = transports().at(membership.transport);
  crowded_ = membership.crowded;
  throttled_ = membership.throttled;
  hub_.threads.resize(membership.threads);
  if (membership.trace) hub_.trace = std::make_unique<Trace>();

  Fd local_listener = std::move(local_listener_);
  Fd tcp_listener = std::move(tcp_listener_);
  if (size == 1) return;
  if (setup.addresses[membership.rank].tcp) setup.tcp_listener = std::move(tcp_listener);
  if (neighbours_.size() > 1) {
    shared_memory_ = std::make_unique<SharedMemory>(
        neighbours_.at(membership.rank), neighbours_.size(), membership.peer_memory, hub_.threads);
    setup.local_listener = std::move(local_listener);
    setup.handles = {shared_memory_->fd(), doorbell_.fd()};
  }
  const Lock lock(mutex_);
  Switchboard::Client& client = *this;
  hub_.switchboard = std::make_unique<Switchboard>(client, std::move(setup));
}

void Endpoint::flush(Duration limit, Caller& caller) {
  caller.before_blocking();
  Lock lock = acquire(&caller);
  if (closed_) return;
  const auto is_safe = [](const Peer& peer) {
    return peer.link == nullptr || peer.gone || peer.link->safe_to_close();
  };
  const auto all_safe = [&] {
    return !messages_.active() && std::ranges::all_of(hub_.peers, is_safe);
  };
  const Time deadline = Clock::now() + limit;
  // No event tells that a socket's data has been acknowledged, so this looks again and again.
  for (Duration pause = 1ms; !all_safe() && Clock::now() < deadline; pause += pause / 4) {
    if (drive_until(lock, caller, Clock::now() + pause, all_safe) == Outcome::interrupted) break;
    guarded(lock, [&] { supervisor_.ask_for_room({}); });
  }
}

void Endpoint::announce_end(bool is_normal, Caller& caller) {
  Lock lock = acquire(&caller);
  if (closed_ || hub_.switchboard == nullptr) return;
  guarded(lock, [&] {
    for (const Peer& peer : hub_.peers) {
      if (peer.link != nullptr || peer.number < always_told_of_end) {
        supervisor_.post(
            peer, {.fields = {.type = is_normal ? Note::Type::leaving : Note::Type::failing}});
      }
    }
  });
  lock.unlock();
  await_notes(caller);
}

void Endpoint::close(Caller& caller) {
  caller.before_blocking();
  Lock lock = acquire(&caller);
  if (std::exchange(closed_, true)) return;
  lock.unlock();

  {
    const std::scoped_lock nap_lock(nap_mutex_);
    stopping_ = true;
  }
  nap_ended_.notify_all();
  doorbell_.ring();
  if (progress_thread_.joinable()) progress_thread_.join();
  if (hub_.switchboard) hub_.switchboard->stop();

  lock.lock();
  hub_.switchboard.reset();
  hub_.backlogged.clear();
  for (Peer& peer : hub_.peers) {
    peer.link.reset();
    peer.parked.clear();
    peer.gone = true;
  }
  shared_memory_.reset();
  hub_.threads.resize(1);
  local_listener_ = {};
  tcp_listener_ = {};
  doorbell_ = Doorbell(Fd{});
}

void Endpoint::await_notes(Caller& caller) {
  caller.before_blocking();
  const auto all_posted = [&] {
    const Lock lock = acquire(&caller);
    return hub_.switchboard == nullptr || hub_.switchboard->all_posted();
  };
  const Time deadline = Clock::now() + 200ms;
  while (!all_posted() && Clock::now() < deadline) std::this_thread::sleep_for(100us);
}

void Endpoint::open(Context& context, std::span<const uint32_t> members, Caller& caller) {
  const Lock lock = acquire(&caller);
  for (const uint32_t number : members) context.members.push_back(&hub_.peers.at(number));
  context.closing = closed_;
  spare_memory_.reserve(spare_memory_bytes);
  hub_.contexts[context.id] = &context;
  supervisor_.adopt(context);
}

void Endpoint::close(Context& context, bool finish, Caller& caller) {
  Lock lock = acquire(&caller);
  if (hub_.context(context.id) != &context || std::exchange(context.closing, true)) return;
  guarded(lock, [&] { end_operations(context, finish, lock, caller); });
  hub_.contexts.erase(context.id);
  supervisor_.forget(context);
  context.scratch = {};
  context.widened = {};
  context.multicast.reset();
  guarded(lock, [&] {
    hub_.remember_closed(context);
    hub_.drop_stale_frames();
    after_change();
  });
}

void Endpoint::end_operations(Context& context, bool finish, Lock& lock, Caller& caller) {
  const auto pending = [&] {
    std::vector<Operation*> operations;
    for (Task* task = context.first; task != nullptr; task = task->next) operations.push_back(task);
    for (Transfer* transfer : messages_.transfers()) {
      if (transfer->context == &context) operations.push_back(transfer);
    }
    return operations;
  };
  if (has_work()) progress();
  for (Operation* operation : pending()) {
    if (operation->call.kind == Kind::recv &&
        static_cast<Transfer*>(operation)->stage == Transfer::Stage::unannounced) {
      supervisor_.cancel(*operation, closed_group());
    }
  }
  if (finish && !pending().empty() && std::ranges::all_of(pending(), &Operation::detached)) {
    for (Operation* operation : pending()) ++operation->waiters;
    drive_until(lock, caller, Time::max(), [&] { return pending().empty(); });
  }
  if (!pending().empty()) {
    Failure failure = lost(context, "", {context.rank}, "closed the group during a call");
    failure.is_cancellation = true;
    supervisor_.break_group(context, failure, true);
  }
  messages_.abandon(context, closed_group());
}

void Endpoint::break_busy_groups(Context* also) noexcept {
  spare_memory_ = {};
  const std::string what = describe_current_exception();
  const auto break_group = [&](Context& context) {
    supervisor_.break_group(context, lost(context, "", {context.rank}, what), true);
  };
  if (also != nullptr) break_group(*also);
  while (!executor_.busy().empty()) break_group(*executor_.busy().back());
  while (!messages_.transfers().empty()) break_group(*messages_.transfers().front()->context);
  if (shared_memory_) shared_memory_->wake_neighbours();
  rouse();
}

void Endpoint::abort(Context& context, const std::vector<uint32_t>& ranks, const std::string& what,
                     Caller& caller) {
  Lock lock = acquire(&caller);
  if (hub_.context(context.id) != &context) return;
  guarded(lock, [&] {
    supervisor_.break_group(context, lost(context, "", ranks, what), true);
    after_change();
  });
}

void Endpoint::refuse(Context& context, const std::string& reason, Caller& caller) {
  const Lock lock = acquire(&caller);
  try {
    if (context.closing || context.broken) return;
    supervisor_.refuse(context, reason);
  } catch (const std::exception&) {
    break_busy_groups(&context);
  }
}

void Endpoint::inspect(Caller& caller, const std::function<void(Hub&)>& read) {
  const Lock lock = acquire(&caller);
  read(hub_);
}

void Endpoint::on_socket(uint32_t peer, Fd socket) {
  const Lock lock = acquire(nullptr);
  hub_.peers[peer].link = make_link_(std::move(socket));
  after_change();
}

void Endpoint::on_neighbour(uint32_t peer, ShmHandles handles) {
  const Lock lock = acquire(nullptr);
  try {
    hub_.peers[peer].link = shared_memory_->attach(neighbours_.at(peer), std::move(handles));
  } catch (const std::exception&) {
    hub_.peers[peer].own_fault = describe_current_exception();
  }
  after_change();
}

void Endpoint::on_note(uint32_t peer, std::span<const std::byte> note) {
  const std::optional<Note> decoded = Note::decode(note);
  if (!decoded) return;
  const Lock lock = acquire(nullptr);
  supervisor_.on_note(hub_.peers[peer], *decoded);
  after_change();
}

void Endpoint::on_exception() noexcept {
  const Lock lock = acquire(nullptr);
  break_busy_groups(nullptr);
}

void Endpoint::on_gone(uint32_t peer, const std::string& fault) {
  const Lock lock = acquire(nullptr);
  Peer& departed = hub_.peers[peer];
  departed.gone = true;
  departed.fault = fault;
  if (departed.link != nullptr) departed.link->peer_is_gone();
  after_change();
}

}  // namespace plait
