// A peer that holds the key sends any frames while this rank sends, receives and reduces. Buffers
// are exactly as long as their calls say, so the sanitizers see any length that goes unchecked.
#include <fuzzer/FuzzedDataProvider.h>

#include "engine/executor.hpp"
#include "engine/messages.hpp"
#include "programs.hpp"
#include "transport/self.hpp"
#include "wire.hpp"

namespace plait::testing {
namespace {

// Few, so that a frame often fits a call. The last is too long for an eager send.
constexpr std::array<uint32_t, 6> lengths{0, 1, 8, 64, 100, Messages::eager_bytes + 1};

class Rank {
 public:
  explicit Rank(FuzzedDataProvider& input) : input_(input) {
    hub_.peers = std::vector<Peer>(2);
    hub_.peers[0].link = std::make_unique<SelfLink>();
    hub_.peers[1].link = wire_.connect();
    hub_.peers[1].number = 1;
    hub_.on_message = [this](Peer& peer, const Frame& frame) {
      return messages_.deliver(peer, frame);
    };
    context_.id = 1;
    for (Peer& peer : hub_.peers) context_.members.push_back(&peer);
    hub_.contexts[context_.id] = &context_;
  }

  void run() {
    for (int turn = 0; turn < 48 && input_.remaining_bytes() > 0; ++turn) {
      switch (up_to(8)) {
        case 0: start_transfer(); break;
        case 1: start_collective(); break;
        case 2: wire_.queue(input_.ConsumeBytes<std::byte>(up_to(64))); break;
        case 3: hub_.drain(hub_.peers[1], input_.ConsumeBool()); break;
        case 4: give_up(); break;
        case 5: wire_.discard_replies(); break;
        default: queue_frame();
      }
      wire_.release(input_.ConsumeBool() ? up_to(255) : SIZE_MAX);
      progress();
    }
    wire_.hang_up();
    progress();
    while (context_.first != nullptr) executor_.fail_first(context_, failure_);
    messages_.abandon(context_, failure_);
    for (const Task& task : tasks_) CHECK(task.done);
    for (const Transfer& transfer : transfers_) {
      CHECK(transfer.done && transfer.moved_bytes <= transfer.buffer.bytes());
    }
  }

 private:
  uint32_t up_to(uint32_t most) { return input_.ConsumeIntegralInRange<uint32_t>(0, most); }
  uint32_t length() { return lengths[up_to(lengths.size() - 1)]; }

  void progress() {
    hub_.flush();
    executor_.progress();
    if (messages_.active()) messages_.progress();
  }

  View new_buffer(size_t bytes) {
    const ptrdiff_t stride = 1 + up_to(1);
    Bytes& memory = buffers_.emplace_back(bytes > 0 ? (bytes - 1) * stride + 1 : 0);
    View view;
    view.append(memory.data(), 1, std::array{View::Axis{bytes, stride}});
    return view;
  }

  void start_transfer() {
    Transfer& transfer = transfers_.emplace_back();
    const Kind kind = input_.ConsumeBool() ? Kind::send : Kind::recv;
    const bool from_any = kind == Kind::recv && input_.ConsumeBool();
    transfer.context = &context_;
    transfer.call = {kind, Operator::sum, from_any ? any_rank : 1, length(), up_to(1), &dtype_};
    transfer.buffer = new_buffer(transfer.call.count);
    transfer.peer = from_any ? nullptr : &hub_.peers[1];
    messages_.start(transfer);
  }

  void start_collective() {
    Task& task = tasks_.emplace_back();
    task.context = &context_;
    task.program = &program_;
    task.call = {Kind::allreduce, Operator::sum, 0, length(), 0, &dtype_, program_.name};
    task.buffers = {new_buffer(task.call.count), new_buffer(task.call.count)};
    executor_.enqueue(task);
  }

  void give_up() {
    if (input_.ConsumeBool()) {
      messages_.abandon(context_, failure_);
    } else if (context_.first != nullptr) {
      executor_.fail_first(context_, failure_);
    }
  }

  void queue_frame() {
    const std::array<uint64_t, 3> signatures{dtype_.name.hash, context_.cursor.signature, 0};
    wire_.queue_frame(
        {.context = 1 + up_to(1),
         .signature = signatures[up_to(2)],
         .amount = input_.ConsumeBool() ? input_.ConsumeIntegral<uint64_t>() : length(),
         .sequence = up_to(4) - 1,
         .slice = up_to(2),
         .bytes = input_.ConsumeBool() ? up_to(255) : length(),
         .kind = static_cast<uint16_t>(up_to(closed_frame + 1)),
         .channel = static_cast<uint16_t>(up_to(1))});
  }

  FuzzedDataProvider& input_;
  const DType& dtype_ = intern_dtype("uint8", 1);
  const Program program_ = direct_allreduce(0, 2, 64, SIZE_MAX);
  const Failure failure_{Failure::Type::peer, "given up", {}};
  Wire wire_;
  std::list<Bytes> buffers_;
  std::list<Task> tasks_;
  std::list<Transfer> transfers_;
  Context context_;
  Hub hub_;
  Executor executor_{hub_};
  Messages messages_{hub_};
};

}  // namespace
}  // namespace plait::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  plait::testing::Rank(input).run();
  return 0;
}
