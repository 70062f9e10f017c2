// Callers, the progress thread and the control thread, all at work on one endpoint.
#include <barrier>

#include "ranks.hpp"

namespace plait::testing {
namespace {

// In a cell, in a shuttle or the pool, and lent in many slices.
constexpr std::array<size_t, 5> counts{0, 1, 200, 1500, 40'001};

void await_without_driving(const Operation& operation) {
  const Time deadline = Clock::now() + patience;
  while (!operation.done) {
    CHECK(Clock::now() < deadline);
    std::this_thread::sleep_for(200us);
  }
}

TEST(threads_run_collectives_side_by_side) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    in_parallel(3, [&](uint32_t thread) {
      for (uint32_t life = 0; life < 2; ++life) {
        Group group(endpoint, rank, 1 + thread + 3 * life);
        for (int turn = 0; turn < 10; ++turn) {
          Allreduce detached(group, counts[turn % counts.size()], turn, true);
          Allreduce(group, counts[(turn + thread) % counts.size()], -turn, false).verify();
          endpoint.poll();
          detached.verify();
        }
      }
    });
  });
}

TEST(threads_finish_what_nobody_waits_for) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Group group(endpoint, rank, 1);
    for (int turn = 0; turn < 10; ++turn) {
      // Long enough for the others' progress threads to fall asleep.
      if (turn % job_size == rank) std::this_thread::sleep_for(8ms);
      Allreduce call(group, counts[turn % counts.size()], turn, true);
      await_without_driving(call);
      call.verify();
    }
  });
}

TEST(threads_send_amid_collectives) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Group group(endpoint, rank, 1);
    in_parallel(2, [&](uint32_t thread) {
      for (int turn = 0; turn < 15; ++turn) {
        const size_t count = 3 * counts[turn % counts.size()];
        if (thread == 0) {
          Allreduce(group, count / 3, turn, false).verify();
          continue;
        }
        const uint32_t source = turn % 2 == 0 ? (rank + job_size - 1) % job_size : any_rank;
        Message receive(group, Kind::recv, source, Values(count));
        Message send(group, Kind::send, (rank + 1) % job_size, ramp(count, turn));
        CHECK(!group.outcome(send) && !group.outcome(receive));
        CHECK(receive.values == send.values);
      }
    });
  });
}

TEST(threads_settle_a_mismatch_and_go_on) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Group group(endpoint, rank, 1);
    for (const size_t count : counts) {
      Allreduce odd(group, count + (rank == 1 ? 1 : 0), 0, rank == 2);
      CHECK(group.outcome(odd) == Failure::Type::mismatch);
      Allreduce(group, count, 1, false).verify();
    }
  });
}

TEST(threads_that_wait_are_freed_by_an_abort) {
  std::barrier all_freed(job_size);
  on_every_transport([&](Endpoint& endpoint, uint32_t rank) {
    Group group(endpoint, rank, 1);
    Group other(endpoint, rank, 2);
    in_parallel(3, [&](uint32_t thread) {
      if (thread == 0) {
        Message unanswered(group, Kind::recv, (rank + 1) % job_size, Values(1));
        CHECK(group.outcome(unanswered) == Failure::Type::peer);
      } else if (thread == 1 && rank != 0) {
        Allreduce incomplete(group, counts.back(), 0, false);
        CHECK(group.outcome(incomplete) == Failure::Type::peer);
      } else if (thread == 2) {
        Allreduce(other, counts.back(), 0, false).verify();
        if (rank == 0) endpoint.abort(group.context, {0}, "aborted the group", caller);
      }
    });
    Allreduce(other, 5, 0, false).verify();
    all_freed.arrive_and_wait();
  });
}

TEST(threads_close_with_calls_in_flight) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Group group(endpoint, rank, 1);
    Allreduce finished(group, counts.back(), 0, true);
    Message unmatched(group, Kind::recv, any_rank, Values(1));
    endpoint.close(group.context, true, caller);
    CHECK(finished.done && unmatched.done && unmatched.failure != nullptr);
    finished.verify();
  });
}

TEST(threads_learn_that_a_rank_has_left) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    Group group(endpoint, rank, 1);
    Allreduce(group, 1, 0, false).verify();
    if (rank == 1) return;
    Allreduce orphan(group, counts.back(), 0, rank == 0);
    CHECK(group.outcome(orphan) == Failure::Type::peer);
    CHECK(orphan.failure->ranks == std::vector<uint32_t>{1});
  });
}

}  // namespace
}  // namespace plait::testing
