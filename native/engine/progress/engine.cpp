#include "engine/progress/engine.hpp"

#include "engine/faults/report.hpp"
#include "transport/self_link.hpp"

namespace plait {
namespace {

constexpr size_t spare_memory_bytes = size_t{1} << 20;

std::unique_ptr<ShmTransport> make_shared_memory(const Engine::Setup& setup, ThreadPool& threads) {
  if (setup.neighbours.size() < 2) return nullptr;
  return std::make_unique<ShmTransport>(setup.rank, setup.neighbours, setup.reads_peer_memory,
                                        setup.splits_copies, threads);
}

}  // namespace

Engine::Engine(Setup setup, ControlPlane& control, PassiveWaiters& passive_waiters)
    : threads_(setup.threads),
      trace_(setup.traces ? std::make_unique<Trace>() : nullptr),
      shared_memory_(make_shared_memory(setup, threads_)),
      network_(std::move(setup.network)),
      driven_network_(network_->needs_progress() ? network_.get() : nullptr),
      peers_(std::move(setup.peers), [&control](uint32_t peer) { control.request_link(peer); }),
      completions_(passive_waiters, trace_.get()),
      demux_(peers_.all().size(), communicators_,
             [this](Peer& peer, const Frame& frame) { return messages_.on_frame(peer, frame); }),
      collectives_(peers_, demux_, completions_, threads_, trace_.get()),
      messages_(peers_, communicators_, demux_, completions_, threads_),
      notifier_(control, peers_),
      breaker_(communicators_, demux_, collectives_, messages_, notifier_),
      disputes_(communicators_, notifier_),
      responder_(communicators_, demux_, collectives_, messages_, notifier_),
      watchdog_(control, demux_, collectives_, messages_, notifier_, breaker_, disputes_,
                std::move(setup.advice)) {
  peers_.at(setup.rank).attach(std::make_unique<SelfLink>());
}

void Engine::shut_down() {
  is_shut_down_ = true;
  network_->before_closing();
  driven_network_ = nullptr;
  peers_.close();
  demux_.clear();
  shared_memory_.reset();
  network_.reset();
  threads_.resize(1);
  spare_memory_ = {};
}

std::unique_ptr<Group> Engine::open(uint64_t id, uint32_t rank, std::span<const uint32_t> members) {
  spare_memory_.reserve(spare_memory_bytes);
  std::vector<Peer*> peers;
  for (const uint32_t number : members) peers.push_back(&peers_.at(number));
  auto group = std::make_unique<Group>(id, rank, std::move(peers), collectives_.tools());
  if (is_shut_down_) group->communicator().set_closing();
  breaker_.on_opened(group->communicator());
  if (!is_shut_down_)
    communicators_.add(group->communicator());  // last, since nothing may throw after it
  if (group->communicator().failure() != nullptr) demux_.drop_stale();
  return group;
}

void Engine::add_multicast(Group& group, std::unique_ptr<MulticastLink> link, bool is_required) {
  collectives_.add_multicast(group.collectives(), std::move(link), is_required);
}

std::vector<Operation*> Engine::operations_of(Group& group) const {
  std::vector<Operation*> operations;
  for (CollectiveOp* each = group.collectives().first(); each != nullptr; each = each->next()) {
    operations.push_back(each);
  }
  for (MessageOp* each : messages_.pending()) {
    if (&each->communicator() == &group.communicator()) operations.push_back(each);
  }
  return operations;
}

std::vector<Operation*> Engine::begin_closing(Group& group) {
  group.communicator().set_closing();
  if (has_work()) progress();
  for (auto next = messages_.pending().begin(); next != messages_.pending().end();) {
    MessageOp& each = **next++;
    if (&each.communicator() == &group.communicator() && !each.is_send() && each.is_unannounced()) {
      messages_.fail(each, closed_here());
    }
  }
  return operations_of(group);
}

void Engine::end_operations(Group& group) {
  Communicator& communicator = group.communicator();
  if (!operations_of(group).empty()) {
    abort(communicator,
          blame(communicator, nullptr, Cause::closed_during_call, {communicator.rank()}));
  }
  messages_.fail_all(communicator, closed_here());
}

void Engine::finish_closing(Group& group) noexcept {
  const Communicator& communicator = group.communicator();
  CollectiveScheduler::close(group.collectives());
  disputes_.forget(communicator);
  watchdog_.forget(communicator);
  try {
    communicators_.remove(communicator);
  } catch (const std::bad_alloc&) {
    recover_from_exception(nullptr);
  }
  demux_.drop_stale();
}

void Engine::fail(Operation& operation, const Failure& failure) {
  completions_.fail(operation, std::make_unique<Failure>(failure));
}

inline bool Engine::admit(Operation& operation) {
  Communicator& communicator = operation.communicator();
  completions_.start(operation);
  if (communicator.is_closing() || communicator.failure() != nullptr) [[unlikely]] {
    fail(operation, communicator.is_closing() ? closed_here() : *communicator.failure());
    return false;
  }
  communicator.count_call();
  responder_.record_call(operation);
  return true;
}

bool Engine::start(Group& group, CollectiveOp& operation) {
  if (!admit(operation)) return false;
  Communicator& communicator = group.communicator();
  // The order of the two calls would be a matter of chance, and might be another on the next rank.
  if (group.collectives().has_blocking_call()) [[unlikely]] {
    Failure failure = blame(communicator, nullptr, Cause::concurrent_calls, {communicator.rank()});
    abort(communicator, failure);
    failure.cause = Cause::misuse;
    fail(operation, failure);
    return false;
  }
  communicator.set_last_algorithm(operation.call().algorithm);
  collectives_.enqueue(group.collectives(), operation);
  return true;
}

bool Engine::start(Group& /*group*/, MessageOp& operation) {
  if (!admit(operation)) return false;
  messages_.start(operation);
  return true;
}

void Engine::skip_collective(Communicator& communicator, const std::string& reason) {
  if (communicator.is_closing() || communicator.failure() != nullptr) return;
  const uint32_t sequence = communicator.issue();
  disputes_.forget(communicator, sequence);
  demux_.drop_stale();
  disputes_.state(communicator, sequence, reason);
}

void Engine::abort(Communicator& communicator, const Failure& failure) {
  if (communicators_.find(communicator.id()) == &communicator)
    breaker_.break_everywhere(communicator, failure);
}

// NOLINTNEXTLINE(bugprone-exception-escape): std::visit throws only for a valueless variant
void Engine::recover_from_exception(Communicator* also) noexcept {
  spare_memory_ = {};
  const std::string what = describe_current_exception();
  const auto give_up = [&](Communicator& communicator) {
    breaker_.break_everywhere(
        communicator, blame(communicator, nullptr, Cause::exhausted, {communicator.rank()}, what));
  };
  if (also != nullptr) give_up(*also);
  while (!collectives_.busy().empty()) give_up(collectives_.busy().back()->communicator());
  while (!messages_.pending().empty()) give_up(messages_.pending().front()->communicator());
}

void Engine::fail_unstarted(Operation& operation) noexcept {
  fail(operation, *operation.communicator().failure());
}

bool Engine::progress() {
  bool moved = peers_.has_backlog() && peers_.flush();
  moved = collectives_.progress() || moved;
  // While collectives move, their frames are left to them and not copied aside in search of
  // messages.
  if (messages_.is_active() && (!moved || ++passes_without_messages_ % 16 == 0)) {
    moved = messages_.progress() || moved;
  }
  if (driven_network_ != nullptr) [[unlikely]] {
    // A call that has just ended is not kept waiting for a look at what is new.
    const bool is_over = moved && !has_work();
    moved =
        drive_network(is_over ? Transport::Polling::never : Transport::Polling::if_wanted) || moved;
  }
  moved = moved || (shared_memory_ && shared_memory_->help_neighbours());
  wake_neighbours();
  return demux_.take_has_diverted() || moved;
}

Time Engine::take_poll_requests(std::vector<pollfd>& polled) {
  for (const Peer& peer : peers_.all()) {
    if (peer.link() != nullptr) peer.link()->append_poll_requests(polled);
  }
  Time wake_at =
      driven_network_ != nullptr ? driven_network_->prepare_to_sleep(polled) : Time::max();
  for (const CollectiveQueue* queue : collectives_.busy()) {
    const MulticastChannel* multicast = queue->run().multicast();
    if (multicast == nullptr || queue->run().is_disputed()) continue;
    polled.push_back(multicast->link().poll_request());
    wake_at = std::min(wake_at, multicast->link().wake_at());
  }
  return wake_at;
}

void Engine::on_connection(uint32_t peer, bool is_local, PeerConnection connection) {
  Transport& transport = is_local ? *shared_memory_ : *network_;
  if (Link* link = peers_.at(peer).link()) {
    transport.add_connection(*link, peer, std::move(connection));
    return;
  }
  try {
    peers_.at(peer).attach(transport.open_link(peer, std::move(connection)));
  } catch (const std::exception&) {
    peers_.at(peer).set_local_error(describe_current_exception());
  }
}

void Engine::on_corrupt(uint32_t peer) {
  for (Communicator* each : communicators_.all()) {
    const uint32_t rank = each->rank_of(peers_.at(peer));
    if (rank < each->size()) breaker_.break_everywhere(*each, corrupt_link(*each, nullptr, rank));
  }
}

std::vector<std::string> Engine::take_warnings() {
  std::vector<std::string> warnings = watchdog_.take_warnings();
  for (const Peer& peer : peers_.all()) {
    const std::string news = peer.link() != nullptr ? peer.link()->take_warning() : "";
    if (news.empty()) continue;
    warnings.push_back("the link to rank " + std::to_string(peer.number()) + " (" + peer.label() +
                       "): " + news);
  }
  return warnings;
}

NetworkCounts Engine::network_counts() const {
  NetworkCounts counts;
  if (network_) network_->count(counts);
  for (const Peer& peer : peers_.all()) {
    if (peer.link() != nullptr) peer.link()->count(counts);
  }
  return counts;
}

std::string Engine::report() const {
  return write_report(peers_, communicators_, collectives_, messages_, responder_, watchdog_);
}

void Engine::on_message(uint32_t peer, const ControlMessage& message) {
  Peer& sender = peers_.at(peer);
  if (const auto* query = std::get_if<Query>(&message.header)) {
    if (query->doubts_link != 0) peers_.expose_loss(sender);
    // The peer may be waiting for no more than this. Each poll takes a few events.
    for (int polls = 0; polls < 16 && drive_network(Transport::Polling::always); ++polls) {
    }
    responder_.on_query(sender, *query);
    drive_network(Transport::Polling::never);
  } else if (const auto* status = std::get_if<Status>(&message.header)) {
    watchdog_.on_status(sender, *status, message.text);
  } else if (const auto* statement = std::get_if<Statement>(&message.header)) {
    disputes_.on_statement(sender, *statement, message.text);
  } else if (const auto* broken = std::get_if<Broken>(&message.header)) {
    breaker_.on_broken(*broken, message);
  } else if (const auto* goodbye = std::get_if<Goodbye>(&message.header)) {
    sender.set_ends_normally(goodbye->is_normal != 0);
  }
}

}  // namespace plait
