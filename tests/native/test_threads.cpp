// Callers, the progress thread and the control thread, all at work on one endpoint.
#include <barrier>

#include "engine/messaging.hpp"
#include "ranks.hpp"

namespace plait::testing {
namespace {

// In a cell, in a bounce buffer or the pool, and zero-copy in many slices.
constexpr std::array<size_t, 5> counts{0, 1, 200, 1500, 40'001};

void await_without_driving(const Operation& operation) {
  const Time deadline = Clock::now() + patience;
  while (!operation.is_done()) {
    CHECK(Clock::now() < deadline);
    std::this_thread::sleep_for(200us);
  }
}

TEST(threads_run_collectives_side_by_side) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    in_parallel(3, [&](uint32_t thread) {
      for (uint32_t life = 0; life < 2; ++life) {
        Member member(endpoint, rank, 1 + thread + 3 * life);
        for (int turn = 0; turn < 10; ++turn) {
          Allreduce posted(member, counts[turn % counts.size()], turn, true);
          Allreduce(member, counts[(turn + thread) % counts.size()], -turn, false).verify();
          endpoint.poll();
          posted.verify();
        }
      }
    });
  });
}

TEST(threads_finish_what_nobody_waits_for) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Member member(endpoint, rank, 1);
    for (int turn = 0; turn < 10; ++turn) {
      // Long enough for the others' progress threads to fall asleep.
      if (turn % job_size == rank) std::this_thread::sleep_for(8ms);
      Allreduce call(member, counts[turn % counts.size()], turn, true);
      await_without_driving(call.operation);
      call.verify();
    }
  });
}

TEST(threads_send_amid_collectives) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Member member(endpoint, rank, 1);
    in_parallel(2, [&](uint32_t thread) {
      for (int turn = 0; turn < 15; ++turn) {
        const size_t count = 3 * counts[turn % counts.size()];
        if (thread == 0) {
          Allreduce(member, count / 3, turn, false).verify();
          continue;
        }
        const uint32_t source = turn % 2 == 0 ? (rank + job_size - 1) % job_size : any_rank;
        Message receive(member, Kind::recv, source, Values(count));
        Message send(member, Kind::send, (rank + 1) % job_size, ramp(count, turn));
        CHECK(send.outcome().empty() && receive.outcome().empty());
        CHECK(receive.values == send.values);
      }
    });
  });
}

TEST(threads_wait_for_any_and_withdraw_amid_collectives) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Member member(endpoint, rank, 1);
    Member silent(endpoint, rank, 2);
    in_parallel(2, [&](uint32_t thread) {
      for (int turn = 0; turn < 8; ++turn) {
        const size_t count = counts[turn % counts.size()];
        if (thread == 0) {
          Allreduce(member, count, turn, false).verify();
          continue;
        }
        Message unanswered(silent, Kind::recv, rank, Values(1));
        Message receive(member, Kind::recv, any_rank, Values(count));
        Message send(member, Kind::send, (rank + 1) % job_size, ramp(count, turn));
        const std::array<Operation*, 2> both{&unanswered.operation, &receive.operation};
        messaging::wait_any(endpoint.loop(), both, Clock::now() + patience, caller);
        CHECK(receive.operation.is_done() && receive.values == send.values);
        const Failure cancelled{Cause::misuse, "cancelled", {}};
        CHECK(!messaging::withdraw(endpoint.loop(), receive.operation, cancelled, caller));
        CHECK(messaging::withdraw(endpoint.loop(), unanswered.operation, cancelled, caller));
        CHECK(send.outcome().empty() && unanswered.outcome() == "UsageError");
      }
    });
  });
}

TEST(threads_settle_a_mismatch_and_go_on) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Member member(endpoint, rank, 1);
    for (const size_t count : counts) {
      Allreduce odd(member, count + (rank == 1 ? 1 : 0), 0, rank == 2);
      CHECK(odd.outcome() == "MismatchError");
      Allreduce(member, count, 1, false).verify();
    }
  });
}

TEST(threads_that_wait_are_freed_by_an_abort) {
  std::barrier all_freed(job_size);
  on_every_transport([&](Endpoint& endpoint, uint32_t rank) {
    Member member(endpoint, rank, 1);
    Member other(endpoint, rank, 2);
    in_parallel(3, [&](uint32_t thread) {
      if (thread == 0) {
        Message unanswered(member, Kind::recv, (rank + 1) % job_size, Values(1));
        CHECK(unanswered.outcome() == "PeerError");
      } else if (thread == 1 && rank != 0) {
        Allreduce incomplete(member, counts.back(), 0, false);
        CHECK(incomplete.outcome() == "PeerError");
      } else if (thread == 2) {
        Allreduce(other, counts.back(), 0, false).verify();
        if (rank == 0) endpoint.abort(*member.group, Cause::aborted, {0}, caller);
      }
    });
    Allreduce(other, 5, 0, false).verify();
    all_freed.arrive_and_wait();
  });
}

TEST(threads_close_with_calls_in_flight) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Member member(endpoint, rank, 1);
    Allreduce finished(member, counts.back(), 0, true);
    Message unmatched(member, Kind::recv, any_rank, Values(1));
    endpoint.close(*member.group, true, caller);
    CHECK(finished.operation.is_done() && unmatched.operation.is_done() &&
          unmatched.operation.failure() != nullptr);
    finished.verify();
  });
}

TEST(threads_learn_that_a_rank_has_left) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Member member(endpoint, rank, 1);
    Allreduce(member, 1, 0, false).verify();
    if (rank == 1) return;
    Allreduce orphan(member, counts.back(), 0, rank == 0);
    CHECK(orphan.outcome() == "PeerError");
    CHECK(orphan.operation.failure()->ranks == std::vector<uint32_t>{1});
  });
}

}  // namespace
}  // namespace plait::testing
