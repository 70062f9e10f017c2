// Gives a peer a plain link, or a striped one if several rails lead there.
#include "transport/tcp/tcp_link.hpp"
#include "transport/transport.hpp"

namespace plait {
namespace {

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(NetworkSetup setup) : setup_(std::move(setup)) {}

  std::unique_ptr<Link> open_link(uint32_t peer, PeerConnection connection) override {
    if (const auto rails = setup_.rails_to(peer); rails.size() == 1)
      return std::make_unique<TcpLink>(std::move(connection.stream), rails.front().own_nic);
    auto link = std::make_unique<StripedLink>(StripedStream());
    add_connection(*link, peer, std::move(connection));
    return link;
  }

  [[nodiscard]] bool connects_each_rail() const override { return true; }

  void add_connection(Link& link, uint32_t peer, PeerConnection connection) override {
    const Rail& rail = setup_.rails_to(peer)[connection.rail];
    static_cast<StripedLink&>(link).stream().add(
        std::move(connection.stream), rail, setup_.nics[rail.own_nic].name + " to " + rail.peer_ip);
  }

 private:
  const NetworkSetup setup_;
};

const Registration<TcpTransport> tcp_registration("tcp");

}  // namespace
}  // namespace plait
