// Messages that are written with non-temporal stores, and the gauge that asks for it.
#include "ranks.hpp"

namespace plait::testing {
namespace {

constexpr size_t message_bytes = size_t{256} << 10;

TEST(only_slow_stores_in_a_row_bypass_the_cache_and_not_for_long) {
  StoreGauge gauge;
  Time now = Clock::now();
  const auto bypasses_after = [&](Duration taken, size_t other_streams = 1) {
    const Time began = std::exchange(now, now + taken);
    gauge.record(began, now, message_bytes, other_streams);
    return gauge.wants_non_temporal(now);
  };
  for (const auto taken : {25us, 25us, 5000us, 25us, 90us}) CHECK(!bypasses_after(taken));
  CHECK(bypasses_after(90us));
  now += 1s;
  for (int turn = 0; turn < 3; ++turn) CHECK(!bypasses_after(90us, 8));
}

// The first step sends twice or once the input, and may store it too.
TEST(threads_stage_past_the_cache) {
  on_every_transport([](Endpoint& endpoint, uint32_t rank) {
    endpoint.inspect(caller, [](const Engine& engine) {
      for (int turn = 0; turn < 2 && engine.shared_memory() != nullptr; ++turn)
        engine.shared_memory()->gauge().record({}, Clock::now() + 1h, 1, 0);
    });
    Member member(endpoint, rank, 1);
    for (const int32_t terms : {1, 2, 1, 2}) {
      for (const bool stores : {false, true}) {
        member.program = direct_allreduce(rank, job_size, 128 << 10, SIZE_MAX);
        member.program.allows_zero_copy = false;
        Step& send = member.program.phases[0][0][0];
        Step& reduce = member.program.phases[0][0][1];
        const Source input = send.sources[0];
        send.sources.resize(terms, input);
        reduce.sources.resize(job_size + terms - 1, input);
        if (stores) {
          send.into = reduce.into;
          reduce.sources.resize(job_size);
          reduce.sources[rank].chunks = send.into;
        }
        Allreduce call(member, 100'003, 5, false);
        CHECK(call.outcome().empty());
        CHECK(call.output == ramp(call.output.size(), terms * 18, terms * 3));
      }
    }
  });
}

}  // namespace
}  // namespace plait::testing
