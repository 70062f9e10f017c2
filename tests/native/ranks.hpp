// A whole job in one process, so that ThreadSanitizer sees every thread of it.
#pragma once

#include <unistd.h>

#include "check.hpp"
#include "engine/endpoint.hpp"
#include "programs.hpp"

namespace plait::testing {

using namespace std::chrono_literals;

using Values = std::vector<int32_t>;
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
struct Group {
  Group(Endpoint& endpoint, uint32_t rank, uint64_t id)
      : endpoint(endpoint), program(direct_allreduce(rank, job_size, 16 << 10, 8 << 10)) {
    context.id = id;
    context.rank = rank;
    context.timeout = patience;
    endpoint.open(context, std::array<uint32_t, job_size>{0, 1, 2}, caller);
  }
  ~Group() { endpoint.close(context, true, caller); }

  void start(Operation& operation, bool detached) {
    operation.context = &context;
    operation.timeout = patience;
    operation.detached = detached;
    CHECK(endpoint.run(operation, caller));
  }

  // The type of the operation's failure, if any, once it has ended.
  std::optional<Failure::Type> outcome(Operation& operation) const {
    CHECK(endpoint.wait(operation, patience, caller) == Endpoint::Outcome::done);
    return operation.failure ? std::optional(operation.failure->type) : std::nullopt;
  }

  Endpoint& endpoint;
  Program program;
  Context context;
};

struct Allreduce : Task {
  Allreduce(Group& group, size_t count, int32_t seed, bool detached)
      : group(group),
        seed(seed),
        input(ramp(count, seed + static_cast<int32_t>(group.context.rank))),
        output(count) {
    program = &group.program;
    call = {Kind::allreduce, Operator::sum, 0, count, 0, &int32(), program->name};
    point_at(buffers[0], input);
    point_at(buffers[1], output);
    group.start(*this, detached);
  }

  void verify() {
    CHECK(!group.outcome(*this));
    CHECK(output == ramp(output.size(), 3 * seed + 0 + 1 + 2, 3));
  }

  Group& group;
  int32_t seed;
  Values input;
  Values output;
};

struct Message : Transfer {
  Message(Group& group, Kind kind, uint32_t other, Values content) : values(std::move(content)) {
    call = {kind, Operator::sum, other, values.size(), 0, &int32(), nullptr};
    point_at(buffer, values);
    if (other != any_rank) peer = group.context.members[other];
    group.start(*this, true);
  }

  Values values;
};

// Runs `work` on each rank: over shared memory, over TCP, and with one rank apart from the others.
inline void on_every_transport(const std::function<void(Endpoint&, uint32_t)>& work) {
  for (const uint32_t neighbours : {job_size, 0U, job_size - 1}) {
    current_case = std::to_string(neighbours) + " ranks share memory";
    std::vector<std::unique_ptr<Endpoint>> endpoints;
    std::vector<PeerCard> cards;
    for (uint32_t rank = 0; rank < job_size; ++rank) {
      const std::string name =
          "plait-test-" + std::to_string(getpid()) + "-" + std::to_string(rank);
      PeerCard card{name, rank < neighbours ? name : "", neighbours < job_size ? "127.0.0.1" : ""};
      card.port =
          endpoints.emplace_back(std::make_unique<Endpoint>(card.socket_name, card.ip))->port();
      cards.push_back(card);
    }
    Digest key;
    fill_random(key);
    in_parallel(job_size, [&](uint32_t rank) {
      Membership membership{rank, key, cards, true, rank == 0, false, "tcp", 1 + rank};
      for (PeerCard& card : membership.cards) {
        if (rank >= neighbours) card.socket_name.clear();
      }
      endpoints[rank]->join(membership);
      work(*endpoints[rank], rank);
      endpoints[rank]->flush(patience, caller);
      endpoints[rank]->announce_end(true, caller);
      endpoints[rank]->close(caller);
    });
  }
}

}  // namespace plait::testing
