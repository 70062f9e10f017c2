// A whole job in one process, so that ThreadSanitizer sees every thread of it.
#pragma once

#include <unistd.h>

#include "check.hpp"
#include "engine/endpoint.hpp"
#include "memory/shared_heap.hpp"
#include "programs.hpp"

namespace plait::testing {

using namespace std::chrono_literals;

// Two of three long buffers are shared arrays, so that calls meet every mixture.
template <class T>
struct MixedAllocator {
  using value_type = T;

  T* allocate(size_t count) {
    static std::atomic<uint32_t> turn;
    const bool shares = count > 1000 && turn.fetch_add(1, std::memory_order_relaxed) % 3 > 0;
    std::byte* shared = shares ? SharedHeap::instance().allocate(count * sizeof(T)) : nullptr;
    return shared != nullptr ? reinterpret_cast<T*>(shared) : std::allocator<T>().allocate(count);
  }
  void deallocate(T* data, size_t count) {
    if (!SharedHeap::instance().free(data)) std::allocator<T>().deallocate(data, count);
  }
  bool operator==(const MixedAllocator&) const = default;
};

using Values = std::vector<int32_t, MixedAllocator<int32_t>>;
constexpr uint32_t job_size = 3;
constexpr Duration patience = 60s;

struct Patient final : Caller {};
inline Patient caller;

inline const DType& int32() {
  static const DType& dtype = intern_dtype("int32", sizeof(int32_t));
  return dtype;
}

inline Values ramp(size_t count, int32_t start, int32_t step = 1) {
  Values values(count);
  for (int32_t& value : values) value = std::exchange(start, start + step);
  return values;
}

inline void point_at(View& view, Values& values) {
  view.point_at(reinterpret_cast<std::byte*>(values.data()), values.size() * sizeof(int32_t));
}

inline void in_parallel(uint32_t count, const std::function<void(uint32_t)>& work) {
  std::vector<std::jthread> threads;
  for (uint32_t i = 0; i < count; ++i) {
    threads.emplace_back([&work, i, inherited = current_case] {
      current_case = inherited;
      work(i);
    });
  }
}

// One rank's part in a group of all ranks.
struct Member {
  Member(Endpoint& endpoint, uint32_t rank, uint64_t id)
      : endpoint(endpoint),
        program(direct_allreduce(rank, job_size, 16 << 10, 8 << 10)),
        group(endpoint.open(id, rank, std::array<uint32_t, job_size>{0, 1, 2}, caller)) {}
  ~Member() { endpoint.close(*group, true, caller); }

  // The class of the operation's error, or nothing, once it has ended.
  std::string_view outcome(Operation& operation) const {
    CHECK(endpoint.wait(operation, patience, caller) == Endpoint::Outcome::done);
    return operation.failure() != nullptr ? operation.failure()->info().error_class : "";
  }

  Endpoint& endpoint;
  Program program;
  std::unique_ptr<Group> group;
};

struct Allreduce {
  Allreduce(Member& member, size_t count, int32_t seed, bool is_async)
      : member(member),
        seed(seed),
        input(ramp(count, seed + static_cast<int32_t>(member.group->communicator().rank()))),
        output(count),
        request(make_request(is_async)),
        operation(member.group->communicator(), request) {
    CHECK(member.endpoint.run(*member.group, operation, caller));
  }

  CollectiveRequest make_request(bool is_async) {
    const Call call{Kind::allreduce, Operator::sum,      0, input.size(), 0,
                    &int32(),        member.program.name};
    CollectiveRequest made{{call, {}, patience, is_async}, &member.program};
    point_at(made.buffers.views[0], input);
    point_at(made.buffers.views[1], output);
    return made;
  }

  std::string_view outcome() { return member.outcome(operation); }
  void verify() {
    CHECK(outcome().empty());
    CHECK(output == ramp(output.size(), 3 * seed + 0 + 1 + 2, 3));
  }

  Member& member;
  int32_t seed;
  Values input;
  Values output;
  CollectiveRequest request;
  CollectiveOp operation;
};

struct Message {
  Message(Member& member, Kind kind, uint32_t other, Values content)
      : member(member),
        values(std::move(content)),
        request(make_request(kind, other)),
        operation(member.group->communicator(), request) {
    CHECK(member.endpoint.run(*member.group, operation, caller));
  }

  MessageRequest make_request(Kind kind, uint32_t other) {
    MessageRequest made{
        {{kind, Operator::sum, other, values.size(), 0, &int32()}, {}, patience, true}};
    point_at(made.buffer, values);
    return made;
  }

  std::string_view outcome() { return member.outcome(operation); }

  Member& member;
  Values values;
  MessageRequest request;
  MessageOp operation;
};

// Runs `work` on each rank: over shared memory, over TCP, and with one rank apart from the others.
inline void on_every_transport(const std::function<void(Endpoint&, uint32_t)>& work) {
  for (const uint32_t neighbours : {job_size, 0U, job_size - 1}) {
#ifdef PLAIT_LACKS_OPENSSL
    if (neighbours < job_size) continue;
#endif
    current_case = std::to_string(neighbours) + " ranks share memory";
    std::vector<Listeners> listeners;
    std::vector<PeerInfo> peers;
    for (uint32_t rank = 0; rank < job_size; ++rank) {
      const std::string name =
          "plait-test-" + std::to_string(getpid()) + "-" + std::to_string(rank);
      PeerInfo info{name, rank < neighbours ? name : "", neighbours < job_size ? "127.0.0.1" : ""};
      info.port = port_of(listeners.emplace_back(open_listeners(info.socket_name, info.ip)).tcp);
      peers.push_back(info);
    }
    Key key;
    fill_random(key);
    in_parallel(job_size, [&](uint32_t rank) {
      Membership membership{rank,  key,   peers,   true, {.is_crowded = rank == 0},
                            false, "tcp", 1 + rank};
      for (PeerInfo& info : membership.peers) {
        if (rank >= neighbours) info.socket_name.clear();
      }
      Endpoint endpoint(std::move(listeners[rank]), membership);
      work(endpoint, rank);
      endpoint.flush(patience, caller);
      endpoint.say_goodbye(true, caller);
    });
  }
}

}  // namespace plait::testing
