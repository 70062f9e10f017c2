// A peer that holds the key sends any frames while this rank sends, receives and reduces. Buffers
// are exactly as long as their calls say, so the sanitizers see any length that goes unchecked.
#include <fuzzer/FuzzedDataProvider.h>

#include "engine/collective/scheduler.hpp"
#include "engine/p2p/point_to_point.hpp"
#include "programs.hpp"
#include "transport/self_link.hpp"
#include "wire.hpp"

namespace plait::testing {
namespace {

// Few, so that a frame often fits a call. The last is too long for an eager send.
constexpr std::array<uint32_t, 6> lengths{0, 1, 8, 64, 100, PointToPoint::eager_bytes + 1};

std::vector<Peer> two_peers() {
  std::vector<Peer> peers;
  for (const uint32_t number : {0, 1}) peers.emplace_back(number, "", "");
  return peers;
}

class Rank {
 public:
  explicit Rank(FuzzedDataProvider& input) : input_(input) {
    peers_.at(0).attach(std::make_unique<SelfLink>());
    peers_.at(1).attach(wire_.connect());
    communicators_.add(communicator_);
  }

  void run() {
    using LaterSlices = FrameDemux::LaterSlices;
    for (int turn = 0; turn < 48 && input_.remaining_bytes() > 0; ++turn) {
      switch (up_to(8)) {
        case 0: start_message(); break;
        case 1: start_collective(); break;
        case 2: wire_.queue(input_.ConsumeBytes<std::byte>(up_to(64))); break;
        case 3:
          demux_.drain(peers_.at(1), input_.ConsumeBool() ? LaterSlices::take : LaterSlices::leave);
          break;
        case 4: give_up(); break;
        case 5: wire_.discard_replies(); break;
        default: wire_.queue_frame(header());
      }
      wire_.release(input_.ConsumeBool() ? up_to(255) : SIZE_MAX);
      progress();
    }
    wire_.hang_up();
    progress();
    while (queue_.first() != nullptr) scheduler_.fail_first(queue_, failure_);
    point_to_point_.fail_all(communicator_, failure_);
    for (const CollectiveOp& collective : collectives_) CHECK(collective.is_done());
    for (const MessageOp& message : messages_)
      CHECK(message.is_done() && message.moved_bytes() <= message.bytes());
  }

 private:
  uint32_t up_to(uint32_t most) { return input_.ConsumeIntegralInRange<uint32_t>(0, most); }
  uint32_t length() { return lengths[up_to(lengths.size() - 1)]; }
  uint64_t any_length() {
    return input_.ConsumeBool() ? input_.ConsumeIntegral<uint64_t>() : length();
  }

  void progress() {
    peers_.flush();
    scheduler_.progress();
    if (point_to_point_.is_active()) point_to_point_.progress();
  }

  View new_buffer(size_t bytes) {
    const ptrdiff_t stride = 1 + up_to(1);
    Bytes& memory = buffers_.emplace_back(bytes > 0 ? (bytes - 1) * stride + 1 : 0);
    View view;
    view.append(memory.data(), 1, std::array{View::Axis{bytes, stride}});
    return view;
  }

  void start_message() {
    MessageRequest& request = message_requests_.emplace_back();
    const Kind kind = input_.PickValueInArray({Kind::send, Kind::recv, Kind::probe});
    const bool from_any = kind != Kind::send && input_.ConsumeBool();
    request.call = {kind, Operator::sum, from_any ? any_rank : 1, length(), up_to(1), &dtype_};
    if (kind != Kind::send && input_.ConsumeBool()) request.call.detail = any_tag;
    if (kind == Kind::recv && input_.ConsumeBool()) request.claimed = up_to(3);
    request.claims = kind == Kind::probe && input_.ConsumeBool();
    request.is_synchronous = input_.ConsumeBool();
    request.is_loose = input_.ConsumeBool();
    request.buffer = new_buffer(request.call.count);
    point_to_point_.start(messages_.emplace_back(communicator_, request));
  }

  void start_collective() {
    CollectiveRequest& request = collective_requests_.emplace_back();
    request.program = &program_;
    request.call = {Kind::allreduce, Operator::sum, 0, length(), 0, &dtype_, program_.name};
    request.buffers.views = {new_buffer(request.call.count), new_buffer(request.call.count)};
    scheduler_.enqueue(queue_, collectives_.emplace_back(communicator_, request));
  }

  void give_up() {
    if (input_.ConsumeBool()) {
      point_to_point_.fail_all(communicator_, failure_);
    } else if (queue_.first() != nullptr) {
      scheduler_.fail_first(queue_, failure_);
    }
  }

  template <class Body>
  FrameHeader header_with(const Body& body) {
    FrameHeader header =
        FrameHeader::of(1 + up_to(1), body, input_.ConsumeBool() ? up_to(255) : length());
    header.channel = static_cast<uint16_t>(up_to(1));
    return header;
  }

  FrameHeader header() {
    const uint32_t number = up_to(4) - 1;
    const auto envelope = [&] {
      const auto dtype = static_cast<uint32_t>(dtype_.name.hash) * up_to(1);
      return Envelope{any_length(), number, up_to(2), dtype, up_to(1)};
    };
    const uint64_t signature = queue_.first() != nullptr ? queue_.first()->call().signature() : 0;
    switch (up_to(7)) {
      case 0:
        return header_with(
            CollectiveHeader{signature * up_to(1), 0, number, up_to(2), up_to(2), up_to(1)});
      case 1: return header_with(EagerHeader{envelope()});
      case 2: return header_with(RequestToSendHeader{envelope()});
      case 3: return header_with(ClearToSendHeader{number, up_to(1)});
      case 4: return header_with(DataHeader{number});
      case 5: return header_with(CreditHeader{any_length()});
      case 6: return header_with(ClosedHeader{number});
      default:
        return {.communicator = 1, .bytes = length(), .kind = static_cast<FrameKind>(up_to(15))};
    }
  }

  FuzzedDataProvider& input_;
  const DType& dtype_ = intern_dtype("uint8", 1);
  const Program program_ = direct_allreduce(0, 2, 64, SIZE_MAX);
  const Failure failure_{Cause::aborted, "given up", {}};
  Wire wire_;
  std::list<Bytes> buffers_;
  std::list<CollectiveRequest> collective_requests_;
  std::list<MessageRequest> message_requests_;
  std::list<CollectiveOp> collectives_;
  std::list<MessageOp> messages_;

  ThreadPool threads_;
  PeerTable peers_{two_peers(), nullptr};
  Communicator communicator_{1, 0, {&peers_.at(0), &peers_.at(1)}};
  CommunicatorTable communicators_;
  PassiveWaiters passive_waiters_;
  Completions completions_{passive_waiters_, nullptr};
  FrameDemux demux_{2, communicators_, [this](Peer& peer, const Frame& frame) {
                      return point_to_point_.on_frame(peer, frame);
                    }};
  CollectiveScheduler scheduler_{peers_, demux_, completions_, threads_, nullptr};
  CollectiveQueue queue_{communicator_, scheduler_.tools()};
  PointToPoint point_to_point_{peers_, communicators_, demux_, completions_, threads_};
};

}  // namespace
}  // namespace plait::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  plait::testing::Rank(input).run();
  return 0;
}
