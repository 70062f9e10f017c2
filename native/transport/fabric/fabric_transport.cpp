// Drives libfabric for all links at once, since they share its endpoints.
#include <algorithm>

#include "transport/fabric/fabric_link.hpp"

namespace plait::fabric {
namespace {

class FabricTransport final : public Transport, private Resources::Client {
 public:
  explicit FabricTransport(NetworkSetup setup)
      : setup_(std::move(setup)), resources_(*this, setup_.nics, setup_.rails.size()) {}

  std::unique_ptr<Link> open_link(uint32_t peer, PeerConnection connection) override {
    links_.reserve(std::bit_ceil(links_.size() + 1));
    agenda_.busy.reserve(links_.capacity());  // so that no link fails to join it
    auto link =
        std::make_unique<FabricLink>(resources_, agenda_, static_cast<uint32_t>(links_.size()),
                                     setup_.rails_to(peer), std::move(connection.stream));
    links_.push_back(link.get());
    return link;
  }

  [[nodiscard]] bool needs_progress() const override { return true; }

  bool progress(Polling polling) override {
    bool moved = advance_links();
    const bool is_wanted = agenda_.wants_poll || !agenda_.busy.empty();
    if (polling == Polling::always || (polling == Polling::if_wanted && is_wanted)) {
      agenda_.wants_poll = false;
      if (resources_.poll(any_busy(&FabricLink::has_transfers))) {
        moved = true;
        advance_links();
      }
    }
    return moved;
  }

  [[nodiscard]] bool has_backlog() const override { return any_busy(&FabricLink::holds_up_peer); }

  Time prepare_to_sleep(std::vector<pollfd>& polled) override {
    const Duration longest =
        resources_.prepare_to_sleep(polled, any_busy(&FabricLink::has_transfers));
    agenda_.wants_poll = true;
    constexpr Duration retry_gap = std::chrono::milliseconds(1);
    return Clock::now() +
           (any_busy(&FabricLink::must_retry) ? std::min(longest, retry_gap) : longest);
  }

  void count(NetworkCounts& counts) const override {
    counts.registrations = resources_.registrations();
  }

  void before_closing() noexcept override {
    resources_.close_rma();
    links_.clear();
    agenda_.busy.clear();
  }

 private:
  [[nodiscard]] bool any_busy(bool (FabricLink::*has)() const) const {
    return std::ranges::any_of(agenda_.busy, has);
  }

  bool advance_links() {
    bool moved = false;
    // NOLINTNEXTLINE(modernize-loop-convert): a link may join meanwhile
    for (size_t i = 0; i < agenda_.busy.size(); ++i) moved = agenda_.busy[i]->progress() || moved;
    std::erase_if(agenda_.busy, std::mem_fn(&FabricLink::leave_agenda_if_idle));
    return moved;
  }

  void on_message(Buffer& message) override {
    const uint32_t number = message.header().link;
    if (number >= links_.size() || !links_[number]->on_message(message))
      resources_.pool().give_back(message);
  }

  void on_sent(Buffer& message, ssize_t result) override {
    message.sender->on_sent(message, result);
  }

  void on_read(void* owner, ssize_t result) override { Reader::on_read(owner, result); }

  void before_closing_rma() noexcept override {
    for (FabricLink* link : links_) link->before_closing_rma();
  }

  const NetworkSetup setup_;
  Agenda agenda_;
  std::vector<FabricLink*> links_;
  Resources resources_;
};

const Registration<FabricTransport> fabric_registration("libfabric");

}  // namespace
}  // namespace plait::fabric
